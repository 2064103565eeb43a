"""The same work in process, over gRPC and over HTTP, interleaved; and what a cached prefix saves.

python -m benchmarks.interfaces [--prompts FILE]
"""

import argparse
import json
import random
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from urllib.request import urlopen

import numpy as np
from rich.console import Console

from benchmarks.arguments import add_models, add_prompts, chosen_models, short_prompts
from sv_backend import LLM, SamplingParams
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.interleave import run_to_end
from sv_backend.bench.remote import fields, stream, tensors
from sv_backend.bench.run import Arm, Job, Run, Steps
from sv_backend.bench.table import table
from sv_backend.bench.timeshare import Timeshare
from sv_backend.config import Settings
from sv_backend.prompt_files.reading import as_messages, as_text
from sv_backend.serving.triton.launcher import Addresses, Server
from sv_backend.system.logs import show_progress

# Runs these prompts and returns their tokens.
Generate = Callable[[list, SamplingParams], list[list[int]]]

MAX_OPEN = 128  # requests


def salted(params: SamplingParams) -> SamplingParams:
    """A fresh salt stands for an empty prefix cache."""
    return params.model_copy(update={"cache_salt": secrets.token_hex()})


def over_grpc(addresses: Addresses, model: str, calls: list[dict]) -> list[list[int]]:
    """One stream carries them all. As over HTTP, connecting and encoding are part of the call."""
    address = f"{addresses.host}:{addresses.grpc}"
    steps = stream(address, model, map(tensors, calls), len(calls), MAX_OPEN, Timeshare())
    return run_to_end(steps).outputs


def over_http(addresses: Addresses, model: str, calls: list[dict]) -> list[list[int]]:
    url = f"http://{addresses.host}:{addresses.http}/v2/models/{model}/generate_stream"

    def post(call: dict) -> list[int]:
        with urlopen(url, json.dumps(call).encode(), timeout=600) as events:
            chunks = [json.loads(line[5:]) for line in events if line.startswith(b"data")]
        return np.hstack([chunk["output_ids"] for chunk in chunks]).tolist()

    with ThreadPoolExecutor(MAX_OPEN) as pool:
        return list(pool.map(post, calls))


def interfaces(llm: LLM, addresses: Addresses, model: str = "sv") -> dict[str, Generate]:
    def local(prompts: list, params: SamplingParams) -> list[list[int]]:
        return [out.token_ids for out in llm.generate(prompts, [salted(params) for _ in prompts])]

    def remote(send: Callable, prompts: list, params: SamplingParams) -> list[list[int]]:
        return send(addresses, model, [fields(prompt, salted(params)) for prompt in prompts])

    return {"Python": local, "gRPC": partial(remote, over_grpc), "HTTP": partial(remote, over_http)}


class BatchArm(Arm):
    """Sends one batch at a time, and can pause between batches. Each call is timed whole."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate

    def run(self, job: Job, share: Timeshare) -> Steps:
        run = Run()
        for first in range(0, len(job.prompts), job.load):
            if first and share.expired:
                yield
            began = share.now()
            outputs = self._generate(job.prompts[first : first + job.load], job.params[0])
            run.seconds += share.now() - began
            run.outputs += outputs
            share.count(sum(map(len, outputs)))
        run.tokens = share.tokens
        return run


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
    add_prompts(parser)
    add_models(parser, "target", "draft", "companion")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    show_progress()

    entries, models = short_prompts(args), chosen_models(args)
    random.Random(0).shuffle(entries)
    settings = {**models, "max_batch_size": max(args.concurrency), "kv_cache_tokens": 8192}
    addresses = Addresses.unused()
    server = Server(Settings(**settings), addresses)
    try:
        server.wait_until_ready()
        llm = LLM(**settings)
        prompts = [llm.apply_chat_template(as_messages(entry)) for entry in entries]
        arms = {name: BatchArm(generate) for name, generate in interfaces(llm, addresses).items()}
        params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
        workload = Workload(prompts, params, args.concurrency, args.repeats)
        rows = compare(arms, workload)
        text = llm.tokenizer.encode(" ".join(map(as_text, entries)))
        ratios = prefix_speedups(addresses, list(islice(cycle(text), 1040)), args.repeats)
    finally:
        server.stop()
    if args.json:
        print(json.dumps({"results": rows, "prefix_speedups": ratios}, indent=2))
    else:
        Console(width=140).print(table(rows))
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
        print(f"A cached 1,000-token prefix cuts the time to first token {spread}")


if __name__ == "__main__":
    main()
