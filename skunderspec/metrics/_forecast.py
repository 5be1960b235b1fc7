"""What the known environments say about the next one."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._validation import encode_groups, quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._combining import KnownSite, combine_sites, describe_known, describe_new
from skunderspec.metrics._new_site import how_unlike, read_new_probabilities, refuse_decisions
from skunderspec.metrics._numeric import NumericPredictions, check_column
from skunderspec.metrics._predictions import lift_to_edges
from skunderspec.metrics._site import ReportSettings, each_site, read_sample

_MIN_NEW_UNITS = 10
MIN_ENVIRONMENTS = 3


def environment_forecast(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    y_prob_new: ArrayLike | None = None,
    threshold: float | None = None,
    clusters: ArrayLike | None = None,
    clusters_new: ArrayLike | None = None,
    confidence_level: float = 0.95,
    n_bins: int = 15,
    strategy: str = "uniform",
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    task: str = "auto",
) -> pd.DataFrame:
    """Forecast each measure of :func:`environment_report` in an environment not yet seen.

    A random-effects meta-analysis separates the real differences between environments from the
    noise of their samples. It takes the next environment to be drawn like the known ones. The
    interval is for that environment's true value, to which a sample from it adds noise of its own.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type, or a numeric target.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class, from a model that was not
        trained on that row's environment. For a numeric target, its predictions.
    groups : array-like of shape (n_samples,)
        Each row's environment. It takes at least three, and intervals are wide with fewer than
        five. With too few, what cannot be known is NaN, with a warning.
    y_prob_new : array-like of shape (n_new,) or (n_new, n_classes), default=None
        The model's output on at least ten unlabeled rows of the new environment. The whole table
        is then for an environment with these scores.
    threshold : float, default=None
        Adds the measures of treating the rows whose probability reaches it.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids, for rows that are not independent.
    clusters_new : array-like of shape (n_new,), default=None
        The same for the rows of ``y_prob_new``.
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
    task : {"auto", "classification", "regression"}, default="auto"
        Whether the target is classes or numeric, as in :func:`environment_report`.

    Returns
    -------
    DataFrame
        One row per measure, and these columns:

        ``estimate``, ``low``, ``high``
            The value in the typical (median) environment, and its confidence interval.
        ``new_low``, ``new_high``
            The prediction interval for the next environment.
        ``tau``
            The most likely standard deviation of the environments' true values. The intervals
            allow for every other that the rows do. It is on the scale of the pooling: the log
            for ``observed_expected``, ``log_loss``, ``rmse``, ``mae`` and 1 - ``r2``; the measure
            itself for ``slope``, ``intercept``, ``ece``, ``net_benefit`` and ``bias``; the log
            odds for the others.
        ``i2``
            ``tau`` squared, as a share of that plus a typical environment's sampling variance.
        ``implied``
            With ``y_prob_new``: the value that those scores would have if they were calibrated.
        ``outside``
            With ``y_prob_new``: whether their level or spread lies clearly outside the known
            environments', which also draws a warning. The forecast is then an extrapolation.

    Notes
    -----
    Shares have a binomial likelihood and ``observed_expected`` a Poisson one, so an environment
    with no events counts in full. One whose rows cannot determine a measure is left out of it,
    with a warning: of the AUC and slope with one class, or of the PPV where no row is treated.

    Noise only adds to an ECE. As in the report, the estimate and the upper ends include it, and
    the lower ends do not.

    With ``y_prob_new``, what is pooled is each environment's distance from the value that its
    own scores imply. The new scores narrow what depends on the case mix, such as the Brier score.
    They cannot show miscalibration, so the forecast of that stays as it is.

    References
    ----------
    Stijnen, Hamza and Özdemir, "Random effects meta-analysis of event outcome in the framework of
    the generalized linear mixed model with applications in sparse data".

    Higgins, Thompson and Spiegelhalter, "A re-evaluation of random-effects meta-analysis".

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
    observed_expected      1.00  0.82  1.21     0.50      1.99  0.30  0.97
    auc                    0.81  0.80  0.83     0.77      0.85  0.05  0.13

    The model is right on average, but the next hospital may have half or twice the events that
    it predicts.
    """
    settings = ReportSettings(threshold, confidence_level, n_bins, strategy).check()
    sample, names, codes = read_sample(
        y_true, y_prob, groups, clusters, sample_weight, labels, pos_label, task, settings
    )
    if sample.clusters is not None and len(pd.unique(sample.clusters * len(names) + codes)) == len(
        names
    ):
        raise ValueError(
            "Each environment is a single cluster, so its noise cannot be told from a real "
            "difference. Pass clusters that lie within environments, such as patients, or none."
        )
    is_numeric, new = isinstance(sample.predictions, NumericPredictions), None
    if y_prob_new is not None:
        if is_numeric:
            scores = check_column(y_prob_new, "y_prob_new")
        else:
            scores = read_new_probabilities(y_prob_new, y_true, y_prob, labels, pos_label)
            refuse_decisions(scores, sample.predictions[1])
            scores = lift_to_edges(scores, y_prob_new, settings.edges())
        new = describe_new(scores, _new_units(len(scores), clusters_new), threshold, is_numeric)
    elif clusters_new is not None:
        raise ValueError("clusters_new labels the rows of y_prob_new, which is None. Pass both.")

    sites = [describe_known(site, new is not None) for site in each_site(sample, codes, settings)]
    table = combine_sites(sites, confidence_level, threshold, new)
    _warn_of_gaps(names, sites, table)
    if new is not None:
        known = [site.scores.case_mix for site in sites]
        unlike = how_unlike(new.scores.case_mix, new.n_units, known) if len(known) > 1 else ""
        table["outside"] = bool(unlike)
        if unlike:
            warn(
                f"The new environment's scores lie outside what the known ones show: they are "
                f"{unlike} than in any of those. Its forecast is an extrapolation. Check that its "
                "columns were recorded as theirs were.",
                EnvironmentWarning,
            )
    return table


def _new_units(n_rows: int, clusters: ArrayLike | None) -> np.ndarray:
    units = np.arange(n_rows)
    if clusters is not None:
        units = encode_groups(clusters, n_rows, "clusters_new").codes
    if (n_units := units.max() + 1) < _MIN_NEW_UNITS:
        raise ValueError(
            f"y_prob_new has {n_units} independent rows, too few to show the new environment's "
            f"case mix. Pass at least {_MIN_NEW_UNITS}, or leave it out."
        )
    return units


def _warn_of_gaps(names: np.ndarray, sites: list[KnownSite], table: pd.DataFrame) -> None:
    measures_by_gap = defaultdict(list)
    for measure in table.index:
        if (unknown := np.isnan([site.estimates[measure].value for site in sites])).any():
            measures_by_gap[quote(names[unknown])].append(measure)
    if measures_by_gap:
        gaps = (f"{where} for {', '.join(each)}" for where, each in measures_by_gap.items())
        warn(
            f"The forecast leaves out environment {'; '.join(gaps)}. A measure can be undefined "
            "with one class, separated classes, constant values, or no row on one side of the "
            "threshold.",
            EnvironmentWarning,
        )
    if short := table.index[table["new_low"].isna()].tolist():
        which = "any measure" if len(short) == len(table) else ", ".join(short)
        warn(
            f"There are too few environments to forecast {which}: it takes at least "
            f"{MIN_ENVIRONMENTS}, so new_low and new_high are NaN.",
            EnvironmentWarning,
        )
