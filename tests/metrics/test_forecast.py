"""The forecast on rows whose truth is known. benchmarks/forecast.py measures the coverage."""

from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit

from benchmarks._simulated_sites import Design
from benchmarks.forecast import describe
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import environment_forecast, environment_report
from skunderspec.metrics._scales import likelihood

RNG, DESIGN = np.random.default_rng(0), Design(events=200, i2=0.9)
Y, P, SITES = DESIGN.draw_rows(*DESIGN.sites(6, RNG), RNG)
NEXT = ["new_low", "new_high"]
forecast = partial(environment_forecast, threshold=0.3)
ignore_gaps = pytest.mark.filterwarnings("ignore:The forecast leaves out")


def likelihoods(*rows, threshold=0.3):
    sites = describe(*rows, threshold=threshold)
    return {
        name: likelihood([site.estimates[name] for site in sites], scale)
        for name, scale in sites[0].scales.items()
    }


def test_a_share_of_plain_rows_is_pooled_as_its_own_counts():
    found = likelihoods(Y, P, SITES)["sensitivity"]
    np.testing.assert_allclose(found.hits, np.bincount(SITES, Y & (P >= 0.3)))
    np.testing.assert_allclose(found.sizes, np.bincount(SITES, Y))


def test_large_sites_have_the_estimates_and_variances_of_statsmodels():
    found, y, x = likelihoods(Y, P, SITES), Y[SITES == 0], logit(P[SITES == 0])
    fit = partial(sm.GLM, y, family=sm.families.Binomial())
    for name, model in {
        "slope": fit(sm.add_constant(x)),
        "intercept": fit(x * 0 + 1, offset=x),
    }.items():
        (values, variances, _), theirs = found[name].approximation(), model.fit(cov_type="HC0")
        assert values[0] == pytest.approx(theirs.params[-1], abs=0.1 * theirs.bse[-1])
        assert variances[0] == pytest.approx(theirs.bse[-1] ** 2, rel=0.05)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_variances_are_those_of_repeated_sampling(n_classes):
    """Of 120 identical sites, whose patients have two similar rows of unequal weight."""
    rng, patients = np.random.default_rng(1), np.arange(120 * 400) // 2
    p = rng.dirichlet(np.full(n_classes, 0.7), len(patients) // 2)[patients].round(3) + 1e-3
    p, sites = p / p.sum(axis=1, keepdims=True), patients // 200
    luck = np.where(rng.random(len(p)) < 0.8, rng.random(len(p))[patients], rng.random(len(p)))
    y = np.minimum((luck[:, None] > p.cumsum(axis=1)).sum(axis=1), n_classes - 1)
    found = likelihoods(y, p, sites, patients, rng.gamma(4, size=len(p)), threshold=0.6)
    for name in found.keys() - {"ece", "ece_beyond_noise"}:
        values, variances, _ = found[name].approximation()
        assert np.sqrt(variances.mean()) == pytest.approx(values.std(), rel=0.2), name
    # The model is calibrated.
    assert found["ece_beyond_noise"].values.mean() == pytest.approx(0, abs=0.008)


def test_the_typical_site_is_in_the_middle_of_the_report():
    report = environment_report(Y, P, groups=SITES, threshold=0.3, n_resamples=0).iloc[:, 2:]
    table = forecast(Y, P, groups=SITES)
    assert list(table.columns) == ["estimate", "low", "high", "new_low", "new_high", "tau", "i2"]
    assert list(table.index) == list(report.columns)
    assert ((table["estimate"] - report.mean()).abs() < 0.3 * report.std()).all()
    assert (table["tau"] == 0).equals(table["i2"] == 0)


@ignore_gaps
@pytest.mark.parametrize("design", [DESIGN, Design(events=4, i2=0.7, prevalence=0.05)])
def test_the_interval_holds_the_true_values_of_new_sites(design):
    rng = np.random.default_rng(0)
    truth = design.true_values(*(sites := design.sites(100, rng)))
    y, p, groups = design.draw_rows(*sites, rng)
    table = forecast(y, p, groups=groups, threshold=design.threshold, confidence_level=0.8)
    held = (truth.ge(table["new_low"]) & truth.le(table["new_high"])).mean()
    assert (held > 0.7).all()
    assert held.median() < 0.9


@ignore_gaps
def test_few_events_at_each_of_many_sites_bias_nothing():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-4.8, 1, 20_000))
    y = rng.random(len(p)) < p
    table = environment_forecast(y, p, groups=np.arange(len(p)) // 200)
    typical = table["estimate"]
    assert typical["observed_expected"] == pytest.approx(y.sum() / p.sum(), abs=0.03)
    assert typical["brier"] == pytest.approx(np.mean((y - p) ** 2), rel=0.03)
    for name, ideal in {"observed_expected": 1, "intercept": 0, "slope": 1}.items():
        assert table.loc[name, "low"] < ideal < table.loc[name, "high"]


@ignore_gaps
def test_sites_with_no_events_where_many_are_expected_widen_the_forecast():
    rng, sites = np.random.default_rng(0), np.arange(3600) // 600
    p = rng.uniform(0, 0.2, 3600)
    table = environment_forecast((rng.random(3600) < p) & (sites > 1), p, groups=sites)
    assert table.loc["observed_expected", "new_low"] < 0.02
    assert table.loc["intercept", "new_low"] < -4
    assert table.loc["brier", "new_low"] < np.mean(p**2)


@ignore_gaps
def test_a_site_where_the_model_finds_nobody_widens_the_forecast():
    places, sites = np.arange(4000) % 400, np.arange(4000) // 400
    is_found = ((places < 73) | (places > 380)) & (sites > 0)
    table = forecast(places < 95, np.where(is_found, 0.6, 0.1), groups=sites)
    # At the most likely tau alone it is [0.07, 0.98].
    assert table.loc["sensitivity", NEXT].tolist() == pytest.approx([0.02, 0.99], abs=0.01)


def test_separated_outcomes_count_towards_a_steep_slope():
    usual, y = forecast(Y, P, groups=SITES), np.where(SITES == 0, P > 0.6, Y)
    table = forecast(y, P, groups=SITES)
    assert table.loc["slope", "new_high"] > 2 * usual.loc["slope", "new_high"]
    assert table.loc["auc", "new_high"] > 0.99


def test_a_tiny_site_whose_rows_agree_does_not_take_over():
    alike = np.arange(len(Y)) % 6
    y, p, sites = np.r_[Y, False, False], np.r_[P, 0.35, 0.35], np.r_[alike, 9, 9]
    with pytest.warns(EnvironmentWarning, match="environment 9 for slope, auc, sensitivity, npv"):
        table = forecast(y, p, groups=sites)
    rows, expected = ["brier", "net_benefit"], forecast(Y, P, groups=alike)
    np.testing.assert_allclose(
        table.loc[rows, "low":"high"], expected.loc[rows, "low":"high"], 0.03
    )


def test_copies_of_a_patient_add_no_evidence():
    rows = np.repeat(np.arange(len(Y)), 3)
    table = forecast(Y[rows], P[rows], groups=SITES[rows], clusters=rows)
    np.testing.assert_allclose(table[NEXT], forecast(Y, P, groups=SITES)[NEXT], atol=1e-3)
    with pytest.raises(ValueError, match="Each environment is a single cluster"):
        forecast(Y, P, groups=SITES, clusters=SITES)


def test_too_few_sites_are_named():
    with pytest.warns(EnvironmentWarning, match="too few environments to forecast any measure"):
        two, one = (forecast(Y, P, groups=SITES % k) for k in (2, 1))
    assert two.isna().all().tolist() == [False, False, False, True, True, False, False]
    assert one.dropna(axis=1).columns.tolist() == ["estimate"]
    assert one.loc["observed_expected", "estimate"] == pytest.approx(Y.sum() / P.sum(), rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@settings(max_examples=10)
@given(
    seed=st.integers(0, 10**6),
    sizes=st.lists(st.integers(3, 40), min_size=3, max_size=5),
    shift=st.sampled_from([-6, -2, 0, 3]),
    spread=st.sampled_from([0, 1, 8, 100]),
    with_scores=st.booleans(),
    clustered=st.booleans(),
)
def test_intervals_hold_their_estimates_in_any_order(
    seed, sizes, shift, spread, with_scores, clustered
):
    rng, sites = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    p, new = (expit(shift + spread * rng.normal(size=size)) for size in (len(sites), 12))
    y, weights = rng.random(len(p)) < p**0.5, rng.integers(1, 4, len(p))
    clusters, order = np.arange(len(p)) // (1 + clustered), rng.permutation(len(p))
    options = {"clusters": clusters, "sample_weight": weights}
    predict = partial(forecast, y_prob_new=new if with_scores else None)
    table = predict(y, p, groups=sites, **options).iloc[:, :7]
    nested = table[["new_low", "low", "estimate", "high", "new_high"]].clip(-1e300, 1e300)
    assert not (nested.diff(axis=1) < -1e-9).any(axis=None)
    assert nested.loc["auc":].drop("net_benefit").stack().dropna().between(0, 1).all()
    shuffled = {name: values[order] for name, values in options.items()}
    names = np.array(list("zyxwv"))[sites[order]]
    again = predict(y[order], p[order], groups=names, **shuffled).iloc[:, :7]
    np.testing.assert_allclose(again, table, rtol=1e-3, atol=1e-3)

    report = environment_report(
        y, p, groups=sites, threshold=0.3, n_resamples=10, random_state=0, **options
    )
    for name in table.index:
        assert not (report[[f"{name}_low", name, f"{name}_high"]].diff(axis=1) < 0).any(axis=None)
