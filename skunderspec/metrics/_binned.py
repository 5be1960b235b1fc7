"""The expected calibration error, over bins of the predicted probability."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, integer, one_of
from skunderspec.metrics._predictions import ROUNDING, Forecasts, check_predictions


def expected_calibration_error(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    n_bins: int = 15,
    strategy: str = "uniform",
    kind: str = "auto",
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Mean gap between predicted probability and observed frequency, over bins (ECE).

    Even a perfect model has an ECE above 0 on a finite sample, about 0.08 at 200 rows.
    :func:`environment_report` gives that noise floor beside each environment's figure.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    n_bins : int, default=15
        The number of bins.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, each holding its lower edge and the last also holding 1, or bins of
        about equal weight, which never part tied probabilities.
    kind : {"auto", "positive_class", "top_label", "class_wise"}, default="auto"
        What should be calibrated: the probability of the positive class, the confidence in the
        predicted class, or each class's probability (the mean over classes is returned).
        "auto" is the positive class given two classes or ``pos_label``, else the top label.
    labels : array-like of shape (n_classes,), default=None
        The class of each column, such as ``estimator.classes_``. By default the sorted labels
        of ``y_true``; if some are absent, integer labels are taken as column positions.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float
        From 0, the best, to 1.

    Examples
    --------
    >>> from skunderspec.metrics import expected_calibration_error
    >>> round(expected_calibration_error(["no", "no", "yes", "yes"], [0.1, 0.1, 0.7, 0.7]), 3)
    0.2
    """
    check_bins(n_bins, strategy)
    edges = bin_edges(n_bins, strategy)
    predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label, edges)
    errors = [
        np.abs(np.bincount(assign_bins(forecasts, n_bins, strategy), forecasts.residuals())).sum()
        for forecasts in predictions.of_kind(kind)
    ]
    return float(np.mean(errors))


def check_bins(n_bins: int, strategy: str) -> None:
    check_parameter("n_bins", n_bins, integer(1, 1_000_000))
    check_parameter("strategy", strategy, one_of("uniform", "quantile"))


def bin_edges(n_bins: int, strategy: str) -> np.ndarray:
    """Those that do not depend on the scores."""
    return np.arange(1, n_bins if strategy == "uniform" else 1) / n_bins


def assign_bins(forecasts: Forecasts, n_bins: int, strategy: str) -> np.ndarray:
    """Each row's bin, from 0 to ``n_bins - 1``; some bins may be empty."""
    _, p, weights = forecasts
    if strategy == "uniform":
        scale = n_bins / (1 - ROUNDING)
        bins = np.multiply(p, scale, out=np.empty(len(p), dtype=np.intp), casting="unsafe")
        return np.minimum(bins, n_bins - 1, out=bins)
    order = np.argsort(p)
    shares = np.cumsum(weights[order]) / weights.sum()
    # The nudge keeps an edge that falls exactly between two rows from moving with rounding.
    last_rows = np.searchsorted(shares, np.arange(1, n_bins) / n_bins - 1e-10)
    return np.searchsorted(p[order[last_rows]], p)
