"""What a drafter owes the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.scheduling.slots import SlotTable

DRAFT_SIGNALS = ("top_probability", "entropy", "probability", "lead")


@dataclass(frozen=True)
class Proposal:
    """Describes `batch.drafts`. Cells past a request's depth are arbitrary."""

    probs: Tensor  # [B, depth, V] exactly the distribution that each token was drawn from
    signals: Tensor  # [B, depth, len(DRAFT_SIGNALS)], then any of the policy's; NaN on failure

    @classmethod
    def blank(cls, batch: SpecBatch, vocab_size: int) -> "Proposal":
        shape, device = batch.drafts.shape, batch.device
        return cls(
            torch.empty(*shape, vocab_size, device=device),
            torch.full((*shape, len(DRAFT_SIGNALS)), torch.nan, device=device),
        )


# Sees the proposal and how many tokens deep it is so far, and may call `batch.shorten`.
Review = Callable[[Proposal, int], None]


class Drafter(Protocol):
    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        """Known tokens that it must read before it can draft for each request."""

    def follow(self, batch: SpecBatch) -> None:
        """Read the prompt chunks that `plan.follow` names."""

    def propose(self, batch: SpecBatch, review: Review | None = None) -> Proposal:
        """Write `plan.depths` tokens per request into `batch.drafts`, or shorten the round.

        If it drafts token by token, it calls `review` between them.
        """
