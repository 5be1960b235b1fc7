"""One table of how a model behaves in each environment, with its uncertainty."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._calibration_test import calibration_result, observed_then_null_residuals
from skunderspec.metrics._environments import split_by_code
from skunderspec.metrics._few_events import mend_intervals
from skunderspec.metrics._invariance_test import compare_environments
from skunderspec.metrics._resampling import (
    batch_sizes,
    check_n_resamples,
    draw_counts,
    make_rng,
    shapes,
)
from skunderspec.metrics._site import ReportSettings, Site, read_sample, total_gap

_FEW_UNITS, _FEW_EVENTS = 20, 5


def environment_report(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    threshold: float | None = None,
    clusters: ArrayLike | None = None,
    n_resamples: int = 1000,
    confidence_level: float = 0.95,
    n_bins: int = 15,
    strategy: str = "uniform",
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> pd.DataFrame:
    """Tabulate calibration and discrimination per environment, with intervals and tests.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class, on rows new to the model.
    groups : array-like of shape (n_samples,)
        Each row's environment.
    threshold : float, default=None
        Adds the measures of treating the rows whose probability is at least this.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids. The rows of one cluster are resampled together.
    n_resamples : int, default=1000
        The number of bootstrap resamples, and of draws for each test. With 0 the table holds
        the counts and estimates alone.
    confidence_level : float, default=0.95
        The coverage of the intervals.
    n_bins : int, default=15
        The number of bins of the ECE.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, or of equal weight within each environment.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        In the estimates an integer weight counts as that many copies of the row. In the counts,
        intervals and tests a row remains one observation; see :func:`calibration_test`.
    random_state : int, RandomState or None, default=None
        Seeds the resampling.

    Returns
    -------
    DataFrame
        One row per environment, with NaN for what its rows cannot determine, and these columns:

        ``n_samples``, ``n_events``
            The rows of positive weight, and those of the positive class.
        ``observed_expected``, ``slope``, ``intercept``
            Events over their predicted number, :func:`calibration_slope` and
            :func:`calibration_intercept`. A calibrated model has 1, 1 and 0.
        ``brier``, ``log_loss``, ``auc``, ``accuracy``, ``ece``
            The usual scores.
        ``sensitivity``, ``specificity``, ``ppv``, ``npv``, ``net_benefit``
            With a ``threshold``: the share of events that are treated, and of non-events that
            are not; the share of events among the treated (the positive predictive value), and
            of non-events among the rest; and :func:`net_benefit`.
        ``ece_noise_floor``
            The mean ECE of a perfectly calibrated model that makes these predictions.
        ``calibration_pvalue``, ``invariance_pvalue``
            Of :func:`calibration_test`, and of :func:`invariance_test` for this environment
            against the rest. Neither is corrected for multiple testing.
        ``observed_expected_low``, ``observed_expected_high``, ``slope_low``, ...
            The interval of each estimate. It comes from the bootstrap, or from the distribution
            of a count where fewer than ten rows are of one kind.

        With three or more classes an event is a correct top label, the Brier score is summed over
        the classes, and the AUC is the mean of each class present against the rest.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.metrics import environment_report
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=1000), np.repeat(["north", "south"], 500)
    >>> y = rng.uniform(size=1000) < np.where(groups == "south", risk**2, risk)
    >>> report = environment_report(y, risk, groups=groups, random_state=0)
    >>> report[["n_samples", "observed_expected", "ece", "ece_noise_floor"]].round(2)
                 n_samples  observed_expected   ece  ece_noise_floor
    environment
    north              500               1.01  0.05             0.05
    south              500               0.72  0.14             0.06
    """
    settings = ReportSettings(threshold, confidence_level, n_bins, strategy).check()
    rng = make_rng(random_state)
    sample, names, codes = read_sample(
        y_true, y_prob, groups, clusters, sample_weight, labels, pos_label
    )
    check_n_resamples(n_resamples, len(names), least=0)

    records, doubtful = [], []
    for rows in split_by_code(codes):
        site = Site(sample.take(rows), settings)
        n_events = np.count_nonzero(site.forecasts.outcomes)
        record = {"n_samples": len(rows), "n_events": n_events} | site.estimates
        records.append(record | _uncertainty(site, n_resamples, rng) if n_resamples else record)
        rarer = min(n_events, len(rows) - n_events)
        doubtful.append(bool(site.sample.n_units < _FEW_UNITS or rarer < _FEW_EVENTS))
    _warn_of_doubtful(names[doubtful])
    report = pd.DataFrame(records, index=pd.Index(names, name="environment"))
    if n_resamples and len(names) > 1:
        comparison = compare_environments(sample, names, codes, n_resamples, rng)
        report["invariance_pvalue"] = comparison.environment_pvalues
    return report


def _warn_of_doubtful(names: np.ndarray) -> None:
    if len(names):
        warn(
            f"Environment {quote(names)} has fewer than {_FEW_EVENTS} events or non-events, or "
            f"fewer than {_FEW_UNITS} independent rows. Some of its figures may be NaN, and its "
            "intervals too narrow.",
            EnvironmentWarning,
        )


def _uncertainty(site: Site, n_resamples: int, rng: np.random.Generator) -> dict[str, float]:
    """The noise floor, the test of calibration and the intervals."""
    pvalue, perfect_errors = _simulate_perfect_model(site, n_resamples, rng)
    record = {"ece_noise_floor": perfect_errors.mean(), "calibration_pvalue": pvalue}
    record["invariance_pvalue"] = np.nan
    intervals = dict.fromkeys(site.estimates, np.full(2, np.nan))
    if site.sample.n_units > 1:
        intervals = mend_intervals(site, _bootstrap(site, n_resamples, perfect_errors, rng))
    for name, estimate in site.estimates.items():
        low, high = intervals[name]
        record[f"{name}_low"] = np.minimum(low, estimate)
        record[f"{name}_high"] = np.maximum(high, estimate)
    return record


def _bootstrap(
    site: Site, n_resamples: int, perfect_errors: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    level, sizes = site.settings.confidence_level, batch_sizes(n_resamples, len(site.bins))
    *draws, drift = np.hstack([site.resample(draw_counts(site.sample, n, rng)) for n in sizes])
    intervals = {
        # A small site's slope is biased upward, and its resamples' slopes once more.
        name: _interval(values[~np.isnan(values)], level, estimate if name == "slope" else None)
        for (name, estimate), values in zip(site.estimates.items(), draws, strict=True)
    }
    # Noise only adds to an ECE, so percentiles would never reach down to a true value of 0.
    # By the triangle inequality it adds no more than the drift of the bins' gaps, which
    # resamples understate where bins are nearly empty, and simulations do not.
    noise = np.quantile([drift, perfect_errors], level, axis=1).max()
    intervals["ece"][0] = max(site.estimates["ece"] - noise, 0.0)
    return intervals


def _simulate_perfect_model(
    site: Site, n_resamples: int, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """The p-value of the real outcomes, and the ECE of each simulated set."""
    basis, sums, errors = shapes(site.forecasts.probabilities), [], []
    for residuals in observed_then_null_residuals(site.sample, n_resamples, rng):
        sums.append(residuals @ basis)
        errors.append(total_gap(site.sum_bins(residuals)))
    return calibration_result(np.concatenate(sums)).pvalue, np.concatenate(errors[1:])


def _interval(draws: np.ndarray, confidence_level: float, estimate: float | None) -> np.ndarray:
    """Percentiles of the draws, with Efron's correction for bias if ``estimate`` is given."""
    if not len(draws):
        return np.full(2, np.nan)
    z = ndtri((1 + confidence_level) / 2) * np.array([-1, 1])
    if estimate is not None:
        z += 2 * ndtri((np.count_nonzero(draws < estimate) + 0.5) / (len(draws) + 1))
    # No interpolation, since a slope is infinite where a resample is separable.
    return np.quantile(draws, ndtr(z), method="inverted_cdf")
