"""What the known environments say about the next one."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, one_of
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._environments import split_by_code
from skunderspec.metrics._measures import TITLES
from skunderspec.metrics._pooling import Pooled, pool
from skunderspec.metrics._resampling import Sample
from skunderspec.metrics._site import ReportSettings, Site, read_sample
from skunderspec.metrics._standard_errors import scaled_estimates, scales

METHODS = one_of("reml", "bayes")
MIN_ENVIRONMENTS = 3
_BORROWED_UNITS = 5


class Estimates(NamedTuple):
    """One measure, on its scale, at the sites that can determine it."""

    values: np.ndarray
    variances: np.ndarray
    known: np.ndarray  # (n_environments,), bool


def environment_forecast(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    threshold: float | None = None,
    method: str = "reml",
    clusters: ArrayLike | None = None,
    confidence_level: float = 0.95,
    n_bins: int = 15,
    strategy: str = "uniform",
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
) -> pd.DataFrame:
    """Forecast each measure of :func:`environment_report` in an environment not yet seen.

    A random-effects meta-analysis separates the real differences between environments from the
    noise of their samples. It takes the next environment to be drawn like the known ones. The
    interval is for that environment's true value, to which a sample from it adds noise of its own.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class, from a model that was not
        trained on that row's environment.
    groups : array-like of shape (n_samples,)
        Each row's environment. It takes at least three, and intervals are wide with fewer than
        five. With too few, what cannot be known is NaN, with a warning.
    threshold : float, default=None
        Adds the measures of treating the rows whose probability reaches it.
    method : {"reml", "bayes"}, default="reml"
        "reml" is the usual method, which uses the most likely ``tau``. Its interval for the next
        environment is too narrow where ``i2`` is about 0.5 or less. "bayes" averages over every
        ``tau`` that the data allow, and is then wider.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids, for rows that are not independent.
    confidence_level : float, default=0.95
        The coverage of both intervals.
    n_bins : int, default=15
        The number of bins of the ECE.
    strategy : {"uniform", "quantile"}, default="uniform"
        Bins of equal width, or of equal weight within each environment.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        The importance of each row within its environment. A row remains one observation.

    Returns
    -------
    DataFrame
        One row per measure, and these columns:

        ``estimate``, ``low``, ``high``
            The value in the typical environment, and its confidence interval.
        ``new_low``, ``new_high``
            The prediction interval for the next environment.
        ``tau``
            The standard deviation of the environments' true values, on the scale of the pooling:
            the log for ``observed_expected`` and ``log_loss``; the measure itself for ``slope``,
            ``intercept``, ``ece`` and ``net_benefit``; the log odds for the others.
        ``i2``
            The share of the estimates' variation that noise does not explain, from 0 to 1.

    Notes
    -----
    An environment with no events, or with nothing else, gets half a row of each class for
    ``observed_expected`` and ``intercept``. So does a share of 0 or 1, such as an accuracy, and an
    AUC of 1 counts as such a share of the rarer class. An environment is left out of a measure
    that it cannot determine, with a warning: the AUC and slope with one class, the slope with an
    AUC of 1, and everything with one row or one cluster.

    Noise only adds to an ECE. As in the report, the estimate and the upper ends include it, and
    the lower ends do not.

    Examples
    --------
    Twelve hospitals, each an environment, whose risk differs in a way that the model does not see:

    >>> import numpy as np
    >>> from scipy.special import expit
    >>> from skunderspec.metrics import environment_forecast
    >>> rng = np.random.default_rng(0)
    >>> log_odds, hospitals = rng.normal(-1, 1.5, 6000), np.arange(6000) % 12
    >>> y = rng.uniform(size=6000) < expit(log_odds + rng.normal(0, 0.5, 12)[hospitals])
    >>> forecast = environment_forecast(y, expit(log_odds), groups=hospitals)
    >>> forecast.loc[["observed_expected", "auc"]].round(2)
                       estimate   low  high  new_low  new_high   tau    i2
    measure
    observed_expected      1.00  0.82  1.21     0.50      2.01  0.30  0.96
    auc                    0.81  0.80  0.83     0.79      0.83  0.05  0.07

    The model is right on average, but the next hospital may have half or twice the events that
    it predicts.
    """
    settings = ReportSettings(threshold, confidence_level, n_bins, strategy).check()
    check_parameter("method", method, METHODS)
    sample, names, codes = read_sample(
        y_true, y_prob, groups, clusters, sample_weight, labels, pos_label
    )
    estimates = site_estimates(sample, codes, settings)
    _warn_of_gaps(names, {name: estimates[name].known for name in TITLES if name in estimates})
    return pool_sites(estimates, sample.predictions.is_binary, settings, method)


def site_estimates(
    sample: Sample, codes: np.ndarray, settings: ReportSettings
) -> dict[str, Estimates]:
    records, sizes = [], []
    for rows in split_by_code(codes):
        site = Site(sample.take(rows), settings)
        records.append(scaled_estimates(site))
        sizes.append(site.sample.n_units)
    estimates = {}
    for name in records[0]:
        values, variances = np.array([record[name] for record in records]).T
        known = np.isfinite(values) & np.isfinite(variances)
        steadied = _steadied(variances[known], np.array(sizes)[known])
        estimates[name] = Estimates(values[known], steadied, known)
    return estimates


def _steadied(variances: np.ndarray, n_units: np.ndarray) -> np.ndarray:
    """Borrow from the other sites, since a few rows that happen to agree look precise."""
    typical = np.median(variances * n_units) / n_units if len(n_units) else 0
    share = _BORROWED_UNITS / (_BORROWED_UNITS + n_units - 1)
    return np.maximum(variances + share * np.maximum(typical - variances, 0), 1e-18)


def pool_sites(
    estimates: dict[str, Estimates], is_binary: bool, settings: ReportSettings, method: str
) -> pd.DataFrame:
    scale, table = scales(is_binary, settings.threshold), {}
    for name, (values, variances, _) in estimates.items():
        *ends, tau, i2 = pool(values, variances, method, settings.confidence_level)
        table[name] = Pooled._make([*scale[name].undo(ends), tau, i2])
    ece, least = table["ece"], table.pop("ece_beyond_noise")
    table["ece"] = ece._replace(
        low=min(ece.low, least.low), new_low=min(ece.new_low, least.new_low)
    )
    return pd.DataFrame(list(table.values()), pd.Index(list(table), name="measure"), dtype=float)


def _warn_of_gaps(names: np.ndarray, known: dict[str, np.ndarray]) -> None:
    measures_by_gap = defaultdict(list)
    for measure, is_known in known.items():
        if not is_known.all():
            measures_by_gap[quote(names[~is_known])].append(measure)
    if measures_by_gap:
        gaps = (f"{sites} for {', '.join(each)}" for sites, each in measures_by_gap.items())
        warn(
            f"The forecast leaves out environment {'; '.join(gaps)}. A measure can be undefined "
            "with one class, separated classes, a single independent row, or no row on one side "
            "of the threshold.",
            EnvironmentWarning,
        )
    if short := [name for name, is_known in known.items() if is_known.sum() < MIN_ENVIRONMENTS]:
        which = "any measure" if len(short) == len(known) else ", ".join(short)
        warn(
            f"There are too few environments to forecast {which}: it takes at least "
            f"{MIN_ENVIRONMENTS}, so new_low and new_high are NaN.",
            EnvironmentWarning,
        )
