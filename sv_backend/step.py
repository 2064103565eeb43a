"""One decoding step."""

from dataclasses import dataclass

import torch

from sv_backend.drafters.base import Drafter, Proposal
from sv_backend.policies.base import Policy, Selection
from sv_backend.round import Round
from sv_backend.runtimes.model import Model
from sv_backend.sampling.acceptance import Acceptance
from sv_backend.sampling.verdict import Verdict, judge
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable


@dataclass(frozen=True)
class Step:
    target: Model
    drafter: Drafter | None
    policy: Policy
    acceptance: Acceptance

    @torch.inference_mode()
    def run(self, table: SlotTable, plan: Plan) -> tuple[Selection, Verdict]:
        round = Round(table, plan, self.target.runtime.device)
        try:
            if self.drafter and round.depth:
                proposal = self.drafter.propose(round)
                selection = self.policy.select(round, proposal)
            else:
                proposal, selection = Proposal.blank(round, 0), Selection(plan.depths)
            verified = selection.lengths

            # One packed pass: prompt chunks, each request's newest token, the chosen drafts.
            logits = self.target.run(round, plan.ends + verified, (verified + 1) * plan.sampling)
            verdict = judge(logits, round, verified, proposal.probs, self.acceptance)
            if round.depth:
                self.policy.learn(round, verdict)
            table.append(plan.slots, verdict.tokens, verdict.emitted)
            return selection, verdict
        finally:
            table.roll_back(plan.slots)
