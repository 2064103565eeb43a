"""What a policy owes the step."""

from typing import Protocol

import numpy as np

from sv_backend.drafters.base import Proposal
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict


class Policy(Protocol):
    def depths(self, lengths: np.ndarray) -> np.ndarray:
        """Tokens to draft for the decoding requests, which have these lengths."""

    def select(self, round: Round, proposal: Proposal) -> np.ndarray:
        """Each request's verify length [B], at most its depth.

        Under `rejection`, feeding a position must not depend on any later drafted token.
        """

    def learn(self, round: Round, verdict: Verdict) -> None:
        """See what became of the last selection."""
