"""Speculative Verification: verify only the draft tokens that are worth the target's time.

With a companion this is the policy `sv`; without one, `confidence`.
"""

from functools import partial

import numpy as np
import torch

from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.policies import selector
from sv_backend.policies.base import Selection
from sv_backend.policies.companion import COMPANION_SIGNALS, Companion
from sv_backend.policies.costs import Costs
from sv_backend.policies.estimator import Estimator
from sv_backend.policies.fixed import FixedLength
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict


class Trimming(FixedLength):
    def __init__(
        self,
        depth: int,
        helper_max_len: int,
        max_verify_tokens: int | None,
        costs: Costs,
        companion: Companion | None,
    ) -> None:
        super().__init__(depth, helper_max_len, max_verify_tokens)
        self._costs = costs
        self._companion = companion
        self._names = DRAFT_SIGNALS + (COMPANION_SIGNALS if companion else ())
        # The same signals mean different odds with and without noise: one for each, by `greedy`.
        self.estimators = {greedy: Estimator(self._names) for greedy in (False, True)}

    def score(self, round: Round, proposal: Proposal) -> Proposal:
        if not self._companion:
            return proposal
        signals = torch.cat([proposal.signals, self._companion.score(round, proposal)], 2)
        return Proposal(proposal.probs, signals)

    def predict(self, round: Round, proposal: Proposal) -> np.ndarray:
        plan, signals = round.plan, proposal.signals
        columns = dict(zip(self._names, np.moveaxis(signals.cpu().numpy(), 2, 0), strict=True))
        self._features = self.estimators[False].features(columns)
        self._greedy = round.table.sampling["greedy"][plan.slots, None]
        sampled, greedy = (self.estimators[g].predict(self._features) for g in (False, True))
        return np.where(self._greedy, greedy, sampled)

    def select(self, round: Round, proposal: Proposal) -> Selection:
        plan, acceptance = round.plan, self.predict(round, proposal)
        seconds = self._costs.step_seconds(plan, self._max_verify_tokens)
        requests, fill = int(plan.sampling.sum()), partial(self._costs.fill, plan)
        return Selection(
            selector.select(acceptance, plan.depths, requests, seconds, fill), acceptance
        )

    def learn(self, round: Round, verdict: Verdict) -> None:
        for greedy, estimator in self.estimators.items():
            cells = verdict.observed & (self._greedy == greedy)
            estimator.learn(self._features[cells], verdict.matched[cells])
