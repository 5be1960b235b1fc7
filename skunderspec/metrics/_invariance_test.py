"""Does a score mean the same at every site?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from skunderspec._validation import check_groups, quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._environments import split_by_code
from skunderspec.metrics._predictions import check_predictions
from skunderspec.metrics._resampling import (
    N_SHAPES,
    Sample,
    batch_sizes,
    check_n_resamples,
    draw_signs,
    event_weight,
    make_rng,
    monte_carlo_pvalue,
    run_starts,
    shapes,
    smooth_statistics,
    sort_sample,
)

# Larger strata gain a little power, but let the score itself explain differences within them.
_STRATUM_SIZE, _CLUSTERED_STRATUM_SIZE = 5, 10
_MIN_CLUSTERS = 3


class InvarianceTestResult(NamedTuple):
    """The result of :func:`invariance_test`."""

    statistic: float
    """The sum over environments of four weighted, squared z-scores."""
    pvalue: float
    """Small when the same score means different things in different environments."""
    environments: np.ndarray
    """The environments' sorted names."""
    environment_pvalues: np.ndarray
    """Of each environment against the rest, not corrected for multiple testing."""


def invariance_test(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    clusters: ArrayLike | None = None,
    n_resamples: int = 1000,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> InvarianceTestResult:
    """Test the hypothesis that the label is independent of the environment, given the score.

    If it holds, one recalibration suits all these environments; if not, none does. The model need
    not be calibrated, and the environments may have different distributions of scores. Outcomes
    are permuted among rows with neighbouring scores. With three or more classes the test concerns
    the top label.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class. Only its order matters.
    groups : array-like of shape (n_samples,)
        Each row's environment.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids, for rows that are not independent. The null distribution then
        comes from flipping the sign of each cluster's residuals, which is approximate. An
        environment with fewer than three clusters is left out with a warning, and gets NaN.
    n_resamples : int, default=1000
        The number of draws from the null distribution.
    labels : array-like of shape (n_classes,), default=None
        The class of each column. By default the sorted labels of ``y_true``.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        The importance of each row, which remains one observation. Weights that depend on the label
        make the test approximate, as ``clusters`` do.
    random_state : int, RandomState or None, default=None
        Seeds the draws.

    Returns
    -------
    InvarianceTestResult
        ``statistic``, ``pvalue``, ``environments`` and ``environment_pvalues``. An environment
        whose scores overlap no other's cannot be compared, and draws a warning.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.metrics import invariance_test
    >>> rng = np.random.default_rng(0)
    >>> risk, groups = rng.uniform(size=900), np.repeat(["A", "B", "C"], 300)
    >>> y = rng.uniform(size=900) < risk
    >>> wrong_but_alike = invariance_test(y, risk**2, groups=groups, random_state=0)
    >>> round(wrong_but_alike.pvalue, 3)
    0.581
    >>> score = np.where(groups == "C", risk**3, risk)
    >>> round(invariance_test(y, score, groups=groups, random_state=0).pvalue, 3)
    0.001
    """
    rng = make_rng(random_state)
    predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label)
    names, codes = check_groups(groups, predictions.weights)
    check_n_resamples(n_resamples, len(names))
    sample, order = sort_sample(predictions, clusters)
    return compare_environments(sample, names, codes[order], n_resamples, rng)


def compare_environments(
    sample: Sample, names: np.ndarray, codes: np.ndarray, n_resamples: int, rng: np.random.Generator
) -> InvarianceTestResult:
    kept = _has_enough_clusters(sample, names, codes)
    if sample.clusters is None and _is_weighted_by_label(sample, codes):
        # A permutation would part the outcomes from their weights.
        sample = Sample(sample.predictions, np.arange(len(codes)))
    if kept.all():
        return _compare(sample, names, codes, n_resamples, rng)
    pvalues = np.full(len(names), np.nan)
    if kept.sum() < 2:
        return InvarianceTestResult(np.nan, np.nan, names, pvalues)
    rows = np.flatnonzero(kept[codes])
    codes = (np.cumsum(kept) - 1)[codes[rows]]
    result = _compare(sample.take(rows), names[kept], codes, n_resamples, rng)
    pvalues[kept] = result.environment_pvalues
    return result._replace(environments=names, environment_pvalues=pvalues)


def _is_weighted_by_label(sample: Sample, codes: np.ndarray) -> bool:
    sites = (sample.predictions.take(rows).forecasts() for rows in split_by_code(codes))
    return any(event_weight(site) != 1 for site in sites)


