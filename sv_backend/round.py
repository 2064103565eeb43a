"""One step's sequences: each request's known tokens, followed by its draft."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import ragged
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable

# Vocabulary-wide work runs on this many cells at a time, which bounds its temporaries.
CHUNK_CELLS = {"cpu": 2**19, "cuda": 2**24}


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """On the host, in memory that `device` can copy from without making the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class Round:
    def __init__(self, table: SlotTable, plan: Plan, device: torch.device) -> None:
        self.table = table
        self.plan = plan
        self.device = device
        self.depth = int(plan.depths.max())
        # [B, depth], written by the drafter. Draft tokens stay on the device until the verdict.
        self.drafts = torch.zeros(len(plan.slots), self.depth, dtype=torch.int64, device=device)
        self.siblings = torch.zeros_like(self.drafts)  # a second guess at each, from a model

    @cached_property
    def greedy(self) -> np.ndarray:
        return self.table.sampling["greedy"][self.plan.slots]

    @cached_property
    def token_counts(self) -> tuple[np.ndarray, Tensor, Tensor]:
        """The penalised requests, as indices into the plan, and their `TokenCounts`."""
        table, slots = self.table, self.plan.slots
        owners = np.flatnonzero(table.sampling["penalised"][slots] & self.plan.sampling)
        ids, counts = table.counts.read(slots[owners], table.tokens, table.lengths)
        return owners, self.upload(ids), self.upload(counts)

    def shorten(self, depths: np.ndarray) -> None:
        """Draft at most this much. `depth`, the width of `drafts`, stays."""
        np.minimum(self.plan.depths, depths, out=self.plan.depths)

    def only(self, chosen: np.ndarray) -> "Round":
        """The same round and drafts, in which the requests outside the mask have depth 0."""
        view = copy(self)
        view.plan = replace(self.plan, depths=self.plan.depths * chosen)
        return view

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def tokens_at(self, owners: np.ndarray, positions: np.ndarray) -> Tensor:
        """The token of request `owners[i]` at `positions[i]`, known or drafted."""
        known = self.table.tokens[self.plan.slots[owners], positions]
        tokens = self.upload(known.astype(np.int64))
        offsets = positions - self.plan.lengths[owners]
        if len(drafted := np.flatnonzero(offsets >= 0)):
            cells = self.upload(owners[drafted] * self.depth + offsets[drafted])
            tokens[self.upload(drafted)] = self.drafts.take(cells)
        return tokens

    def rows(self, counts: np.ndarray) -> "Rows":
        """The first `counts[i]` new positions of each request."""
        return Rows(self, *ragged(counts))


@dataclass(frozen=True)
class Rows:
    """Names the rows of a logits tensor: each predicts one new position of one request."""

    round: Round
    owners: np.ndarray  # [R] index into the plan
    offsets: np.ndarray  # [R] 0 for the first position after the known tokens

    @cached_property
    def slots(self) -> np.ndarray:
        return self.round.plan.slots[self.owners]

    @cached_property
    def params(self) -> np.ndarray:
        return self.round.table.sampling[self.slots]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.round.plan.lengths[self.owners] + self.offsets

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """An index into tensors of shape [B, depth, ...]."""
        return self.round.upload(self.owners), self.round.upload(self.offsets)

    def column(self, name: str) -> Tensor:
        """One sampling parameter, [R, 1], on the device."""
        return self.round.upload(self.params[name].copy())[:, None]

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.round, self.owners[which], self.offsets[which])

    def chunks(self, logits: Tensor) -> Iterator[tuple["Rows", Tensor]]:
        size = max(1, CHUNK_CELLS[logits.device.type] // logits.shape[1])
        for low in range(0, len(self.owners), size):
            yield self[low : low + size], logits[low : low + size]
