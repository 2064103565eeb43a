"""Plain speculative decoding: a fixed depth, all of it verified. Depth 0 is the target alone."""

import numpy as np

from sv_backend.drafters.base import Proposal
from sv_backend.policies.base import Selection
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict


class FixedLength:
    def __init__(self, depth: int, helper_max_len: int, max_verify_tokens: int | None) -> None:
        self._depth = depth
        self._helper_max_len = helper_max_len
        self._max_verify_tokens = max_verify_tokens

    def depths(self, lengths: np.ndarray) -> np.ndarray:
        # A helper reads every draft token but the last. Past its limit the target goes on alone.
        return np.clip(self._helper_max_len + 1 - lengths, 0, self._depth)

    def score(self, round: Round, proposal: Proposal) -> Proposal:
        return proposal

    def select(self, round: Round, proposal: Proposal) -> Selection:
        drafted = np.arange(round.depth)[:, None] < round.plan.depths
        _, owners = np.nonzero(drafted)  # first positions first
        kept = owners[: self._max_verify_tokens]
        return Selection(np.bincount(kept, minlength=len(round.plan.depths)))

    def learn(self, round: Round, verdict: Verdict) -> None:
        pass
