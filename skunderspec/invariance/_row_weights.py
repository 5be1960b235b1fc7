"""What the rows stand for: their weight in the loss, and the independent draws behind each.

Rows have a column "weight" for the first and "repeats" for the second. A row of weight 50 is
still one draw, and each of a patient's 40 visits is a fortieth of one.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import chi2

from skunderspec._evidence import find_units, sample_rows
from skunderspec._nn.batching import Rows
from skunderspec._nn.module_inputs import ModuleInputs

# With fewer rows, even an environment's event rate is uncertain by more than 10 points.
MIN_ROWS = 100
# Beyond a few columns rows seldom repeat, and looking would cost more than it saves.
_MERGE_FEATURES, _MERGE_ROWS = 16, 2**21


def columns_of(rows: Rows, *names: str) -> list[np.ndarray]:
    return [rows.columns[name][rows.index] for name in names]


def with_weights(rows: Rows, weights: np.ndarray, repeats: np.ndarray | float) -> Rows:
    """The rows in use with new values, less those whose weight is now 0."""
    columns = {name: np.zeros(rows.X.shape[0]) for name in ("weight", "repeats")}
    columns["weight"][rows.index], columns["repeats"][rows.index] = weights, repeats
    return replace(rows, index=rows.index[weights > 0], columns={**rows.columns, **columns})


def count_draws(rows: Rows) -> Rows:
    """Share one draw among the rows of each cluster."""
    clusters, weights = columns_of(rows, "cluster", "weight")
    return with_weights(rows, weights, weights / np.bincount(clusters, weights)[clusters])


def cluster_near_copies(rows: Rows) -> Rows:
    """Unless X is a mapping or a Dataset, or too long to search."""
    if isinstance(rows.X, ModuleInputs) or rows.X.shape[0] > 2**20:
        return rows
    clusters, y, sites = (rows.columns[name] for name in ("cluster", "y", "environment"))
    units = find_units(rows.X, clusters, y=y, sites=sites)
    return count_draws(replace(rows, columns={**rows.columns, "cluster": units}))


def refuse_counts(rows: Rows) -> None:
    """A few rows with large whole weights may be a table of counts, or may not."""
    codes, weights = columns_of(rows, "environment", "weight")
    is_short = codes.any() and len(rows) < MIN_ROWS * (codes.max() + 1)
    if is_short and weights.mean() >= 10 and np.ptp(weights) and not (weights % 1).any():
        raise ValueError(
            f"sample_weight holds whole numbers that sum to {weights.sum():,.0f}, on only "
            f"{len(rows):,} rows. A weight is no evidence, and so few rows cannot show a shortcut. "
            "If the weights are counts, repeat the rows: take np.repeat(np.arange(len(y)), counts) "
            "of X, y and groups. Otherwise divide the weights by their mean."
        )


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
    codes, y, weights, repeats = columns_of(rows, "environment", "y", "weight", "repeats")
    kinds = _kinds([codes, y, *rows.X[rows.index].T])
    totals = np.bincount(kinds, weights)
    repeats = 1 / np.bincount(kinds, np.square(weights / totals[kinds]) / repeats)
    is_new = np.diff(np.maximum.accumulate(kinds), prepend=-1) > 0
    first = replace(rows, index=rows.index[is_new])
    return with_weights(first, totals, repeats)


def prevalence_differs(rows: Rows) -> bool:
    """Pearson's test of the classes by environment. A numeric target has no prevalence."""
    if rows.columns["y"].dtype.kind == "f":
        return False
    observed, expected = _class_tables(rows)
    observed, expected = (table[:, expected.any(axis=0)] for table in (observed, expected))
    statistic = effective_rows(rows) * (np.square(observed - expected) / expected).sum()
    degrees = (observed.shape[0] - 1) * (observed.shape[1] - 1)
    return bool(degrees and chi2.sf(statistic, degrees) < 0.001)


def balance_environments(rows: Rows) -> Rows:
    """Reweight each environment's classes to their frequencies over all environments."""
    codes, y, weights, repeats = columns_of(rows, "environment", "y", "weight", "repeats")
    observed, expected = _class_tables(rows)
    # Without a limit, a few rows would decide an environment.
    factors = np.minimum(expected[codes, y] / observed[codes, y], 10)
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
    kinds = _kinds(X[rows.index[sample_rows(len(rows), 2000)]].T)
    return bool(kinds.max() + 1 < len(kinds))


def _kinds(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Equal rows get equal numbers, from 0 in the order of their first appearance."""
    kinds = np.zeros(1, dtype=np.int64)
    for column in columns:
        codes, values = pd.factorize(column.astype(np.float64))
        kinds = pd.factorize(kinds * len(values) + codes)[0]
    return kinds
