"""Prefix caching: a full block is named by a hash of the salt and of every token up to its end."""

from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from sv_backend.request import Request
from sv_backend.scheduling.slots import SlotTable


class PrefixIndex:
    def __init__(self, table: SlotTable, enabled: bool) -> None:
        self._table = table
        self._pool = table.pool
        self._enabled = enabled
        self._named = np.zeros_like(table.lengths)  # per slot: blocks hashed so far
        self._written = np.zeros_like(table.lengths)  # blocks marked as holding the target's KV
        self._last_names = [b""] * len(table.lengths)

    def match(self, request: Request) -> list[int] | None:
        """The cached blocks that the request starts with.

        None if the next one is being written right now: waiting is cheaper than writing it twice.
        """
        blocks: list[int] = []
        if self._enabled:
            tokens = np.array(request.prompt + request.output, np.int32)
            for name in self._chain(_root(request), tokens[:-1]):  # the last token needs logits
                if (block := self._pool.find(name)) is None:
                    break
                if not self._pool.filled["target"][block]:
                    return None
                blocks.append(block)
        return blocks

    def open(self, slot: int) -> None:
        """Name the blocks of a request that has just been admitted."""
        self._named[slot] = self._written[slot] = 0
        self._last_names[slot] = _root(self._table.requests[slot])
        self._name_up_to(slot, self._table.lengths[slot] // self._pool.block_size)

    def publish(self, slots: np.ndarray) -> None:
        """Offer the blocks that the target has completed since the last call."""
        complete = self._table.cached["target"][slots] // self._pool.block_size
        news = complete > self._written[slots]
        for slot, count in zip(slots[news], complete[news], strict=True):
            self._name_up_to(slot, count)
            self._pool.filled["target"][self._table.blocks[slot, self._written[slot] : count]] = (
                True
            )
            self._written[slot] = count

    def _name_up_to(self, slot: int, count: int) -> None:
        first, size = self._named[slot], self._pool.block_size
        if self._enabled and count > first:
            tokens = self._table.tokens[slot, first * size : count * size]
            blocks = self._table.blocks[slot, first:count].tolist()
            for block, name in zip(
                blocks, self._chain(self._last_names[slot], tokens), strict=True
            ):
                self._pool.name(block, name)
            self._named[slot], self._last_names[slot] = count, name

    def _chain(self, name: bytes, tokens: np.ndarray) -> Iterator[bytes]:
        size = self._pool.block_size
        for low in range(0, len(tokens) - size + 1, size):
            name = blake2b(name + tokens[low : low + size].tobytes(), digest_size=32).digest()
            yield name


def _root(request: Request) -> bytes:
    salt = (request.params.cache_salt or "").encode()
    return blake2b(salt, digest_size=32, person=b"salt").digest()
