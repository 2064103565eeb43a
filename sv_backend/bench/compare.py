"""Interleaves arms and reports each against the first, repeat by repeat."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

import numpy as np

from sv_backend.bench.records import Row
from sv_backend.bench.run import Arm, Load, Progress, Run
from sv_backend.bench.summary import summarise
from sv_backend.request import SamplingParams

log = logging.getLogger(__name__)

MIN_REQUESTS = 2
ARRIVALS = 32
_LABEL_CHARACTERS = 200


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


def compare(arms: Mapping[str, Arm], workload: Workload, progress: Progress) -> list[Row]:
    """One row per load and arm."""
    return [row for rows in compare_by_load(arms, workload, progress) for row in rows]


def compare_by_load(
    arms: Mapping[str, Arm], workload: Workload, progress: Progress
) -> Iterator[list[Row]]:
    """Each load's rows, as it ends. A repeat has new prompts, seeds and arrivals, for all arms."""
    warm_up = workload.params.model_copy(update={"max_tokens": 8, "min_tokens": 0, "seed": 0})
    for arm in arms.values():
        arm([workload.prompts[0]], [warm_up], 1, lambda _: None)

    names, first_seed = list(arms), (workload.params.seed or 0) % 2**63
    supply, seeds = cycle(range(len(workload.prompts))), count(first_seed)
    random = np.random.default_rng(first_seed)
    for concurrency, rate, size in workload.loads():
        runs: dict[str, list[Run]] = {name: [] for name in names}
        labels = []
        for repeat in range(workload.repeats):
            chosen = list(islice(supply, size))
            prompts = [workload.prompts[index] for index in chosen]
            params = [workload.params.model_copy(update={"seed": next(seeds)}) for _ in chosen]
            load: Load = poisson(rate, size, random) if rate else concurrency or 1
            for name in names[:: -1 if repeat % 2 else 1]:  # back and forth cancels steady drift
                runs[name].append(arms[name](prompts, params, load, progress))
            labels.append(list(map(workload.label, chosen)))
            log.info("Load %g: repeat %d of %d", rate or concurrency, repeat + 1, workload.repeats)
        yield summarise(runs, labels, concurrency, rate)
