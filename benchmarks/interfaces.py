"""The same work in process, over gRPC and over HTTP, interleaved; and what a cached prefix saves.

python benchmarks/interfaces.py --prompts FILE
"""

import argparse
import json
import queue
import random
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tritonclient.grpc as grpc
from rich.console import Console
from tritonclient.utils import np_to_triton_dtype

from sv_backend import LLM, SamplingParams
from sv_backend.bench.compare import Arm, Progress, Workload, compare
from sv_backend.bench.prompt_files import read_prompts
from sv_backend.bench.run import Run
from sv_backend.bench.table import table
from sv_backend.config import Settings
from sv_backend.logs import show_progress
from sv_backend.serving.triton.launcher import Addresses, Server
from sv_backend.serving.triton.tensors import INPUTS, NUMPY_TYPES

# Streams these prompts at once, for this many tokens each, and returns their tokens.
Batch = Callable[[list[list[int]], int], list[list[int]]]


def fields(ids: list[int], max_tokens: int, salt: str | None = None) -> dict:
    """A fresh salt stands for an empty prefix cache."""
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    extras = {"stream": True, "return_output_ids": True, "cache_salt": salt or secrets.token_hex()}
    return {"input_ids": ids, **sampling, **extras}


def over_grpc(addresses: Addresses, call: dict) -> list[int]:
    inputs, replies, tokens = [], queue.Queue(), []
    for name, value in call.items():
        array = np.array(value, NUMPY_TYPES[INPUTS[name].type]).reshape(1, -1)
        inputs.append(grpc.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with grpc.InferenceServerClient(f"{addresses.host}:{addresses.grpc}") as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer("sv", inputs)
        while len(tokens) < call["max_tokens"]:
            if isinstance(reply := replies.get(timeout=600), Exception):
                raise reply
            tokens += reply.as_numpy("output_ids")[0].tolist()
    return tokens


def over_http(addresses: Addresses, call: dict) -> list[int]:
    url = f"http://{addresses.host}:{addresses.http}/v2/models/sv/generate_stream"
    with urlopen(url, json.dumps(call).encode(), timeout=600) as events:
        chunks = [json.loads(line[5:])["output_ids"] for line in events if line.startswith(b"data")]
    return np.hstack(chunks).tolist()


def remote(send: Callable[[Addresses, dict], list[int]], addresses: Addresses) -> Batch:
    def batch(prompts: list[list[int]], new: int) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda ids: send(addresses, fields(ids, new)), prompts))

    return batch


def local(llm: LLM) -> Batch:
    def batch(prompts: list[list[int]], new: int) -> list[list[int]]:
        common = {"max_tokens": new, "temperature": 0, "ignore_eos": True}
        params = [SamplingParams(**common, cache_salt=secrets.token_hex()) for _ in prompts]
        return [output.token_ids for output in llm.generate(prompts, params)]

    return batch


def as_arm(batch: Batch) -> Arm:
    def arm(prompts: list, params: list[SamplingParams], concurrency: int, _: Progress) -> Run:
        run, began = Run(), time.perf_counter()
        for low in range(0, len(prompts), concurrency):
            run.outputs += batch(prompts[low : low + concurrency], params[0].max_tokens)
        run.seconds, run.tokens = time.perf_counter() - began, sum(map(len, run.outputs))
        return run

    return arm


def prefix_speedups(addresses: Addresses, tokens: list[int], repeats: int) -> list[float]:
    """Time to first token after a 1,000-token system prompt: unseen, over seen."""
    ratios = []
    for _ in range(repeats):
        salt, seconds = secrets.token_hex(), []
        for question in (tokens[1000:1020], tokens[1020:1040]):
            began = time.perf_counter()
            over_grpc(addresses, fields(tokens[:1000] + question, 1, salt))
            seconds.append(time.perf_counter() - began)
        ratios.append(seconds[0] / seconds[1])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    for role, size in {"target": "1.7B", "draft": "135M", "companion": "360M"}.items():
        parser.add_argument(f"--{role}", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--max-characters", type=int, default=200, help="skip longer prompts")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    show_progress()

    models = {"target": args.target, "draft": args.draft, "companion": args.companion}
    settings = {**models, "max_batch_size": max(args.concurrency), "kv_cache_tokens": 8192}
    addresses = Addresses.unused()
    server = Server(Settings(**settings), addresses)
    try:
        server.wait_until_ready()
        llm, texts = LLM(**settings), read_prompts(args.prompts)
        short = [text for text in texts if len(text) <= args.max_characters]
        random.Random(0).shuffle(short)
        prompts = [llm.apply_chat_template([{"role": "user", "content": text}]) for text in short]
        ways = {
            "Python": local(llm),
            "gRPC": remote(over_grpc, addresses),
            "HTTP": remote(over_http, addresses),
        }
        params = SamplingParams(max_tokens=args.max_tokens)
        workload = Workload(prompts, params, args.concurrency, args.repeats)
        rows = compare({name: as_arm(way) for name, way in ways.items()}, workload, lambda _: None)
        ratios = prefix_speedups(addresses, llm.tokenizer.encode(" ".join(texts)), args.repeats)
    finally:
        server.stop()
    if args.json:
        print(json.dumps({"results": rows, "prefix_speedups": ratios}, indent=2))
    else:
        Console().print(table(rows))
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
        print(f"A cached 1,000-token prefix cuts the time to first token {spread}")


if __name__ == "__main__":
    main()
