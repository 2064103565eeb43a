"""Tracks the weights of a sum from noisy readings of its total: a Kalman filter.

A machine's speed moves all the weights at once, and fast; their ratios, which decide everything,
move slowly. So a slow spell does not pass for a fault of whichever choice was in force.
"""

import numpy as np

# Standard deviations, as shares of the weight or total concerned.
_MEASURED_DOUBT, _LEARNT_DOUBT = 0.15, 1.0
_DRIFT, _WANDER = 0.05, 0.01  # per step: of all weights together, and of each alone
_NOISE = 0.08
_OUTLIER = 0.3  # a compilation or a stall counts as an error of this much at most
_LEAST = 0.05


class CostFilter:
    def __init__(self, measured: int, learnt: int) -> None:
        """`measured` weights start at 1, then `learnt` ones at 0."""
        self.values = np.repeat([1.0, 0.0], [measured, learnt])
        self._floor = _LEAST * self.values
        self._unit = np.repeat([_LEAST, _LEARNT_DOUBT], [measured, learnt])
        doubt = np.repeat([_MEASURED_DOUBT, _LEARNT_DOUBT], [measured, learnt])
        self._covariance = np.diag(doubt**2) + np.outer(self.values, self.values) / 10

    def total(self, terms: np.ndarray) -> np.ndarray:
        result: np.ndarray = np.einsum("f,f...", self.values, terms)
        return result

    def drift(self) -> None:
        """A step has passed."""
        sizes = np.maximum(self.values, self._unit)
        settled = self._covariance.diagonal() < sizes**2  # doubt in an unused term has a bound
        self._covariance += np.diag(settled * (_WANDER * sizes) ** 2)
        self._covariance += np.outer(self.values, self.values) * _DRIFT**2

    def observe(self, terms: np.ndarray, total: float, other: float = 0.0) -> None:
        """`other` is a rough estimate of a part of the total that the terms leave out."""
        expected = self.total(terms) + other
        spread = self._covariance @ terms
        gain = spread / (terms @ spread + (_NOISE * expected) ** 2 + other**2)
        error = np.clip(total - expected, -_OUTLIER * expected, _OUTLIER * expected)
        self.values = np.maximum(self.values + gain * error, self._floor)
        self._covariance -= np.outer(gain, spread)
