"""Decides, load by load, whether to draft one half of the batch while verifying the other.

Splitting hides the helpers but reads the target's weights twice, and the two streams compete.
Which wins is simply measured: each way gets a trial, and the loser another now and then.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

_TRIAL_STEPS = 12
_SETTLING_STEPS = 2  # after a change, while the pipeline fills or drains
_CYCLE_STEPS = 600
_FEWEST_REQUESTS = 8  # with fewer, a pass is all weight reading and two of them cannot win


@dataclass
class _Trials:
    steps: int = 0
    tokens: dict[bool, float] = field(default_factory=lambda: {False: 0.0, True: 0.0})
    seconds: dict[bool, float] = field(default_factory=lambda: {False: 0.0, True: 0.0})

    @property
    def choice(self) -> bool:
        if (step := self.steps % _CYCLE_STEPS) < 2 * _TRIAL_STEPS:
            return step >= _TRIAL_STEPS
        return self.tokens[True] * self.seconds[False] > self.tokens[False] * self.seconds[True]


class OverlapChooser:
    def __init__(self, mode: Literal["auto", "on", "off"]) -> None:
        self._mode = mode
        self._trials: dict[int, _Trials] = defaultdict(_Trials)  # by power of two of the load

    def wanted(self, requests: int) -> bool:
        if self._mode != "auto":
            return self._mode == "on" and requests > 1
        return requests >= _FEWEST_REQUESTS and self._trials[requests.bit_length()].choice

    def record(self, requests: int, tokens: int, seconds: float) -> None:
        """A step that read no prompt, taken with this many requests running."""
        trials = self._trials[requests.bit_length()]
        step, choice = trials.steps % _CYCLE_STEPS, trials.choice
        if step == 0:  # earlier cycles fade
            for totals in (trials.tokens, trials.seconds):
                totals.update({way: total / 2 for way, total in totals.items()})
        if step < 2 * _TRIAL_STEPS and step % _TRIAL_STEPS >= _SETTLING_STEPS:
            trials.tokens[choice] += tokens
            trials.seconds[choice] += seconds
        trials.steps += 1
