"""What a step costs: the curves measured at start-up, corrected by the steps since."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sv_backend.config import Role
from sv_backend.policies.cost.curves import Curve
from sv_backend.policies.cost.kalman import CostFilter
from sv_backend.scheduling.scheduler import Plan

# A step's time is a weighted sum of terms. The curves, measured with no context and no sampling,
# give the first four; the others are nominal amounts whose weights are learnt from nothing.
_MEASURED = ("target's least pass", "target's tokens", "draft", "companion")
_LEARNT = ("target's cache read", "target's attention", "helpers' cache read", "rows sampled")
_CACHE_TOKENS = 20_000  # whose keys and values take about as long to read as a model's weights
_ATTENDED_TOKENS = 200_000
_SAMPLED_ROWS = 500


@dataclass(frozen=True)
class Work:
    """A step, but for the number of draft tokens that it verifies."""

    requests: int  # that emit a token
    prefill: int = 0
    context: float = 0.0  # their mean length
    drafting: tuple[int, ...] = ()  # tokens in each pass of the draft
    scoring: int = 0  # tokens in the companion's pass
    overlapped: bool = False

    @classmethod
    def of(cls, plan: Plan) -> Self:
        lengths = plan.lengths[plan.sampling]
        context = lengths.sum() / max(len(lengths), 1)
        return cls(len(lengths), plan.prefill, context, overlapped=plan.overlapped)

    def helped(self, drafted: np.ndarray, scored: np.ndarray) -> Self:
        """With this many tokens of each request in the two helper models."""
        passes = (drafted > np.arange(drafted.max())[:, None]).sum(1)
        return replace(self, drafting=tuple(passes.tolist()), scoring=int(scored.sum()))


@dataclass(frozen=True)
class Costs:
    curves: dict[Role, Curve]  # of the models that a step may run
    buckets: tuple[int, ...] = ()  # the target pads its passes up to these sizes
    contended: Curve | None = None  # the target's, while the helpers work beside it
    weights: CostFilter = field(default_factory=lambda: CostFilter(len(_MEASURED), len(_LEARNT)))

    def shared_among(self, ranks: int) -> Self:
        """The helpers were measured on one rank, and all the ranks work at once."""
        curves = {role: Curve(c.tokens * ranks, c.seconds) for role, c in self.curves.items()}
        return replace(self, curves=curves | {"target": self.curves["target"]})

    def fill(self, work: Work, count: int) -> int:
        """How many draft tokens fit in the bucket that `count` of them need."""
        fixed = work.prefill + work.requests
        index = bisect_left(self.buckets, fixed + count)
        return self.buckets[index] - fixed if index < len(self.buckets) else count

    def step_seconds(self, work: Work, drafted: int, cap: int | None = None) -> np.ndarray:
        """The step's time with 0, 1, 2, ... of its draft tokens verified.

        Prompt tokens must be read whatever is chosen, so their time is left out; but they do
        use up the cheap part of the target's curve.
        """
        contended = self.contended if work.overlapped else None
        target = contended or self.curves["target"]
        counts = np.arange((drafted if cap is None else min(drafted, cap)) + 1)
        terms = self._target_terms(target, work, counts)
        terms[1] += target(np.array(work.requests)) - terms[0, 0] - terms[1, 0]
        own, helpers = self.weights.total(terms), self.helper_seconds(work)
        result: np.ndarray = np.maximum(helpers, own) if contended else helpers + own
        return result

    def helper_seconds(self, work: Work) -> float:
        return float(self.weights.total(self._helper_terms(work)))

    def reading_seconds(self, role: Role, tokens: np.ndarray) -> np.ndarray:
        """What catching up on this many tokens adds to a helper's pass."""
        curve, weight = self.curves[role], self.weights.values[_MEASURED.index(role)]
        result: np.ndarray = weight * (curve(tokens + 1) - curve.seconds[0])
        return result

    def observe_helpers(self, work: Work, seconds: float, catching_up: float) -> None:
        """`catching_up` is the part of the time foreseen for their backlogs."""
        if work.drafting:
            self.weights.observe(self._helper_terms(work), seconds, catching_up)

    def observe_target(self, work: Work, seconds: float, verified: int) -> None:
        terms = self._target_terms(self.curves["target"], work, np.array([verified]))
        self.weights.observe(terms[:, 0], seconds)
        self.weights.drift()

    def _target_terms(self, curve: Curve, work: Work, verified: np.ndarray) -> np.ndarray:
        least, rows = curve.seconds[0], work.requests + verified
        terms = np.zeros((len(self.weights.values), len(verified)))
        terms[0], terms[1] = least, curve(work.prefill + rows) - least
        terms[4] = least * work.requests * work.context / _CACHE_TOKENS
        terms[5] = least * rows * work.context / _ATTENDED_TOKENS
        terms[7] = least * rows / _SAMPLED_ROWS
        return terms

    def _helper_terms(self, work: Work) -> np.ndarray:
        terms = np.zeros(len(self.weights.values))
        passes: dict[Role, tuple[int, ...]] = {"draft": work.drafting, "companion": (work.scoring,)}
        for role, sizes in passes.items():
            if any(sizes) and (curve := self.curves.get(role)):
                tokens = np.array(sizes)
                terms[_MEASURED.index(role)] = curve(tokens).sum()
                read = np.minimum(tokens, work.requests).sum() * work.context
                terms[6] += curve.seconds[0] * read / _CACHE_TOKENS
                terms[7] += self.curves["target"].seconds[0] * tokens.sum() / _SAMPLED_ROWS
        return terms
