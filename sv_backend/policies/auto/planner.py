"""Applies the controller's choice to each request: the draft model, a lookup, or neither."""

from dataclasses import replace

import numpy as np

from sv_backend.drafters import ngram
from sv_backend.drafters.base import DRAFT_SIGNALS
from sv_backend.policies.auto.catch_up import Lag
from sv_backend.policies.auto.controller import Choice, Controller
from sv_backend.policies.base import PolicyContext
from sv_backend.policies.cost.model import Costs, Work
from sv_backend.policies.estimator import Predictor
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.scheduling.slots import SlotTable

_PROBE_DEPTH = 2
_LOOKUP_PROBE_STEPS = 256, 32
_SURE = 0.95  # no lookup is worth seeking for a higher bar


class Planner:
    """Its other methods speak of the requests that `depths` was last asked about."""

    def __init__(self, context: PolicyContext, costs: Costs) -> None:
        self.controller = Controller(costs, context.depth, context.max_verify_tokens)
        self.by_lookup = Predictor(DRAFT_SIGNALS)
        # For the steps to come, and for this one, whose rows a prompt may make dear.
        self.steady = self.now = Choice(0, 0)
        self._context, self._costs = context, costs
        self._lags = {
            role: Lag(role, helper.backlog, costs, context.max_prefill_tokens)
            for role in costs.curves
            if (helper := {"draft": context.drafter, "companion": context.companion}.get(role))
        }
        self._looking = np.zeros(0, np.int64)  # slots

    def depths(self, table: SlotTable, slots: np.ndarray, within_reach: np.ndarray) -> np.ndarray:
        """`within_reach` is the depth that the draft's context limit allows."""
        lengths, room = table.lengths[slots], np.minimum(table.room(slots), self._context.depth)
        unread = lengths - table.cached["target"][slots]
        decoding, load = unread == 1, Work(len(slots), 0, lengths.sum() / len(slots))
        self.steady = self.now = self.controller.choose(load)
        if 0 < (requests := np.count_nonzero(decoding)) < len(slots):
            prefill = min(int(unread[~decoding].sum()), self._context.max_prefill_tokens)
            self.now = self.controller.choose(replace(load, requests=requests, prefill=prefill))

        depths = self._model_depths(table, slots, decoding, np.minimum(within_reach, room))
        lookups = np.minimum(self._lookup_depths(table, slots, decoding, depths > 0), room)
        self._looking = slots[lookups > 0]
        return np.where(lookups > 0, lookups, depths)

    def _model_depths(
        self, table: SlotTable, slots: np.ndarray, decoding: np.ndarray, allowed: np.ndarray
    ) -> np.ndarray:
        if not (lag := self._lags.get("draft")):
            return 0 * allowed
        if not self.steady.depth:
            trial = Work(1, drafting=(1,) * _PROBE_DEPTH)
            probed = lag.probe(table, slots, decoding & (allowed > 0), trial)
            return np.minimum(_PROBE_DEPTH * probed, allowed)
        depths = np.where(decoding, self.now.depth, self.steady.depth)
        if self._context.may_stop_early:
            depths[depths > 0] = self._context.depth
        return np.minimum(depths * lag.pays(table, slots, self.steady.draft_saves), allowed)

    def _lookup_depths(
        self, table: SlotTable, slots: np.ndarray, decoding: np.ndarray, modelled: np.ndarray
    ) -> np.ndarray:
        # The chance that a lookup must beat: well above its row's price. That is an estimate, and a
        # token gained by a few requests does not shorten a batch that waits for its slowest.
        bars = np.full(len(slots), bar := max(self.now.row_price, 0) ** 0.5)
        if sharing := np.count_nonzero(modelled):
            # The more requests share the model's passes, the less one lookup saves.
            fair = self.controller.unscored.acceptance ** (1 / sharing)
            bars[modelled] = max(bar, fair) if self.steady.depth else 1  # a probe
        # Now and then even poor lookups are tried: a first token gets its verdict for free.
        # In place of the model that costs a step's gain, so it is rarer there.
        trying = (self.controller.steps + 1) % np.where(modelled, *_LOOKUP_PROBE_STEPS) == 0
        matched = np.zeros_like(slots)
        if (asked := decoding & ((bars < _SURE) | trying)).any():
            matched[asked], _ = ngram.search(table, slots[asked])
        if not matched.any():
            return matched
        greedy = table.sampling["greedy"][slots]
        chances = self.by_lookup.predict(ngram.signals(matched)[:, None], greedy)[:, 0]
        return np.where(chances > bars, self._context.depth, trying) * (matched > 0)

    def helpers(self, batch: SpecBatch) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the requests that the model drafts for, and that the companion scores."""
        table, slots, lag = batch.table, batch.plan.slots, self._lags.get("companion")
        modelled = (batch.plan.depths > 0) & ~np.isin(slots, self._looking)
        if lag:
            read = batch.plan.lengths + batch.plan.depths - 1
            eligible = modelled & (read <= self._context.max_lens["companion"])
            if self.now.companion_saves:
                return modelled, eligible & lag.pays(table, slots, self.steady.companion_saves)
            if self.now.companion_might_pay:
                return modelled, lag.probe(table, slots, eligible, Work(1, scoring=batch.depth))
        return modelled, np.zeros_like(modelled)

    def catching_up(self, batch: SpecBatch, modelled: np.ndarray, scored: np.ndarray) -> float:
        """Seconds that the helpers' backlogs will take."""
        masks = {"draft": modelled, "companion": scored}
        return sum(
            lag.seconds(batch.table, batch.plan.slots[masks[role]])
            for role, lag in self._lags.items()
            if masks[role].any()
        )

    def earn(self, seconds: float) -> None:
        for lag in self._lags.values():
            lag.earn(seconds)
