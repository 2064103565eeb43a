"""The one call that every runtime answers: a packed, ragged batch of new tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each item's run, and its offset in that run."""
    req_indices = np.repeat(np.arange(len(counts)), counts)
    return req_indices, np.arange(len(req_indices)) - (np.cumsum(counts) - counts)[req_indices]


@dataclass(frozen=True)
class Batch:
    """Request i appends `counts[i]` tokens at `starts[i]`, over whatever was cached from there."""

    tokens: Tensor  # [T] int64, on the device
    starts: np.ndarray  # [B]
    counts: np.ndarray  # [B], each at least 1
    blocks: np.ndarray  # [B, M] int32; entries past a request's last token are arbitrary blocks
    logit_rows: np.ndarray  # [R] ascending indices into `tokens`; may be empty
    # [T, feature_size] float32. An EAGLE-3 head reads it; a head or its target then overwrites it.
    features: Tensor | None = None
    # [T], with a tree mask. A token that stands before the place where it is stored is a
    # sibling: it sees what is stored before its position, and itself. Siblings come last.
    stands: np.ndarray | None = None

    @cached_property
    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's request [T] and where in it the token is stored [T]."""
        req_indices, offsets = ragged(self.counts)
        return req_indices, self.starts[req_indices] + offsets

    @property
    def position_ids(self) -> np.ndarray:
        return self.layout[1] if self.stands is None else self.stands

    def kv_indices(self, block_size: int, shift: int = 0) -> np.ndarray:
        """Where each token lies, or the one `shift` after it: block * block_size + offset."""
        req_indices, positions = self.layout
        blocks, offsets = np.divmod(positions + shift, block_size)
        cells: np.ndarray = self.blocks[req_indices, blocks].astype(np.int64) * block_size + offsets
        return cells

    def split(self, limit: int) -> Iterator[Batch]:
        """Batches of at most `limit` tokens that do the same work when run in order."""
        req_indices, positions = self.layout
        if len(req_indices) <= limit:
            yield self
            return
        for low in range(0, len(req_indices), limit):
            part = slice(low, low + limit)
            requests, first, counts = np.unique(
                req_indices[part], return_index=True, return_counts=True
            )
            rows = self.logit_rows[(self.logit_rows >= low) & (self.logit_rows < part.stop)] - low
            features = None if self.features is None else self.features[part]
            starts, blocks = positions[part][first], self.blocks[requests]
            yield Batch(
                self.tokens[part], starts, counts, blocks, rows, features, self.position_ids[part]
            )
