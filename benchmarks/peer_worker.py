"""One peer, in the peers' own environment. `against_peers.py` starts it and documents the set-up.

It answers each JSON line on standard input with one on standard output. In between it is blocked
on the pipe, and takes no processor time. A line starts a job or resumes it, for one time slice.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

Result = dict[str, Any]  # fields of `Run`
Steps = Generator[int, None, Result]  # yields its new tokens wherever it can pause, untimed


@dataclass(frozen=True)
class Setup:
    folder: str
    target: str
    draft: str
    precision: str | None
    concurrency: int
    longest: int  # prompt plus output
    prefix_caching: bool


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    max_tokens: int
    draft: int | str | None  # a length, "auto" for the peer's own rule, or no speculation

    def shared_prefix(self) -> list[int]:
        columns = zip(*(prompt[:-1] for prompt in self.prompts), strict=False)
        return [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]


class OpenVino:
    """`ContinuousBatchingPipeline`, which is also what `LLMPipeline` runs on a CPU."""

    BLOCK = 32  # tokens per cache block on a CPU
    FILLER = 1000  # the first of some ordinary token ids
    CONFIDENCE = 0.4  # the threshold in its samples

    def __init__(self, setup: Setup) -> None:
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
        import openvino
        import openvino_genai

        self._tensor, self._genai, self._ids = openvino.Tensor, openvino_genai, count()
        self._target = Path(setup.folder, f"target-{setup.precision or 'fp16'}")
        self._draft = Path(setup.folder, "draft-int8")
        self._concurrency = setup.concurrency
        self._pipelines: dict[bool, Any] = {}  # kept, since each new shape compiles kernels

        self._scheduler = scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = setup.prefix_caching
        scheduler.num_kv_blocks = setup.concurrency * -(-(setup.longest + 16) // self.BLOCK)
        budget = scheduler.max_num_batched_tokens  # per step; every request's draft must fit
        scheduler.max_num_batched_tokens = max(budget, 8 * setup.concurrency)

        # With AMX or AVX-512 BF16 it computes in bf16, and else in f32 over the 16-bit weights.
        bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._exact = {
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "KV_CACHE_PRECISION": "bf16" if bf16 else "f16",  # by default 8 bits
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self.about = {"version": version("openvino-genai"), "weights": self._target.name}
        self.about |= self._exact

    def run(self, job: Job) -> Steps:
        pipeline = self._pipeline(bool(job.draft))
        # No call empties its prefix cache, but a request of one token takes over a whole block.
        blocks = self._scheduler.num_kv_blocks
        filler = Job([[self.FILLER + block] for block in range(blocks)], 1, job.draft)
        for _ in self._time(pipeline, filler, blocks):
            pass
        return self._time(pipeline, job, self._concurrency)

    def _pipeline(self, drafts: bool) -> Any:
        if drafts not in self._pipelines:
            properties: dict[str, Any] = dict(self._exact)
            if drafts:  # with no property it would take the target's, and not the fast defaults
                draft = self._genai.draft_model(self._draft, "CPU", PERFORMANCE_HINT="LATENCY")
                properties["draft_model"] = draft
            self._pipelines[drafts] = self._genai.ContinuousBatchingPipeline(
                self._target, self._scheduler, "CPU", properties
            )
        return self._pipelines[drafts]

    def _time(self, pipeline: Any, job: Job, concurrency: int) -> Steps:
        """A closed loop. A prompt looks up its prefix when added, so none is added early."""
        config = self._genai.GenerationConfig(max_new_tokens=job.max_tokens, ignore_eos=True)
        if job.draft == "auto":
            config.assistant_confidence_threshold = self.CONFIDENCE
        elif job.draft:
            config.num_assistant_tokens = job.draft
        outputs: list[list[int]] = [[] for _ in job.prompts]
        waiting, running = list(enumerate(job.prompts))[::-1], {}
        budget = self._scheduler.max_num_batched_tokens
        seconds = decode_seconds = decode_tokens = 0
        while waiting or running:
            began, added, emitted = time.perf_counter(), 0, 0
            while waiting and len(running) < concurrency and added < budget:
                index, prompt = waiting.pop()
                ids = self._tensor(np.array([prompt], np.int64))
                running[index] = pipeline.add_request(next(self._ids), ids, config)
                added += len(prompt)
            decoding = all(outputs[index] for index in running)
            pipeline.step()
            for index, handle in list(running.items()):
                while handle.can_read():
                    for output in handle.read().values():
                        outputs[index] += output.generated_ids
                        emitted += len(output.generated_ids)
                if handle.get_status() != self._genai.GenerationStatus.RUNNING:
                    del running[index]
            spent = time.perf_counter() - began
            seconds += spent
            decode_seconds += spent * decoding
            decode_tokens += emitted * decoding
            if waiting or running:
                yield emitted
        return {
            "outputs": outputs,
            "seconds": seconds,
            "decode_seconds": decode_seconds,
            "decode_tokens": decode_tokens,
        }


class TokenTimes:
    """A streamer that notes when tokens come. `generate` calls it with the prompt first."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


