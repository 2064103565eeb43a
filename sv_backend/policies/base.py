"""What a policy is made from, and what it owes the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sv_backend.config import Role
from sv_backend.drafters.base import Drafter, Proposal
from sv_backend.drafters.companion import Companion
from sv_backend.drafters.ngram import NgramDrafter
from sv_backend.policies.cost.model import Costs
from sv_backend.policies.estimator import Predictor
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.verification import Verdict
from sv_backend.scheduling.slots import SlotTable


@dataclass(frozen=True)
class PolicyContext:
    drafter: Drafter | None
    lookup: NgramDrafter
    companion: Companion | None
    costs: Callable[[], Costs]  # measured if need be
    predictor: Callable[[tuple[str, ...]], Predictor]  # a new one, over these signals
    depth: int  # 0 with no drafter
    max_lens: dict[Role, int]  # each loaded model's context limit
    max_verify_tokens: int | None
    max_prefill_tokens: int
    vocab_size: int
    # Whether a draft's tokens may decide where it ends. That would bias `rejection`, and on a GPU
    # the host would wait for each token.
    may_stop_early: bool
    use_siblings: bool  # whether siblings can be verified: under `coupled`, by a runtime that masks


class Selection(NamedTuple):
    lengths: np.ndarray  # [B] draft tokens to verify, at most each request's depth
    predicted: np.ndarray | None = None  # [B, depth] each token's chance, given those before it
    siblings: np.ndarray | None = None  # [B, depth] those of `batch.siblings` to verify too


class Policy(Protocol):
    """Under overlap, one half's `depths` and `propose` come between the other's `select` and
    `learn`. A proposal may be dropped unverified."""

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        """Tokens to draft for these requests. One that is reading its prompt drafts none, but with
        a depth above 0 its helpers read along."""

    def propose(self, batch: SpecBatch) -> Proposal:
        """Run the helpers. This must not wait for a GPU."""

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        """Under `rejection`, feeding a position must not depend on any later drafted token.

        Not called when the round's depth is 0.
        """

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        """See what became of the round."""
