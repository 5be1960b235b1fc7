"""One table of how a model behaves in each environment, with its uncertainty."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtrit

from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._calibration_test import calibration_result, observed_then_null_residuals
from skunderspec.metrics._few_events import mend_intervals
from skunderspec.metrics._invariance_test import compare_environments
from skunderspec.metrics._resampling import (
    batch_sizes,
    check_n_resamples,
    draw_counts,
    make_rng,
    shapes,
)
from skunderspec.metrics._site import (
    NumericSite,
    ReportSettings,
    Site,
    each_site,
    read_sample,
    total_gap,
)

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
    task: str = "auto",
    random_state: int | np.random.RandomState | None = None,
) -> pd.DataFrame:
    """Tabulate calibration and discrimination per environment, with intervals and tests.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type, or a numeric target.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class, on rows new to the model.
        For a numeric target, its predictions.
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
    task : {"auto", "classification", "regression"}, default="auto"
        "auto" takes the target as numeric where it cannot be classes: it has fractions, or over
        100 values, or over two beside predictions that are neither probabilities nor whole.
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

        A numeric target has ``n_samples`` and these five, each with its interval:

        ``rmse``, ``mae``, ``bias``
            The root mean squared error, the mean absolute error, and the mean of the prediction
            minus the target.
        ``slope``, ``r2``
            The least-squares slope of the target on the prediction, which is 1 for a calibrated
            model, and the share of the environment's own variance that is explained.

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
        y_true, y_prob, groups, clusters, sample_weight, labels, pos_label, task, settings
    )
    check_n_resamples(n_resamples, len(names), least=0)

    records, doubtful = [], []
    for site in each_site(sample, codes, settings):
        record = {"n_samples": (n_samples := len(site.sample.predictions.weights))}
        is_small = site.sample.n_units < _FEW_UNITS
        if isinstance(site, Site):
            record["n_events"] = n_events = int(np.count_nonzero(site.forecasts.outcomes))
            is_small |= min(n_events, n_samples - n_events) < _FEW_EVENTS
        uncertainty = _uncertainty(site, n_resamples, rng) if n_resamples else {}
        records.append(record | site.estimates | uncertainty)
        doubtful.append(bool(is_small))
    report = pd.DataFrame(records, index=pd.Index(names, name="environment"))
    has_classes = "n_events" in report
    _warn_of_doubtful(names[doubtful], has_classes)
    if has_classes and n_resamples and len(names) > 1:
        comparison = compare_environments(sample, names, codes, n_resamples, rng)
        report["invariance_pvalue"] = comparison.environment_pvalues
    return report


def _warn_of_doubtful(names: np.ndarray, has_classes: bool) -> None:
    if len(names):
        events = f"fewer than {_FEW_EVENTS} events or non-events, or " if has_classes else ""
        warn(
            f"Environment {quote(names)} has {events}fewer than {_FEW_UNITS} independent rows. "
            "Its figures are uncertain, and those that its rows cannot determine are NaN.",
            EnvironmentWarning,
        )


def _uncertainty(
    site: Site | NumericSite, n_resamples: int, rng: np.random.Generator
) -> dict[str, float]:
    """The intervals, and for classes the noise floor and the test of calibration."""
    record, intervals = {}, dict.fromkeys(site.estimates, np.full(2, np.nan))
    if isinstance(site, Site):
        pvalue, perfect_errors = _simulate_perfect_model(site, n_resamples, rng)
        record = {"ece_noise_floor": perfect_errors.mean(), "calibration_pvalue": pvalue}
        record["invariance_pvalue"] = np.nan
        if site.sample.n_units > 1:
            intervals = mend_intervals(site, _bootstrap(site, n_resamples, perfect_errors, rng))
    elif site.sample.n_units > 1:
        intervals = _bootstrap_numeric(site, n_resamples, rng)
    for name, estimate in site.estimates.items():
        low, high = intervals[name]
        record[f"{name}_low"] = np.minimum(low, estimate)
        record[f"{name}_high"] = np.maximum(high, estimate)
    return record


def _resample(site: Site | NumericSite, n_resamples: int, rng: np.random.Generator) -> np.ndarray:
    sizes = batch_sizes(n_resamples, len(site.sample.predictions.weights))
    return np.hstack([site.resample(draw_counts(site.sample, size, rng)) for size in sizes])


def _bootstrap_numeric(
    site: NumericSite, n_resamples: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    # Percentiles are too narrow with few rows, by as much as a normal interval is beside Student's.
    n_units, level = site.sample.n_units, site.settings.confidence_level
    reach = stdtrit(n_units - 1, (1 + level) / 2) * np.sqrt(n_units / (n_units - 1))
    draws = _resample(site, n_resamples, rng)
    return {
        name: _interval(values[~np.isnan(values)], 2 * ndtr(reach) - 1, None)
        for name, values in zip(site.estimates, draws, strict=True)
    }


def _bootstrap(
    site: Site, n_resamples: int, perfect_errors: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    level = site.settings.confidence_level
    *draws, drift = _resample(site, n_resamples, rng)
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
