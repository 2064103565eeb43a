"""A runtime in its role: builds its `Batch` from the tokens that its KV cache lacks."""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sv_backend.batch import Batch, TreeMask, ragged
from sv_backend.config import Role
from sv_backend.runner.draft_tree import Nodes
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runner.streams import Stopwatch
from sv_backend.runtimes.base import Runtime, SupportsTreeMask, forward_in_parts
from sv_backend.scheduling.slots import SlotTable


class ModelRunner:
    def __init__(self, runtime: Runtime, role: Role, vocab_size: int) -> None:
        self.runtime = runtime
        self.role = role
        self.vocab_size = vocab_size  # the target's; a helper's table may be padded differently
        self.stopwatch = Stopwatch(runtime.device)
        self._kind = runtime.info.kind

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        """Known tokens that it must prefill before it can read each request's newest one."""
        return np.zeros_like(slots) if self._kind == "exit" else table.backlog(self.role, slots)

    def prompt_chunks(self, batch: SpecBatch) -> np.ndarray:
        """As a helper: how far to prefill each prompt beside the target, or 0. An early exit has
        the target's KV, and an EAGLE-3 head must wait for the chunk's features."""
        plan, info = batch.plan, self.runtime.info
        wanted = plan.helper_prefill & (plan.lengths <= info.max_len) & (self._kind == "model")
        ends: np.ndarray = plan.ends * wanted
        return ends

    def forward(
        self, batch: SpecBatch, ends: np.ndarray, roots: np.ndarray, nodes: Nodes | None = None
    ) -> Tensor:
        """Read each request's known tokens up to `ends`, and then its `nodes`.

        A request whose end is 0 is left out. Its logits are those of its last known token, if it is
        in the mask `roots`, and then those of its nodes.
        """
        table, active = batch.table, np.flatnonzero(ends)
        slots, ends = batch.plan.slots[active], ends[active]
        if nodes and nodes.stored[active].any():  # a later level: the known tokens have been read
            starts = ends + nodes.stored[active]
            counts = nodes.counts[active]
        else:
            starts = self._resume(table, slots, ends)
            counts = ends - starts + (nodes.counts[active] if nodes else 0)
        req_indices, offsets = ragged(counts)
        cache_positions = starts[req_indices] + offsets
        beyond = cache_positions - ends[req_indices]  # below 0 for a known token

        known = table.tokens[slots[req_indices], cache_positions].astype(np.int64)
        tokens = _merge(batch, known, beyond >= 0, nodes.tokens if nodes else None)
        if (own_size := self.runtime.info.vocab_size) < self.vocab_size:
            tokens = tokens.clamp(max=own_size - 1)
        mask = None
        if nodes and nodes.ancestors is not None:
            prefix_lens = np.minimum(cache_positions + 1, ends[req_indices])
            position_ids = prefix_lens - 1
            position_ids[beyond >= 0] += nodes.depths
            ancestors = _merge(batch, np.zeros_like(known), beyond >= 0, nodes.ancestors)
            mask = TreeMask(position_ids, prefix_lens, ancestors)
        blocks = table.blocks[slots, : table.block_counts[slots].max()]
        rows = np.flatnonzero(beyond + roots[active][req_indices] >= 0)

        with self.stopwatch.running():
            inputs = Batch(tokens, starts, counts, blocks, rows, tree=mask)
            logits = forward_in_parts(self.runtime, inputs)
        # A chain's KV is already where its tokens would go if accepted; a tree's is not. A head
        # reads a draft token with its own guess at a feature, so it reads it again if accepted.
        in_place = mask is None and self._kind != "head"
        table.cached[self.role][slots] = starts + counts if in_place else ends

        if own_size < self.vocab_size:
            return pad(logits, (0, self.vocab_size - own_size), value=-torch.inf)
        return logits[:, : self.vocab_size]

    def _resume(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if self._kind == "exit":
            starts: np.ndarray = np.maximum(
                *(table.cached[r][slots] for r in ("target", self.role))
            )
            return starts
        return table.resume(self.role, slots, ends)

    def move_kv(
        self, table: SlotTable, slots: np.ndarray, sources: np.ndarray, targets: np.ndarray
    ) -> None:
        """From one cache position of each slot to another."""
        block_size = self.runtime.info.block_size
        blocks, offsets = np.divmod([sources, targets], block_size)
        kv_indices = table.blocks[slots, blocks].astype(np.int64) * block_size + offsets
        cast(SupportsTreeMask, self.runtime).copy_kv(*kv_indices)


def _merge(
    batch: SpecBatch, known: np.ndarray, is_node: np.ndarray, nodes: Tensor | None
) -> Tensor:
    """`known` on the device, with `nodes` in the places of the mask."""
    if nodes is not None and len(nodes) == len(known):
        return nodes
    merged = batch.upload(known)
    if nodes is not None:
        merged[batch.upload(np.flatnonzero(is_node))] = nodes
    return merged
