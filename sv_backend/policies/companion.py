"""The companion scores a draft in one pass. It never proposes a token."""

import torch
from torch import Tensor

from sv_backend.drafters.base import Proposal
from sv_backend.round import Round
from sv_backend.runtimes.model import Model
from sv_backend.sampling.acceptance import Acceptance, lead
from sv_backend.sampling.processing import process

# With q the draft's distribution, c the companion's and x the drafted token:
# S = sum of min(q, c), A = min(1, c(x) / q(x)), c(x), and x's lead under the draft's noise.
COMPANION_SIGNALS = ("s", "a", "companion_probability", "companion_lead")


class Companion:
    def __init__(self, model: Model, acceptance: Acceptance) -> None:
        self.model = model
        self._acceptance = acceptance

    def score(self, round: Round, proposal: Proposal) -> Tensor:
        """[B, depth, len(COMPANION_SIGNALS)]; NaN where the companion failed."""
        depths = round.plan.depths
        logits = self.model.run(round, (round.plan.lengths + depths - 1) * (depths > 0), depths)
        signals = logits.new_full((*round.drafts.shape, len(COMPANION_SIGNALS)), torch.nan)
        for rows, piece in round.rows(depths).chunks(logits):
            scores, broken = process(piece, rows)
            c, q, x = scores.softmax(1), proposal.probs[rows.cells], round.drafts[rows.cells]
            cx, qx = (probs.gather(1, x[:, None])[:, 0] for probs in (c, q))
            margin = lead(self._acceptance.perturb(scores, rows), x)
            overlap = torch.minimum(q, c, out=c).sum(1)
            row = torch.stack([overlap, (cx / qx).clamp(max=1), cx, margin], 1)
            signals[rows.cells] = row.masked_fill_(broken[:, None], torch.nan)
        return signals
