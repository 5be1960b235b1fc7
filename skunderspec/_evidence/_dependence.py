"""Rows that err together, such as a patient's visits, though they are too far apart to join."""

from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

from skunderspec._evidence._folds import sample_rows
from skunderspec._evidence._points import as_points
from skunderspec._evidence._units import squared_distances

_N_PROBES, _MAX_NEIGHBOURS, _MAX_ROWS = 1000, 200, 10_000
# A lower correlation with the nearest row can come from a poor model alone.
_CLEAR_CORRELATION = 0.25


def shared_error(
    X: Any,
    y: np.ndarray,
    outputs: np.ndarray,
    sites: np.ndarray,
    units: np.ndarray,
    draws: np.ndarray,
) -> float:
    """How many draws of other units at its site share a row's error, on average.

    The errors are what each site's own linear model of X and ``outputs`` leaves of ``y``,
    so that a real difference between sites is no dependence. Their correlation is summed over the
    nearest row, the second nearest and so on, while it exceeds that with more distant ones.
    """
    points = as_points(X).values
    terms = np.column_stack([points, outputs / (outputs.std(axis=0) + 1e-12)])
    correlations, shared = np.zeros((2, _MAX_NEIGHBOURS))
    for site, size in enumerate(np.bincount(sites)):
        if size < 2 * terms.shape[1]:
            continue
        rows, share = np.flatnonzero(sites == site)[:_MAX_ROWS], size / len(sites)
        errors = _errors(terms[rows], y[rows])
        probes = sample_rows(len(rows), int(share * _N_PROBES) + 1)
        distances = squared_distances(points[rows[probes]], points[rows])
        distances[units[rows[probes], None] == units[rows]] = np.inf
        count = min(len(rows) // 2, _MAX_NEIGHBOURS)
        nearest = np.argpartition(distances, count, axis=1)[:, :count]
        order = np.argsort(np.take_along_axis(distances, nearest, axis=1), axis=1)
        nearest = np.take_along_axis(nearest, order, axis=1)
        products = sum(column[probes, None] * column[nearest] for column in errors.T)
        products = share * products / (np.square(errors).sum(axis=1).mean() + 1e-12)
        products -= products[:, count // 2 :].mean(axis=1, keepdims=True)
        correlations[:count] += products.mean(axis=0)
        shared[:count] += (products * draws[rows[nearest]]).mean(axis=0)
    if correlations[0] < _CLEAR_CORRELATION:
        return 0.0
    return float(shared[np.logical_and.accumulate(correlations > 0)].sum())


def _errors(terms: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(n_rows, n_outputs). Floats in ``y`` are a numeric target, and anything else is classes."""
    if y.dtype.kind == "f" or not np.ptp(y):
        return (y - LinearRegression().fit(terms, y).predict(terms))[:, None]
    # Wild cells would keep the solver from converging.
    terms = (terms - np.median(terms, axis=0)).clip(-10, 10)
    model = LogisticRegression(tol=1e-3, max_iter=1000).fit(terms, y)
    return (y[:, None] == model.classes_) - model.predict_proba(terms)