def _has_enough_clusters(sample: Sample, names: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if sample.clusters is None:
        return np.ones(len(names), dtype=bool)
    enough = _totals_by_cluster(codes, sample).sign().sum(axis=1) >= _MIN_CLUSTERS
    if not enough.all():
        warn(
            f"Environment {quote(names[~enough])} has fewer than {_MIN_CLUSTERS} clusters, so "
            "what is particular to it cannot be told from what is particular to a cluster. It is "
            "left out of the test of invariance. Clusters are units within it, such as patients.",
            EnvironmentWarning,
        )
    return enough


def _compare(
    sample: Sample, names: np.ndarray, codes: np.ndarray, n_resamples: int, rng: np.random.Generator
) -> InvarianceTestResult:
    strata = _stratify(sample)
    shared = _varies_within(codes, strata)
    _warn_of_isolated(names, codes[shared])
    # The other strata look the same under every permutation.
    rows = np.flatnonzero(shared & _varies_within(sample.predictions.forecasts().outcomes, strata))
    sums = np.zeros((n_resamples + 1, len(names) * N_SHAPES))
    if len(rows):
        sample, strata = sample.take(rows), np.unique(strata[rows], return_inverse=True)[1]
        basis = _shapes_by_environment(sample, strata, codes[rows], len(names))
        if sample.clusters is None:
            observed, draw = _permutation_null(sample, strata, rng)
        else:
            observed, draw = _sign_flip_null(sample, sample.clusters, strata, rng)
        sums[0], done = basis @ observed, 1
        for size in batch_sizes(n_resamples, len(rows)):
            sums[done : done + size] = (basis @ draw(size).T).T
            done += size
    statistics = np.array([smooth_statistics(each) for each in np.hsplit(sums, len(names))])
    total = statistics.sum(axis=0)
    return InvarianceTestResult(
        total.item(0), monte_carlo_pvalue(total).item(), names, monte_carlo_pvalue(statistics)
    )


def _stratify(sample: Sample) -> np.ndarray:
    """Each row's stratum of neighbouring scores. Ties stay together, and alone if they are many."""
    p = sample.predictions.forecasts().probabilities
    starts = run_starts(p)
    sizes = np.diff(starts, append=len(p))
    n_units, target = sizes, _STRATUM_SIZE
    if sample.clusters is not None:
        target = _CLUSTERED_STRATUM_SIZE
        n_units = _totals_by_cluster(np.repeat(np.arange(len(sizes)), sizes), sample).sign().sum(1)
    blocks = (np.cumsum(n_units) - n_units) // target
    begins = (np.diff(blocks, prepend=0) > 0) | (n_units >= target)
    return np.repeat(np.cumsum(begins) - begins[0], sizes)


def _totals_by_cluster(strata: np.ndarray, sample: Sample) -> sparse.csr_array:
    """The weight that each cluster has in each stratum."""
    return sparse.csr_array((sample.predictions.weights, (strata, sample.clusters)))


def _varies_within(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    starts = run_starts(strata)
    return (np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts))[strata]


def _warn_of_isolated(names: np.ndarray, compared_codes: np.ndarray) -> None:
    isolated = np.bincount(compared_codes, minlength=len(names)) < 2 * _STRATUM_SIZE
    if isolated.any():
        warn(
            f"Few rows of environment {quote(names[isolated])} have scores near another's, so "
            "invariance cannot be tested there: a large p-value says nothing.",
            EnvironmentWarning,
        )


def _shapes_by_environment(
    sample: Sample, strata: np.ndarray, codes: np.ndarray, n_environments: int
) -> sparse.csc_array:
    """The matrix that sums weight times shape times residual over each environment's rows."""
    values = np.zeros((len(codes), N_SHAPES))
    for rows in filter(len, split_by_code(codes)):
        weights = sample.predictions.weights[rows, None]
        values[rows] = shapes(strata[rows]) * weights / weights.mean()
    targets = codes[:, None] * N_SHAPES + np.arange(N_SHAPES)
    return sparse.csc_array(
        (values.ravel(), targets.ravel(), np.arange(len(codes) + 1) * N_SHAPES),
        shape=(n_environments * N_SHAPES, len(codes)),
    )


# The observed residuals from the strata's means, and a function that draws sets of null ones.
_Null = tuple[np.ndarray, Callable[[int], np.ndarray]]


def _permutation_null(sample: Sample, strata: np.ndarray, rng: np.random.Generator) -> _Null:
    outcomes = sample.predictions.forecasts().outcomes
    rates = (np.bincount(strata, outcomes) / np.bincount(strata))[strata]
    # One integer holds the stratum, a random key and the outcome, so a sort shuffles all strata.
    fixed_bits = (strata.astype(np.int64) << 32) | outcomes

    def draw(size: int) -> np.ndarray:
        keys = rng.integers(2**32, size=(size, len(strata)), dtype=np.uint32) << 1 | fixed_bits
        keys.sort(axis=1)
        return (keys & 1) - rates

    return outcomes - rates, draw


def _sign_flip_null(
    sample: Sample, clusters: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> _Null:
    outcomes, _, weights = sample.predictions.forecasts()
    starts, totals = run_starts(strata), np.bincount(strata, weights)

    def centre(values: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(values * weights, starts, axis=-1) / totals
        return values - means.take(strata, axis=-1)

    observed = centre(outcomes)
    # Centring shrinks residuals, and the draws are centred twice, so they are first enlarged.
    # A power of 0.5 would restore their variance, and 1 their covariance within clusters.
    concentration = _totals_by_cluster(strata, sample).power(2).sum(axis=1) / totals**2
    enlarged = observed / np.maximum(1 - concentration, 1e-12)[strata] ** 0.7
    return observed, lambda size: centre(draw_signs(clusters, size, rng) * enlarged)
