"""Device memory as PyTorch's caching allocator holds it, without fragmentation."""

import weakref
from collections import defaultdict

import torch

GRAPH_BYTES = 2**20  # that the driver takes for each instantiated graph


class Allocation:
    def __init__(self):
        self.uses = {}  # that may still be running, oldest first


class Cache:
    """Freed memory stays with the stream, or the graph pool, that it was allocated for."""

    def __init__(self):
        self.live = self.reserved = 0


class Pool(Cache, Allocation):
    """A graph pool. Its tensors share addresses, so to stream order it is one allocation."""

    def __init__(self):
        Cache.__init__(self)
        Allocation.__init__(self)
        self.graphs = weakref.WeakSet()


class Allocator:
    def __init__(self, capacity):
        self.capacity = capacity
        self.taken_by_others = 0  # processes
        self.pools = weakref.WeakSet()
        self._by_stream = defaultdict(Cache)
        self._by_address = weakref.WeakValueDictionary()

    @property
    def allocated(self):
        return sum(cache.live for cache in (*self._by_stream.values(), *self.pools))

    @property
    def reserved(self):
        pooled = sum(pool.reserved + GRAPH_BYTES * len(pool.graphs) for pool in self.pools)
        return pooled + sum(cache.reserved for cache in self._by_stream.values())

    @property
    def free(self):
        return self.capacity - self.taken_by_others - self.reserved

    def empty_cache(self):
        for cache in (*self._by_stream.values(), *(p for p in self.pools if not p.graphs)):
            cache.reserved = cache.live

    def allocate(self, storage, stream, pool):
        cache, size = pool or self._by_stream[stream], storage.nbytes()
        if cache.live + size > cache.reserved:
            self._reserve(cache, size)
        cache.live += size
        storage.allocation = allocation = pool or Allocation()
        self._by_address[storage.data_ptr()] = storage
        weakref.finalize(storage, _free, cache, size, allocation, None if pool else stream)

    def _reserve(self, cache, size):
        if cache.live + size - cache.reserved > self.free:
            self.empty_cache()
        if cache.live + size - cache.reserved > self.free:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes. The simulated GPU is full."
            )
        cache.reserved = cache.live + size

    def allocation_at(self, address):
        for start, storage in list(self._by_address.items()):
            if start <= address < start + storage.nbytes():
                return storage.allocation
        return None


def _free(cache, size, allocation, stream):
    cache.live -= size
    if stream and any(use.stream is not stream for use in list(allocation.uses.values())):
        stream.freed.append(allocation)
