"""Random-effects meta-analysis: from each site's estimate and variance to the next site's value.

The model is estimate[i] ~ N(true[i], variance[i]) and true[i] ~ N(mean, tau²).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import ndtr, softmax, stdtrit

_N_GRID = 200
_NEGLIGIBLE = 25  # in log density, below the peak


class Pooled(NamedTuple):
    estimate: float = np.nan
    low: float = np.nan
    high: float = np.nan
    new_low: float = np.nan
    new_high: float = np.nan
    tau: float = np.nan
    i2: float = np.nan


class _Fits(NamedTuple):
    """The weighted mean of the sites, under each of some values of tau."""

    weights: np.ndarray  # (n_taus, n_sites)
    mean: np.ndarray
    variance: np.ndarray  # of the mean
    q: np.ndarray  # Cochran's, under these weights

    @property
    def log_likelihood(self) -> np.ndarray:
        """The restricted one, from which the mean is integrated out."""
        return (np.log(self.weights).sum(axis=1) + np.log(self.variance) - self.q) / 2


def pool(values: np.ndarray, variances: np.ndarray, method: str, confidence_level: float) -> Pooled:
    """The typical site needs two sites for its interval, and the next site three."""
    n_sites = len(values)
    if n_sites < 2:
        return Pooled(*values.tolist())
    tail = (1 - confidence_level) / 2
    q = _fit(values, variances, np.zeros(1)).q.item()
    pooled = (_by_reml if method == "reml" else _by_posterior)(values, variances, tail)
    pooled = pooled._replace(i2=1 - (n_sites - 1) / max(q, n_sites - 1))
    return pooled if n_sites > 2 else pooled._replace(new_low=np.nan, new_high=np.nan)


def _fit(values: np.ndarray, variances: np.ndarray, taus: np.ndarray) -> _Fits:
    weights = 1 / (variances + taus[:, None] ** 2)
    variance = 1 / weights.sum(axis=1)
    mean = weights @ values * variance
    return _Fits(weights, mean, variance, np.vecdot(weights, (values - mean[:, None]) ** 2))


def _possible_taus(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    errors = np.sqrt(variances)
    return np.geomspace(1e-3 * errors.min(), 1e4 * (np.ptp(values) + errors.max()), _N_GRID)


def _by_reml(values: np.ndarray, variances: np.ndarray, tail: float) -> Pooled:
    """Hartung and Knapp's interval for the mean, and Higgins and others' for the next site."""
    n_sites, tau = len(values), _most_likely_tau(values, variances)
    fit = _fit(values, variances, np.array([tau]))
    mean, variance = fit.mean.item(), fit.variance.item() * max(fit.q.item() / (n_sites - 1), 1)
    margin = stdtrit(n_sites - 1, 1 - tail) * np.sqrt(variance)
    new_margin = stdtrit(n_sites - 2, 1 - tail) * np.sqrt(variance + tau**2)
    return Pooled(mean, mean - margin, mean + margin, mean - new_margin, mean + new_margin, tau)


def _most_likely_tau(values: np.ndarray, variances: np.ndarray) -> float:
    # The likelihood can have several peaks, so a grid finds the highest before it is refined.
    taus = _possible_taus(values, variances)
    best = _fit(values, variances, taus).log_likelihood.argmax()
    if best == 0:
        return 0.0
    return minimize_scalar(
        lambda tau: -_fit(values, variances, np.array([tau])).log_likelihood.item(),
        bounds=taus[[best - 1, best + 1]],
        options={"xatol": 1e-9 * taus[best]},
    ).x


def _by_posterior(values: np.ndarray, variances: np.ndarray, tail: float) -> Pooled:
    """Every tau counts by its probability, under a flat prior on the mean and Jeffreys' on tau."""

    def log_density(taus: np.ndarray) -> np.ndarray:  # of log tau, in which the grid is even
        fits = _fit(values, variances, taus)
        return fits.log_likelihood + 2 * np.log(taus) + np.log((fits.weights**2).sum(axis=1)) / 2

    taus = _possible_taus(values, variances)
    densities = log_density(taus)
    first, last = np.flatnonzero(densities > densities.max() - _NEGLIGIBLE)[[0, -1]]
    taus = np.geomspace(taus[max(first - 1, 0)], taus[min(last + 1, _N_GRID - 1)], _N_GRID)
    shares, fits = softmax(log_density(taus)), _fit(values, variances, taus)

    def quantile(level: float, variance: np.ndarray) -> float:
        spread = np.sqrt(variance)
        ends = (fits.mean - 10 * spread).min(), (fits.mean + 10 * spread).max()
        return brentq(lambda x: shares @ ndtr((x - fits.mean) / spread) - level, *ends)

    typical = [quantile(level, fits.variance) for level in (0.5, tail, 1 - tail)]
    new = [quantile(level, fits.variance + taus**2) for level in (tail, 1 - tail)]
    median_tau = np.interp(0.5, np.cumsum(shares) - shares / 2, taus)
    return Pooled(*typical, *new)._replace(tau=float(median_tau))
