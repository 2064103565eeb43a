"""The companion scores a draft in one pass. Its own picks become the siblings."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.drafters.base import Proposal
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.acceptance import Acceptance, lead
from sv_backend.sampling.fast_paths import fused
from sv_backend.sampling.processing import process
from sv_backend.scheduling.slots import SlotTable

# With q the draft's distribution, c the companion's and x the drafted token:
# S = sum of min(q, c), A = min(1, c(x) / q(x)), c(x), and x's lead under the draft's noise.
COMPANION_SIGNALS = ("s", "a", "companion_probability", "companion_lead")


class Companion:
    def __init__(self, model: ModelRunner, acceptance: Acceptance) -> None:
        self.model = model
        self._acceptance = acceptance

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self.model.backlog(table, slots)

    def follow(self, batch: SpecBatch) -> None:
        self.model.follow(batch)

    def score(self, batch: SpecBatch, proposal: Proposal) -> Tensor:
        """[B, depth, len(COMPANION_SIGNALS)]; NaN where the companion failed or did not run."""
        depths = batch.plan.depths
        logits = self.model.run(batch, (batch.plan.lengths + depths - 1) * (depths > 0), depths)
        signals = logits.new_full((*batch.drafts.shape, len(COMPANION_SIGNALS)), torch.nan)
        for rows, piece in batch.rows(depths).chunks(logits):
            scores, broken = process(piece, rows)
            noisy = self._acceptance.perturb(scores, rows)
            draft = proposal.probs[rows.cells], batch.drafts[rows.cells]
            signals[rows.cells], batch.siblings[rows.cells] = _compare(
                scores, noisy, *draft, broken
            )
        return signals


@fused
def _compare(
    scores: Tensor, noisy: Tensor, q: Tensor, x: Tensor, broken: Tensor
) -> tuple[Tensor, Tensor]:
    c = scores.softmax(1)
    cx, qx = c.gather(1, x[:, None])[:, 0], q.gather(1, x[:, None])[:, 0]
    margin, rivals = lead(noisy, x)
    signals = [torch.minimum(q, c).sum(1), (cx / qx).clamp(max=1), cx, margin]
    return torch.stack(signals, 1).masked_fill_(broken[:, None], torch.nan), rivals
