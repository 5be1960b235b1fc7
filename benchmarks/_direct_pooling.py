"""The forecast's model by brute force, and the usual approximation to it."""

import numpy as np
from scipy import stats
from scipy.special import expit, stdtrit


def direct_posterior(
    hits: np.ndarray, sizes: np.ndarray, is_binomial: bool, level: float = 0.95
) -> np.ndarray:
    """The intervals of the typical and of the next site, in log odds or log rate.

    The sites' true values, their mean and tau are all summed over even grids.
    """
    values, taus = np.linspace(-20, 20, 1001), np.linspace(0.025, 4.975, 100)
    if is_binomial:
        chances = stats.binom.pmf(hits, sizes, expit(values)[:, None])
        variances = 1 / (hits + 0.5) + 1 / (sizes - hits + 0.5)
    else:
        chances = stats.poisson.pmf(hits, sizes * np.exp(values)[:, None])
        variances = 1 / (hits + 0.5)
    chances /= chances.max(axis=0)
    of_mean, of_next = np.zeros((2, len(values)))
    for tau in taus:
        kernel = np.diff(stats.norm.cdf(np.r_[values - 0.02, values[-1] + 0.02], scale=tau))
        likelihood = np.prod([np.convolve(each, kernel, "same") for each in chances.T], axis=0)
        posterior = likelihood * tau * np.sqrt(np.sum((variances + tau**2) ** -2.0))  # Jeffreys'
        of_mean += posterior
        of_next += np.convolve(posterior, kernel, "same")
    levels = (1 + np.array([-level, level])) / 2
    return np.ravel(
        [
            np.interp(levels, np.cumsum(each) / of_mean.sum(), values + 0.02)
            for each in (of_mean, of_next)
        ]
    )


def usual_interval(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """For the next site: normal errors, tau by REML, and Student's t on two degrees fewer."""
    n_sites = len(values)
    if n_sites < 3:
        return np.full(2, np.nan)
    squares = np.r_[
        0, np.geomspace(1e-3 * variances.min(), np.ptp(values) ** 2 + variances.min(), 400)
    ]
    weights = 1 / (variances + squares[:, None])
    totals = weights.sum(axis=1)
    means = weights @ values / totals
    q = np.vecdot(weights, (values - means[:, None]) ** 2)
    best = np.argmax(np.log(weights).sum(axis=1) - np.log(totals) - q)
    variance = squares[best] + max(q[best] / (n_sites - 1), 1) / totals[best]
    return means[best] + stdtrit(n_sites - 2, [0.025, 0.975]) * np.sqrt(variance)
