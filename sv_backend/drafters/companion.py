"""The companion scores a draft in one pass over its inner nodes, and so all their children."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.drafters.base import Helper, Proposal, best_tokens, margins
from sv_backend.drafters.signals import COMPANION_SIGNALS, DRAFT_SIGNALS
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.sampling.fast_paths import fused
from sv_backend.sampling.processing import process

_PROBABILITY = DRAFT_SIGNALS.index("probability")


class Companion(Helper):
    def score(self, batch: SpecBatch, proposal: Proposal, requests: np.ndarray) -> Tensor:
        """[B, N, len(COMPANION_SIGNALS)] for the mask `requests`, which the model drafted for.

        In a tree, it also adds its own pick to each expansion that lacks it.
        """
        tree, layout = batch.tree, batch.layout
        at = tree.expansions(slice(0, layout.depth), requests)
        logits = self.runner.forward(
            batch, batch.plan.lengths * requests, requests, tree.helper_inputs(*at)
        )
        signals = logits.new_full((*tree.tokens.shape, len(COMPANION_SIGNALS)), torch.nan)
        for rows, piece in batch.helper_rows(*at).chunks(logits):
            layout.children(signals)[rows.index] = self._score(piece, rows, proposal)
        return signals

    def _score(self, logits: Tensor, rows: LogitRows, proposal: Proposal) -> Tensor:
        assert proposal.probs is not None
        batch, q = rows.batch, proposal.probs[rows.index]
        scores, broken = process(logits, rows)
        noisy = self.acceptance.perturb(scores, rows)
        best = best_tokens(noisy, 2)
        if batch.layout.width > 1:
            _add_pick(best[:, :1], q, rows, proposal)
        tokens = batch.layout.children(batch.tree.tokens)[rows.index]
        c, s = _overlap(scores, q, broken)
        cx = c.gather(1, tokens)
        # Where both are 0, as for a child beyond top-k, A is 0.
        a = (cx / q.gather(1, tokens)).nan_to_num_(0, 1).clamp_(max=1)
        return torch.stack([s.expand_as(cx), a, cx, margins(noisy, tokens, best)], 2)


def _add_pick(pick: Tensor, q: Tensor, rows: LogitRows, proposal: Proposal) -> None:
    """As each expansion's last child. The draft's margin for it is not known, so it borrows that of
    the child before, which is an upper bound."""
    batch, last = rows.batch, (*rows.index, -1)
    tokens, signals = (batch.layout.children(t) for t in (batch.tree.tokens, proposal.signals))
    own = signals[(*rows.index, -2)]
    own[:, _PROBABILITY] = q.gather(1, pick)[:, 0]
    widths = batch.tree.widths[rows.req_indices, None]
    drafted = batch.upload(np.arange(batch.layout.fanout) < widths)
    unwanted = ((tokens[rows.index] == pick) & drafted).any(1, keepdim=True) | ~drafted[:, 1:2]
    tokens[last], signals[last] = pick[:, 0], own.masked_fill_(unwanted, torch.nan)


@fused
def _overlap(scores: Tensor, q: Tensor, broken: Tensor) -> tuple[Tensor, Tensor]:
    """The companion's distribution, and S [R, 1]."""
    c = scores.softmax(1)
    return c, torch.minimum(q, c).sum(1, keepdim=True).masked_fill_(broken[:, None], torch.nan)
