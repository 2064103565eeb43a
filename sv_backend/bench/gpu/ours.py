"""Decoding speed of our policies for one target shape."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from sv_backend.batch import Batch
from sv_backend.bench.gpu.replay import (
    PromptsSkipped,
    ReplayedAuto,
    ReplayedPredictions,
    ReplayedVerdicts,
    Trace,
)
from sv_backend.bench.gpu.shapes import Roofline, Size, random_model
from sv_backend.config import Role, Settings
from sv_backend.engine.core import Counters, Engine
from sv_backend.policies.base import Policy, PolicyContext
from sv_backend.request import Request, SamplingParams
from sv_backend.runtimes.base import Runtime
from sv_backend.runtimes.comparison import TOLERANCES, Candidate, compare_all, require_matches
from sv_backend.runtimes.pytorch.cuda.runtime import CudaRuntime
from sv_backend.runtimes.pytorch.cuda.tables import BLOCK
from sv_backend.runtimes.reference import Texts, record
from sv_backend.startup.assembly import Overrides, assemble
from sv_backend.startup.loading import Loaded

_ARMS = {
    "target": {"policy": "target"},
    "auto": {"policy": "auto"},
    "sd": {"policy": "sd", "overlap": "off"},
    "sv": {"policy": "sv", "overlap": "off"},
    "sd overlapped": {"policy": "sd", "overlap": "on"},
    "sv overlapped": {"policy": "sv", "overlap": "on"},
}
_UNTIMED_STEPS = 3


@dataclass(frozen=True)
class Job:
    target: str
    batches: tuple[int, ...]
    draft: str = "0.5B"
    companion: str = "1.5B"
    # Together 160 tokens, which leaves about 4 GiB spare beside the 32B at batch 128.
    prompt: int = 112
    new: int = 48
    repeats: int = 3


def time_policies(
    job: Job, trace: Trace, device: torch.device, roofline: Roofline
) -> Iterator[dict[str, Any]]:
    names: dict[Role, str] = {"target": job.target, "draft": job.draft, "companion": job.companion}
    length, largest = job.prompt + job.new, max(job.batches)
    settings = Settings(
        **names,
        draft_length=5,
        max_batch_size=largest,
        prefix_caching=False,
        max_prefill_tokens=65536,
    )
    blocks = largest * (-(-length // BLOCK)) + 1
    sizes: dict[Role, Size] = {}
    runtimes: dict[Role, Runtime] = {}
    for role, name in names.items():
        sizes[role] = Size.of(model := random_model(name, device))
        texts = Texts.of(lambda text: list(text.encode()), model.config, length, thorough=True)
        reference = record(model, texts, device)
        rows = {"target": 2 * settings.draft_length + 1, "draft": 2}.get(
            role, settings.draft_length
        )
        runtimes[role] = runtime = CudaRuntime(model, length, largest * rows)
        runtime.allocate(blocks)
        candidate = Candidate(
            runtime, reference, TOLERANCES["bfloat16"], lambda: 0, name, "report it"
        )
        require_matches(results := compare_all({role: candidate}, blocks, largest))
        outcome = {"nats": results[role].error, "without": results[role].without}
        yield {"shape": name, "arm": f"the {role} against transformers", **outcome}
    yield {
        "shape": job.draft,
        "arm": "one draft pass",
        **_draft_pass(runtimes["draft"], min(32, largest), length - 1),
    }

    loaded = Loaded(runtimes, None, frozenset(), blocks, length)
    policies: dict[str, Callable[[PolicyContext], Policy] | None] = {
        "target": None,
        "auto": partial(ReplayedAuto, trace),
        "sd": None,
        "sv": partial(ReplayedPredictions, trace),
    }
    overrides = {
        name: Overrides(ReplayedVerdicts(trace), policy, PromptsSkipped)
        for name, policy in policies.items()
    }
    engines = {
        arm: assemble(settings.replace(**changes), loaded, overrides[changes["policy"]])
        for arm, changes in _ARMS.items()
    }
    for batch in job.batches:
        arms = [arm for arm in engines if batch > 1 or "overlapped" not in arm]
        runs: dict[str, list[Counters]] = {arm: [] for arm in arms}
        for repeat in range(job.repeats):
            for arm in arms[:: -1 if repeat % 2 else 1]:
                runs[arm].append(_decode(engines[arm], job, batch, repeat))
        for arm, counters in runs.items():
            row = {"shape": job.target, "batch": batch, "arm": arm, **_summary(counters)}
            if arm == "target":
                floor = roofline.step_seconds(sizes["target"], batch, job.prompt + job.new // 2)
                row["times_roofline"] = row["step_ms"] / 1000 / floor
            elif arm == "sv":
                row |= _companion_shares(sizes, settings.draft_length, batch * length)
            yield row


def _decode(engine: Engine, job: Job, batch: int, repeat: int) -> Counters:
    """Counts the steps of a full batch, until its first request ends."""
    params = SamplingParams(max_tokens=job.new, temperature=0.8)
    seeds = range(97 * repeat * batch, 97 * (repeat + 1) * batch, 97)
    requests = [Request([1] * job.prompt, params, seed, frozenset()) for seed in seeds]
    for request in requests:
        engine.add(request)
    for _ in range(_UNTIMED_STEPS):
        engine.step()
    engine.counters = counters = Counters()
    while not any(update.finish_reason or update.error for update in engine.step()):
        pass
    for request in requests:
        engine.abort(request)
    return counters


def _summary(runs: list[Counters]) -> dict[str, Any]:
    rates = [run.emitted_tokens / run.seconds for run in runs]
    totals = {k: sum(asdict(run)[k] for run in runs) for k in ("drafted", "verified", "accepted")}
    return {
        "tokens_per_second": median(rates),
        "range": [min(rates), max(rates)],
        "step_ms": median(1000 * run.seconds / run.steps for run in runs),
        **totals,
    }


def _draft_pass(draft: Runtime, requests: int, context: int) -> dict[str, Any]:
    rows, seconds = np.arange(requests), []
    blocks = np.arange(requests * (context // BLOCK + 1), dtype=np.int32).reshape(requests, -1)
    ids = torch.ones(requests, dtype=torch.int64, device=draft.device)
    for _ in range(10):
        began = time.perf_counter()
        draft.forward(Batch(ids, 0 * rows + context, 0 * rows + 1, blocks, rows))[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return {"batch": requests, "step_ms": 1000 * median(seconds)}


def _companion_shares(sizes: dict[Role, Size], depth: int, tokens: int) -> dict[str, float]:
    """Calculated from the shapes, against speculation with no trimming."""
    target, draft, companion = sizes["target"], sizes["draft"], sizes["companion"]
    work = (depth + 1) * target.weights + depth * draft.weights
    memory = target.held_bytes(tokens) + draft.held_bytes(tokens)
    return {
        "companion_flops_share": depth * companion.weights / work,
        "companion_memory_share": companion.held_bytes(tokens) / memory,
    }
