"""The Brier score and its decomposition, log loss and AUC.

Unlike scikit-learn's, these accept a site with one class, and many sets of weights at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from skunderspec.metrics._predictions import Forecasts, Predictions, check_predictions, off_zero


class BrierDecomposition(NamedTuple):
    """The parts of a Brier score: ``brier = reliability - resolution + uncertainty``."""

    brier: float
    """The mean squared error of the probabilities."""
    reliability: float
    """What the best increasing recalibration would remove; 0 is best."""
    resolution: float
    """How far the recalibrated model beats a constant; higher is better."""
    uncertainty: float
    """The score of the best constant, which depends on the labels alone."""


def brier_decomposition(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    kind: str = "auto",
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> BrierDecomposition:
    """Split the Brier score into miscalibration, discrimination and the labels' own noise.

    Isotonic regression takes the place of bins, so the parts add up exactly and none is negative.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    kind : {"auto", "positive_class", "top_label", "class_wise"}, default="auto"
        As in :func:`expected_calibration_error`. With "class_wise", ``brier`` is the usual
        multiclass score divided by the number of classes.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    BrierDecomposition
        ``brier``, ``reliability``, ``resolution`` and ``uncertainty``.

    Examples
    --------
    >>> from skunderspec.metrics import brier_decomposition
    >>> parts = brier_decomposition([0, 0, 1, 1], [0.1, 0.1, 0.7, 0.7])
    >>> round(parts.reliability, 3), parts.resolution, parts.uncertainty
    (0.05, 0.25, 0.25)
    """
    predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label)
    predictions = predictions.take(predictions.weights > 0)
    parts = [_decompose(forecasts) for forecasts in predictions.of_kind(kind)]
    return BrierDecomposition(*np.mean(parts, axis=0).tolist())


def _decompose(forecasts: Forecasts) -> BrierDecomposition:
    outcomes, p, weights = forecasts
    _, ties = np.unique(p, return_inverse=True)
    totals = np.bincount(ties, weights)
    rates = isotonic_regression(np.bincount(ties, weights * outcomes) / totals, weights=totals).x
    raw, recalibrated, constant = (
        np.average((outcomes - forecast) ** 2, weights=weights)
        for forecast in (p, rates[ties], np.average(outcomes, weights=weights))
    )
    return BrierDecomposition(
        raw, max(raw - recalibrated, 0), max(constant - recalibrated, 0), constant
    )


def squared_errors(predictions: Predictions) -> np.ndarray:
    """Each row's Brier score: of the positive class, or summed over three or more classes."""
    codes, p, _ = predictions
    if predictions.is_binary:
        return (codes - p) ** 2
    return np.einsum("ij,ij->i", p, p) - 2 * _probability_of_label(predictions) + 1


def log_losses(predictions: Predictions) -> np.ndarray:
    return -np.log(off_zero(_probability_of_label(predictions)))


def _probability_of_label(predictions: Predictions) -> np.ndarray:
    codes, p, _ = predictions
    return np.where(codes, p, 1 - p) if predictions.is_binary else p[np.arange(len(p)), codes]


class AreaUnderCurve:
    """The AUC under any weights, from one sort: the mean over the classes that are present."""

    def __init__(self, predictions: Predictions) -> None:
        kind = "positive_class" if predictions.is_binary else "class_wise"
        self._rankings = [self._rank(forecasts) for forecasts in predictions.of_kind(kind)]

    @staticmethod
    def _rank(forecasts: Forecasts) -> tuple[np.ndarray, ...]:
        outcomes, p, _ = forecasts
        order = np.argsort(p)
        positives, negatives = order[outcomes[order]], order[~outcomes[order]]
        n_below = np.searchsorted(p[negatives], p[positives], side="left")
        n_up_to = np.searchsorted(p[negatives], p[positives], side="right")
        return positives, negatives, n_below, n_up_to

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """From weights of shape (n_sets, n_samples) to (n_sets,), NaN where one class is left."""
        with np.errstate(invalid="ignore"):
            areas = np.array([self._area(weights, *ranking) for ranking in self._rankings])
            return np.nansum(areas, axis=0) / np.isfinite(areas).sum(axis=0)

    def influences(self, weights: np.ndarray) -> np.ndarray:
        """Each row's part in the error of the AUC, from DeLong's placements."""
        present = [ranking for ranking in self._rankings if len(ranking[0]) and len(ranking[1])]
        influences = np.zeros(len(weights))
        for positives, negatives, *places in present:
            ups, downs = (weights[rows] / weights[rows].sum() for rows in (positives, negatives))
            beaten = np.r_[0, np.cumsum(downs)][np.array(places)].mean(axis=0)
            passed = sum(np.bincount(each, ups, len(downs) + 1) for each in places) / 2
            area = ups @ beaten
            influences[positives] += ups * (beaten - area)
            influences[negatives] += downs * (1 - np.cumsum(passed)[:-1] - area)
        return influences / len(present)

    @staticmethod
    def _area(weights: np.ndarray, *ranking: np.ndarray) -> np.ndarray:
        positives, negatives, n_below, n_up_to = ranking
        running = np.zeros((len(weights), len(negatives) + 1))
        np.cumsum(weights.take(negatives, axis=1), axis=1, out=running[:, 1:])
        beaten = running.take(n_below, axis=1) + running.take(n_up_to, axis=1)  # ties count half
        positive = weights.take(positives, axis=1)
        return np.vecdot(positive, beaten) / (2 * positive.sum(axis=1) * running[:, -1])


def brier(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    predictions = check_predictions(y_true, y_prob, **arguments)
    return float(np.average(squared_errors(predictions), weights=predictions.weights))


def log_loss(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    predictions = check_predictions(y_true, y_prob, **arguments)
    return float(np.average(log_losses(predictions), weights=predictions.weights))


def auc(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    predictions = check_predictions(y_true, y_prob, **arguments)
    return AreaUnderCurve(predictions)(predictions.weights[None]).item()
