"""Plain speculative decoding: a fixed depth, all of it verified. Depth 0 is the target alone."""

import numpy as np

from sv_backend.drafters.base import Proposal
from sv_backend.policies.base import Kit, Selection
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict
from sv_backend.scheduling.slots import SlotTable


class FixedLength:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.max_len = min(kit.max_lens.values())  # of the models that every draft needs

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        # A helper reads every draft token but the last. Past its limit the target goes on alone.
        return np.clip(self.max_len + 1 - table.lengths[slots], 0, self.kit.depth)

    def propose(self, round: Round) -> Proposal:
        if drafter := self.kit.drafter:
            drafter.follow(round)
        return drafter.propose(round) if drafter and round.depth else Proposal.blank(round, 0)

    def select(self, round: Round, proposal: Proposal) -> Selection:
        drafted = np.arange(round.depth)[:, None] < round.plan.depths
        _, owners = np.nonzero(drafted)  # first positions first
        kept = owners[: self.kit.max_verify_tokens]
        return Selection(np.bincount(kept, minlength=len(round.plan.depths)))

    def learn(self, round: Round, verdict: Verdict) -> None:
        pass
