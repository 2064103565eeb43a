"""Plain speculative decoding: a fixed depth, all of it verified. Depth 0 is the target alone."""

import numpy as np

from sv_backend.drafters.base import Proposal
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.verification import Verdict
from sv_backend.scheduling.slots import SlotTable


class FixedLength:
    def __init__(self, context: PolicyContext) -> None:
        self.context = context
        self.max_len = min(context.max_lens.values())  # of the models that every draft needs

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        # A helper reads every draft token but the last. Past its limit the target goes on alone.
        return np.clip(self.max_len + 1 - table.lengths[slots], 0, self.context.depth)

    def propose(self, batch: SpecBatch) -> Proposal:
        if drafter := self.context.drafter:
            drafter.follow(batch)
        return drafter.propose(batch) if drafter and batch.depth else Proposal.blank(batch, 0)

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        drafted = np.arange(batch.depth)[:, None] < batch.plan.depths
        _, req_indices = np.nonzero(drafted)  # first positions first
        kept = req_indices[: self.context.max_verify_tokens]
        return Selection(np.bincount(kept, minlength=len(batch.plan.depths)))

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        pass
