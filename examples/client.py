"""Streams one completion from a running server: python examples/client.py [HOST:PORT]"""

import queue
import sys

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import np_to_triton_dtype


def tensor(name: str, value: object, dtype: type) -> grpc.InferInput:
    array = np.array([[value]], dtype)
    return grpc.InferInput(name, [1, 1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


inputs = [
    tensor("text_input", "The capital of France is", object),
    tensor("max_tokens", 32, np.int32),
    tensor("temperature", 0, np.float32),
    tensor("stream", True, bool),
]
replies = queue.Queue()
with grpc.InferenceServerClient(sys.argv[1] if sys.argv[1:] else "127.0.0.1:8001") as client:
    client.start_stream(lambda result, error: replies.put(error or result))
    client.async_stream_infer("sv", inputs)
    while True:
        if isinstance(reply := replies.get(), Exception):
            raise reply
        print(reply.as_numpy("text_output")[0].decode(), end="", flush=True)
        if reply.as_numpy("finish_reason")[0]:
            break
print()
