"""The paper's estimator: a table of acceptance rates over (S, A), or over S alone."""

import numpy as np

_PRIOR = 8  # pseudo-counts that shrink a bin's rate towards that of its parent bin


def adaptive_bins(values: np.ndarray, train: np.ndarray, count: int) -> np.ndarray:
    """Quantile bins: each holds an equal share of the `train` values, ties aside."""
    if not train.any():
        return np.zeros(len(values), int)
    edges = np.quantile(values[train], np.arange(1, count) / count)
    return np.searchsorted(edges, values, side="right")


def adaptive_grid(s: np.ndarray, a: np.ndarray, train: np.ndarray) -> list[np.ndarray]:
    """Quantile strips of A, each split into quantile bins of S."""
    count = resolution(train)
    strips, cuts = adaptive_bins(a, train, 2 * count), np.zeros(len(s), int)
    for strip in np.unique(strips):
        inside = strips == strip
        cuts[inside] = adaptive_bins(s[inside], train[inside], resolution(train[inside]))
    return [strips, cuts]


def resolution(train: np.ndarray) -> int:
    """Bins along one signal: they grow with the cube root of the training set."""
    return max(round(float(train.sum()) ** (1 / 3) / 1.5), 1)


def rates(bins: list[np.ndarray], matched: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The acceptance rate of each position's bin. Each level of `bins` splits the one before."""
    predicted = np.full(len(matched), (matched[train].sum() + 0.5) / (train.sum() + 1))
    bin_ids = np.zeros(len(matched), int)
    for finer in bins:
        bin_ids = bin_ids * (finer.max() + 1) + finer
        hits, counts = (
            np.bincount(bin_ids, weights)[bin_ids] for weights in (matched & train, train)
        )
        predicted = (hits + _PRIOR * predicted) / (counts + _PRIOR)
    return predicted
