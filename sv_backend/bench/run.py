"""One arm on one set of prompts: when each request starts, and what came back when."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sv_backend.request import SamplingParams
from sv_backend.serving.inputs.processor import Prompt
from sv_backend.serving.output import Output

Progress = Callable[[int], object]  # told of each batch of new tokens
Load = int | Sequence[float]  # requests at a time, or the second at which each arrives


@dataclass
class Run:
    """An arm leaves empty whatever it cannot see."""

    seconds: float = 0.0
    tokens: int = 0
    outputs: list[list[int]] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)  # seconds from arrival, per request
    inter_token: list[float] = field(default_factory=list)  # seconds, per later token
    mean_lengths: dict[int, float] = field(default_factory=dict)  # verified per step, by request
    target_tokens: int = 0  # rows that the target scored, prompts aside
    drafted: int = 0
    verified: int = 0
    accepted: int = 0

    # Steps in which the target read no prompt. The helpers' prompt reading stays in.
    decode_seconds: float = 0.0
    decode_tokens: int = 0
    decode_steps: list[tuple[int, int, float]] = field(default_factory=list)  # requests, tokens, s
    busy_seconds: float = 0.0  # in any step
    model_seconds: dict[str, float] = field(default_factory=dict)
    prompt_tokens: int = 0
    prefill_seconds: float = 0.0  # in all models
    verify_lengths: Counter[int] = field(default_factory=Counter)
    # Per judged draft token: whether it matched, then the policy's prediction, or S and A.
    predictions: list[np.ndarray] = field(default_factory=list)
    agreements: list[np.ndarray] = field(default_factory=list)


# Runs these prompts, with these parameters, under this load.
Arm = Callable[[list[Prompt], list[SamplingParams], Load, Progress], Run]


class Traffic:
    """Releases requests as the load dictates, and fills a `Run` from their deltas."""

    def __init__(
        self,
        count: int,
        load: Load,
        progress: Progress,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.run = Run(outputs=[[] for _ in range(count)])
        self.unfinished = count
        self._progress, self._clock, self._began = progress, clock, clock()
        self._closed = isinstance(load, int)
        self._arrivals = deque([0.0] * load if isinstance(load, int) else load)
        self._last: list[float] = []  # per request released: its arrival, then its newest token
        self._accepted: Counter[int] = Counter()
        self._verified: Counter[int] = Counter()

    def due(self) -> range:
        """The requests to start now. One that starts late is still timed from its arrival."""
        released = len(self._last)
        while self.wait() == 0:
            self._last.append(self._arrivals.popleft())
        return range(released, len(self._last))

    def wait(self) -> float | None:
        """Seconds until the next arrival, if one is known."""
        if not self._arrivals or len(self._last) == len(self.run.outputs):
            return None
        return max(self._arrivals[0] - (self._clock() - self._began), 0)

    def receive(self, delta: Output) -> None:
        if delta.error:
            raise delta.error
        run, index, now = self.run, delta.index, self._clock() - self._began
        output, count = run.outputs[index], len(delta.token_ids)
        if count:
            waited, self._last[index] = now - self._last[index], now
            if output:  # tokens that come together share the wait
                run.inter_token += [waited / count] * count
            else:
                run.first_token.append(waited)
        output += delta.token_ids
        run.seconds = now
        run.tokens += count
        run.target_tokens += count - delta.accepted + delta.verified
        run.drafted += delta.drafted
        run.verified += delta.verified
        run.accepted += delta.accepted
        self._accepted[index] += delta.accepted
        self._verified[index] += delta.verified
        self._progress(count)
        if delta.final:
            self.unfinished -= 1
            # Each step adds one token of the target's own, and the first verifies nothing.
            if (steps := len(output) - self._accepted[index] - 1) > 0:
                run.mean_lengths[index] = self._verified[index] / steps
            if self._closed:
                self._arrivals.append(now)