class Transformers:
    """Batched `generate`; with a draft, assisted generation."""

    def __init__(self, setup: Setup) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        # Without bf16 instructions, bf16 products take time in proportion to their rows.
        bf16 = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
        dtype = setup.precision or ("bfloat16" if bf16 else "float32")
        self._torch, self._setup = torch, setup
        self._target, self._draft = (
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            for name in (setup.target, setup.draft)
        )
        self.about = {"version": version("transformers"), "torch": version("torch"), "dtype": dtype}

    def run(self, job: Job) -> Steps:
        torch, setup, options = self._torch, self._setup, {}
        if job.draft:
            fixed = job.draft != "auto"  # None leaves a value at transformers' default
            self._draft.generation_config.num_assistant_tokens = job.draft if fixed else None
            self._draft.generation_config.assistant_confidence_threshold = 0 if fixed else None
            options["assistant_model"] = self._draft
        outputs, seconds, decode_seconds, decode_tokens = [], 0.0, 0.0, 0
        began = time.perf_counter()

        # It has no prefix cache; its documented recipe is to copy the cache of a shared prefix.
        # Assisted generation gives wrong tokens from such a cache, so it goes without.
        sharing = setup.prefix_caching and len(job.prompts) > 1 and not job.draft
        shared = job.shared_prefix() if sharing else []
        if shared:
            with torch.no_grad():
                cache = self._target(torch.tensor([shared]), logits_to_keep=1).cache

        for low in range(0, len(job.prompts), setup.concurrency):
            if low:
                seconds += time.perf_counter() - began
                yield setup.concurrency * job.max_tokens
                began = time.perf_counter()
            batch = job.prompts[low : low + setup.concurrency]
            width, streamer = max(map(len, batch)), TokenTimes()
            ids = torch.tensor([shared + [-1] * (width - len(p)) + p[len(shared) :] for p in batch])
            if shared:
                options["cache"] = deepcopy(cache)
                options["cache"].batch_repeat_interleave(len(batch))
            tokens = self._target.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=job.max_tokens,
                do_sample=False,
                eos_token_id=None,
                streamer=streamer,
                **options,
            )
            outputs += tokens[:, width:].tolist()
            decode_seconds += streamer.times[-1] - streamer.times[1]
            decode_tokens += sum(streamer.counts[2:])
        return {
            "outputs": outputs,
            "seconds": seconds + time.perf_counter() - began,
            "decode_seconds": decode_seconds,
            "decode_tokens": decode_tokens,
        }


