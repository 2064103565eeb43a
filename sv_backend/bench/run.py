"""One arm on one job: when each request starts, and what came back when."""

from collections import Counter, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sv_backend.bench.timeshare import Timeshare
from sv_backend.request import SamplingParams
from sv_backend.serving.output import Output

Load = int | Sequence[float]  # a concurrency, or the second at which each request arrives


class Job(NamedTuple):
    """One repeat's requests. Every arm runs the same job."""

    prompts: Sequence[Any]  # in whatever form the arms take
    params: Sequence[SamplingParams]
    load: Load


class DecodeStep(NamedTuple):
    requests: int
    tokens: int
    seconds: float


@dataclass
class Run:
    """What was measured. An arm leaves empty whatever it cannot see."""

    seconds: float = 0.0
    tokens: int = 0
    outputs: list[list[int]] = field(default_factory=list)
    slices: int = 1
    first_token: list[float] = field(default_factory=list)  # seconds from arrival, per request
    last_token: list[float] = field(default_factory=list)  # the same
    inter_token: list[float] = field(default_factory=list)  # seconds, per later token
    mean_verify_lengths: dict[int, float] = field(default_factory=dict)  # by request
    target_tokens: int = 0  # rows that the target scored, prompts aside
    target_passes: int = 0  # summed over the requests; each one's prefill counts as one
    drafted: int = 0
    verified: int = 0
    accepted: int = 0

    # Steps in which the target prefilled nothing. The helpers' prefill stays in.
    decode_seconds: float = 0.0
    decode_tokens: int = 0
    decode_steps: list[DecodeStep] = field(default_factory=list)
    busy_seconds: float = 0.0  # in any step
    model_seconds: dict[str, float] = field(default_factory=dict)
    prompt_tokens: int = 0
    prefill_seconds: float = 0.0  # in all models
    verify_lengths: Counter[int] = field(default_factory=Counter)
    # Per draft token with a verdict: whether it matched, then the policy's prediction, or S and A.
    predictions: list[np.ndarray] = field(default_factory=list)
    agreements: list[np.ndarray] = field(default_factory=list)


Steps = Generator[None, None, Run]


class Arm:
    """One of the things that a benchmark compares."""

    shares_cache = False  # whether it uses this process's KV cache, which such arms must divide

    def fits(self, job: Job, parts: int) -> bool:
        """Whether it can run the job unhindered in one of that many equal parts of the cache."""
        return True

    def prepare(self, job: Job) -> None:
        """Untimed work, before any arm starts on the job."""

    def run(self, job: Job, share: Timeshare) -> Steps:
        """Starts with an empty prefix cache. Once its slice has expired, it yields at the first
        point at which it can stand still; it must do no work until it is resumed."""
        raise NotImplementedError


class Traffic:
    """Releases requests as the load dictates, and fills a `Run` from their deltas."""

    def __init__(self, count: int, load: Load, share: Timeshare) -> None:
        self.run = Run(outputs=[[] for _ in range(count)])
        self.unfinished = count
        self.in_flight = 0
        self._share, self._began = share, share.now()
        self._closed_loop = isinstance(load, int)
        self._arrivals = deque([0.0] * load if isinstance(load, int) else load)  # still to come
        # Per request released:
        self._arrived: list[float] = []
        self._newest_token: dict[int, float] = {}
        self._passes: Counter[int] = Counter()
        self._verified: Counter[int] = Counter()

    def due(self) -> range:
        """The requests to start now. One that starts late is still timed from its arrival.

        With none in flight, the clock skips to the next arrival.
        """
        released = len(self._arrived)
        if not self.in_flight and (idle_seconds := self.seconds_to_next()):
            self._share.skip(idle_seconds)
            self._arrived.append(self._arrivals.popleft())
        while self.seconds_to_next() == 0:
            self._arrived.append(self._arrivals.popleft())
        self.in_flight += len(self._arrived) - released
        return range(released, len(self._arrived))

    def seconds_to_next(self) -> float | None:
        """Until the next arrival, if one is known."""
        if not self._arrivals or len(self._arrived) == len(self.run.outputs):
            return None
        return max(self._arrivals[0] - (self._share.now() - self._began), 0)

    def receive(self, delta: Output) -> None:
        if delta.error:
            raise delta.error
        run, index, count = self.run, delta.index, len(delta.token_ids)
        run.seconds = now = self._share.now() - self._began
        if count:
            if index in self._newest_token:  # tokens that come together share the wait
                run.inter_token += [(now - self._newest_token[index]) / count] * count
            else:
                run.first_token.append(now - self._arrived[index])
            self._newest_token[index] = now
            # A pass ends with a token of the target's own, unless a stop cuts it short.
            self._passes[index] += max(count - delta.accepted, 1)
        run.outputs[index] += delta.token_ids
        run.tokens += count
        run.target_tokens += count - delta.accepted + delta.verified
        run.drafted += delta.drafted
        run.verified += delta.verified
        run.accepted += delta.accepted
        self._verified[index] += delta.verified
        self._share.count(count)
        if delta.final:
            self._finish(index, now)

    def _finish(self, index: int, now: float) -> None:
        self.unfinished -= 1
        self.in_flight -= 1
        self.run.last_token.append(now - self._arrived[index])
        self.run.target_passes += self._passes[index]
        if (decode_passes := self._passes[index] - 1) > 0:
            self.run.mean_verify_lengths[index] = self._verified[index] / decode_passes
        if self._closed_loop:
            self._arrivals.append(now)
