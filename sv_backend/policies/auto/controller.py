"""Chooses, load by load, how deep to draft and which helpers to run."""

import math
from typing import NamedTuple

import numpy as np

from sv_backend.policies.auto.forecast import FAIR_COMPANION, FAIR_DRAFT, Recent, goodput
from sv_backend.policies.cost.model import Costs, Work

_MARGIN = 1.03  # by which a forecast must beat the choice in force, so that choices do not flap
_STALE_STEPS = 32


class Choice(NamedTuple):
    depth: int  # of the draft model; 0 turns it off
    rate: float  # tokens per second expected
    # Seconds saved per token emitted. 0 for a helper that is off.
    draft_saves: float = 0.0
    companion_saves: float = 0.0
    companion_might_pay: bool = False  # it would, if it were never wrong
    row_price: float = 0.0  # tokens forgone for the time of one more target row


class Controller:
    def __init__(self, costs: Costs, depth: int, max_verify_tokens: int | None) -> None:
        self.unscored, self.scored = Recent(FAIR_DRAFT), Recent(FAIR_COMPANION)
        self._costs = costs
        self._depths = range(1, depth + 1 if "draft" in costs.curves else 0)
        self._cap = max_verify_tokens
        self._choices: dict[tuple[int, int], Choice] = {}
        self._in_force = {False: 0, True: 0}  # helpers on, in steps without and with a prompt
        self.steps = 0

    def tick(self) -> None:
        """A step has passed. At first each one tells much."""
        self.steps += 1
        self.unscored.age()
        if self.steps % _STALE_STEPS == 0 or self.steps < _STALE_STEPS:
            self._choices.clear()

    def choose(self, load: Work) -> Choice:
        key = round(4 * math.log2(load.requests)), load.prefill.bit_length()
        if key not in self._choices:
            self._choices[key] = self._choose(load)
        return self._choices[key]

    def _choose(self, load: Work) -> Choice:
        acceptance = self.unscored.acceptance

        def best(chances: np.ndarray, scored: bool) -> tuple[float, int]:
            top = 0.0, 0
            for depth in self._depths:
                rate = goodput(chances, self._costs, load, depth, scored, self._cap)
                if rate <= top[0]:
                    break
                top = rate, depth
            return top

        plain, with_a_row = self._costs.step_seconds(load, 1).tolist()
        # By the number of helpers that are on.
        options = [(load.requests / plain, 0), best(self.unscored.chances(acceptance), False)]
        might_pay = False
        if "companion" in self._costs.curves:
            chances = self.scored.chances(acceptance)
            certain = (chances >= np.quantile(chances, 1 - acceptance)).astype(float)
            if might_pay := best(certain, True)[0] > _MARGIN * max(options)[0]:
                options.append(best(chances, True))

        rates, before = [rate for rate, _ in options], self._in_force[load.prefill > 0]
        # A helper is dropped as soon as it loses, and taken on only for a clear gain.
        handicaps = [_MARGIN ** max(helpers - before, 0) for helpers in range(len(rates))]
        self._in_force[load.prefill > 0] = helpers = int(np.argmax(np.divide(rates, handicaps)))
        rate, depth = options[helpers]
        saves = [1 / max(rates[:fewer]) - 1 / rate if helpers >= fewer else 0 for fewer in (1, 2)]
        return Choice(depth, rate, saves[0], saves[1], might_pay, rate * (with_a_row - plain))
