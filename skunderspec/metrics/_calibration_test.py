"""Could a calibrated model have produced these outcomes?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skunderspec.metrics._predictions import Forecasts, check_predictions
from skunderspec.metrics._resampling import (
    Sample,
    batch_sizes,
    check_n_resamples,
    event_weight,
    make_rng,
    monte_carlo_pvalue,
    shapes,
    smooth_statistics,
    sort_sample,
)


class CalibrationTestResult(NamedTuple):
    """The result of :func:`calibration_test`."""

    statistic: float
    """A weighted sum of four squared z-scores; a calibrated model averages at most 2.75."""
    pvalue: float
    """Small when the model is miscalibrated; never below ``1 / (n_resamples + 1)``."""


def calibration_test(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    clusters: ArrayLike | None = None,
    n_resamples: int = 1000,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> CalibrationTestResult:
    """Test the hypothesis that the outcomes occur with the predicted probabilities.

    The statistic looks for a shift, a tilt and two bends of the reliability curve. It is compared
    with outcomes simulated from ``y_prob``, so the test needs no large sample. The rows must be
    new to the model. With three or more classes it concerns the top label.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids, for rows that are not independent. The simulated outcomes
        are then as correlated within clusters as the observed ones, and the test is approximate.
    n_resamples : int, default=1000
        The number of draws from the null distribution.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        The importance of each row, which remains one observation. The weights may depend on the
        features and on the label, and the test is then of the weighted population.
    random_state : int, RandomState or None, default=None
        Seeds the draws.

    Returns
    -------
    CalibrationTestResult
        ``statistic`` and ``pvalue``.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.metrics import calibration_test
    >>> rng = np.random.default_rng(0)
    >>> risk = rng.uniform(size=500)
    >>> y = rng.uniform(size=500) < risk
    >>> round(calibration_test(y, risk, random_state=0).pvalue, 3)
    0.894
    >>> round(calibration_test(y, risk**2, random_state=0).pvalue, 3)
    0.001
    """
    check_n_resamples(n_resamples)
    rng = make_rng(random_state)
    predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label)
    sample, _ = sort_sample(predictions, clusters)
    basis = shapes(sample.predictions.forecasts().probabilities)
    sums = [batch @ basis for batch in observed_then_null_residuals(sample, n_resamples, rng)]
    return calibration_result(np.concatenate(sums))


def observed_then_null_residuals(
    sample: Sample, n_resamples: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Batches (n_draws, n_samples) of weighted residuals: the real ones, then a perfect model's."""
    forecasts = sample.predictions.forecasts()
    outcomes, p, weights = forecasts
    yield forecasts.residuals()[None]
    # Where events weigh more, a calibrated model's sample holds fewer of them.
    factor, clusters = event_weight(forecasts), sample.clusters
    chances = p if factor == 1 else p / (p + factor * (1 - p))
    shares = weights / weights.sum() / np.where(outcomes, factor, 1)
    sampled = Forecasts(outcomes, chances, weights)
    coupling = 0 if clusters is None else _estimate_coupling(sampled, clusters)
    for size in batch_sizes(n_resamples, len(p)):
        luck = rng.random((size, len(p)))
        if clusters is not None:
            shared = rng.random((size, sample.n_units)).take(clusters, axis=1)
            np.copyto(luck, shared, where=rng.random(luck.shape) < coupling)
        events = luck < chances
        yield (events - p) * (shares if factor == 1 else shares * np.where(events, factor, 1))


def _estimate_coupling(forecasts: Forecasts, clusters: np.ndarray) -> float:
    """How often a row must share its cluster's random number to match the observed correlation.

    Flipping the signs of residuals would need no such model, but fails when events are rare.
    """
    outcomes, p, _ = forecasts
    residuals, sizes = outcomes - p, np.bincount(clusters)
    n_partners = sizes[clusters] - 1

    def pair_products(values: np.ndarray) -> float:
        return (np.bincount(clusters, values) ** 2).sum() - values @ values

    # With one random number, two rows are both events with the lower probability: the earlier's.
    n_later = np.repeat(np.cumsum(sizes), sizes) - 1 - np.arange(len(p))
    greatest = 2 * p[np.argsort(clusters, kind="stable")] @ n_later - pair_products(p)
    variance, expected_variance = n_partners @ residuals**2, n_partners @ (p * (1 - p))
    if not (variance > 0 and greatest > 0):
        return 0
    ratio = pair_products(residuals) / variance * expected_variance / greatest
    return np.sqrt(np.clip(ratio, 0, 1))


def calibration_result(sums: np.ndarray) -> CalibrationTestResult:
    statistics = smooth_statistics(sums)
    return CalibrationTestResult(statistics.item(0), monte_carlo_pvalue(statistics).item())
