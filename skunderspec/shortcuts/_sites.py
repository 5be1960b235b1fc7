"""Whether the odds ratio between a cue and the label differs between sites.

Under the null hypothesis, each site has its own shares of the classes and of the cue's values, and
all have the same odds ratios: a log-linear model with no three-way term. Each site then has an
excess of rows in which the cue holds, and the statistic is the sum of their standardised squares.
For two classes and two values that is the test of Breslow and Day.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gamma

from skunderspec._evidence import count_evidence
from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._weights import value_shares

_MAX_CELLS, _N_SWEEPS = 200_000, 300


class SiteTest(NamedTuple):
    cue: Cue
    p_value: float
    spread: float  # the standard deviation of the sites' log odds ratios
    excess: np.ndarray  # (n_sites,), of rows in which the cue holds
    variance: np.ndarray  # (n_sites,), of the excess
    rows: np.ndarray  # the mask of those that were tested
    nesting: float = 0  # the share of the cue's variance that lies between the sites


def compare_sites(cue: Cue, among: np.ndarray | bool = True) -> SiteTest:
    """The test in the rows of a mask."""
    sample = cue.sample
    assert sample.sites is not None
    n_sites, known = sample.sites.max() + 1, cue.is_known & among
    largest = np.argsort(-np.bincount(sample.sites), kind="stable")[: _MAX_CELLS // cue.agrees.size]
    rows = np.flatnonzero(known & np.isin(sample.sites, largest))
    names, sites = np.unique(sample.sites[rows], return_inverse=True)
    cells = sites, sample.y[rows], cue.values[rows]
    excess, variance = np.zeros((2, n_sites))
    if len(names) < 2:
        return SiteTest(cue, 1.0, 0.0, excess, variance, known)

    # Each site counts for as many rows as its weights are worth.
    weights = sample.weights[rows]
    weights = weights * (np.bincount(sites, weights) / np.bincount(sites, weights**2))[sites]
    observed = np.zeros((len(names), *cue.agrees.shape))
    np.add.at(observed, cells, weights)
    # 1 where the cue holds and 0 where it fails. Values that say little of the class lie between.
    telling = np.ptp(cue.shares, axis=0) + 1e-12
    holding = np.broadcast_to(0.5 + (cue.agrees - 0.5) * telling / telling.max(), observed.shape)

    def test(expected: np.ndarray, scores: np.ndarray) -> _Dispersion:
        # Rows of one unit move together, which the spread of the units' totals shows.
        own = weights * scores[cells]
        together = np.square(np.bincount(sample.units[rows], own)).sum() / max(own @ own, 1e-12)
        sums = np.sum((observed - expected) * holding, axis=(1, 2))
        return _dispersion(sums, expected, scores, max(together, 1))

    expected = _common_odds_ratios(observed)
    odds = test(expected, _beyond_margins(holding, expected))
    excess[names], variance[names] = odds.excess, odds.variance
    # With margins of their own, small sites seem to differ too often. So they must also differ
    # from sites that are alike in everything but their prevalence.
    expected = observed.sum(axis=2, keepdims=True) * value_shares(observed.sum(axis=0))
    alike = test(expected, _beyond_classes(holding, expected))
    # A change of t in the score of holding changes the log odds ratio by 2 t.
    p_value, spread = max(odds.p_value, alike.p_value), 2 * odds.spread
    return SiteTest(cue, p_value, spread, excess, variance, known, _nesting(observed))


def _nesting(observed: np.ndarray) -> float:
    """Each site's classes count alike, so that neither its prevalence nor its odds ratio does."""
    shares = value_shares(observed + value_shares(observed.sum(axis=0))).mean(axis=1)
    sizes = observed.sum(axis=(1, 2)) / observed.sum()
    overall = sizes @ shares
    return float(sizes @ np.square(shares - overall).sum(axis=1) / max(1 - overall @ overall, 1e-9))


class _Dispersion(NamedTuple):
    p_value: float
    spread: float
    excess: np.ndarray
    variance: np.ndarray


