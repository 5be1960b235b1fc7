"""Random-effects meta-analysis: from each site's likelihood to the next site's true value.

The true values are N(mean, tau²). The mean has a flat prior and is integrated out by Laplace's
method. Tau has Jeffreys' prior, and the intervals average over a grid of its values.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, softmax

from skunderspec.metrics._likelihoods import Counts, Likelihood, shorten

_N_COARSE, _N_FINE, _MAX_STEPS = 16, 32, 50
_NEGLIGIBLE = 12  # in log density, below the peak
_BETWEEN_FIVE = np.vander(np.linspace(0, 4, 2001), 5) @ np.linalg.inv(np.vander(np.arange(5)))


class Pooled(NamedTuple):
    estimate: float = np.nan
    low: float = np.nan
    high: float = np.nan
    new_low: float = np.nan
    new_high: float = np.nan
    tau: float = np.nan
    i2: float = np.nan


class _Fits(NamedTuple):
    """The mean of the sites under each of some values of tau."""

    taus: np.ndarray
    means: np.ndarray
    variances: np.ndarray  # of the means
    log_likelihoods: np.ndarray  # of tau, with the mean integrated out
    log_densities: np.ndarray  # the posterior of log tau, in which the grid is even


def pool(sites: Likelihood, confidence_level: float, shift_variance: float = 0.0) -> Pooled:
    """The typical site needs two sites for its interval, and the next site three.

    ``shift_variance`` is that of an estimate which the caller will add to the result.
    """
    approximation = sites.approximation()
    variances = approximation.variances / approximation.tau_factors**2
    if not len(variances):
        return Pooled()
    if isinstance(sites, Counts) and (edge := _common_edge(sites)):
        return _pool_at_edge(sites, edge, confidence_level, shift_variance)
    if len(variances) < 2:
        return Pooled(_fit(sites, 1e-2 * np.sqrt(variances)).means.item())
    fits, tail = (
        _fit_likely_taus(sites, 1e-2 * np.sqrt(variances.min())),
        (1 - confidence_level) / 2,
    )
    tau, estimate = _peak(fits, fits.log_likelihoods)[0], _typical_value(sites, fits)
    low, high = _interval(fits, shift_variance, tail)
    low, high = min(low, estimate), max(high, estimate)
    new_low, new_high = np.nan, np.nan
    if len(variances) > 2:
        new_low, new_high = _interval(fits, shift_variance + fits.taus**2, tail)
        new_low, new_high = min(new_low, low), max(new_high, high)
    # Higgins and Thompson's typical variance within a site.
    weights = 1 / variances
    noise = (len(weights) - 1) / (weights.sum() - weights @ weights / weights.sum())
    return Pooled(estimate, low, high, new_low, new_high, tau, tau**2 / (tau**2 + noise))


def _common_edge(sites: Counts) -> int:
    """-1 if no site has a hit, 1 if none has a miss, and else 0."""
    if not sites.hits.any():
        return -1
    return int(sites.is_binomial and np.array_equal(sites.hits, sites.sizes))


def _pool_at_edge(sites: Counts, edge: int, *arguments: float) -> Pooled:
    """The likelihood has no peak. Half a row of the other kind, in all, bounds the far side."""
    hits = sites.hits - edge * sites.sizes / (2 * sites.sizes.sum() + 1)
    pooled = pool(sites._replace(hits=hits), *arguments)
    ends = ("estimate", "low", "new_low") if edge < 0 else ("estimate", "high", "new_high")
    return pooled._replace(**{end: getattr(pooled, end) * 0 + edge * np.inf for end in ends})


def _fit_likely_taus(sites: Likelihood, least: float) -> _Fits:
    """Narrow the grid until it spans the values of tau that matter, and little else."""
    fits = _fit(sites, np.geomspace(least, sites.largest_tau(), _N_COARSE))
    for _ in range(_MAX_STEPS):
        is_likely = fits.log_densities > fits.log_densities.max() - _NEGLIGIBLE
        first, last = np.flatnonzero(is_likely)[[0, -1]]
        if last - first >= _N_FINE / 2:
            break
        low, high = fits.taus[np.clip([first - 1, last + 1], 0, len(fits.taus) - 1)]
        taus = np.geomspace(low, high, _N_FINE)
        fits = _fit(sites, taus, np.interp(taus, fits.taus, fits.means))
    return fits


def _fit(sites: Likelihood, taus: np.ndarray, means: np.ndarray | None = None) -> _Fits:
    """Newton's method, from these ``means`` or from those of the normal approximation."""
    values, variances, factors = sites.approximation()
    weights = 1 / (variances + (taus[:, None] * factors) ** 2)
    is_count = isinstance(sites, Counts)
    if means is None or not is_count:
        means = weights @ values / weights.sum(axis=1)
    for _ in range(_MAX_STEPS):
        marginal = sites.marginal(means[:, None], taus[:, None])
        log_likelihoods, scores, information = (each.sum(axis=1) for each in marginal)
        steps, reach = scores / information, 1 + taus
        means = means + (reach * shorten(steps / reach) if is_count else steps)
        if (steps * scores).max() < 1e-3:
            break
    log_likelihoods += (steps * scores - np.log(information)) / 2
    log_priors = 2 * np.log(taus) + np.log(((weights * factors**2) ** 2).sum(axis=1)) / 2
    return _Fits(taus, means, 1 / information, log_likelihoods, log_likelihoods + log_priors)


def _peak(fits: _Fits, log_likelihoods: np.ndarray) -> np.ndarray:
    """Tau, the mean and its variance where the likelihood is greatest."""
    if log_likelihoods[0] > log_likelihoods.max() - 1e-3:
        return np.array([0, fits.means[0], fits.variances[0]])
    # A polynomial through the five values around the best one finds the peak between them.
    first = np.clip(log_likelihoods.argmax() - 2, 0, len(fits.taus) - 5)
    curves = np.array([log_likelihoods, np.log(fits.taus), fits.means, np.log(fits.variances)])
    finer = curves[:, first : first + 5] @ _BETWEEN_FIVE.T
    _, log_tau, mean, log_variance = finer[:, finer[0].argmax()]
    return np.array([np.exp(log_tau), mean, np.exp(log_variance)])


def _typical_value(sites: Likelihood, fits: _Fits) -> float:
    """The mean of greatest likelihood, less the bias that few events give it (Firth's)."""
    tau, mean, variance = _peak(fits, fits.log_likelihoods - np.log(fits.variances) / 2)
    step = np.sqrt(variance) / 2
    nearby = sites.marginal(mean + np.c_[[-step, step]], np.full((2, 1), tau or fits.taus[0]))
    below, above = np.log(nearby.information.sum(axis=1))
    return mean + step * np.clip(above - below, -1, 1)


def _interval(fits: _Fits, added_variances: np.ndarray | float, tail: float) -> list[float]:
    """The quantiles of a mixture with a normal distribution for each tau."""
    densities = fits.log_densities.copy()
    densities[[0, -1]] -= np.log(2)  # the trapezoid rule
    shares, spreads = softmax(densities), np.sqrt(fits.variances + added_variances)
    ends = (fits.means - 10 * spreads).min(), (fits.means + 10 * spreads).max()

    def excess(value: float, level: float) -> float:
        return shares @ ndtr((value - fits.means) / spreads) - level

    precision = 1e-8 * spreads.min()
    return [brentq(excess, *ends, args=(level,), xtol=precision) for level in (tail, 1 - tail)]
