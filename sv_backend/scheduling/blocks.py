"""The allocator of KV-cache blocks. One block id names a page in each model's cache."""

import heapq
from collections.abc import Iterable


class BlockPool:
    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._free = list(range(count))  # a heap: low ids first, so untouched memory stays unused

    @property
    def available(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free, block)