def _dispersion(
    sums: np.ndarray, expected: np.ndarray, scores: np.ndarray, inflation: float
) -> _Dispersion:
    """Whether the sites' sums of scores scatter more than chance makes them."""
    second, fourth = (np.sum(expected * scores**power, axis=(1, 2)) for power in (2, 4))
    tells = second > 1e-2
    if tells.sum() < 2:
        return _Dispersion(1.0, 0.0, 0 * sums, 0 * sums)
    excess, variance = sums * tells, inflation * second * tells
    second, fourth = second[tells], fourth[tells]
    statistic, free = np.sum(sums[tells] ** 2 / variance[tells]), 1 - second / second.sum()
    # Small sites make the statistic's tail heavier than that of chi-squared.
    mean, scatter = free.sum(), 2 * free.sum() + inflation * np.sum(free**4 * fourth / second**2)
    p_value = gamma.sf(statistic, mean**2 / scatter, scale=scatter / mean)
    spread = np.sqrt(inflation * max(statistic - mean, 0) / (free @ second))
    return _Dispersion(float(p_value), float(spread), excess, variance)


def _common_odds_ratios(observed: np.ndarray) -> np.ndarray:
    """The table with these two-way margins and no three-way term, by proportional fitting."""
    by_class, by_value, pooled = observed.sum(axis=2), observed.sum(axis=1), observed.sum(axis=0)
    odds, values = pooled, np.ones_like(by_value)
    for _ in range(_N_SWEEPS):
        classes = by_class / (values @ odds.T + 1e-300)
        values = by_value / (classes @ odds + 1e-300)
        before, odds = odds, pooled / (classes.T @ values + 1e-300)
        if np.all(np.abs(odds - before) <= 1e-5 * odds):
            break
    return classes[:, :, None] * odds * values[:, None]


def _beyond_classes(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In each site, the part of each cell's score that its class does not explain."""
    return scores - np.sum(value_shares(counts) * scores, axis=2, keepdims=True)


def _beyond_margins(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The part that neither its class nor its value explains."""
    shares, within = value_shares(counts), _beyond_classes(scores, counts)
    identity = np.eye(counts.shape[2])
    moments = identity * (counts.sum(axis=1)[:, None] + 1e-8) - counts.swapaxes(1, 2) @ shares
    effects = np.linalg.solve(moments, np.sum(counts * within, axis=1)[..., None]).swapaxes(1, 2)
    return within - effects + np.sum(shares * effects, axis=2, keepdims=True)


def separation_of_sites(ridge: Ridge, sample: Sample) -> float:
    """Pillai's trace, less chance: about 1 for each site that a linear model can recognise."""
    assert sample.sites is not None
    sums = pd.DataFrame(ridge.rows, copy=False).groupby(sample.sites).sum()
    sizes = np.bincount(sample.sites)[sums.index]
    chance = ridge.leverage.sum() * (len(sizes) - 1) / count_evidence(sample.units)
    return float(np.sum(np.square(sums.to_numpy()).sum(axis=1) / sizes) - chance)


def accuracy_on_excess(test: SiteTest, right: np.ndarray) -> float:
    """A model's accuracy on the extra failures of the sites where the cue is weak.

    Nobody knows which failing rows are the extra ones. But if they are harder than the others,
    the accuracy on failing rows falls from site to site with their number, and that slope tells.
    """
    sample, fails = test.cue.sample, test.cue.fails & test.rows
    assert sample.sites is not None
    if not fails.any():
        return np.nan
    y, weights = sample.y[fails], sample.weights[fails]
    accuracies = np.bincount(y, weights * right[fails]) / (np.bincount(y, weights) + 1e-300)
    rates = -test.excess / np.maximum(test.variance, 1e-12)
    # Without what chance alone would add.
    extra = max(rates @ -test.excess - np.count_nonzero(test.variance) + 1, 1)
    # As in the excess itself, a row of a common class counts for less than one of a rare class.
    others = 1 - np.bincount(sample.y, sample.weights) / sample.weights.sum()
    weights = weights * others[y] / others.mean()
    terms = rates[sample.sites[fails]] * weights * (right[fails] - accuracies[y]) / extra
    return float(accuracies[np.unique(y)].mean() + terms.sum())
