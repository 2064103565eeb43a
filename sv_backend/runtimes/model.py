"""A runtime in its role: feeds it whatever its cache lacks of a round's sequences."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sv_backend.batch import Batch, ragged
from sv_backend.config import Role
from sv_backend.round import Round, Rows
from sv_backend.runtimes.base import Forking, Runtime, forward_in_parts
from sv_backend.runtimes.progress import PROGRESS
from sv_backend.runtimes.stopwatch import Stopwatch
from sv_backend.scheduling.slots import SlotTable


class Model:
    def __init__(self, runtime: Runtime, role: Role, vocab_size: int) -> None:
        self.runtime = runtime
        self.role = role
        self.vocab_size = vocab_size  # the target's; a helper's table may be padded differently
        self.stopwatch = Stopwatch(runtime.device)
        self._progress = PROGRESS[runtime.spec.kind](role)

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self._progress.backlog(table, slots)

    def follow(self, round: Round) -> None:
        """As a helper, read the prompt chunks that the plan names."""
        if self._progress.follows and (plan := round.plan).follow.any():
            ends = plan.ends * (plan.follow & (plan.lengths <= self.runtime.spec.max_len))
            if ends.any():
                self.run(round, ends, np.zeros_like(ends))

    def run(
        self, round: Round, ends: np.ndarray, wanted: np.ndarray, siblings: np.ndarray | None = None
    ) -> Tensor:
        """Read each request up to `ends`; return logits for its last `wanted` positions.

        A request whose end is 0 is left out. The `siblings` in the mask [B, depth] are read too,
        and their logits follow those of their request.
        """
        table, slots = round.table, round.plan.slots
        active = np.flatnonzero(ends)
        slots, ends, wanted = slots[active], ends[active], wanted[active]
        starts = self._progress.resume(table, slots, ends)
        counts = ends - starts + (0 if siblings is None else siblings[active].sum(1))
        owners, offsets = ragged(counts)
        places = starts[owners] + offsets
        if siblings is None:
            tokens, stands = round.tokens_at(active[owners], places), None
        else:
            extra, stands = np.flatnonzero(places >= ends[owners]), places.copy()
            chosen = Rows(round, *np.nonzero(siblings))
            stands[extra] = chosen.positions
            tokens = round.tokens_at(active[owners], stands)
            tokens[round.upload(extra)] = round.siblings[chosen.cells]

        spec = self.runtime.spec
        if spec.vocab_size < self.vocab_size:
            tokens = tokens.clamp(max=spec.vocab_size - 1)
        blocks = table.blocks[slots, : table.block_counts[slots].max()]
        rows = np.flatnonzero(places >= (ends - wanted)[owners])
        batch = Batch(tokens, starts, counts, blocks, rows, stands=stands)

        with self.stopwatch.running():
            logits = forward_in_parts(self.runtime, batch)
        self._progress.advance(table, slots, ends)

        if spec.vocab_size < self.vocab_size:
            return pad(logits, (0, self.vocab_size - spec.vocab_size), value=-torch.inf)
        return logits[:, : self.vocab_size]

    def adopt(self, table: SlotTable, slots: np.ndarray, places: np.ndarray) -> None:
        """As the target: each request's last token but one is a sibling, stored at `places`."""
        assert isinstance(self.runtime, Forking)
        positions = table.lengths[slots] - 2
        blocks, offsets = np.divmod([places, positions], self.runtime.spec.block_size)
        cells = table.blocks[slots, blocks].astype(np.int64) * self.runtime.spec.block_size
        self.runtime.copy_cells(*(cells + offsets))
        for cached in table.cached.values():  # helpers have read the draft's token there
            cached[slots] = np.minimum(cached[slots], positions)
        table.cached[self.role][slots] = positions + 1
