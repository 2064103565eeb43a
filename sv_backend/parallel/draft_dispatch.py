"""Stand-ins for the drafter and the companion, which give each rank its share of a round."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from sv_backend.config import Role
from sv_backend.drafters.base import Proposal, Review
from sv_backend.drafters.companion import COMPANION_SIGNALS, Companion
from sv_backend.drafters.model import ModelDrafter
from sv_backend.parallel.draft_worker import Answer, Share
from sv_backend.parallel.executor import Executor
from sv_backend.policies.base import PolicyContext
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.acceptance import Acceptance, Coupled
from sv_backend.scheduling.slots import SlotTable

# The pool clears a block's `filled` flags when it changes hands, this extra one among them.
_ANNOUNCED = cast(Role, "announced")
_keys = itertools.count()


def share_out(
    context: PolicyContext,
    executor: Executor,
    models: dict[Role, ModelRunner],
    acceptance: Acceptance,
) -> PolicyContext:
    """The same kit, with its helper models data-parallel."""
    if "draft" not in models:
        return context

    dealer = _Dealer(executor, acceptance)
    return replace(
        context,
        drafter=_Drafter(models["draft"], dealer),
        companion=context.companion and _Companion(models["companion"], dealer),
        costs=lambda: context.costs().shared_among(executor.world_size),
        may_stop_early=False,  # it would take an exchange for each token
    )


class _Dealer:
    """Keeps the ranks' mirrors of one engine's table up to date."""

    def __init__(self, executor: Executor, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self._executor = executor
        self._key = next(_keys)

    def rank_rows(self, batch: SpecBatch) -> list[np.ndarray]:
        """Each rank's rows. A request stays with its helpers' cache, and a grammar on rank 0."""
        slots, size = batch.plan.slots, self._executor.world_size
        home = np.where(batch.table.sampling["constrained"][slots], 0, slots % size)
        return [np.flatnonzero(home == rank) for rank in range(size)]

    def follow(self, model: ModelRunner, batch: SpecBatch) -> None:
        if batch.plan.follow.any():
            self.run("follow", model, batch, batch.plan.follow)

    def run(
        self, job: str, model: ModelRunner, batch: SpecBatch, active: np.ndarray
    ) -> list[tuple[np.ndarray, Answer]]:
        """The rows and the answer of each rank that had work."""
        table, rank_rows = batch.table, self.rank_rows(batch)
        if _ANNOUNCED not in table.pool.filled:
            self._open(table, model.vocab_size)
        shares = list(self._shares(model.role, batch, rank_rows, active))
        with model.stopwatch.running():
            answers = self._executor.run_each("help", [(self._key, job, share) for share in shares])
        for share, answer in zip(shares, answers, strict=True):
            if answer:
                # Here, filled means on some rank. Only the estimate of a backlog reads that.
                table.resume(model.role, share.slots, answer.cached)
                table.cached[model.role][share.slots] = answer.cached
        return [(rows, answer) for rows, answer in zip(rank_rows, answers, strict=True) if answer]

    def gather_probs(self, batch: SpecBatch, probs: Tensor) -> None:
        drafted = batch.rows(batch.plan.depths)
        shares = [drafted[np.isin(drafted.req_indices, rows)] for rows in self.rank_rows(batch)]
        counts = [len(share.req_indices) for share in shares]
        parts = self._executor.run("gather_probs", self._key, counts)[0]
        for share, part, count in zip(shares, parts, counts, strict=True):
            probs[share.cells] = part[:count]

    def _open(self, table: SlotTable, vocab_size: int) -> None:
        layout = vocab_size, table.pool.count, *table.tokens.shape
        self._executor.run("open_mirror", self._key, self.acceptance, *layout)
        table.pool.filled[_ANNOUNCED] = np.ones(table.pool.count, bool)
        self._sent = np.zeros_like(table.lengths)  # tokens that each slot's rank has

    def _shares(
        self, role: Role, batch: SpecBatch, rank_rows: list[np.ndarray], active: np.ndarray
    ) -> Iterator[Share]:
        table, plan, sent = batch.table, batch.plan, self._sent
        retaken = np.flatnonzero(~table.pool.filled[_ANNOUNCED])
        table.pool.filled[_ANNOUNCED][retaken] = True
        columns = {name: v for name, v in vars(plan).items() if isinstance(v, np.ndarray)}
        for rows in rank_rows:
            slots = plan.slots[rows[active[rows]]]
            # No helper has read a request that has just taken its slot, or taken it again.
            new = slots[table.cached["draft"][slots] + table.cached["companion"][slots] == 0]
            sent[new] = table.lengths[new]
            yield Share(
                role,
                replace(plan, **{name: column[rows] for name, column in columns.items()}),
                retaken,
                {slot: table.requests[slot] for slot in new.tolist()},
                slots,
                [table.tokens[slot, sent[slot] : table.lengths[slot]].tolist() for slot in slots],
                table.blocks[slots, : table.block_counts[slots].max(initial=0)],
                table.cached[role][slots],
            )
            sent[slots] = table.lengths[slots]


def _place(batch: SpecBatch, whole: Tensor, rows: np.ndarray, part: np.ndarray | None) -> None:
    assert part is not None
    whole[batch.upload(rows), : part.shape[1]] = batch.upload(part)


class _Drafter(ModelDrafter):
    def __init__(self, model: ModelRunner, dealer: _Dealer) -> None:
        super().__init__(model, dealer.acceptance)
        self._dealer = dealer

    def follow(self, batch: SpecBatch) -> None:
        self._dealer.follow(self.model, batch)

    def propose(self, batch: SpecBatch, review: Review | None = None) -> Proposal:
        """Under `coupled` only the companion reads q, so `probs` is left blank."""
        proposal = Proposal.blank(batch, self.model.vocab_size)
        for rows, answer in self._dealer.run("propose", self.model, batch, batch.plan.depths > 0):
            _place(batch, batch.siblings, rows, answer.siblings)
            _place(batch, batch.drafts, rows, answer.drafts)
            _place(batch, proposal.signals, rows, answer.signals)
        if not isinstance(self._acceptance, Coupled):
            self._dealer.gather_probs(batch, proposal.probs)
        return proposal


class _Companion(Companion):
    def __init__(self, model: ModelRunner, dealer: _Dealer) -> None:
        super().__init__(model, dealer.acceptance)
        self._dealer = dealer

    def follow(self, batch: SpecBatch) -> None:
        self._dealer.follow(self.model, batch)

    def score(self, batch: SpecBatch, proposal: Proposal) -> Tensor:
        shape = *batch.drafts.shape, len(COMPANION_SIGNALS)
        signals = torch.full(shape, torch.nan, device=batch.device)
        for rows, answer in self._dealer.run("score", self.model, batch, batch.plan.depths > 0):
            _place(batch, batch.siblings, rows, answer.siblings)
            _place(batch, signals, rows, answer.signals)
        return signals
