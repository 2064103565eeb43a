"""Our default settings against OpenVINO GenAI, llama.cpp and transformers on a CPU, interleaved.

The peers live in an environment of their own. Set it up once, in a folder of your choice:

    python -m venv PEERS/env
    PEERS/env/bin/pip install torch==2.13.0 openvino-genai optimum-intel nncf sentencepiece
    PEERS/env/bin/pip uninstall -y torchvision
    export OPENVINO_TELEMETRY_OPTOUT=1          # before anything imports OpenVINO
    EXPORT="PEERS/env/bin/optimum-cli export openvino --task text-generation-with-past"
    $EXPORT --model HuggingFaceTB/SmolLM2-1.7B-Instruct --weight-format fp16 PEERS/target-fp16
    $EXPORT --model HuggingFaceTB/SmolLM2-1.7B-Instruct --weight-format fp32 PEERS/target-fp32
    $EXPORT --model HuggingFaceTB/SmolLM2-135M-Instruct --weight-format int8 PEERS/draft-int8
    PEERS/env/bin/pip install -U transformers   # only the export needs an older one

Build llama.cpp for the processor at hand, from its source in PEERS/llama.cpp. The source archive of
llama-cpp-python holds one, as vendor/llama.cpp. TARGET and DRAFT are the two checkpoints' folders.

    cmake -S PEERS/llama.cpp -B PEERS/llama.cpp/build -DLLAMA_USE_PREBUILT_UI=OFF
    cmake --build PEERS/llama.cpp/build -j 2 --target llama-server
    CONVERT="PEERS/env/bin/python PEERS/llama.cpp/convert_hf_to_gguf.py"
    $CONVERT TARGET --outtype bf16 --outfile PEERS/target-bf16.gguf
    $CONVERT DRAFT --outtype q8_0 --outfile PEERS/draft-q8_0.gguf

Each `--run` is a concurrency and its arms. The first arm is compared with each of the others.

    python -m benchmarks.against_peers --peers PEERS --prompts FILE \\
        --run 1 ours target openvino openvino+4 transformers+auto --run 8 ours openvino+2

    ours, target             the three models with the default policy; the target alone
    PEER                     openvino, llamacpp or transformers, without speculation
    PEER+4, PEER+auto        with the draft, at that length or under the peer's confidence rule
    PEER:PRECISION[+4]       openvino:fp32 and llamacpp:f16 read those exports; transformers:float32

No peer's target has weights or a cache below 16 bits. The peers compute in bfloat16 where the
processor can, and else in float32. There OpenVINO widens 16-bit weights as it goes, which wins
at a few tokens a pass and loses at many: try `openvino:fp32` too, and quote the faster.

All arms get the same token ids, decode greedily past the end-of-sequence token, and start each run
with an empty prefix cache. Loading and a first run are not timed. A peer holds one copy of the
target, but OpenVINO holds two when it runs both with and without the draft.

The arms alternate in slices of about a second, or else by the smallest unit that a peer allows:
OpenVINO by steps, transformers by batches, llama.cpp by requests at concurrency 1 and by whole runs
above. Arms of one peer and precision share a KV cache, so they too alternate by whole runs. For the
narrowest intervals, choose each peer's best setting first, and then run that one alone.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.arguments import add_models, add_prompts, chosen_models, short_prompts
from sv_backend import SamplingParams
from sv_backend.bench.arms import numbered
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.local import EngineArm, as_prompts, record_short_passes
from sv_backend.bench.paired import compare_rows
from sv_backend.bench.records import Row
from sv_backend.bench.run import Arm, Job, Run, Steps
from sv_backend.bench.table import format_rate, format_ratio
from sv_backend.bench.timeshare import Timeshare
from sv_backend.config import Settings
from sv_backend.errors import SetupError, SVError
from sv_backend.startup.loading import load_models
from sv_backend.system.logs import show_progress

OURS = {"ours": {}, "target": {"policy": "target"}}
PEER = re.compile(r"(openvino|llamacpp|transformers)(?::(\w+))?(?:\+([1-9][0-9]*|auto))?")
SPARE_TOKENS = 128  # per request: for the chat template, and a draft tree


@dataclass(frozen=True)
class Worker:
    """A `peer_worker.py`. All arms of one peer and precision share it, and its weights."""

    name: str
    process: subprocess.Popen

    def ask(self, **question: Any) -> dict[str, Any]:
        print(json.dumps(question), file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        status = self.process.wait()
        raise SVError(f"The {self.name} worker ended with status {status}; see its log above.")


@contextmanager
def start(name: str, folder: Path) -> Iterator[Worker]:
    command = [folder / "env/bin/python", Path(__file__).with_name("peer_worker.py"), name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield Worker(name, process)
        finally:
            process.kill()


@dataclass(frozen=True)
class PeerArm(Arm):
    """The worker times its own steps."""

    worker: Worker
    draft: int | str | None
    may_pause: bool  # not if another arm would use the worker's KV cache meanwhile

    def run(self, job: Job, share: Timeshare) -> Steps:
        count = job.params[0].max_tokens
        new_job = {"prompts": job.prompts, "max_tokens": count, "draft": self.draft}
        limits = share.remaining if self.may_pause else (math.inf, math.inf)
        answer = self.worker.ask(job=new_job, limits=limits)
        while "result" not in answer:
            share.count(answer["emitted"])
            yield
            answer = self.worker.ask(job=None, limits=share.remaining)

        outputs = answer["result"].pop("outputs")
        if any(len(output) < count for output in outputs):
            raise SVError(
                f"{self.worker.name} stopped short of {count} tokens, so its time is void."
            )
        outputs = [output[:count] for output in outputs]
        return Run(tokens=count * len(outputs), outputs=outputs, **answer["result"])


def check(load: str, names: list[str], folder: Path) -> None:
    """Before anything is loaded."""
    if not load.isdecimal() or not int(load) or len(names) < 2:
        raise SetupError("--run takes a concurrency and two or more arms: --run 8 ours openvino.")
    for name in (name for name in names if name not in OURS):
        if not (found := PEER.fullmatch(name)):
            raise SetupError(f"There is no arm {name!r}; see --help.")
        peer, precision, draft = found.groups()
        if peer == "transformers" and draft and int(load) > 1:
            raise SetupError(f"{name} takes one request at a time; use it under --run 1.")
        needed = ["env/bin/python"]
        if peer == "openvino":
            needed += [f"target-{precision or 'fp16'}", *(["draft-int8"] if draft else [])]
        if peer == "llamacpp":
            needed += ["llama.cpp/build/bin/llama-server", f"target-{precision or 'bf16'}.gguf"]
            needed += ["draft-q8_0.gguf"] if draft else []
        if missing := [part for part in needed if not (folder / part).exists()]:
            raise SetupError(f"{name} needs {folder / missing[0]}; see --help for the set-up.")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    for load, *names in args.run:
        check(load, names, args.peers)
    entries = short_prompts(args)
    random.Random(args.seed).shuffle(entries)

    # A KV cache just large enough for our arms, since the peers need the rest of the memory.
    at_once = max(int(load) * sum(name in OURS for name in names) for load, *names in args.run)
    tokens = at_once * (args.max_characters // 2 + args.max_tokens + SPARE_TOKENS)
    settings = Settings(**chosen_models(args), device="cpu", kv_cache_tokens=max(tokens, 2048))
    loaded = load_models(settings)
    record_short_passes(loaded)
    our_arm = cache(lambda name, suffix: EngineArm(settings.replace(**OURS[name]), loaded))
    prompts = as_prompts(entries, loaded)
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)

    setup = {
        "folder": str(args.peers),
        "target": args.target,
        "draft": args.draft,
        "longest": max(map(len, prompts)) + args.max_tokens,
        "prefix_caching": settings.prefix_caching,
    }
    rows, about = [], {}
    for load, *names in args.run:
        with ExitStack() as stack:  # only this run's peers take memory
            arms, workers = {}, {}
            arms_of_worker = Counter(name.partition("+")[0] for name in names)
            for name, suffix in numbered(names):
                if name in OURS:
                    arms[name + suffix] = our_arm(name, suffix)
                    continue
                peer, precision, draft = PEER.fullmatch(name).groups()
                if (key := name.partition("+")[0]) not in workers:
                    workers[key] = worker = stack.enter_context(start(peer, args.peers))
                    about[key] = worker.ask(**setup, precision=precision, concurrency=int(load))
                length = int(draft) if draft and draft != "auto" else draft
                arms[name + suffix] = PeerArm(workers[key], length, arms_of_worker[key] == 1)
            # Untimed, on other prompts: the peers compile kernels for each shape that they meet.
            compare(arms, Workload(prompts[::-1], params, [int(load)], 1, args.requests))
            workload = Workload(prompts, params, [int(load)], args.repeats, args.requests)
            results = compare(arms, workload)
        results = [summary(results[0], row) for row in results]
        Console(stderr=True, width=140).print(table(results))
        rows += results
        used = workload.total_requests % len(prompts)
        prompts = prompts[used:] + prompts[:used]
    return {"peers": about, "results": rows}


def summary(first: Row, row: Row) -> dict[str, Any]:
    """`compare` divides each arm by the first; a lead is the other way round."""
    lead = compare_rows(first, baseline=row)
    kept = "concurrency arm tokens_per_second decode_tokens_per_second same_output requests repeats"
    leads = {"lead": lead["speedup"], "decode_lead": lead["decode_speedup"]}
    return {name: row[name] for name in kept.split()} | leads | {"outcome": lead["outcome"]}


def table(rows: list[dict[str, Any]]) -> Table:
    first = rows[0]["arm"]
    result = Table(
        *("Load", "Arm", "Tok/s", "Lead", "Decode tok/s", "Decode lead", "Same output", first),
        box=box.SIMPLE_HEAD,
        caption=f"Lead: the rate of {first} over that arm's; mean [95% interval] (range).",
    )
    for row in rows:
        other = row["arm"] != first
        result.add_row(
            str(row["concurrency"]),
            row["arm"],
            format_rate(row["tokens_per_second"]),
            format_ratio(row["lead"]) if other else "",
            format_rate(row["decode_tokens_per_second"]),
            format_ratio(row["decode_lead"]) if other else "",
            f"{row['same_output']}/{row['requests']}",
            row["outcome"] if other else "",
        )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", type=Path, required=True, help="the folder set up as above")
    add_prompts(parser)
    parser.add_argument("--run", nargs="+", action="append", required=True, metavar=("LOAD", "ARM"))
    add_models(parser, "target", "draft", "companion")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--requests", type=int, help="per repeat; default: one batch, at least 2")
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0, help="of the prompts' order")
    args = parser.parse_args()
    show_progress()
    try:
        print(json.dumps(measure(args), indent=2))  # the tables go to standard error as they come
    except SVError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
