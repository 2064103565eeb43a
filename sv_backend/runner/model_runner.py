"""A runtime in its role: feeds it whatever its cache lacks of a round's sequences."""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sv_backend.batch import Batch, TreeMask, ragged
from sv_backend.config import Role
from sv_backend.runner.progress import PROGRESS
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.runner.streams import Stopwatch
from sv_backend.runtimes.base import Runtime, SupportsTreeMask, forward_in_parts
from sv_backend.scheduling.slots import SlotTable


class ModelRunner:
    def __init__(self, runtime: Runtime, role: Role, vocab_size: int) -> None:
        self.runtime = runtime
        self.role = role
        self.vocab_size = vocab_size  # the target's; a helper's table may be padded differently
        self.stopwatch = Stopwatch(runtime.device)
        self._progress = PROGRESS[runtime.info.kind](role)

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self._progress.backlog(table, slots)

    def follow(self, batch: SpecBatch) -> None:
        """As a helper, read the prompt chunks that the plan names."""
        if self._progress.follows and (plan := batch.plan).follow.any():
            ends = plan.ends * (plan.follow & (plan.lengths <= self.runtime.info.max_len))
            if ends.any():
                self.run(batch, ends, np.zeros_like(ends))

    def run(
        self,
        batch: SpecBatch,
        ends: np.ndarray,
        wanted: np.ndarray,
        siblings: np.ndarray | None = None,
    ) -> Tensor:
        """Read each request up to `ends`; return logits for its last `wanted` positions.

        A request whose end is 0 is left out. The `siblings` in the mask [B, depth] are read too,
        and their logits follow those of their request.
        """
        table, slots = batch.table, batch.plan.slots
        active = np.flatnonzero(ends)
        slots, ends, wanted = slots[active], ends[active], wanted[active]
        starts = self._progress.resume(table, slots, ends)
        counts = ends - starts + (0 if siblings is None else siblings[active].sum(1))
        req_indices, offsets = ragged(counts)
        places = starts[req_indices] + offsets
        if siblings is None:
            tokens, tree = batch.tokens_at(active[req_indices], places), None
        else:
            extra, stands = np.flatnonzero(places >= ends[req_indices]), places.copy()
            chosen = LogitRows(batch, *np.nonzero(siblings))
            stands[extra] = chosen.positions
            tokens = batch.tokens_at(active[req_indices], stands)
            tokens[batch.upload(extra)] = batch.siblings[chosen.cells]
            prefix_lens, ancestors = places + 1, np.zeros_like(places)
            prefix_lens[extra], ancestors[extra] = stands[extra], 1 << (places - stands)[extra]
            tree = TreeMask(stands, prefix_lens, batch.upload(ancestors))

        info = self.runtime.info
        if info.vocab_size < self.vocab_size:
            tokens = tokens.clamp(max=info.vocab_size - 1)
        blocks = table.blocks[slots, : table.block_counts[slots].max()]
        rows = np.flatnonzero(places >= (ends - wanted)[req_indices])
        inputs = Batch(tokens, starts, counts, blocks, rows, tree=tree)

        with self.stopwatch.running():
            logits = forward_in_parts(self.runtime, inputs)
        self._progress.advance(table, slots, ends)

        if info.vocab_size < self.vocab_size:
            return pad(logits, (0, self.vocab_size - info.vocab_size), value=-torch.inf)
        return logits[:, : self.vocab_size]

    def commit_sibling(self, table: SlotTable, slots: np.ndarray, places: np.ndarray) -> None:
        """As the target: each request's last token but one is a sibling, stored at `places`."""
        positions = table.lengths[slots] - 2
        blocks, offsets = np.divmod([places, positions], self.runtime.info.block_size)
        cells = table.blocks[slots, blocks].astype(np.int64) * self.runtime.info.block_size
        cast(SupportsTreeMask, self.runtime).copy_kv(*(cells + offsets))
        for cached in table.cached.values():  # helpers have read the draft's token there
            cached[slots] = np.minimum(cached[slots], positions)
        table.cached[self.role][slots] = positions + 1
