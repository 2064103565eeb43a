"""What a drafter owes the step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sv_backend.round import Round

DRAFT_SIGNALS = ("top_probability", "entropy", "probability", "lead")


@dataclass(frozen=True)
class Proposal:
    """Describes `round.drafts`. Cells past a request's depth are arbitrary."""

    probs: Tensor  # [B, depth, V] exactly the distribution that each token was drawn from
    signals: Tensor  # [B, depth, len(DRAFT_SIGNALS)], then any of the policy's; NaN on failure

    @classmethod
    def blank(cls, round: Round, vocab_size: int) -> "Proposal":
        shape, device = round.drafts.shape, round.device
        return cls(
            torch.empty(*shape, vocab_size, device=device),
            torch.full((*shape, len(DRAFT_SIGNALS)), torch.nan, device=device),
        )


class Drafter(Protocol):
    def propose(self, round: Round) -> Proposal:
        """Write `plan.depths` tokens per request into `round.drafts`."""
