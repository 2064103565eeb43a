"""Predicts acceptance from the helpers' signals, and learns from every verdict."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Signals = Mapping[str, np.ndarray]

_MEMORY = 20_000  # verdicts; older ones fade
_PRIOR_PRECISION = 2.0
_FIT_STEPS = 30


def _log_odds(p: np.ndarray) -> np.ndarray:
    p = np.clip(p, 1e-3, 1 - 1e-3)
    return np.log(p / (1 - p)) / 3


def _squash(lead: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.sign(lead) * np.log1p(np.minimum(np.abs(lead), 12))
    return result


class Feature(NamedTuple):
    signal: str
    shape: Callable[[np.ndarray], np.ndarray]  # to roughly unit scale
    alone: float  # starting weight with the draft's signals only
    together: float  # and with the companion's too


# The weights were fitted on the SmolLM2 triple: GSM8K's training questions, temperature 0.8.
FEATURES = (
    Feature("lead", np.ones_like, -0.6, -0.6),  # the intercept
    Feature("top_probability", _log_odds, 0.2, 0.2),
    Feature("entropy", np.log1p, -0.4, 0.05),
    Feature("probability", _log_odds, 0.8, -0.35),
    Feature("lead", _squash, 1.25, 0.95),
    Feature("s", _log_odds, 0.0, 0.1),
    Feature("a", np.asarray, 0.0, -0.25),
    Feature("companion_probability", _log_odds, 0.0, 1.1),
    Feature("companion_lead", _squash, 0.0, 0.95),
    Feature("companion_lead", np.sign, 0.0, -0.3),
)


class Estimator:
    """Logistic regression, updated by one Newton step per batch of verdicts."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._features = [feature for feature in FEATURES if feature.signal in names]
        complete = len(self._features) == len(FEATURES)
        self.weights = np.array([f.together if complete else f.alone for f in self._features])
        self._prior = _PRIOR_PRECISION * np.eye(len(self.weights))
        self._evidence = np.zeros_like(self._prior)

    def features(self, signals: Signals) -> np.ndarray:
        return np.stack([f.shape(signals[f.signal]) for f in self._features], -1, dtype=float)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """0 where a helper failed."""
        # einsum, not @: a second BLAS thread pool would compete with the models'.
        logit = np.einsum("...f,f", features, self.weights)
        result: np.ndarray = np.nan_to_num(0.5 + 0.5 * np.tanh(logit / 2))
        return result

    def learn(self, features: np.ndarray, accepted: np.ndarray) -> None:
        sound = np.isfinite(features).all(1)
        x, y = features[sound], accepted[sound]
        if not len(x):
            return
        p = self.predict(x)
        self._evidence *= np.exp(-len(x) / _MEMORY)
        self._evidence += _curvature(x, p)
        self.weights += np.linalg.solve(self._prior + self._evidence, np.einsum("nf,n", x, y - p))

    def fit(self, features: np.ndarray, accepted: np.ndarray) -> None:
        """As a new estimator, learn all that one record of finite features can teach."""
        start = self.weights.copy()

        def loss(weights: np.ndarray) -> float:
            logits, moved = np.einsum("nf,f", features, weights), weights - start
            misfit = (np.logaddexp(0, logits) - accepted * logits).sum()
            return float(misfit + moved @ self._prior @ moved / 2)

        for _ in range(_FIT_STEPS):
            p = self.predict(features)
            self._evidence = _curvature(features, p)
            slope = np.einsum("nf,n", features, accepted - p) - self._prior @ (self.weights - start)
            step, now = np.linalg.solve(self._prior + self._evidence, slope), loss(self.weights)
            while loss(self.weights + step) > now:  # from a poor start, a whole step overshoots
                step /= 2
            self.weights += step
            if np.abs(step).max() < 1e-3:
                break


def _curvature(x: np.ndarray, p: np.ndarray) -> np.ndarray:
    # The floor keeps a confident mistake from throwing the weights far.
    result: np.ndarray = np.einsum("nf,ng->fg", x, x * np.maximum(p * (1 - p), 0.02)[:, None])
    return result


class Predictor:
    """Signals are [B, depth, S] and begin with `names`; `greedy` is [B]."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        # The same signals mean different odds with and without noise: one for each, by `greedy`.
        self.estimators = {greedy: Estimator(names) for greedy in (False, True)}
        self.earlier = np.zeros(0), np.zeros(0, bool)  # a profile's predictions and verdicts

    def predict(self, signals: np.ndarray, greedy: np.ndarray) -> np.ndarray:
        chances = np.zeros(signals.shape[:2])
        for kind, estimator in self.estimators.items():
            if (rows := greedy == kind).any():
                chances[rows] = estimator.predict(self._features(signals[rows]))
        return chances

    def learn(
        self, signals: np.ndarray, greedy: np.ndarray, observed: np.ndarray, matched: np.ndarray
    ) -> None:
        for kind, estimator in self.estimators.items():
            if (cells := observed & (greedy == kind)[:, None]).any():
                estimator.learn(self._features(signals[cells]), matched[cells])

    def _features(self, signals: np.ndarray) -> np.ndarray:
        columns = {name: signals[..., index] for index, name in enumerate(self.names)}
        return self.estimators[False].features(columns)
