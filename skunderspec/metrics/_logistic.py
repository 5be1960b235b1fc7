"""The calibration slope and intercept: logistic regressions of the outcome on the log odds."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.exceptions import UndefinedMetricWarning

from skunderspec._warn import warn
from skunderspec.metrics._predictions import Forecasts, check_predictions, logits

_MAX_ITERATIONS = 1000
# Newton's method stops after a step this small, in log odds; the error is about its square.
_TOLERANCE, _RESAMPLE_TOLERANCE = 1e-6, 0.03
_CERTAIN = 1.2e-15  # this close to 0 or 1, a probability is one of them but for rounding


def calibration_slope(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The slope of a logistic regression of the outcome on the predicted log odds.

    It is 1 for a calibrated model, and below 1 for one that is too confident. With three or more
    classes the outcome is whether the top label is right. A probability of exactly 0 or 1 has no
    log odds, so such rows are left out, with a warning.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float
        NaN, with a warning, if the probabilities of the two outcomes do not overlap.

    Examples
    --------
    >>> from skunderspec.metrics import calibration_slope
    >>> round(calibration_slope([0, 0, 0, 1, 0, 1, 1, 1], [0.1] * 4 + [0.9] * 4), 3)
    0.5
    """
    forecasts = check_predictions(y_true, y_prob, sample_weight, labels, pos_label).forecasts()
    warn_of_certain(forecasts)
    return _finite_or_nan(
        LogisticFit(forecasts, free_slope=True).estimate,
        "The calibration slope is undefined, because the outcome or the probability is constant, "
        "or the probabilities separate the outcomes. It needs more rows.",
    )


