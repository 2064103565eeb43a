"""Continuous batching: first come, first served; the youngest gives way when memory runs out.

There is no prefill phase and no decode phase, only a cached count that catches up with a length.
"""

import heapq
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sv_backend.batch import ragged
from sv_backend.request import Request
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.prefixes import PrefixIndex
from sv_backend.scheduling.slots import SlotTable


@dataclass(frozen=True)
class Plan:
    """One step's requests. Blocks are reserved for positions below `lengths + depths`."""

    slots: np.ndarray  # [B]
    lengths: np.ndarray  # [B] known tokens
    ends: np.ndarray  # [B] the target reads known tokens up to here; at `lengths` it samples
    depths: np.ndarray  # [B] tokens to draft; 0 while a prompt is being read
    prefill: int  # known tokens that the target reads beyond one per sampling request

    @property
    def sampling(self) -> np.ndarray:
        return self.ends == self.lengths


# Given the slots that are decoding, how many tokens each would like drafted.
Lookahead = Callable[[np.ndarray], np.ndarray]


class Scheduler:
    """The pool must hold one request of `max_len`, so that the oldest can always finish."""

    def __init__(
        self,
        pool: BlockPool,
        slots: int,
        max_len: int,
        max_prefill_tokens: int,
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self.table = SlotTable(pool, slots, max_len)
        self.prefixes = PrefixIndex(self.table, prefix_caching)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, int] = {}  # to its slot, oldest first
        self.preemptions = 0
        self.reused_tokens = 0
        self._free_slots = list(range(slots))
        self._max_prefill_tokens = max_prefill_tokens

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request, reusable: bool = True) -> None:
        """Drop a request wherever it is; one that has already left is ignored."""
        self.waiting.pop(request, None)
        if (slot := self.running.pop(request, None)) is not None:
            table = self.table
            blocks = table.blocks[slot, : table.block_counts[slot]].tolist()
            if not reusable:
                self.pool.forget(blocks)
            self.pool.release(blocks)
            table.block_counts[slot] = 0
            del table.requests[slot]
            heapq.heappush(self._free_slots, slot)

    def plan(self, lookahead: Lookahead) -> Plan:
        self._admit()
        table = self.table
        slots = self._running_slots()
        lengths, cached = table.lengths[slots], table.cached["target"][slots]
        decoding = lengths - cached == 1

        # A prompt found in the cache gets its first token before a helper reads it.
        drafting = decoding & ((lengths > table.sampling["prompt_length"][slots]) | (cached == 0))
        depths = np.zeros_like(slots)
        depths[drafting] = lookahead(slots[drafting])
        room = np.minimum(table.sampling["max_depth"][slots], table.limits[slots] - lengths - 1)
        depths = np.minimum(depths, room)

        unread = np.where(decoding, 0, lengths - cached)
        chunks = np.clip(self._max_prefill_tokens - (np.cumsum(unread) - unread), 0, unread)
        ends = cached + chunks + decoding

        kept = self._reserve(slots, lengths + depths)
        rows = np.flatnonzero(ends[:kept] > cached[:kept])
        prefill = (ends - cached - (ends == lengths))[rows].sum()
        return Plan(slots[rows], lengths[rows], ends[rows], depths[rows], int(prefill))

    def _running_slots(self) -> np.ndarray:
        return np.fromiter(self.running.values(), np.int64, len(self.running))

    def _admit(self) -> None:
        table, slots = self.table, self._running_slots()
        unread = table.lengths[slots] - table.cached["target"][slots]
        backlog = unread[unread > 1].sum()
        while self.waiting and self._free_slots and backlog < self._max_prefill_tokens:
            request = next(iter(self.waiting))
            if (shared := self.prefixes.match(request)) is None:
                break
            length, size = len(request.prompt) + len(request.output), self.pool.block_size
            needed = -(-length // size) - len(shared)
            # A spare block for each request that can still grow; without, admission and
            # preemption would take turns.
            growing = table.block_counts[self._running_slots()] < table.blocks.shape[1]
            if self.pool.available - self.pool.count_idle(shared) < needed + growing.sum():
                break
            self.pool.share(shared)
            self._start(request, shared + self.pool.take(needed), len(shared))
            backlog += length - len(shared) * size

    def _start(self, request: Request, blocks: list[int], shared: int) -> None:
        del self.waiting[request]
        self.running[request] = slot = heapq.heappop(self._free_slots)
        self.table.fill(slot, request)
        self.table.blocks[slot, : len(blocks)] = blocks
        self.table.block_counts[slot] = len(blocks)
        self.table.cached["target"][slot] = shared * self.pool.block_size
        self.prefixes.open(slot)
        if not request.history.scheduled:
            request.history.scheduled, request.history.reused_blocks = time.monotonic_ns(), shared
            self.reused_tokens += shared * self.pool.block_size

    def _reserve(self, slots: np.ndarray, ends: np.ndarray) -> int:
        """Cover `ends` with blocks for as many of the oldest as fit, and preempt the others."""
        table = self.table
        missing = np.maximum(-(-ends // self.pool.block_size) - table.block_counts[slots], 0)
        kept = len(slots)
        while missing[:kept].sum() > self.pool.available:
            kept -= 1
            request = table.requests[slots[kept]]
            self.remove(request)
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
            self.preemptions += 1
        owners, offsets = ragged(missing[:kept])
        grown = slots[owners]
        table.blocks[grown, table.block_counts[grown] + offsets] = self.pool.take(len(grown))
        table.block_counts[slots[:kept]] += missing[:kept]
        return kept
