"""Drafts with a small model, one pass per token."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.drafters.base import Proposal, Review
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.sampling.acceptance import Acceptance, argmax, lead
from sv_backend.sampling.fast_paths import fused
from sv_backend.sampling.processing import process
from sv_backend.scheduling.slots import SlotTable


class ModelDrafter:
    def __init__(self, model: ModelRunner, acceptance: Acceptance) -> None:
        self.model = model
        self._acceptance = acceptance

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self.model.backlog(table, slots)

    def follow(self, batch: SpecBatch) -> None:
        self.model.follow(batch)

    def propose(self, batch: SpecBatch, review: Review | None = None) -> Proposal:
        proposal = Proposal.blank(batch, self.model.vocab_size)
        for offset in range(batch.depth):
            if review and 0 < offset < batch.plan.depths.max():
                review(proposal, offset)
            if not (active := batch.plan.depths > offset).any():
                break
            logits = self.model.run(batch, (batch.plan.lengths + offset) * active, active)
            req_indices = np.flatnonzero(active)
            for rows, piece in LogitRows(
                batch, req_indices, np.full_like(req_indices, offset)
            ).chunks(logits):
                self._draw(piece, rows, proposal)
        return proposal

    def _draw(self, logits: Tensor, rows: LogitRows, proposal: Proposal) -> None:
        scores, broken = process(logits, rows)
        noisy = self._acceptance.perturb(scores, rows)
        tokens, rivals, probs, signals = _pick(scores, noisy, broken)
        rows.batch.drafts[rows.cells], rows.batch.siblings[rows.cells] = tokens, rivals
        proposal.probs[rows.cells] = probs
        proposal.signals[rows.cells] = signals


@fused
def _pick(scores: Tensor, noisy: Tensor, broken: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, probs = argmax(noisy), scores.softmax(1)
    top, own = probs.amax(1), probs.gather(1, tokens[:, None])[:, 0]
    # The best score is 0, so log q = score + log(top). Dropped tokens must give 0, not NaN.
    entropy = -scores.clamp(min=-1e4).mul_(probs).sum(1) - top.log()
    margin, rivals = lead(noisy, tokens)
    signals = torch.stack([top, entropy, own, margin], 1)
    return tokens, rivals, probs, signals.masked_fill_(broken[:, None], torch.nan)
