"""Other ways to choose how much to verify, as policies, for comparison only."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np
import torch

from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.policies.cost.model import Work
from sv_backend.policies.fixed import FixedLength
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.acceptance import Coupled
from sv_backend.sampling.processing import process
from sv_backend.sampling.verification import Verdict
from sv_backend.scheduling.slots import SlotTable

_ENTROPY = DRAFT_SIGNALS.index("entropy")
_MEMORY_STEPS = 20


def _leading(flags: np.ndarray) -> np.ndarray:
    """How many of each row's cells are set before the first that is not."""
    counts: np.ndarray = np.cumprod(flags, 1).sum(1)
    return counts


class Svip(FixedLength):
    """After its first token, a draft ends where the root of its entropy passes a threshold.

    That looks at a position's distribution and not at its token, so `rejection` stays exact.
    """

    def __init__(self, context: PolicyContext, threshold: float = 1.0) -> None:
        super().__init__(context)
        self._most_entropy = threshold**2

    def propose(self, batch: SpecBatch) -> Proposal:
        assert self.context.drafter
        self.context.drafter.follow(batch)
        proposal = self.context.drafter.propose(batch, partial(self._review, batch))
        self._review(batch, proposal, batch.depth)
        return proposal

    def _review(self, batch: SpecBatch, proposal: Proposal, drafted: int) -> None:
        sure = proposal.signals[:, 1:drafted, _ENTROPY].cpu().numpy() <= self._most_entropy
        batch.shorten(np.where(sure.all(1), batch.depth, 1 + _leading(sure)))


class SmartSpec(FixedLength):
    """One length for the whole batch: the best goodput at the recent acceptance rate."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        self._costs = context.costs()
        self._seconds = cache(self._step_seconds)
        self._hits = self._trials = 0.0

    def _step_seconds(self, requests: int) -> np.ndarray:
        """At each length from 0."""
        works = [Work(requests, drafting=(requests,) * n) for n in range(self.context.depth + 1)]
        return np.array([self._costs.step_seconds(w, sum(w.drafting))[-1] for w in works])

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        # While nothing is drafted the evidence fades, and this hopeful prior starts a new trial.
        rate, seconds = (self._hits + 0.9) / (self._trials + 1), self._seconds(len(slots))
        best = np.argmax(np.cumsum(rate ** np.arange(len(seconds))) / seconds)
        depths: np.ndarray = np.minimum(super().depths(table, slots), best)
        return depths

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        kept = 1 - 1 / _MEMORY_STEPS
        self._hits = kept * self._hits + verdict.matched[verdict.observed].sum()
        self._trials = kept * self._trials + verdict.observed.sum()


class Staged(FixedLength):
    """The companion verifies first; the target gets what it accepted, and its own next token.

    Exact under `coupled` only: `rejection` would test the companion's token against the draft's q.
    """

    def propose(self, batch: SpecBatch) -> Proposal:
        assert self.context.companion
        self.context.companion.follow(batch)
        proposal, plan = super().propose(batch), batch.plan
        if not plan.depths.any():
            return proposal
        ends = (plan.lengths + plan.depths - 1) * (plan.depths > 0)
        logits = self.context.companion.model.run(batch, ends, plan.depths)
        chosen = torch.zeros_like(batch.drafts)
        for rows, piece in batch.rows(plan.depths).chunks(logits):
            chosen[rows.cells] = Coupled().choose(process(piece, rows)[0], rows, proposal.probs)

        agreed = _leading((chosen == batch.drafts).cpu().numpy())
        batch.drafts.copy_(chosen)
        batch.shorten(agreed + 1)
        for role in ("draft", "companion"):  # they have read the token that was replaced
            cached = batch.table.cached[role]
            cached[plan.slots] = np.minimum(cached[plan.slots], plan.lengths + agreed)
        return proposal


class Oracle(FixedLength):
    """Verifies just the tokens that will be accepted. `answers` holds each seed's output."""

    def __init__(self, context: PolicyContext, answers: Mapping[int, list[int]]) -> None:
        super().__init__(context)
        self._answers = answers

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        coming = np.full(batch.drafts.shape, -1)
        for row, slot in zip(coming, batch.plan.slots, strict=True):
            request = batch.table.requests[slot]
            tokens = self._answers[request.seed][len(request.output) :][: batch.depth]
            row[: len(tokens)] = tokens
        hits = _leading(coming == batch.drafts.cpu().numpy())
        return Selection(np.minimum(hits, super().select(batch, proposal).lengths))
