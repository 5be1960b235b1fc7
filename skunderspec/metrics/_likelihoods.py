"""What each site's rows say about its true value, and so about the mean of all sites.

A site's true value is normal about the mean, with the standard deviation tau times the site's
``tau_factors``. Arrays of means and taus have the shape (n_taus, 1), and results (n_taus, n_sites).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit

_NODES, _NODE_WEIGHTS = hermegauss(15)
_LOG_NODE_WEIGHTS = np.log(_NODE_WEIGHTS) + _NODES**2 / 2
_NODE_POWERS = np.c_[_NODES, _NODES**2]
_MAX_STEPS = 100


class Marginal(NamedTuple):
    """The log likelihood with the site's true value integrated out, and how the mean moves it."""

    log_likelihood: np.ndarray
    score: np.ndarray
    information: np.ndarray


class Normal(NamedTuple):
    """Estimates with normal errors."""

    values: np.ndarray
    variances: np.ndarray
    tau_factors: np.ndarray | float = 1.0

    def approximation(self) -> Normal:
        return self

    def largest_tau(self) -> float:
        return 1e3 * (np.ptp(self.values) + np.sqrt(self.variances.max()))

    def marginal(self, means: np.ndarray, taus: np.ndarray) -> Marginal:
        weights = 1 / (self.variances + (taus * self.tau_factors) ** 2)
        gaps = self.values - means
        return Marginal((np.log(weights) - weights * gaps**2) / 2, weights * gaps, weights)


class Counts(NamedTuple):
    """Binomial or Poisson counts, whose log odds or log rate is loading * true value + offset."""

    hits: np.ndarray
    sizes: np.ndarray  # the trials, or the exposure
    offsets: np.ndarray
    loadings: np.ndarray
    is_binomial: bool
    tau_factors: np.ndarray | float = 1.0

    def approximation(self) -> Normal:
        """The usual one, with half a hit added. It only places the grids and scales the prior."""
        links, variances = self._with_half_hits()
        values = (links - self.offsets) / self.loadings
        return Normal(values, variances / self.loadings**2, self.tau_factors)

    def _with_half_hits(self) -> tuple[np.ndarray, np.ndarray]:
        hits, misses = self.hits + 0.5, self.sizes - self.hits + 0.5
        if self.is_binomial:
            return np.log(hits / misses), 1 / hits + 1 / misses
        return np.log(hits / self.sizes), 1 / hits

    def largest_tau(self) -> float:
        """Counts of 0 cannot bound tau. At 5, sites already run from nearly never to always."""
        return max(5, 4 * self.approximation().values.std())

    def marginal(self, means: np.ndarray, taus: np.ndarray) -> Marginal:
        """By Gauss-Hermite quadrature about the mode of each site's true value."""
        centres = means * self.loadings + self.offsets
        taus = taus * self.tau_factors * self.loadings
        modes, curvatures = self._modes(centres, taus**-2.0)
        widths = curvatures**-0.5
        gaps = modes + widths * _NODES[:, None, None]
        terms = self._log_likelihood(centres + gaps) - (gaps / taus) ** 2 / 2
        terms += _LOG_NODE_WEIGHTS[:, None, None]
        peaks = terms.max(axis=0)
        shares = np.exp(terms - peaks)
        totals = shares.sum(axis=0)
        shift, square = (shares.T @ _NODE_POWERS).T / totals
        shrinkage = 1 - (square - shift**2) * (widths / taus) ** 2
        return Marginal(
            peaks + np.log(totals * widths / taus),
            (modes + widths * shift) * self.loadings / taus**2,
            np.maximum(shrinkage, 1e-14) * (self.loadings / taus) ** 2,
        )

    def _log_likelihood(self, links: np.ndarray) -> np.ndarray:
        cumulants = np.exp(np.minimum(links, 500))
        return self.hits * links - self.sizes * (
            np.log1p(cumulants) if self.is_binomial else cumulants
        )

    def _modes(self, centres: np.ndarray, precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most likely distance of each true value from the mean, by Newton's method."""
        values, variances = self._with_half_hits()
        gaps = (values - centres) / (1 + variances * precisions)
        for _ in range(_MAX_STEPS):
            rates = (expit if self.is_binomial else np.exp)(centres + gaps)
            expected = self.sizes * rates
            curvatures = precisions + (expected * (1 - rates) if self.is_binomial else expected)
            steps = (self.hits - expected - precisions * gaps) / curvatures
            gaps += shorten(steps)
            if (steps**2 * curvatures).max() < 1e-2:
                break
        return gaps, curvatures


def shorten(steps: np.ndarray) -> np.ndarray:
    """A Newton step of this length in log odds or log rate never overshoots."""
    return np.sign(steps) * np.log1p(np.abs(steps))


Likelihood = Normal | Counts
