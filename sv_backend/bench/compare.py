"""Runs a workload on every arm, load by load and repeat by repeat."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

import numpy as np

from sv_backend.bench.interleave import fit_together, interleave, run_alone
from sv_backend.bench.records import Row
from sv_backend.bench.run import Arm, Job, Run
from sv_backend.bench.summary import summarise
from sv_backend.bench.timeshare import SLICE_SECONDS, Clock, Progress
from sv_backend.request import SamplingParams

log = logging.getLogger(__name__)

MIN_REQUESTS = 2
ARRIVALS = 32
_WARM_UP = {"max_tokens": 8, "min_tokens": 0, "seed": 0}
_LABEL_CHARACTERS = 200
_WHOLE_RUNS = (
    "The KV cache cannot hold all arms' requests at once, so at this load they alternate by whole "
    "runs, which widens the intervals. Name fewer arms, or enlarge the cache: it holds "
    "kv_cache_tokens, and at most max_batch_size x max_model_len."
)


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Any]  # in whatever form the arms take
    params: SamplingParams
    concurrencies: Sequence[int]
    repeats: int
    requests: int | None = None  # per run; by default one batch, or ARRIVALS
    rates: Sequence[float] = ()  # Poisson arrivals per second
    source: str = ""  # where the prompts came from
    labels: Sequence[str] = ()  # the prompts as a reader should see them
    slice_seconds: float = SLICE_SECONDS  # 0: whole runs, in turn

    def loads(self) -> Iterator[tuple[int | None, float | None, int]]:
        """Each concurrency or rate, with the requests of one run."""
        for concurrency in self.concurrencies:
            yield concurrency, None, max(self.requests or MIN_REQUESTS, concurrency)
        for rate in self.rates:
            yield None, rate, self.requests or ARRIVALS

    @property
    def total_requests(self) -> int:
        return self.repeats * sum(size for *_, size in self.loads())

    def total_tokens(self, arms: int) -> int:
        return arms * self.total_requests * (self.params.max_tokens or 0)

    def label(self, index: int) -> str:
        return self.labels[index][:_LABEL_CHARACTERS] if self.labels else f"Prompt {index}"


def poisson(rate: float, size: int, random: np.random.Generator) -> list[float]:
    """Arrival times in seconds, the first at 0."""
    return [0.0, *random.exponential(1 / rate, size - 1).cumsum().tolist()]


def compare(
    arms: Mapping[str, Arm],
    workload: Workload,
    progress: Progress = lambda _: None,
    clock: Clock = time.perf_counter,
) -> list[Row]:
    """One row per load and arm. The first arm is the baseline."""
    return [row for rows in compare_by_load(arms, workload, progress, clock) for row in rows]


def compare_by_load(
    arms: Mapping[str, Arm],
    workload: Workload,
    progress: Progress,
    clock: Clock = time.perf_counter,
) -> Iterator[list[Row]]:
    """Each load's rows, as it ends. A repeat has new prompts, seeds and arrivals, for all arms."""
    warm_up = Job(workload.prompts[:1], [workload.params.model_copy(update=_WARM_UP)], load=1)
    for arm in arms.values():
        run_alone(arm, warm_up)

    first_seed = (workload.params.seed or 0) % 2**63
    prompt_indices, seeds = cycle(range(len(workload.prompts))), count(first_seed)
    random = np.random.default_rng(first_seed)
    for concurrency, rate, size in workload.loads():
        runs: dict[str, list[Run]] = {name: [] for name in arms}
        labels, warned = [], False
        for repeat in range(workload.repeats):
            chosen = list(islice(prompt_indices, size))
            job = Job(
                prompts=[workload.prompts[index] for index in chosen],
                params=[workload.params.model_copy(update={"seed": next(seeds)}) for _ in chosen],
                load=poisson(rate, size, random) if rate else concurrency or 1,
            )
            slice_seconds = workload.slice_seconds
            if slice_seconds and not fit_together(arms.values(), job):
                if not warned:
                    log.warning(_WHOLE_RUNS)
                slice_seconds, warned = 0, True
            for name, run in interleave(arms, job, slice_seconds, repeat, progress, clock).items():
                runs[name].append(run)
            labels.append(list(map(workload.label, chosen)))
            log.info("Load %g: repeat %d of %d", rate or concurrency, repeat + 1, workload.repeats)
        yield summarise(runs, labels, concurrency, rate)
