"""Drafts with a small model, one pass per token."""

import numpy as np
import torch

from sv_backend.drafters.base import Proposal
from sv_backend.round import Round, Rows
from sv_backend.runtimes.model import Model
from sv_backend.sampling.acceptance import Acceptance, argmax, lead
from sv_backend.sampling.processing import process


class ModelDrafter:
    def __init__(self, model: Model, acceptance: Acceptance) -> None:
        self.model = model
        self._acceptance = acceptance

    def propose(self, round: Round) -> Proposal:
        proposal = Proposal.blank(round, self.model.vocab_size)
        for offset in range(round.depth):
            active = round.plan.depths > offset
            logits = self.model.run(round, (round.plan.lengths + offset) * active, active)
            owners = np.flatnonzero(active)
            for rows, piece in Rows(round, owners, np.full_like(owners, offset)).chunks(logits):
                self._draw(piece, rows, proposal)
        return proposal

    def _draw(self, logits: torch.Tensor, rows: Rows, proposal: Proposal) -> None:
        scores, broken = process(logits, rows)
        noisy = self._acceptance.perturb(scores, rows)
        tokens = argmax(noisy)
        probs = scores.softmax(1)
        top, margin = probs.amax(1), lead(noisy, tokens)
        # The best score is 0, so log q = score + log(top). Dropped tokens must give 0, not NaN.
        entropy = -scores.clamp_(min=-1e4).mul_(probs).sum(1) - top.log()
        signals = torch.stack([top, entropy, probs.gather(1, tokens[:, None])[:, 0], margin], 1)
        rows.round.drafts[rows.cells] = tokens
        proposal.probs[rows.cells] = probs
        proposal.signals[rows.cells] = signals.masked_fill_(broken[:, None], torch.nan)
