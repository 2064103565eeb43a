"""One decoding step, in two halves: the helpers propose, the target verifies."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sv_backend.drafters.base import Proposal
from sv_backend.policies.base import Policy, Selection
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runner.streams import DraftStream
from sv_backend.sampling.acceptance import Acceptance
from sv_backend.sampling.verification import Verdict, verify_drafts
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable


@dataclass(frozen=True)
class Step:
    target: ModelRunner
    policy: Policy
    acceptance: Acceptance
    draft_stream: DraftStream

    @torch.inference_mode()
    def propose(self, table: SlotTable, plan: Plan) -> tuple[SpecBatch, Proposal]:
        """Draft and score. On a GPU this only queues work, on the helpers' stream."""
        with self.draft_stream.use():
            batch = SpecBatch(table, plan, self.target.runtime.device)
            return batch, self.policy.propose(batch)

    @torch.inference_mode()
    def verify(
        self, batch: SpecBatch, proposal: Proposal, meanwhile: Callable[[], None]
    ) -> tuple[Selection, Verdict]:
        """The host waits for a GPU twice at most: for the signals, and for the verdict."""
        plan = batch.plan
        self.draft_stream.make_main_wait()
        selection = self.policy.select(batch, proposal) if batch.depth else Selection(plan.depths)
        verified, siblings = selection.lengths, selection.siblings

        # One packed pass: prompt chunks, each request's newest token, the chosen drafts.
        ends, wanted = plan.ends + verified, (verified + 1) * plan.sampling
        logits = self.target.run(batch, ends, wanted, siblings)
        meanwhile()
        verdict = verify_drafts(logits, batch, verified, siblings, proposal.probs, self.acceptance)
        self.policy.learn(batch, verdict)
        batch.table.append(plan.slots, verdict.tokens, verdict.emitted)
        batch.table.roll_back(plan.slots)
        if (taken := verdict.sibling_taken).any():
            self.target.commit_sibling(
                batch.table, plan.slots[taken], (ends + verdict.sibling_rank)[taken]
            )
            self.draft_stream.wait_for_main()
        return selection, verdict
