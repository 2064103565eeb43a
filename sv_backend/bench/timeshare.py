"""One run's share of the machine: a clock that runs only during its time slices."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SLICE_SECONDS = 1.0

Clock = Callable[[], float]
Progress = Callable[[int], object]  # told of each batch of new tokens


class Timeshare:
    """The run counts its tokens here, and yields once its slice has `expired`.

    A paused run's keys and values must survive, so each run keeps to its own `part` of the KV
    cache, of `parts` equal ones.
    """

    def __init__(
        self,
        part: int = 0,
        parts: int = 1,
        progress: Progress = lambda _: None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.part, self.parts = part, parts
        self.tokens = 0
        self.slices = 0
        self.seconds = 0.0  # of the slices that have ended
        self._progress, self._clock = progress, clock
        self._skipped = 0.0
        self._slice_began = clock()
        self._token_limit = self._slice_seconds = math.inf

    @contextmanager
    def slice(self, token_limit: float, seconds: float) -> Iterator[None]:
        """It expires after `seconds`, or when the run's tokens so far reach `token_limit`."""
        self._token_limit, self._slice_seconds = token_limit, seconds
        self._slice_began = self._clock()
        yield
        self.seconds += self._seconds_in_slice()
        self.slices += 1

    @property
    def remaining(self) -> tuple[float, float]:
        """The tokens and the seconds that are left of the slice."""
        return self._token_limit - self.tokens, self._slice_seconds - self._seconds_in_slice()

    @property
    def expired(self) -> bool:
        return min(self.remaining) <= 0

    def now(self) -> float:
        """The run's own time. Read it only during a slice."""
        return self.seconds + self._skipped + self._seconds_in_slice()

    def skip(self, seconds: float) -> None:
        """Put the clock forward over a time in which the run would be idle."""
        self._skipped += seconds

    def count(self, tokens: int) -> None:
        self.tokens += tokens
        self._progress(tokens)

    def _seconds_in_slice(self) -> float:
        return self._clock() - self._slice_began
