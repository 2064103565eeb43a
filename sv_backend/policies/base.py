"""What a policy owes the step."""

from typing import NamedTuple, Protocol

import numpy as np

from sv_backend.drafters.base import Proposal
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict


class Selection(NamedTuple):
    lengths: np.ndarray  # [B] draft tokens to verify, at most each request's depth
    predicted: np.ndarray | None = None  # [B, depth] each token's chance, given those before it


class Policy(Protocol):
    def depths(self, lengths: np.ndarray) -> np.ndarray:
        """Tokens to draft for requests of these lengths."""

    def score(self, round: Round, proposal: Proposal) -> Proposal:
        """Add any signals of the policy's own. This must not wait for the device."""

    def select(self, round: Round, proposal: Proposal) -> Selection:
        """Under `rejection`, feeding a position must not depend on any later drafted token."""

    def learn(self, round: Round, verdict: Verdict) -> None:
        """See what became of the last selection."""
