"""A sibling is a second guess at a drafted position, verified in the same pass as the draft.

If the target picks it, the request emits one token more. Siblings compete with the draft's own
tokens for the target's rows, so they appear only while those are cheap.
"""

from collections.abc import Callable

import numpy as np

from sv_backend.policies.base import Selection
from sv_backend.policies.selector import admit
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.verification import Verdict

_KEPT = 0.995  # of the record, per verdict


class Siblings:
    def __init__(self) -> None:
        self._hits, self._trials = 4.5, 10.0  # where the draft's token was wrong

    def allowed(self, batch: SpecBatch, drafted: np.ndarray) -> np.ndarray:
        """[B, depth] for the requests in the mask `drafted`."""
        table, plan = batch.table, batch.plan
        # Penalties and constraints read the tokens before a row, which they take from the draft.
        params = table.sampling[plan.slots]
        simple = ~params["constrained"] & ~params["penalised"]
        # Siblings are stored after the draft, in what is left of the request's last block.
        spare = table.block_counts[plan.slots] * table.pool.block_size - plan.lengths - plan.depths
        counts = np.minimum(plan.depths, spare) * (drafted & simple)
        result: np.ndarray = np.arange(batch.depth) < counts[:, None]
        return result

    def select(
        self,
        acceptance: np.ndarray,
        depths: np.ndarray,
        allowed: np.ndarray,
        requests: int,
        step_seconds: np.ndarray,
        fill: Callable[[int], int],
    ) -> Selection:
        """Like `selector.select`. A sibling is worth less than its parent, so ranks after it."""
        survival = np.cumprod(acceptance, 1)
        reach = np.concatenate([np.ones((len(depths), 1)), survival[:, :-1]], 1)
        values = np.stack([survival, (reach - survival) * self._hits / self._trials])
        offered = np.stack([np.arange(acceptance.shape[1]) < depths[:, None], allowed])
        drafts, siblings = admit(values, offered, requests, step_seconds, fill)
        return Selection(drafts.sum(1), acceptance, siblings if siblings.any() else None)

    def learn(self, verdict: Verdict, drafted: np.ndarray) -> None:
        """From every miss of the requests in the mask, so that a low rate can recover."""
        missed = verdict.observed & ~verdict.matched & drafted[:, None]
        kept = _KEPT ** (trials := int(missed.sum()))
        self._hits = kept * self._hits + verdict.sibling_matched[missed].sum()
        self._trials = kept * self._trials + trials
