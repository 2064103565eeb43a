"""Decides, load by load, whether to draft one half of the batch while verifying the other.

Splitting hides the helpers but reads the target's weights twice, and the two streams compete.
Which wins is simply measured: each way gets a trial, and the loser another now and then.
"""

from collections import defaultdict, deque
from statistics import median
from typing import Literal

_TRIAL_STEPS = 12
_SETTLING_STEPS = 2  # after a change, while the pipeline fills or drains
_CYCLE_STEPS = 600
_FEWEST_REQUESTS = 8  # with fewer, a pass is all weight reading and two of them cannot win


class _Trials:
    def __init__(self) -> None:
        self.steps = 0
        self.winner = False
        # Each way's tokens per second, step by step, over its last two trials.
        kept = 2 * (_TRIAL_STEPS - _SETTLING_STEPS)
        self.rates = {way: deque[float](maxlen=kept) for way in (False, True)}

    @property
    def choice(self) -> bool:
        step = self.steps % _CYCLE_STEPS
        return step >= _TRIAL_STEPS if step < 2 * _TRIAL_STEPS else self.winner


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
        step = trials.steps % _CYCLE_STEPS
        if step < 2 * _TRIAL_STEPS and step % _TRIAL_STEPS >= _SETTLING_STEPS:
            trials.rates[trials.choice].append(tokens / seconds)
        if step == 2 * _TRIAL_STEPS - 1:  # by medians, which one stalled step does not move
            trials.winner = median(trials.rates[True]) > median(trials.rates[False])
        trials.steps += 1
