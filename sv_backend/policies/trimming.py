"""Speculative Verification: verify only the draft tokens that are worth the target's time.

With a companion this is the policy `sv`; without one, `confidence`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.drafters.companion import COMPANION_SIGNALS
from sv_backend.policies import selector
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.policies.cost.model import Work
from sv_backend.policies.fixed import FixedLength
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.verification import Verdict


class Trimming(FixedLength):
    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        self.costs = context.costs()
        self.predictor = context.predictor(
            DRAFT_SIGNALS + (COMPANION_SIGNALS if context.companion else ())
        )

    def propose(self, batch: SpecBatch) -> Proposal:
        if self.context.companion:
            self.context.companion.follow(batch)
        return self.score(batch, super().propose(batch))

    def score(self, batch: SpecBatch, proposal: Proposal) -> Proposal:
        """Add the companion's signals."""
        if not (self.context.companion and batch.plan.depths.any()):
            return proposal
        signals = torch.cat([proposal.signals, self.context.companion.score(batch, proposal)], 2)
        return Proposal(proposal.probs, signals)

    def predict(self, batch: SpecBatch, proposal: Proposal) -> np.ndarray:
        self._signals = proposal.signals.cpu().numpy()
        return self.predictor.predict(self._signals, batch.greedy)

    def work(self, batch: SpecBatch, proposal: Proposal) -> Work:
        depths = batch.plan.depths
        return Work.of(batch.plan).helped(depths, depths * bool(self.context.companion))

    def terms(
        self, batch: SpecBatch, proposal: Proposal, offered: int
    ) -> tuple[int, np.ndarray, Callable[[int], int]]:
        """What the selector must know of the step's costs."""
        work = self.work(batch, proposal)
        seconds = self.costs.step_seconds(work, offered, self.context.max_verify_tokens)
        return work.requests, seconds, partial(self.costs.fill, work)

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        depths, acceptance = batch.plan.depths, self.predict(batch, proposal)
        terms = self.terms(batch, proposal, depths.sum())
        return Selection(selector.select(acceptance, depths, *terms), acceptance)

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        if batch.depth:
            self.predictor.learn(self._signals, batch.greedy, verdict.observed, verdict.matched)
