"""What follows from acting on every row whose risk reaches a threshold."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from skunderspec._parameters import BOOLEAN, NONE, Rule, check_parameter, number
from skunderspec._tensors import from_tensor
from skunderspec._warn import warn
from skunderspec.metrics._predictions import (
    ROUNDING,
    Forecasts,
    check_predictions,
    refuse_assumed_event,
)

# At 1 a false positive would cost infinitely much.
THRESHOLD = Rule(
    "a probability from 0 to below 1", lambda value: number(0, 1).accepts(value) and value < 1
)
_MAX_THRESHOLDS = 100_000


def net_benefit(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    threshold: float | ArrayLike,
    prevalence: float | None = None,
    standardized: bool = False,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> float | np.ndarray:
    """True positives per row, less the cost of the false positives, at a threshold of risk.

    A row is treated if its probability is at least the threshold t. To choose t is to say that a
    false positive costs t / (1 - t) of what a true positive gains, so the net benefit is
    ``(TP - FP * t / (1 - t)) / n``. A model is worth using where it beats both treating nobody,
    which gives 0, and treating everybody, which is what ``y_prob`` of all ones gives.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class. With three or more classes and
        no ``pos_label``, to treat is to act on the top label, and an event is that it is right.
    threshold : float or array-like of shape (n_thresholds,)
        From 0 to below 1.
    prevalence : float, default=None
        The share of events where the model will be used, if these rows were sampled by outcome.
        The probabilities are taken as they are.
    standardized : bool, default=False
        Whether to divide by the prevalence, so that a perfect model has 1.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float or ndarray of shape (n_thresholds,)
        Higher is better. NaN, with a warning, if ``standardized`` finds no events or
        ``prevalence`` finds one class.

    Examples
    --------
    >>> from skunderspec.metrics import net_benefit
    >>> y, risk = [0, 0, 0, 1, 1], [0.1, 0.1, 0.3, 0.4, 0.8]
    >>> net_benefit(y, risk, threshold=[0.2, 0.5]).round(2)
    array([0.35, 0.2 ])
    >>> net_benefit(y, [1] * 5, threshold=[0.2, 0.5]).round(2)  # treat everybody
    array([ 0.25, -0.2 ])
    """
    thresholds = check_thresholds(threshold, "threshold")
    check_parameter("prevalence", prevalence, NONE | number(0, 1, strict=True))
    check_parameter("standardized", standardized, BOOLEAN)
    predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label, thresholds)
    refuse_assumed_event(y_true, y_prob, labels, pos_label)
    outcomes, _, weights = forecasts = predictions.forecasts()
    shares = np.array([weights @ outcomes, weights @ ~outcomes]) / weights.sum()
    treated = treated_weights(forecasts, thresholds) / weights.sum()
    if (prevalence is not None and not shares.all()) or (standardized and not shares[0]):
        warn(
            "This net benefit is undefined, because every row has the same outcome. Leave out "
            "prevalence and standardized, or pass rows of both.",
            UndefinedMetricWarning,
        )
        treated, shares = treated * np.nan, shares * np.nan
    if prevalence is not None:
        treated *= (np.array([prevalence, 1 - prevalence]) / shares)[:, None]
    benefits = treated[0] - treated[1] * odds(thresholds)
    if standardized:
        benefits /= prevalence or shares[0]
    return benefits if np.ndim(threshold) else benefits.item()


def check_thresholds(thresholds: float | ArrayLike, name: str) -> np.ndarray:
    values = np.atleast_1d(from_tensor(thresholds))
    if values.ndim > 1 or not 0 < values.size <= _MAX_THRESHOLDS:
        raise ValueError(
            f"{name} must be one number or a list of 1 to {_MAX_THRESHOLDS:,}; got the shape "
            f"{values.shape}."
        )
    for value in values.tolist():
        check_parameter(name, value, THRESHOLD)
    return values.astype(float)


def odds(threshold: Any) -> Any:
    return threshold / (1 - threshold)


def is_treated(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    return probabilities >= threshold * (1 - ROUNDING)


def treated_weights(forecasts: Forecasts, thresholds: np.ndarray) -> np.ndarray:
    """The weight of the true and of the false positives, in the shape (2, n_thresholds)."""
    outcomes, p, weights = forecasts
    distinct, positions = np.unique(thresholds, return_inverse=True)
    n_reached = np.searchsorted(distinct * (1 - ROUNDING), p, side="right")
    totals = [np.bincount(n_reached, weights * y, len(distinct) + 1) for y in (outcomes, ~outcomes)]
    return np.cumsum(np.fliplr(totals), axis=1)[:, -2 - positions]
