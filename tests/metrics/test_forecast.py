"""Pooling against known values and statsmodels. benchmarks/forecast.py measures the coverage."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.special import expit, logit
from statsmodels.stats.meta_analysis import combine_effects

from benchmarks.forecast import draw_rows, true_risks, true_values
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import environment_forecast, environment_report
from skunderspec.metrics._forecast import site_estimates
from skunderspec.metrics._pooling import pool
from skunderspec.metrics._site import ReportSettings, read_sample
from skunderspec.metrics._standard_errors import scales

RNG = np.random.default_rng(0)
Y, P, SITES = draw_rows(true_risks(6, 0.9, RNG), RNG)
UNEQUAL = np.array([0.6, 0.9, 1, 1.3]), np.array([0.01, 0.04, 0.01, 0.09])
forecast = partial(environment_forecast, threshold=0.3)


def by_site(y, p, groups, clusters=None, weights=None, threshold=0.3):
    sample, _, codes = read_sample(y, p, groups, clusters, weights, None, None)
    return site_estimates(sample, codes, ReportSettings(threshold, 0.95, 15, "uniform"))


def test_known_values():
    pooled = pool(np.array([0.6, 0.8, 1, 1.2, 1.4]), np.full(5, 0.01), "reml", 0.95)
    assert pooled == pytest.approx([1, 0.6074, 1.3926, -0.0555, 2.0555, 0.3, 0.9], abs=5e-5)
    assert pool(*UNEQUAL, "reml", 0.95).tau ** 2 == pytest.approx(0.0462, abs=5e-5)
    alike = pool(np.array([0.99, 1, 1.01]), np.full(3, 0.04), "reml", 0.95)
    assert (alike.tau, alike.low, alike.high) == pytest.approx((0, 0.5032, 1.4968), abs=5e-5)


def test_pooling_agrees_with_statsmodels():
    values, variances = RNG.normal(size=8), np.full(8, 0.1)  # REML is then DerSimonian-Laird
    ours, theirs = pool(values, variances, "reml", 0.9), combine_effects(values, variances, "dl")
    assert ours[:3] == pytest.approx([theirs.mean_effect_re, *theirs.conf_int(0.1, True)[3]])
    assert (ours.tau**2, ours.i2) == pytest.approx((theirs.tau2, theirs.i2))
    # Given tau, Hartung and Knapp's interval is that of weighted least squares.
    variances = RNG.uniform(0.01, 0.5, 8)
    ours = pool(values, variances, "reml", 0.95)
    fit = sm.WLS(values, np.ones(8), 1 / (variances + ours.tau**2)).fit()
    widening = 1 / min(np.sqrt(fit.scale), 1)
    assert ours.estimate == pytest.approx(fit.params[0])
    assert ours.high - ours.low == pytest.approx(widening * np.ptp(fit.conf_int()))
    assert ours.i2 == pytest.approx(combine_effects(values, variances, "dl").i2)


def test_the_posterior_agrees_with_direct_integration():
    (values, variances), pooled = UNEQUAL, pool(*UNEQUAL, "bayes", 0.9)
    means, taus = np.linspace(-25, 25, 5001), np.geomspace(1e-3, 8, 300)
    totals = variances + taus[:, None] ** 2
    likelihood = stats.norm.pdf(values, means[:, None, None], np.sqrt(totals)).prod(axis=2)
    density = likelihood * taus * np.sqrt((totals**-2).sum(axis=1))
    below = stats.norm.cdf(pooled.new_high, means[:, None], taus)
    mass, total = (integrate.trapezoid(f.sum(axis=0), taus) for f in (density * below, density))
    assert mass / total == pytest.approx(0.95, abs=1e-3)


def test_with_exact_estimates_the_posterior_gives_students_intervals():
    values = RNG.normal(size=7)
    pooled, t = pool(values, np.full(7, 1e-8), "bayes", 0.95), stats.t(6, values.mean())
    margins = (t.ppf(0.975) - values.mean()) * values.std(ddof=1) * np.sqrt([1 / 7, 8 / 7])
    np.testing.assert_allclose([pooled.high, pooled.new_high], values.mean() + margins, rtol=1e-4)


def test_the_variances_of_the_slope_and_intercept_are_statsmodels_robust_ones():
    y, p = Y[SITES == 0], P[SITES == 0]
    ours, fit = by_site(y, p, np.zeros(len(y))), partial(sm.GLM, y, family=sm.families.Binomial())
    slope, correction = fit(sm.add_constant(logit(p))), len(y) / (len(y) - 1)
    largest = max(slope.fit(cov_type=kind).bse[1] for kind in ("HC0", "nonrobust"))
    assert ours["slope"].variances == pytest.approx(correction * largest**2, rel=1e-4)
    intercept = fit(np.ones(len(y)), offset=logit(p)).fit(cov_type="HC0")
    assert ours["intercept"].variances == pytest.approx(correction * intercept.bse**2, rel=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_variances_are_those_of_repeated_sampling(n_classes):
    """Of 300 identical sites, whose patients have two similar rows of unequal weight."""
    rng, patients = np.random.default_rng(1), np.arange(300 * 400) // 2
    p = rng.dirichlet(np.full(n_classes, 0.7), len(patients) // 2)[patients].round(3) + 1e-3
    p, sites = p / p.sum(axis=1, keepdims=True), patients // 200
    luck = np.where(rng.random(len(p)) < 0.8, rng.random(len(p))[patients], rng.random(len(p)))
    y = np.minimum((luck[:, None] > p.cumsum(axis=1)).sum(axis=1), n_classes - 1)
    found = by_site(y, p, sites, patients, rng.gamma(4, size=len(p)), threshold=0.6)
    for name in found.keys() - {"ece", "ece_beyond_noise"}:
        values, variances, _ = found[name]
        assert np.sqrt(variances.mean()) == pytest.approx(values.std(), rel=0.15), name
    # The model is calibrated.
    assert found["ece_beyond_noise"].values.mean() == pytest.approx(0, abs=0.005)


def test_the_typical_site_is_the_pooled_report_on_each_scale():
    report = environment_report(Y, P, groups=SITES, threshold=0.3, n_resamples=0).iloc[:, 2:]
    table, estimates = forecast(Y, P, groups=SITES), by_site(Y, P, SITES)
    assert list(table.columns) == ["estimate", "low", "high", "new_low", "new_high", "tau", "i2"]
    assert list(table.index) == list(report.columns)
    for name, column in report.items():
        np.testing.assert_allclose(scales(True, 0.3)[name].undo(estimates[name].values), column)
    weights = 1 / (estimates["auc"].variances + table.loc["auc", "tau"] ** 2)
    typical = expit(np.average(logit(report["auc"]), weights=weights))
    assert table.loc["auc", "estimate"] == pytest.approx(typical)


@pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")
def test_the_interval_holds_the_true_values_of_new_sites():
    rng = np.random.default_rng(0)
    truth = true_values(true_risks(100, 0.9, rng))
    y, p, sites = draw_rows(true_risks(100, 0.9, rng), rng)
    table = forecast(y, p, groups=sites, confidence_level=0.8)
    held = (truth.ge(table["new_low"]) & truth.le(table["new_high"])).mean()
    assert held.drop("ece").between(0.65, 0.95).all()
    assert held["ece"] > 0.75  # its lower end errs on the safe side
    assert table.loc["slope", "i2"] == pytest.approx(0.9, abs=0.05)


def test_a_site_with_no_events_counts_with_half_of_one():
    y, p, sites = np.r_[Y, [False] * 99], np.r_[P, [0.02] * 99], np.r_[SITES, [9] * 99]
    with pytest.warns(EnvironmentWarning, match="environment 9 for slope, auc, sensitivity, ppv"):
        table = forecast(y, p, groups=sites)
    found = by_site(y, p, sites)
    assert np.exp(found["observed_expected"].values[-1]) == pytest.approx(0.005 / 0.02)
    assert found["intercept"].values[-1] == pytest.approx(logit(0.005) - logit(0.02))
    assert expit(found["accuracy"].values[-1]) == pytest.approx(0.995)
    pd.testing.assert_series_equal(table.loc["auc"], forecast(Y, P, groups=SITES).loc["auc"])
    assert np.isfinite(table).all(axis=None)


def test_an_auc_of_one_counts_and_its_slope_does_not():
    y = np.where(SITES == 0, P > 0.8, Y)
    with pytest.warns(EnvironmentWarning, match=r"environment 0 for slope\."):
        forecast(y, P, groups=SITES)
    n_events = y[SITES == 0].sum()
    assert expit(by_site(y, P, SITES)["auc"].values[0]) == pytest.approx(1 - 0.5 / (n_events + 1))


def test_a_tiny_site_whose_rows_agree_does_not_take_over():
    alike = np.arange(len(Y)) % 6
    y, p, sites = np.r_[Y, False, False], np.r_[P, 0.35, 0.35], np.r_[alike, 9, 9]
    with pytest.warns(EnvironmentWarning):
        table = forecast(y, p, groups=sites)
    rows, expected = ["brier", "net_benefit"], forecast(Y, P, groups=alike)
    np.testing.assert_allclose(
        table.loc[rows, "low":"high"], expected.loc[rows, "low":"high"], 0.03
    )


@pytest.mark.parametrize("method", ["reml", "bayes"])
def test_too_few_sites_are_named(method):
    with pytest.warns(EnvironmentWarning, match="too few environments to forecast any measure"):
        two, one = (forecast(Y, P, groups=SITES % k, method=method) for k in (2, 1))
    assert two.isna().all().tolist() == [False, False, False, True, True, False, False]
    assert one.dropna(axis=1).columns.tolist() == ["estimate"]
    assert one.loc["observed_expected", "estimate"] == pytest.approx(Y.sum() / P.sum())


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    sizes=st.lists(st.integers(3, 40), min_size=3, max_size=5),
    shift=st.sampled_from([-6, -2, 0, 3]),
    spread=st.sampled_from([0, 1, 8, 100]),
    method=st.sampled_from(["reml", "bayes"]),
    clustered=st.booleans(),
)
def test_intervals_hold_their_estimates_in_any_order(seed, sizes, shift, spread, method, clustered):
    rng, sites = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    p = expit(shift + spread * rng.normal(size=len(sites)))
    y, weights = rng.random(len(p)) < p**0.5, rng.integers(1, 4, len(p))
    clusters, order = np.arange(len(p)) // (1 + clustered), rng.permutation(len(p))
    options = {"clusters": clusters, "sample_weight": weights}
    table = forecast(y, p, groups=sites, method=method, **options)
    nested = table[["new_low", "low", "estimate", "high", "new_high"]]
    assert not (nested.diff(axis=1) < -1e-9).any(axis=None)
    assert nested.loc["auc":].drop("net_benefit").stack().dropna().between(0, 1).all()
    shuffled = {name: values[order] for name, values in options.items()}
    names = np.array(list("zyxwv"))[sites[order]]
    again = forecast(y[order], p[order], groups=names, method=method, **shuffled)
    np.testing.assert_allclose(again, table, rtol=1e-3, atol=1e-5)

    report = environment_report(
        y, p, groups=sites, threshold=0.3, n_resamples=10, random_state=0, **options
    )
    for name in table.index:
        assert not (report[[f"{name}_low", name, f"{name}_high"]].diff(axis=1) < 0).any(axis=None)
