"""Isotonic regression that minimises the worst environment's Brier score."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from skunderspec._parameters import check_parameter, integer, number
from skunderspec._saving import Saved
from skunderspec._score_columns import refuse_reversed
from skunderspec._validation import check_groups, check_labels, check_sample_weight, quote
from skunderspec.calibration._objectives import OBJECTIVE, RiskObjective
from skunderspec.calibration._scores import check_scores, distinct, interpolate
from skunderspec.calibration._solver import solve
from skunderspec.calibration._sorted_rows import SortedRows


@dataclass(frozen=True, eq=False)
class RobustIsotonicResult(Saved):
    """What :func:`robust_isotonic_regression` returns.

    Attributes
    ----------
    values : ndarray of shape (n_samples,)
        The fitted probability of each row, unsmoothed.
    objective : float
        The objective at ``values``.
    duality_gap : float
        No monotone map has an objective below ``objective - duality_gap``.
    environments : ndarray of shape (n_environments,)
        The environments' labels, sorted.
    environment_weights : ndarray of shape (n_environments,)
        The dual weights, which sum to 1. Environments with a positive weight bind.
    """

    values: np.ndarray
    objective: float
    duality_gap: float
    environments: np.ndarray
    environment_weights: np.ndarray


def robust_isotonic_regression(
    scores: ArrayLike,
    y: ArrayLike,
    *,
    groups: ArrayLike | None,
    sample_weight: ArrayLike | None = None,
    objective: str = "brier",
    tol: float = 1e-7,
    max_iter: int = 50,
) -> RobustIsotonicResult:
    """Fit the non-decreasing map of scores that is best for the worst environment.

    This is the exact solution on the given rows. To predict for new rows, use
    :class:`RobustIsotonicCalibrator`, which also guards against overfitting.

    Parameters
    ----------
    scores : array-like of shape (n_samples,)
        Any numbers that rise with the chance of the positive class. Ties share one value.
    y : array-like of shape (n_samples,)
        0 and 1, or any two labels, of which the later in sorted order is the positive one.
    groups : array-like of shape (n_samples,)
        The environment of each row.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row within its environment.
    objective : {"brier", "regret", "balanced", "pooled"}, default="brier"
        The worst environment's Brier score; the worst excess over an environment's own isotonic
        fit; the mean over environments; or the mean over rows, which is plain isotonic regression.
    tol : float, default=1e-7
        The duality gap at which to stop.
    max_iter : int, default=50
        The most rounds of the solver. A gap still open after them draws a ``ConvergenceWarning``.

    Returns
    -------
    result : RobustIsotonicResult
        The fitted values and their certificate.

    Examples
    --------
    >>> from skunderspec.calibration import robust_isotonic_regression
    >>> result = robust_isotonic_regression(
    ...     [1, 1, 1, 1, 2, 2], [0, 0, 0, 1, 1, 1], groups=["a", "a", "a", "b", "a", "b"]
    ... )
    >>> result.values.round(3)
    array([0.449, 0.449, 0.449, 0.449, 1.   , 1.   ])
    >>> print(f"{result.objective:.4f}, with a gap of {result.duality_gap:.6f}")
    0.1515, with a gap of 0.000000
    """
    check_parameter("objective", objective, OBJECTIVE)
    check_parameter("tol", tol, number(0, strict=True))
    check_parameter("max_iter", max_iter, integer(1))
    column = column_or_1d(check_scores(scores))
    weights = check_sample_weight(sample_weight, len(column))
    events = _events(check_labels(y, len(column)), column, weights > 0)
    names, codes = check_groups(groups, weights)

    masses = np.bincount(codes, weights)
    kept = slice(None) if weights.all() else weights > 0
    rows = SortedRows.sort(column[kept], events[kept], codes[kept], (weights / masses[codes])[kept])
    offsets = rows.lowest_risks() if objective == "regret" else np.zeros(len(masses))
    solution = solve(
        [rows],
        RiskObjective(objective, masses, np.bincount(codes)),
        offsets,
        tol=tol,
        max_iter=max_iter,
    )

    (steps,) = solution.steps
    if isinstance(kept, slice):
        values = np.empty_like(column)
        values[rows.order] = np.repeat(steps.values, np.diff(steps.edges))
    else:
        values = interpolate(column, *rows.knots(steps))
    return RobustIsotonicResult(
        values, solution.objective, solution.duality_gap, names, solution.environment_weights
    )


def _events(labels: np.ndarray, scores: np.ndarray, counted: np.ndarray) -> np.ndarray:
    classes = distinct(labels)
    if len(classes) == 2:
        events = labels == classes[1]
        refuse_reversed(scores[counted], events[counted], classes, "Pass y == that_class as y.")
        return events
    if classes.tolist() in ([0], [1]):
        return labels == 1
    raise ValueError(
        f"y must hold two classes, or 0 and 1; got {quote(classes)}. For more classes, use "
        "RobustIsotonicCalibrator."
    )
