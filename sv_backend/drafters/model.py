"""Drafts with a small model, one pass per level of the tree."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sv_backend.drafters.base import Helper, Proposal, best_tokens, margins
from sv_backend.drafters.signals import device_chances
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.sampling.fast_paths import fused
from sv_backend.sampling.processing import process

# Called with a level before it is expanded. It may lower `tree.counts` from that level on.
Review = Callable[[int], None]


class ModelDrafter(Helper):
    def propose(
        self,
        batch: SpecBatch,
        proposal: Proposal,
        weights: np.ndarray | None = None,
        review: Review | None = None,
    ) -> None:
        """Makes the expansions that `tree.counts` asks for, and describes them in `proposal`.

        `weights` [B, features] are the estimator's, by which a tree's nodes are ranked. With them,
        `tree.survival` is kept up to date.
        """
        tree, layout = batch.tree, batch.layout
        on_device = None if weights is None else batch.upload(weights.astype(np.float32))
        for level in range(layout.depth):
            if level and tree.counts[:, level].any():
                if on_device is not None:
                    children = layout.children(proposal.signals)[:, layout.expansions(level - 1)]
                    tree.grow(level - 1, device_chances(children, on_device))
                if review:
                    review(level)
            if not (active := tree.counts[:, level] > 0).any():
                break
            at = tree.expansions(slice(level, level + 1), active)
            ends, roots = batch.plan.lengths * active, active & (level == 0)
            logits = self.runner.forward(batch, ends, roots, tree.helper_inputs(*at))
            for rows, piece in batch.helper_rows(*at).chunks(logits):
                self._expand(piece, rows, proposal)

    def _expand(self, logits: Tensor, rows: LogitRows, proposal: Proposal) -> None:
        """A row's children are its best tokens by noisy score, so the first is a draw from q."""
        layout = rows.batch.layout
        scores, broken = process(logits, rows)
        noisy = self.acceptance.perturb(scores, rows)
        best = best_tokens(noisy, max(layout.width, 2))
        tokens, (probs, summary) = best[:, : layout.width], _summarise(scores, broken)
        own = torch.stack([probs.gather(1, tokens), margins(noisy, tokens, best)], 2)
        signals = torch.cat([summary[:, None].expand(-1, layout.width, -1), own], 2)
        children = *rows.index, slice(layout.width)
        layout.children(rows.batch.tree.tokens)[children] = tokens
        layout.children(proposal.signals)[children] = signals
        if proposal.probs is not None:
            proposal.probs[rows.index] = probs


@fused
def _summarise(scores: Tensor, broken: Tensor) -> tuple[Tensor, Tensor]:
    """The distribution, and its top probability and entropy [R, 2]."""
    probs = scores.softmax(1)
    top = probs.amax(1)
    # The best score is 0, so log q = score + log(top). Dropped tokens must give 0, not NaN.
    entropy = -scores.clamp(min=-1e4).mul_(probs).sum(1) - top.log()
    return probs, torch.stack([top, entropy], 1).masked_fill_(broken[:, None], torch.nan)