class LlamaCpp:
    """A `llama-server` for each draft setting. They map one copy of the weights."""

    CONFIDENCE = "--spec-draft-n-max", 8, "--spec-draft-p-min", 0.5

    def __init__(self, setup: Setup) -> None:
        self._setup, self._folder = setup, Path(setup.folder)
        self._target = self._folder / f"target-{setup.precision or 'bf16'}.gguf"
        self._urls: dict[int | str | None, str] = {}
        self.about = {"weights": self._target.name}

    def run(self, job: Job) -> Steps:
        if job.draft not in self._urls:
            self._urls[job.draft] = self._start(job.draft)

        def post(path: str, **body: Any) -> Any:
            with urlopen(self._urls[job.draft] + path, json.dumps(body).encode(), 3600) as reply:
                return json.load(reply)

        complete = partial(post, "/completion", samplers=["top_k"], top_k=1, return_tokens=True)
        slots = range(self._setup.concurrency)
        for slot in slots:
            post(f"/slots/{slot}?action=erase")
        began = time.perf_counter()
        # A slot reuses only its own cache, so a shared prefix is prefilled once, then copied.
        if self._setup.prefix_caching and len(slots) > 1 and (shared := job.shared_prefix()):
            complete(prompt=shared, n_predict=1, id_slot=0)
            for slot in slots:
                post(f"/slots/{slot}?action={'restore' if slot else 'save'}", filename="start.bin")
        answer = partial(complete, n_predict=job.max_tokens, ignore_eos=True)
        # The server can pause only while it is idle: with one slot, between any two requests.
        groups = [[prompt] for prompt in job.prompts] if len(slots) == 1 else [job.prompts]
        outputs, seconds = [], 0.0
        with ThreadPoolExecutor(len(slots)) as pool:
            for group in groups:
                if outputs:
                    yield job.max_tokens
                    began = time.perf_counter()
                outputs += pool.map(lambda prompt: answer(prompt=prompt)["tokens"], group)
                seconds += time.perf_counter() - began
        return {"outputs": outputs, "seconds": seconds}

    def _start(self, draft: int | str | None) -> str:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        folder, slots = self._folder, self._setup.concurrency
        command = [
            *("setpriv", "--pdeathsig", "KILL", folder / "llama.cpp/build/bin/llama-server"),
            *("--model", self._target, "--host", "127.0.0.1", "--port", port, "--offline"),
            *("--parallel", slots, "--ctx-size", slots * (self._setup.longest + 16)),
            *("--threads", len(os.sched_getaffinity(0)), "--threads-http", slots + 2),
            *("--slot-save-path", folder, "--verbosity", 1),
            "--kv-unified",  # faster for batches
            *("--cache-ram", 0),  # no call empties that cache
        ]
        if draft:
            command += ["--spec-type", "draft-simple", "--model-draft", folder / "draft-q8_0.gguf"]
            command += self.CONFIDENCE if draft == "auto" else ["--spec-draft-n-max", draft]
        process, url = subprocess.Popen(map(str, command)), f"http://127.0.0.1:{port}"
        while process.poll() is None:
            with suppress(OSError), urlopen(f"{url}/health", timeout=10):
                return url
            time.sleep(0.2)
        sys.exit("llama-server did not start")


def run_slice(steps: Steps, tokens: float, seconds: float) -> dict[str, Any]:
    """Until either limit is reached. Returns the new tokens' count, or at the end the result."""
    emitted, deadline = 0, time.perf_counter() + seconds
    try:
        while True:
            emitted += next(steps)
            if emitted >= tokens or time.perf_counter() >= deadline:
                return {"emitted": emitted}
    except StopIteration as end:
        return {"result": end.value}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    setup = Setup(**json.loads(input()))
    peers = {"openvino": OpenVino, "transformers": Transformers, "llamacpp": LlamaCpp}
    peer = peers[sys.argv[1]](setup)
    print(json.dumps(peer.about), file=answers, flush=True)
    for line in sys.stdin:
        message = json.loads(line)
        if job := message["job"]:
            steps = peer.run(Job(**job))
        print(json.dumps(run_slice(steps, *message["limits"])), file=answers, flush=True)


if __name__ == "__main__":
    main()
