"""The random-effects model against independent fits. benchmarks/forecast.py has the coverage."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from statsmodels.stats.meta_analysis import combine_effects

from benchmarks._direct_pooling import direct_posterior
from skunderspec.metrics._likelihoods import Counts, Normal
from skunderspec.metrics._pooling import pool


def counts(hits, sizes, is_binomial=True):
    hits, sizes = np.broadcast_arrays(np.asarray(hits, float), np.asarray(sizes, float))
    return Counts(hits, sizes, np.zeros(len(hits)), np.ones(len(hits)), is_binomial)


@pytest.mark.parametrize(
    ("hits", "sizes", "is_binomial"),
    [
        ([0, 73, 73, 74, 72, 73, 75, 71, 73, 73], 95, True),
        ([0, 1, 3, 2, 0, 5, 1, 2], [9, 12, 10, 30, 4, 11, 20, 8], True),
        ([0, 4, 1, 2, 9, 0, 3], [2, 3, 1, 2, 3, 1, 2], False),
    ],
)
def test_counts_agree_with_a_fit_by_brute_force(hits, sizes, is_binomial):
    sites = counts(hits, sizes, is_binomial)
    expected = direct_posterior(sites.hits, sites.sizes, is_binomial)
    np.testing.assert_allclose(pool(sites, 0.95)[1:5], expected, atol=0.025 * np.ptp(expected))


def test_normal_estimates_agree_with_direct_integration():
    values, variances = np.array([0.6, 0.9, 1, 1.3]), np.array([0.01, 0.04, 0.01, 0.09])
    factors = np.array([1, 0.5, 2, 1])
    pooled = pool(Normal(values, variances, factors), 0.9, shift_variance=0.02)
    means, taus = np.linspace(-25, 25, 2501), np.geomspace(1e-3, 8, 100)
    totals = variances + (factors * taus[:, None]) ** 2
    likelihood = stats.norm.pdf(values, means[:, None, None], np.sqrt(totals)).prod(axis=2)
    density = likelihood * taus * np.linalg.norm(factors**2 / totals, axis=1)
    below = stats.norm.cdf(pooled.new_high, means[:, None], np.sqrt(taus**2 + 0.02))
    mass, total = (integrate.trapezoid(f.sum(axis=0), taus) for f in (density * below, density))
    assert mass / total == pytest.approx(0.95, abs=1e-3)


def test_exact_estimates_give_students_intervals():
    values = np.random.default_rng(0).normal(size=7)
    pooled = pool(Normal(values, np.full(7, 1e-8)), 0.95)
    margins = stats.t.ppf(0.975, 6) * values.std(ddof=1) * np.sqrt([1 / 7, 8 / 7])
    np.testing.assert_allclose([pooled.high, pooled.new_high], values.mean() + margins, rtol=1e-3)


def test_tau_and_i2_are_statsmodels_and_vanish_together():
    values, variances = np.random.default_rng(0).normal(size=8), np.full(8, 0.1)
    ours, theirs = pool(Normal(values, variances), 0.9), combine_effects(values, variances, "dl")
    expected = theirs.mean_effect_re, theirs.tau2, theirs.i2  # at equal variances this is REML
    assert (ours.estimate, ours.tau**2, ours.i2) == pytest.approx(expected, rel=0.01)
    # Cochran's Q is well above its degrees of freedom here, and the most likely tau is 0.
    lopsided = Normal(np.array([0, 0, 0, 0, 3, -3.0]), np.array([0.01] * 4 + [1, 1]))
    assert pool(lopsided, 0.95)[-2:] == (0, 0)


def test_counts_that_all_lie_at_one_edge():
    none, every = pool(counts([0] * 5, 60), 0.95), pool(counts([60] * 5, 60), 0.95)
    assert none.estimate == none.low == none.new_low == -np.inf
    assert np.log(1 / 300) < none.high < none.new_high < 0
    assert (every.low, every.new_low) == pytest.approx((-none.high, -none.new_high), rel=1e-3)


@pytest.mark.filterwarnings("error")
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    n_sites=st.sampled_from([3, 4, 30]),
    size=st.sampled_from([1, 10, 10**6]),
    tau=st.sampled_from([0, 1, 10]),
)
def test_intervals_are_nested_and_mirror_with_the_outcome(seed, n_sites, size, tau):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(size, 5 * size, n_sites)
    hits = rng.binomial(sizes, stats.logistic.cdf(rng.normal(-2, tau, n_sites)))
    pooled, mirrored = (pool(counts(each, sizes), 0.95) for each in (hits, sizes - hits))
    assert pooled.new_low <= pooled.low <= pooled.estimate <= pooled.high <= pooled.new_high
    assert pooled.new_high == pytest.approx(-mirrored.new_low, rel=1e-2, abs=1e-3)
    assert 0 <= pooled.i2 <= 1
