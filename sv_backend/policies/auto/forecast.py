"""Predicts the goodput of a way of speculating, by running the selector on recent chances."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sv_backend.policies.cost.model import Costs, Work

_CHAINS = 128  # drafts tried per forecast, at the least
_MEMORY, _ASSUMED_EVIDENCE, _MOST_EVIDENCE = 256, 4.0, 1024.0  # verdicts
_MEMORY_STEPS = 96

# What is assumed before any verdict: a fair draft, and a companion that sharpens its odds.
FAIR_DRAFT = (0.97, 0.5, 0.9, 0.75, 0.35, 0.95, 0.6, 0.8)
FAIR_COMPANION = (0.99, 0.25, 0.96, 0.85, 0.15, 0.98, 0.7, 0.94)


class Recent:
    """The latest predictions that met a verdict, each request's in the order of its text."""

    def __init__(self, assumed: Sequence[float]) -> None:
        self._predicted = deque(assumed, _MEMORY)
        self.acceptance = sum(assumed) / len(assumed)
        self._evidence = _ASSUMED_EVIDENCE

    def add(self, predicted: np.ndarray, matched: np.ndarray) -> None:
        if count := len(matched):
            self._predicted.extend(predicted.tolist())
            self._evidence = min(self._evidence, _MOST_EVIDENCE) + count
            self.acceptance += (matched.mean() - self.acceptance) * count / self._evidence

    def age(self) -> None:
        """A step has passed. After many with no verdict, a few new ones outweigh the old."""
        self._evidence *= 1 - 1 / _MEMORY_STEPS

    def chances(self, acceptance: float) -> np.ndarray:
        """The predictions, brought to this mean."""
        predicted = np.array(self._predicted).clip(1e-6, 1 - 1e-6)
        if acceptance < (mean := predicted.mean()):
            return np.asarray(predicted * acceptance / mean)
        return np.asarray(1 - (1 - predicted) * (1 - acceptance) / (1 - mean))


def goodput(
    chances: np.ndarray, costs: Costs, load: Work, depth: int, scored: bool, cap: int | None = None
) -> float:
    """Tokens per second if all of the load's requests draft `depth` tokens, which are then trimmed.

    `chances` are calibrated predictions for consecutive positions; `scored` adds the companion's
    time; `cap` is `max_verify_tokens`.
    """
    requests = load.requests
    work = replace(load, drafting=(requests,) * depth, scoring=requests * depth * scored)
    seconds = costs.step_seconds(work, requests * depth, cap)
    batches = -(-_CHAINS // requests)
    # Starts spread evenly over the record, with a batch's own far apart.
    starts = np.arange(requests * batches) * max(len(chances) // (requests * batches), 1)
    cells = starts.reshape(requests, batches).T[:, :, None] + np.arange(depth)
    survival = np.cumprod(chances[cells % len(chances)], 2).reshape(batches, -1)
    ranked = -np.sort(-survival, 1)[:, : len(seconds) - 1]
    tokens = requests + np.cumsum(np.concatenate([np.zeros((batches, 1)), ranked], 1), 1)
    verified = (tokens / seconds).argmax(1)
    return float(tokens[np.arange(batches), verified].sum() / seconds[verified].sum())
