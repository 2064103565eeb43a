"""Cross-validates estimators of acceptance, with whole requests held out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import entr
from sklearn.metrics import roc_auc_score

from sv_backend.bench.summary import fixed_bins
from sv_backend.calibration import tables
from sv_backend.policies.estimator import Estimator, Signals

MIN_REQUESTS = 2
_FOLDS = 10
_GRIDS = (5, 10, 20)
_RESAMPLES = 1000
_CALIBRATION_BINS = 10


def entropy_bits(matched: np.ndarray) -> float:
    return float(entr([matched.mean(), 1 - matched.mean()]).sum() / np.log(2))


class CrossValidator:
    """A request's positions are correlated, so folds and bootstrap samples are by request."""

    def __init__(self, requests: np.ndarray, matched: np.ndarray) -> None:
        self._requests = np.unique(requests, return_inverse=True)[1]
        self._matched = matched

    def _held_out(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Out-of-fold predictions. `predict(train)` fits on that mask, and predicts all."""
        folds, predicted = self._requests % _FOLDS, np.zeros(len(self._matched))
        for fold in np.unique(folds):
            predicted[folds == fold] = predict(folds != fold)[folds == fold]
        return predicted

    def logistic(self, signals: Signals) -> np.ndarray:
        """The logistic regression that the policies use."""
        features = Estimator(tuple(signals)).features(signals)

        def predict(train: np.ndarray) -> np.ndarray:
            estimator = Estimator(tuple(signals))
            estimator.fit(features[train], self._matched[train])
            return estimator.predict(features)

        return self._held_out(predict)

    def with_companion(self, draft: Signals, companion: Signals) -> dict[str, np.ndarray]:
        s, a = companion["s"], companion["a"]

        def table(bins: Callable[[np.ndarray], list[np.ndarray]]) -> np.ndarray:
            return self._held_out(lambda train: tables.rates(bins(train), self._matched, train))

        def grid(count: int) -> np.ndarray:
            return table(lambda _: [fixed_bins(a, count), fixed_bins(s, count)])

        return {
            "s": table(lambda train: [tables.adaptive_bins(s, train, tables.resolution(train))]),
            **{f"s_a_{count}": grid(count) for count in _GRIDS},
            "s_a": table(partial(tables.adaptive_grid, s, a)),
            "all": self.logistic({**draft, **companion}),
        }

    def scores(self, predicted: np.ndarray) -> dict[str, Any]:
        matched, entropy = self._matched, entropy_bits(self._matched)
        log_loss = -np.log2(np.where(matched, predicted, 1 - predicted).clip(1e-6))
        bins = fixed_bins(predicted, _CALIBRATION_BINS)
        gain = entropy - log_loss.mean() if entropy else 0.0
        return {
            "information_gain_bits": gain,
            "uncertainty_removed": gain / entropy if entropy else 0.0,
            "interval": self._interval(log_loss),
            "auc": float(roc_auc_score(matched, predicted)) if entropy else None,
            "calibration_error": np.abs(np.bincount(bins, predicted - matched)).sum() / len(bins),
        }

    def _interval(self, log_loss: np.ndarray) -> list[float]:
        """The 95% bootstrap interval of `uncertainty_removed`."""
        totals = np.stack([np.bincount(self._requests, w) for w in (None, self._matched, log_loss)])
        requests = totals.shape[1]
        drawn = np.random.default_rng(0).integers(requests, size=(_RESAMPLES, requests))
        count, hits, bits = totals[:, drawn].sum(2)
        before = count * (entr(hits / count) + entr(1 - hits / count)) / np.log(2)
        left = np.divide(bits, before, out=np.ones_like(bits), where=before > 0)
        return list(map(float, np.quantile(1 - left, [0.025, 0.975])))
