"""Row weights under which cues tell nothing about the label, as pure functions."""

from collections.abc import Sequence

import numpy as np

UNKNOWN = -1  # the value of a cue in a row that does not show it
# However rare its cell, a row counts for at most this many of its class's average row, and for at
# most this share of its class.
_MAX_FACTOR, _MAX_SHARE = 50, 0.25
_N_SWEEPS = 10
# A site's shares are estimated as if each class had this many more rows, of all sites.
_PRIOR_ROWS = 50


def count_cells(
    y: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray | None,
    shape: tuple[int, ...] | None = None,
) -> np.ndarray:
    """The weight of each class and known value, (n_classes, n_values)."""
    n_classes, n_values = shape or (y.max() + 1, max(values.max(), 0) + 1)
    cells = np.bincount(y * (n_values + 1) + values + 1, weights, n_classes * (n_values + 1))
    return cells.reshape(n_classes, -1)[:, 1:]


def value_shares(counts: np.ndarray) -> np.ndarray:
    """The share of each value within each class."""
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-300)


def balance_classes(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same total weight, shared equally by the classes that have any."""
    totals = np.bincount(y, weights)
    factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    return weights * factors[y]


def removal_weights(
    y: np.ndarray, cues: Sequence[np.ndarray], weights: np.ndarray, start: np.ndarray | None = None
) -> np.ndarray:
    """Weights under which each cue is independent of the label. Each class keeps its total.

    Every class gets the mean of the classes' shares of each value. Several cues take turns until
    they all fit, as in raking a survey. ``start`` holds factors to begin with.
    """
    targets = [value_shares(count_cells(y, values, weights)).mean(axis=0) for values in cues]
    limits = np.clip(_MAX_SHARE * np.bincount(y)[y], 1, _MAX_FACTOR)
    totals, factors = np.bincount(y, weights), np.ones(len(y)) if start is None else start
    factors = factors * (totals / np.bincount(y, weights * factors))[y]
    for _ in range(_N_SWEEPS):
        before = factors
        for values, target in zip(cues, targets, strict=True):
            shares = value_shares(count_cells(y, values, weights * factors))
            reachable = value_shares(target * (shares > 0))
            steps = np.column_stack([reachable / np.maximum(shares, 1e-300), np.ones(len(shares))])
            factors = np.minimum(factors * steps[y, values], limits)
            factors *= (totals / np.bincount(y, weights * factors))[y]
        if np.abs(factors - before).max() < 1e-3:
            break
    return weights * factors


def within_sites(
    y: np.ndarray, values: np.ndarray, sites: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Factors that make a cue independent of the label within each site.

    Otherwise a model that can tell the sites apart would go on using the cue where it is strong.
    These are overlap weights: a site where it hardly fails has little to teach, and weighs little.
    """
    pooled = value_shares(count_cells(y, values, weights))
    n_classes, n_values = pooled.shape
    shape = (sites.max() + 1) * n_classes, n_values
    counts = count_cells(sites * n_classes + y, values, weights / weights.mean(), shape)
    counts = counts.reshape(-1, n_classes, n_values) + _PRIOR_ROWS * pooled + 1e-9
    shares = counts / counts.sum(axis=2, keepdims=True)
    # A value that a class never has cannot be balanced, and does not count against the others.
    common = (pooled > 0).sum(axis=0) / np.maximum(((pooled > 0) / shares).sum(axis=1), 1e-300)
    factors = common[sites, values] / shares[sites, y, values]
    return np.where(
        values == UNKNOWN, np.average(factors, weights=weights * (values != UNKNOWN)), factors
    )


def shrink(weights: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Scale the weights to the original total, times the share of the effective rows that is left.

    Unequal weights carry less information, and a regularised model should shrink as it would on
    that many rows.
    """
    kept = min(_effective_size(weights) / _effective_size(original), 1)
    return weights * (kept * original.sum() / weights.sum())


def subsample(
    y: np.ndarray, wanted: np.ndarray, original: np.ndarray, lots: np.ndarray
) -> np.ndarray:
    """The balance of the ``wanted`` weights, by leaving rows out: which, the ``lots`` decide.

    This works for a model that fits every row that it is given, whatever the row's weight.
    """
    factors, chances = wanted / original, np.empty(len(y))
    for label in np.unique(y):
        # The very rarest cell does not set the scale, or hardly a row would be left.
        top = np.quantile(factors[y == label], 0.98, method="higher")
        chances[y == label] = np.minimum(factors[y == label] / top, 1)
    kept = draw_rows(y, chances, lots) * wanted / chances
    kept *= (np.bincount(y, wanted) / np.bincount(y, kept))[y]
    return kept * (original[kept > 0].sum() / kept.sum())


def draw_rows(y: np.ndarray, chances: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """A mask that keeps each row with its chance, and just that share of each class and chance."""
    keep = np.zeros(len(y), dtype=bool)
    for label in np.unique(y):
        rows = np.flatnonzero(y == label)
        rows = rows[np.lexsort((lots[rows], chances[rows].round(9)))]
        # A row is kept each time that the running total of chances passes a whole number.
        keep[rows] = np.diff(np.ceil(np.cumsum(chances[rows]) - 1e-9), prepend=0) > 0
    return keep


def _effective_size(weights: np.ndarray) -> float:
    relative = weights / weights.max()
    return relative.sum() ** 2 / (relative @ relative)
