"""Starts Triton on a model repository, streams concurrent prompts over gRPC, and stops it."""

import json
import queue
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpc
from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text
from tritonclient.utils import np_to_triton_dtype

from sv_backend import SVError
from sv_backend.serving.triton.launcher import Addresses, Server
from sv_backend.system.terminal import printable

# Model-written.
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train covers 180 km in 2.5 hours. What is its average speed?",
    "Give me three tips for sleeping better.",
]
COUNTS = {
    "Tokens": "num_output_tokens",
    "Drafted": "total_draft_tokens",
    "Verified": "total_verified_draft_tokens",
    "Accepted": "total_accepted_draft_tokens",
}


def inputs(question: str) -> list[grpc.InferInput]:
    arrays = {
        "messages": np.array([[json.dumps([{"role": "user", "content": question}])]], object),
        "cache_salt": np.array([["demo"]], object),  # so that they share cached prefixes
        "max_tokens": np.array([[64]], np.int32),
        "temperature": np.array([[0]], np.float32),
        "stream": np.array([[True]]),
        "return_num_output_tokens": np.array([[True]]),
        "return_perf_metrics": np.array([[True]]),
    }
    return [
        grpc.InferInput(name, [1, 1], np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def table(texts: list[str], counts: list[Counter]) -> Table:
    result = Table("Prompt and answer", *COUNTS, box=box.ROUNDED, show_lines=True)
    for question, text, count in zip(QUESTIONS, texts, counts, strict=True):
        answer = Text.assemble((question, "bold"), "\n", printable(text))
        result.add_row(answer, *(str(count[name]) for name in COUNTS))
    return result


def stream(url: str) -> None:
    replies = queue.Queue()
    texts, counts = [""] * len(QUESTIONS), [Counter() for _ in QUESTIONS]
    with grpc.InferenceServerClient(url) as client, Live(refresh_per_second=2) as live:
        client.start_stream(lambda result, error: replies.put(error or result))
        began, unfinished = time.perf_counter(), len(QUESTIONS)
        for index, question in enumerate(QUESTIONS):
            client.async_stream_infer("sv", inputs(question), request_id=str(index))
        while unfinished:
            if isinstance(reply := replies.get(timeout=300), Exception):
                raise reply
            index = int(reply.get_response().id)
            texts[index] += reply.as_numpy("text_output")[0].decode()
            latest = Counter({name: reply.as_numpy(out).item() for name, out in COUNTS.items()})
            latest["Tokens"] += counts[index]["Tokens"]  # per chunk; the others are running totals
            counts[index] = latest
            unfinished -= bool(reply.as_numpy("finish_reason")[0])
            live.update(table(texts, counts))
        seconds = time.perf_counter() - began
    total = sum(counts, Counter())
    print(
        f"\n{total['Tokens']} tokens in {seconds:.1f} s: {total['Tokens'] / seconds:.1f} tokens/s; "
        f"drafted {total['Drafted']}, verified {total['Verified']}, accepted {total['Accepted']}"
    )


def main() -> None:
    addresses = Addresses.unused()
    print("Starting Triton. A first run downloads the models (4.4 GB).", flush=True)
    server = Server(Path(sys.argv[1]), addresses)
    try:
        server.wait_until_ready()
        stream(f"{addresses.host}:{addresses.grpc}")
    finally:
        server.stop()
    print("Triton has stopped.")


if __name__ == "__main__":
    try:
        main()
    except SVError as error:
        sys.exit(f"error: {error}")
