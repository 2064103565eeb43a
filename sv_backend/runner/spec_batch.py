"""One step's sequences: each request's known tokens, followed by its draft."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import ragged
from sv_backend.runtimes.device import CHUNK_ELEMENTS, upload
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable


class SpecBatch:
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
        req_indices = np.flatnonzero(table.sampling["penalised"][slots] & self.plan.sampling)
        ids, counts = table.counts.read(slots[req_indices], table.tokens, table.lengths)
        return req_indices, self.upload(ids), self.upload(counts)

    def shorten(self, depths: np.ndarray) -> None:
        """Draft at most this much. `depth`, the width of `drafts`, stays."""
        np.minimum(self.plan.depths, depths, out=self.plan.depths)

    def only(self, chosen: np.ndarray) -> "SpecBatch":
        """The same round and drafts, in which the requests outside the mask have depth 0."""
        view = copy(self)
        view.plan = replace(self.plan, depths=self.plan.depths * chosen)
        return view

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def tokens_at(self, req_indices: np.ndarray, positions: np.ndarray) -> Tensor:
        """The token of request `owners[i]` at `positions[i]`, known or drafted."""
        known = self.table.tokens[self.plan.slots[req_indices], positions]
        tokens = self.upload(known.astype(np.int64))
        offsets = positions - self.plan.lengths[req_indices]
        if len(drafted := np.flatnonzero(offsets >= 0)):
            cells = self.upload(req_indices[drafted] * self.depth + offsets[drafted])
            tokens[self.upload(drafted)] = self.drafts.take(cells)
        return tokens

    def rows(self, counts: np.ndarray) -> "LogitRows":
        """The first `counts[i]` new positions of each request."""
        return LogitRows(self, *ragged(counts))


@dataclass(frozen=True)
class LogitRows:
    """Names the rows of a logits tensor: each predicts one new position of one request."""

    batch: SpecBatch
    req_indices: np.ndarray  # [R] index into the plan
    offsets: np.ndarray  # [R] 0 for the first position after the known tokens

    @cached_property
    def slots(self) -> np.ndarray:
        return self.batch.plan.slots[self.req_indices]

    @cached_property
    def params(self) -> np.ndarray:
        return self.batch.table.sampling[self.slots]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.batch.plan.lengths[self.req_indices] + self.offsets

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """An index into tensors of shape [B, depth, ...]."""
        return self.batch.upload(self.req_indices), self.batch.upload(self.offsets)

    def column(self, name: str) -> Tensor:
        """One sampling parameter, [R, 1], on the device."""
        return self.batch.upload(self.params[name].copy())[:, None]

    def __getitem__(self, which: slice | np.ndarray) -> "LogitRows":
        return LogitRows(self.batch, self.req_indices[which], self.offsets[which])

    def chunks(self, logits: Tensor) -> Iterator[tuple["LogitRows", Tensor]]:
        size = max(1, CHUNK_ELEMENTS[logits.device.type] // logits.shape[1])
        for low in range(0, len(self.req_indices), size):
            yield self[low : low + size], logits[low : low + size]
