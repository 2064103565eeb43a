"""One step's requests: each one's known tokens, followed by its draft tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sv_backend.runner.draft_tree import DraftTree, Layout
from sv_backend.runtimes.device import CHUNK_ELEMENTS, upload
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable


class SpecBatch:
    def __init__(
        self, table: SlotTable, plan: Plan, device: torch.device, layout: Layout | None = None
    ) -> None:
        """`layout` is by default the smallest that holds the plan's drafts."""
        self.table, self.plan, self.device = table, plan, device
        self.layout = layout or Layout.of(int(plan.depths.max()), int(plan.widths.max()))
        self.tree = DraftTree(self.layout, plan.depths, plan.widths, device)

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

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def helper_rows(self, req_indices: np.ndarray, expansions: np.ndarray) -> "LogitRows":
        return LogitRows(self, req_indices, self.layout.levels[expansions], expansions, True)

    def target_rows(self, req_indices: np.ndarray, nodes: np.ndarray) -> "LogitRows":
        return LogitRows(self, req_indices, self.layout.node_depths[nodes], nodes, False)


@dataclass(frozen=True)
class LogitRows:
    """Names the rows of a logits tensor: each predicts the token after one node of one request."""

    batch: SpecBatch
    req_indices: np.ndarray  # [R] into the plan
    depths: np.ndarray  # [R] of the node; 0 for the root
    # [R] the target's rows name their nodes. A helper's name their expansions, since only the
    # device knows which nodes those stand for.
    columns: np.ndarray
    by_expansion: bool

    @cached_property
    def slots(self) -> np.ndarray:
        return self.batch.plan.slots[self.req_indices]

    @cached_property
    def params(self) -> np.ndarray:
        return self.batch.table.sampling[self.slots]

    @cached_property
    def positions(self) -> np.ndarray:
        """Of the predicted tokens."""
        return self.batch.plan.lengths[self.req_indices] + self.depths

    @cached_property
    def index(self) -> tuple[Tensor, Tensor]:
        """`req_indices` and `columns` on the device."""
        both = self.batch.upload(np.stack([self.req_indices, self.columns]))
        return both[0], both[1]

    def paths(self) -> Tensor:
        """[R, greatest depth] the draft tokens before each row, last first. A row's own are the
        first `depths[row]`."""
        tree = self.batch.tree
        nodes = tree.expanded[self.index] if self.by_expansion else self.index[1]
        return tree.paths(self.index[0], nodes, int(self.depths.max()))

    def column(self, name: str) -> Tensor:
        """One sampling parameter, [R, 1], on the device."""
        return self.batch.upload(self.params[name].copy())[:, None]

    def __getitem__(self, which: slice | np.ndarray) -> "LogitRows":
        parts = self.req_indices[which], self.depths[which], self.columns[which]
        return LogitRows(self.batch, *parts, self.by_expansion)

    def chunks(self, logits: Tensor) -> Iterator[tuple["LogitRows", Tensor]]:
        size = max(1, CHUNK_ELEMENTS[logits.device.type] // logits.shape[1])
        for low in range(0, len(self.req_indices), size):
            yield self[low : low + size], logits[low : low + size]
