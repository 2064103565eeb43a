"""The same work in process, over gRPC and over HTTP, interleaved; and what a cached prefix saves.

python benchmarks/interfaces.py [--prompts FILE]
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
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tritonclient.grpc as grpc
from rich.console import Console

from sv_backend import LLM, SamplingParams
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.remote import fields, tensors
from sv_backend.bench.run import Arm, Progress, Run
from sv_backend.bench.table import table
from sv_backend.config import Settings
from sv_backend.prompt_files.reading import as_text, default_prompts, read_prompts
from sv_backend.serving.triton.launcher import Addresses, Server
from sv_backend.system.logs import show_progress

# Runs these prompts and returns their tokens.
Batch = Callable[[list, SamplingParams], list[list[int]]]

MAX_OPEN = 128  # requests


def salted(params: SamplingParams) -> SamplingParams:
    """A fresh salt stands for an empty prefix cache."""
    return params.model_copy(update={"cache_salt": secrets.token_hex()})


def over_grpc(addresses: Addresses, model: str, calls: list[dict]) -> list[list[int]]:
    """One stream carries them all."""
    replies, outputs, sent, done = queue.Queue(), [[] for _ in calls], 0, 0
    with grpc.InferenceServerClient(f"{addresses.host}:{addresses.grpc}") as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        while done < len(calls):
            while sent < min(len(calls), done + MAX_OPEN):
                client.async_stream_infer(model, tensors(calls[sent]), request_id=str(sent))
                sent += 1
            if isinstance(reply := replies.get(timeout=600), Exception):
                raise reply
            outputs[int(reply.get_response().id)] += reply.as_numpy("output_ids")[0].tolist()
            done += bool(reply.as_numpy("finish_reason")[0])
    return outputs


def over_http(addresses: Addresses, model: str, calls: list[dict]) -> list[list[int]]:
    url = f"http://{addresses.host}:{addresses.http}/v2/models/{model}/generate_stream"

    def post(call: dict) -> list[int]:
        with urlopen(url, json.dumps(call).encode(), timeout=600) as events:
            chunks = [json.loads(line[5:]) for line in events if line.startswith(b"data")]
        return np.hstack([chunk["output_ids"] for chunk in chunks]).tolist()

    with ThreadPoolExecutor(MAX_OPEN) as pool:
        return list(pool.map(post, calls))


def interfaces(llm: LLM, addresses: Addresses, model: str = "sv") -> dict[str, Batch]:
    def local(prompts: list, params: SamplingParams) -> list[list[int]]:
        return [out.token_ids for out in llm.generate(prompts, [salted(params) for _ in prompts])]

    def remote(send: Callable, prompts: list, params: SamplingParams) -> list[list[int]]:
        return send(addresses, model, [fields(prompt, salted(params)) for prompt in prompts])

    return {"Python": local, "gRPC": partial(remote, over_grpc), "HTTP": partial(remote, over_http)}


def as_arm(batch: Batch) -> Arm:
    def arm(prompts: list, params: list[SamplingParams], concurrency: int, _: Progress) -> Run:
        run, began = Run(), time.perf_counter()
        for low in range(0, len(prompts), concurrency):
            run.outputs += batch(prompts[low : low + concurrency], params[0])
        run.seconds, run.tokens = time.perf_counter() - began, sum(map(len, run.outputs))
        return run

    return arm


def prefix_speedups(addresses: Addresses, tokens: list[int], repeats: int) -> list[float]:
    """Time to first token after a 1,000-token system prompt: unseen, over seen."""
    ratios = []
    for _ in range(repeats):
        params, seconds = salted(SamplingParams(max_tokens=1)), []
        for question in (tokens[1000:1020], tokens[1020:1040]):
            began = time.perf_counter()
            over_grpc(addresses, "sv", [fields(tokens[:1000] + question, params)])
            seconds.append(time.perf_counter() - began)
        ratios.append(seconds[0] / seconds[1])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path)
    for role, size in {"target": "1.7B", "draft": "135M", "companion": "360M"}.items():
        parser.add_argument(f"--{role}", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--max-characters", type=int, default=200, help="skip longer prompts")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    show_progress()

    texts = list(map(as_text, read_prompts(args.prompts) if args.prompts else default_prompts()))
    models = {"target": args.target, "draft": args.draft, "companion": args.companion}
    settings = {**models, "max_batch_size": max(args.concurrency), "kv_cache_tokens": 8192}
    addresses = Addresses.unused()
    server = Server(Settings(**settings), addresses)
    try:
        server.wait_until_ready()
        llm = LLM(**settings)
        short = [text for text in texts if len(text) <= args.max_characters]
        random.Random(0).shuffle(short)
        prompts = [llm.apply_chat_template([{"role": "user", "content": text}]) for text in short]
        ways = interfaces(llm, addresses)
        params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
        workload = Workload(prompts, params, args.concurrency, args.repeats)
        rows = compare({name: as_arm(way) for name, way in ways.items()}, workload, lambda _: None)
        ratios = prefix_speedups(addresses, llm.tokenizer.encode(" ".join(texts * 2)), args.repeats)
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
