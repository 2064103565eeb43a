"""A helper that is off reads nothing. This decides for which requests it catches up."""

from collections.abc import Callable

import numpy as np

from sv_backend.config import Role
from sv_backend.policies.cost.model import Costs, Work
from sv_backend.scheduling.slots import SlotTable

_USUAL_OUTPUT = 256  # tokens that a request is expected to go on for, unless it has gone longer
_PROBING_SHARE = 0.01  # of the time


class Lag:
    def __init__(
        self,
        role: Role,
        backlog: Callable[[SlotTable, np.ndarray], np.ndarray],
        costs: Costs,
        tokens_per_step: int,
    ) -> None:
        self._role = role
        self._backlog = backlog
        self._costs = costs
        self._tokens_per_step = tokens_per_step
        self._credit = 0.0  # seconds saved for a probe

    def seconds(self, table: SlotTable, slots: np.ndarray) -> float:
        """To catch up on all of these."""
        return float(self._costs.reading_seconds(self._role, self._backlog(table, slots).sum()))

    def pays(self, table: SlotTable, slots: np.ndarray, saves: float) -> np.ndarray:
        """Where the tokens still to come repay the reading, at `saves` seconds each."""
        backlog, lengths = self._backlog(table, slots), table.lengths[slots]
        written = lengths - table.sampling["prompt_length"][slots]
        coming = np.minimum(table.limits[slots] - lengths, np.maximum(written, _USUAL_OUTPUT))
        chosen: np.ndarray = self._costs.reading_seconds(self._role, backlog) < saves * coming
        # When load falls, requests catch up a few at a time, so that no step stalls the others.
        due = backlog * (chosen & (lengths - table.cached["target"][slots] == 1))
        order = np.argsort(due, kind="stable")
        chosen[order] &= np.cumsum(due[order]) - due[order] < self._tokens_per_step
        return chosen

    def earn(self, seconds: float) -> None:
        self._credit += _PROBING_SHARE * seconds

    def probe(
        self, table: SlotTable, slots: np.ndarray, eligible: np.ndarray, trial: Work
    ) -> np.ndarray:
        """The cheapest request to try the helper on, as a mask, once time has been saved for it."""
        chosen = np.zeros_like(eligible)
        if eligible.any() and (spare := self._credit - self._costs.helper_seconds(trial)) >= 0:
            backlog = np.where(eligible, self._backlog(table, slots), np.inf)
            if self._costs.reading_seconds(self._role, backlog.min()) <= spare:
                chosen[backlog.argmin()], self._credit = True, 0.0
        return chosen
