"""Stream order, by vector clocks: which launches are known to end before which others begin."""

import time
from collections import Counter
from functools import cached_property

import numpy as np
import torch

from tests.simulated_gpu.rules import CUDA, CudaRuleError, allocation_of, layout_of, site


class Stream:
    device = CUDA

    def __init__(self, device=None, priority=0):
        self.seen = Counter()  # for each stream, the tick that this one is ordered after
        self.freed = []  # allocations that this stream may reuse, and another has used
        self.cuda_stream = len(self.gpu.streams)  # 0 is the default stream, as in CUDA
        self.gpu.streams.append(self)

    def wait_stream(self, other):
        self.seen |= other.seen

    def synchronize(self):
        self.gpu.wait(self)


class Event:
    def __init__(self, enable_timing=False):
        self.seen = Counter()

    def record(self, stream=None):
        self.seen = (stream or self.gpu.thread.stream).seen.copy()
        self._time = time.perf_counter()

    def query(self):
        """The device is as late as it may be: only what the host has waited for has ended."""
        return self.seen <= self.gpu.order.ended

    def synchronize(self):
        self.gpu.wait(self)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise CudaRuleError("Both events must be completed before calculating elapsed time")
        return 1000 * (end._time - self._time)


class Access:
    """A launch's use of an allocation: of all of it, or of `tensor[index]` alone."""

    def __init__(self, allocation, writes, tensor=None, index=None):
        self.allocation, self.writes, self.index = allocation, writes, index
        if index is not None:
            self._size = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._layout = layout_of(tensor)

    @classmethod
    def of(cls, tensor, writes, index=None):
        return cls(allocation_of(tensor), writes, tensor, index)

    @cached_property
    def _elements(self):
        offset, shape, stride = self._layout
        return torch.arange(self._size).as_strided(shape, stride, offset)[self.index].numpy()

    def conflicts_with(self, other):
        if not (self.writes or other.writes):
            return False
        return (
            self.index is None
            or other.index is None
            or np.isin(self._elements, other._elements).any()
        )


class Order:
    """Notes in `hazards` what goes wrong on a GPU only now and then."""

    def __init__(self, hazards):
        self.ended = Counter()  # the ticks that the host has waited for
        self._hazards = hazards
        self._uploads = []  # from pinned memory, and not known to have ended

    def launch(self, stream, accesses):
        stream.seen |= self.ended
        stream.seen[stream] += 1
        here = site()

        def unordered(allocation):
            return [use for use in allocation.uses.values() if stream.seen[use.stream] < use.tick]

        while stream.freed:
            for use in unordered(stream.freed.pop()):
                self._hazards[f"memory was freed while another stream, at {use.site}, used it"] += 1
        for access in accesses:
            for use in unordered(access.allocation):
                if access.conflicts_with(use):
                    self._hazards[f"{here} may race with {use.site}"] += 1
            access.stream, access.tick, access.site = stream, stream.seen[stream], here
            self._remember(access)

    def _remember(self, access):
        """Of a stream's whole reads, and of its whole writes, the last stands for the others."""
        uses = access.allocation.uses
        while uses and self.ended[(old := uses[key := next(iter(uses))]).stream] >= old.tick:
            del uses[key]
        key = (access.stream, access.writes) if access.index is None else id(access)
        uses.pop(key, None)
        uses[key], access.allocation = access, None

    def upload_from_pinned(self, stream, source):
        self._uploads.append((stream, stream.seen[stream], source, source.clone(), site()))

    def wait(self, *streams):
        for stream in streams:
            self.ended |= stream.seen
        for _, _, source, sent, where in self._uploads:
            if source.numpy().tobytes() != sent.numpy().tobytes():
                self._hazards[f"pinned memory changed during its copy at {where}"] += 1
        self._uploads = [upload for upload in self._uploads if self.ended[upload[0]] < upload[1]]
