"""What the rows stand for: their weight in the loss, and the independent draws behind each.

Rows have a column "weight" for the first and "repeats" for the second. A row of weight 50 is
still one draw, so the sampling noise follows the effective number of rows, not the total weight.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import chi2

from skunderspec._nn.batching import Rows

# Beyond a few columns rows seldom repeat, and looking would cost more than it saves.
_MERGE_FEATURES = 16
_MERGE_ROWS = 2**21
_ROWS_TO_GLANCE_AT = 2000
# Balancing counts a row at most this many times, or a few rows would decide an environment.
_MAX_BALANCING_FACTOR = 10.0
_PREVALENCE_LEVEL = 0.001


def columns_of(rows: Rows, *names: str) -> list[np.ndarray]:
    return [rows.columns[name][rows.index] for name in names]


def with_weights(rows: Rows, weights: np.ndarray, repeats: np.ndarray | float) -> Rows:
    """The rows in use with new values, less those whose weight is now 0."""
    columns = {name: np.zeros(rows.X.shape[0]) for name in ("weight", "repeats")}
    columns["weight"][rows.index], columns["repeats"][rows.index] = weights, repeats
    return replace(rows, index=rows.index[weights > 0], columns={**rows.columns, **columns})


def count_draws(rows: Rows) -> Rows:
    """Rescale weights whose mean is below 1, and add "repeats".

    Only in a table of counts is a weight a number of draws. There each row of X comes with
    several labels or environments, and with none of them twice.
    """
    [weights] = columns_of(rows, "weight")
    weights = weights / min(1.0, weights.mean())
    is_table = False
    if np.ptp(weights) and _may_repeat(rows):
        n_patterns = _kinds(rows.X[rows.index].T).max() + 1
        is_table = 2 * n_patterns <= len(rows) == _labelled_kinds(rows).max() + 1
    return with_weights(rows, weights, weights if is_table else 1.0)


def effective_rows(rows: Rows) -> float:
    """Kish's effective sample size."""
    weights, repeats = columns_of(rows, "weight", "repeats")
    return float(1 / (np.square(weights / weights.sum()) / repeats).sum())


def merge_repeated_rows(rows: Rows) -> Rows:
    """Replace equal rows by one with their total weight, which leaves the full-batch loss as it is.

    A table of a few categorical columns shrinks by orders of magnitude.
    """
    if not _may_repeat(rows):
        return rows
    kinds, (weights, repeats) = _labelled_kinds(rows), columns_of(rows, "weight", "repeats")
    totals = np.bincount(kinds, weights)
    repeats = 1 / np.bincount(kinds, np.square(weights / totals[kinds]) / repeats)
    is_new = np.diff(np.maximum.accumulate(kinds), prepend=-1) > 0
    first = replace(rows, index=rows.index[is_new])
    return with_weights(first, totals, repeats)


def split_in_half(rows: Rows, rng: np.random.Generator, strata: list[str]) -> tuple[Rows, Rows]:
    """Halve the draws in each stratum. An odd one goes to the first half."""
    weights, repeats, *keys = columns_of(rows, "weight", "repeats", *strata)
    if (repeats > 1).any():
        second = rng.binomial(np.ceil(repeats).astype(np.int64) - 1, 0.5) / np.ceil(repeats)
    else:
        order = rng.permutation(len(rows))
        turns = pd.Series(order).groupby([key[order] for key in keys], sort=False).cumcount()
        second = np.zeros(len(rows))
        second[order] = turns % 2
    first_half, second_half = (
        with_weights(rows, weights * share, repeats * share) for share in (1 - second, second)
    )
    return first_half, second_half


def prevalence_differs(rows: Rows) -> bool:
    """Pearson's test of the classes by environment."""
    observed, expected = _class_tables(rows)
    observed, expected = (table[:, expected.any(axis=0)] for table in (observed, expected))
    statistic = effective_rows(rows) * (np.square(observed - expected) / expected).sum()
    degrees = (observed.shape[0] - 1) * (observed.shape[1] - 1)
    return bool(degrees and chi2.sf(statistic, degrees) < _PREVALENCE_LEVEL)


def balance_classes(rows: Rows) -> Rows:
    """Reweight each environment's classes to their frequencies over all environments."""
    codes, y, weights, repeats = columns_of(rows, "environment", "y", "weight", "repeats")
    observed, expected = _class_tables(rows)
    factors = np.minimum(expected[codes, y] / observed[codes, y], _MAX_BALANCING_FACTOR)
    return with_weights(rows, weights * factors, repeats)


def _class_tables(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Shares of the weight by environment and class: as they are, and if they were independent."""
    codes, y, weights = columns_of(rows, "environment", "y", "weight")
    observed = np.zeros((codes.max() + 1, y.max() + 1))
    np.add.at(observed, (codes, y), weights / weights.sum())
    return observed, np.outer(observed.sum(axis=1), observed.sum(axis=0))


def _may_repeat(rows: Rows) -> bool:
    X = rows.X
    if not (isinstance(X, np.ndarray) and X.ndim == 2):
        return False
    if X.shape[1] > _MERGE_FEATURES or len(rows) > _MERGE_ROWS:
        return False
    kinds = _kinds(X[rows.index[:: -(-len(rows) // _ROWS_TO_GLANCE_AT)]].T)
    return bool(kinds.max() + 1 < len(kinds))


def _labelled_kinds(rows: Rows) -> np.ndarray:
    return _kinds([*columns_of(rows, "environment", "y"), *rows.X[rows.index].T])


def _kinds(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Equal rows get equal numbers, from 0 in the order of their first appearance."""
    kinds = np.zeros(1, dtype=np.int64)
    for column in columns:
        codes, values = pd.factorize(column.astype(np.float64))
        kinds = pd.factorize(kinds * len(values) + codes)[0]
    return kinds