def calibration_intercept(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The shift of the log odds that makes the expected number of events the observed one.

    This is calibration-in-the-large: the slope is held at 1. It is 0 for a calibrated model, and
    above 0 for one that predicts too few events. With three or more classes the event is that
    the top label is right.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float
        NaN, with a warning, if every row has the same outcome, or ``y_prob`` holds labels.

    Examples
    --------
    >>> from skunderspec.metrics import calibration_intercept
    >>> round(calibration_intercept([0, 1, 1, 1], [0.5, 0.5, 0.5, 0.5]), 3)  # log(3)
    1.099
    """
    forecasts = check_predictions(y_true, y_prob, sample_weight, labels, pos_label).forecasts()
    return _finite_or_nan(
        LogisticFit(forecasts, free_slope=False).estimate,
        "The calibration intercept is undefined, because every row has the same outcome, or y_prob "
        "holds predicted labels.",
    )


def bounded_intercept(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    """To rank by. With one outcome, the least shift that leaves half a row of the other."""
    forecasts = check_predictions(y_true, y_prob, **arguments).forecasts()
    fit = LogisticFit(forecasts, free_slope=False)
    if not np.isinf(fit.estimate):
        return fit.estimate
    half = 0.5 / (np.count_nonzero(forecasts.weights) + 1)
    if fit.estimate < 0:
        return min(fit.intercept_at(half), 0.0)
    return max(fit.intercept_at(1 - half), 0.0)


def is_certain(probabilities: np.ndarray) -> np.ndarray:
    return (probabilities < _CERTAIN) | (probabilities > 1 - _CERTAIN)


def warn_of_certain(forecasts: Forecasts) -> None:
    outcomes, p, weights = forecasts
    certain = is_certain(p) & (weights > 0)
    n_certain, n_rows = np.count_nonzero(certain), np.count_nonzero(weights)
    n_wrong = n_certain and np.count_nonzero(certain & (outcomes != (p > 0.5)))
    # A few that are right would not move the slope anyway.
    if n_wrong or n_certain > n_rows / 20:
        warn(
            f"The probability is 0 or 1 in {n_certain:,} of {n_rows:,} rows, and wrong in "
            f"{n_wrong:,} of those. The calibration slope leaves them out, and each wrong one "
            "weighs heavily in a log loss. Pass the output of predict_proba, not of predict. A "
            "calibrator, or a forest of more trees, gives no such values."
        )


def _finite_or_nan(estimate: float, message: str) -> float:
    if np.isfinite(estimate):
        return estimate
    warn(message, UndefinedMetricWarning)
    return np.nan


class LogisticFit:
    """The slope, or the intercept at slope 1, under the rows' own weights and under others.

    Where the likelihood has no maximum the result is its limit, an infinity, or else NaN.
    """

    def __init__(self, forecasts: Forecasts, *, free_slope: bool) -> None:
        self._outcomes, self._free_slope = forecasts.outcomes, free_slope
        # Clipped log odds of ±36 would decide the slope. On the intercept they pull as any row.
        certain = is_certain(forecasts.probabilities)
        # Hard labels have no log odds at all.
        is_left_out = (
            certain.any() if free_slope else certain.all() and np.ptp(forecasts.probabilities) > 0.5
        )
        self._usable = ~certain if is_left_out else None
        self._logits = logits(forecasts.probabilities)
        if self._usable is not None:
            self._logits[certain] = 0
        ones = np.ones_like(self._logits)
        if free_slope:
            scale = self._logits.std() or 1.0
            self._design = np.stack([ones, (self._logits - self._logits.mean()) / scale])
        else:
            scale, self._design = 1.0, ones[None]
        self._unit = 1 / scale
        self._products = (self._design[:, None] * self._design).reshape(-1, len(ones))
        self._corners = self._design[:, [self._logits.argmin(), self._logits.argmax()]]
        self._by_outcome = [self._sorted_rows(outcome) for outcome in (False, True)]

        self._weights = self._without_certain(forecasts.weights)
        weights = self._weights[None]
        self._start = np.zeros(len(self._design))
        (self.estimate,) = self._limits(weights).tolist()
        if self.estimate == 0:
            (self._start,) = self._newton(weights, _TOLERANCE)
            self.estimate = float(self._start[-1] * self._unit)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """From weights of shape (n_sets, n_samples) to estimates of shape (n_sets,)."""
        weights = self._without_certain(weights)
        estimates = self._limits(weights)
        solvable = estimates == 0
        if solvable.any():
            weights = weights if solvable.all() else weights[solvable]
            estimates[solvable] = self._newton(weights, _RESAMPLE_TOLERANCE)[:, -1] * self._unit
        return estimates

    def influences(self) -> np.ndarray:
        """Each row's part in the error of the estimate, which must be finite."""
        fitted, leverages = self._linearise()
        return leverages * (self._outcomes - fitted)

    def model_variance(self) -> float:
        """The variance of the estimate if the rows are independent and follow the fitted curve."""
        fitted, leverages = self._linearise()
        return leverages**2 @ (fitted * (1 - fitted))

    def intercept_at(self, rate: float) -> float:
        """What the intercept would be if this share of the rows were events."""
        if not self._weights.any():
            return np.nan
        if not 0 < rate < 1:
            return logit(rate)
        return brentq(
            lambda shift: np.average(expit(self._logits + shift), weights=self._weights) - rate,
            logit(rate) - self._logits.max() - 1,
            logit(rate) - self._logits.min() + 1,
        )

    def _linearise(self) -> tuple[np.ndarray, np.ndarray]:
        """The fitted probabilities, and how far each row's residual moves the estimate."""
        (fitted,) = self._probabilities(self._start[None])
        hessian = self._design * (self._weights * fitted * (1 - fitted)) @ self._design.T
        return fitted, np.linalg.pinv(hessian)[-1] @ self._design * self._weights * self._unit

    def _without_certain(self, weights: np.ndarray) -> np.ndarray:
        return weights if self._usable is None else weights * self._usable

    def _sorted_rows(self, outcome: bool) -> np.ndarray:
        rows = np.flatnonzero(self._outcomes == outcome)
        return rows[np.argsort(self._logits[rows])]

    def _limits(self, weights: np.ndarray) -> np.ndarray:
        """0 where a finite estimate exists."""
        present = weights > 0
        (low_no, high_no), (low_yes, high_yes) = (
            self._span(present, rows) for rows in self._by_outcome
        )
        if self._free_slope:
            up, down = high_no <= low_yes, high_yes <= low_no
        else:
            up, down = np.isinf(low_no), np.isinf(low_yes)
        return np.select([up & down, up, down], [np.nan, np.inf, -np.inf], 0.0)

    def _span(self, present: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The least and greatest log odds of those ``rows`` that are present, or (inf, -inf)."""
        empty = np.full((2, len(present)), [[np.inf], [-np.inf]])
        if not len(rows):
            return empty
        present = present.take(rows, axis=1)
        ends = rows[[present.argmax(axis=1), -1 - present[:, ::-1].argmax(axis=1)]]
        return np.where(present.any(axis=1), self._logits[ends], empty)

    def _newton(self, weights: np.ndarray, tolerance: float) -> np.ndarray:
        n_terms = len(self._design)
        solutions = np.tile(self._start, (len(weights), 1))
        targets = weights @ (self._design * self._outcomes).T
        ridges = 1e-14 * targets[:, :1, None] * np.eye(n_terms)
        active, current = np.arange(len(weights)), self._start[None]
        for _ in range(_MAX_ITERATIONS):
            fitted = self._probabilities(current)
            expected = weights * fitted
            gradients = targets[active] - expected @ self._design.T
            expected *= np.subtract(1, fitted, out=fitted)
            hessians = (expected @ self._products.T).reshape(-1, n_terms, n_terms)
            steps = np.linalg.solve(hessians + ridges[active], gradients[..., None])[..., 0]
            # Shortening a step that moves some log odds by c > 1 to log(1 + c) always descends.
            changes = np.abs(steps @ self._corners).max(axis=1)
            damping = np.where(changes > 1, np.log1p(changes) / np.maximum(changes, 1), 1)
            solutions[active] += steps * damping[:, None]
            moving = changes > tolerance
            if not moving.any():
                break
            if not moving.all():
                active, weights = active[moving], weights[moving]
            current = solutions[active]
        return solutions

    def _probabilities(self, coefficients: np.ndarray) -> np.ndarray:
        # In place, and not scipy's expit, which is several times slower than NumPy's exp.
        odds = -coefficients @ self._design if self._free_slope else -coefficients - self._logits
        with np.errstate(over="ignore"):
            np.exp(odds, out=odds)
        odds += 1
        return np.reciprocal(odds, out=odds)
