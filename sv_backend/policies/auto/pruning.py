"""Expands a node only while its children are worth a row of the draft's next pass."""

from dataclasses import replace

import numpy as np

from sv_backend.policies.auto.controller import Choice
from sv_backend.policies.cost.model import Costs, Work
from sv_backend.scheduling.scheduler import Plan


class Pruner:
    """One step's. Time is priced in tokens, at the goodput that `choice` expects.

    `chances` [n, children] is a sample of what a node's children may be predicted.
    """

    def __init__(self, chances: np.ndarray, costs: Costs, plan: Plan, choice: Choice) -> None:
        self._chances, load = (chances.ravel(), len(chances)), Work.of(plan)
        step_seconds = costs.step_seconds(load, int(plan.nodes.sum()))
        self._prices = choice.rate * np.diff(step_seconds)  # of each target row

        def price(rows: int, scoring: int = 0) -> float:
            work = replace(load, drafting=(rows,), scoring=scoring)
            return choice.rate * costs.helper_seconds(work)

        # The companion's one pass reads every expanded node, and is paid for anyway.
        rows, scoring = (
            2 * load.requests,
            load.requests * choice.depth * bool(choice.companion_saves),
        )
        more = price(rows, scoring and scoring + rows - 1)
        self._row_price = (more - price(1, scoring)) / (rows - 1)
        self._pass_price = price(1) - (price(rows) - price(1)) / (rows - 1)

    def worth_expanding(self, candidates: np.ndarray, drafted: np.ndarray) -> np.ndarray:
        """A mask of the `candidates`. They and all the nodes `drafted` so far are survivals."""
        ranked = -np.sort(-drafted[drafted > 0])[: len(self._prices) - 1]
        taken = int((ranked > self._prices[: len(ranked)]).sum())
        # A new node costs a further row, or the place of the least node that has one.
        price = self._prices[taken : taken + max(np.count_nonzero(candidates), 1)].mean()
        price = min(price, ranked[taken - 1]) if taken and taken < len(ranked) else price
        # A child is verified only if it then looks worth that.
        chances, samples = self._chances
        gains = np.maximum(candidates[..., None] * chances - price, 0).sum(-1) / samples
        chosen: np.ndarray = gains > self._row_price
        return chosen & ((gains[chosen] - self._row_price).sum() > self._pass_price)
