"""The helpers' own CUDA stream, on which they can work while the target verifies."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, since several engines may be assembled over the same models."""
    return torch.cuda.Stream(device, priority=-1)  # short kernels go first


class DraftStream:
    """While serving, each model runs on one stream only. An early exit shares the target's cache,
    so a write to it by one stream is ordered before the other's next use.

    On a CPU there is no second stream, and the work simply runs in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = _stream(device) if device.type == "cuda" else None
        if self._stream:
            torch.cuda.synchronize(device)  # loading and measuring use the caller's stream

    def use(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def wait_for_main(self) -> None:
        """Order the draft stream after what the caller's stream has been given."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def make_main_wait(self) -> None:
        """Order the caller's stream after the draft stream's work, with no host wait."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device
        self._spans: deque[list[torch.cuda.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            span = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            span[0].record(stream)
            yield
            span[1].record(stream)
            self._spans.append(span)
        else:
            began = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - began

    def collect(self) -> None:
        """Add the spans that the GPU has finished."""
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self.seconds += start.elapsed_time(end) / 1000
