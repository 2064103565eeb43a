"""Time spent in a model, without ever waiting for a GPU."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
