"""Intervals where a bootstrap has too little to resample, and probabilities of 0 or 1."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier

from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import calibration_slope, environment_report, invariance_test

pytestmark = pytest.mark.filterwarnings(
    "ignore::skunderspec.exceptions.EnvironmentWarning", "error::RuntimeWarning"
)
RISKS = np.linspace(0.05, 0.95, 30)


def intervals(y, p, **options):
    row = environment_report(y, p, groups=np.zeros(len(y)), random_state=0, **options).iloc[0]
    return lambda name: (row[f"{name}_low"], row[f"{name}_high"])


def exact(k, n):
    return pytest.approx(tuple(stats.binomtest(k, n).proportion_ci()))


def test_no_events():
    interval = intervals(np.zeros(100), np.full(100, 0.02), threshold=0.1)
    assert interval("observed_expected") == pytest.approx((0, 1.844), abs=5e-4)
    assert interval("npv") == interval("specificity") == exact(100, 100)
    rate = stats.binomtest(0, 100).proportion_ci().high
    assert interval("brier") == pytest.approx((0.02**2, rate * 0.98**2 + (1 - rate) * 0.02**2))
    assert interval("net_benefit") == pytest.approx((-rate / 9, rate))
    assert np.isnan([interval("auc"), interval("sensitivity"), interval("ppv")]).all()


def test_nothing_but_events():
    low, high = intervals(np.ones(20), np.full(20, 0.8))("observed_expected")
    assert (0.8 * low, 0.8 * high) == exact(20, 20)


def test_separated_rows():
    interval = intervals(RISKS > 0.5, RISKS)
    assert interval("accuracy") == pytest.approx((0.884, 1), abs=5e-4)
    assert interval("auc") == pytest.approx((0.865, 1), abs=0.005)
    assert intervals(RISKS < 0.5, RISKS)("auc") == pytest.approx((0, 0.135), abs=0.005)


def test_several_classes_that_are_always_right():
    y = np.arange(30) % 3
    interval = intervals(y, 0.1 + 0.7 * np.eye(3)[y])
    assert interval("accuracy") == exact(30, 30)
    assert 0.85 < interval("auc")[0] < 0.99
    assert interval("brier")[1] == pytest.approx(0.884 * 0.06 + 0.116 * 1.46, abs=1e-3)


def test_one_event():
    interval = intervals(np.arange(30) == 20, np.full(30, 0.1) + RISKS / 1e9)
    assert np.isnan([interval("auc"), interval("slope")]).all()
    assert interval("observed_expected") == pytest.approx(
        stats.chi2.ppf([0.025, 0.975], [2, 4]) / 6
    )
    assert tuple(expit(np.add(interval("intercept"), logit(0.1)))) == exact(1, 30)


def test_copies_of_a_patient_are_one_trial():
    copies = np.arange(120) // 4
    interval = intervals(RISKS[copies] > 0.5, RISKS[copies], clusters=copies)
    assert interval("accuracy") == exact(30, 30)


def test_intervals_hold_the_truth_with_two_expected_events():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-4, 1.2, 60 * 200))
    y, report = rng.random(len(p)) < p, partial(environment_report, threshold=0.05, random_state=0)
    truth = report(y, p, groups=np.zeros(len(p)), n_resamples=0).iloc[0, 2:].drop(["ece", "slope"])
    table = report(y, p, groups=np.arange(len(p)) // 60, n_resamples=100)
    for name, value in truth.items():
        missed = (value < table[f"{name}_low"]) | (value > table[f"{name}_high"])
        assert missed.mean() < 0.08, name


def test_a_small_forests_zeros_and_ones_do_not_decide_the_slope():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 6))
    y = 1.5 * X[:, 0] - X[:, 1] > rng.logistic(size=3000)
    forest = RandomForestClassifier(20, random_state=0).fit(X[::2], y[::2])
    y, p = y[1::2], forest.predict_proba(X[1::2])[:, 1]
    inner = (p > 0) & (p < 1)
    message = f"0 or 1 in {np.sum(~inner)} of 1,500 rows, and wrong in {np.sum(p == ~y)} of"
    with pytest.warns(UserWarning, match=message):
        slope = calibration_slope(y, p)
    with pytest.warns(UserWarning, match=message):
        low, high = intervals(y, p, n_resamples=100)("slope")
    assert slope == pytest.approx(calibration_slope(y[inner], p[inner]))
    assert 0.6 < low < slope < high < 1.2


def test_sites_with_too_few_clusters_are_not_compared():
    rng = np.random.default_rng(0)
    p, sites = rng.uniform(size=900), np.arange(900) % 3
    test = partial(invariance_test, rng.random(900) < p, p, groups=sites, random_state=0)
    with pytest.warns(EnvironmentWarning, match="0, 1, 2 has fewer than 3 clusters"):
        assert np.isnan(test(clusters=sites).pvalue)
    clusters = np.where(sites == 1, -1, np.arange(900))
    with pytest.warns(EnvironmentWarning, match="Environment 1 has fewer"):
        result = test(clusters=clusters)
    without = test(clusters=clusters, sample_weight=sites != 1)
    assert result.pvalue == without.pvalue
    np.testing.assert_equal(result.environment_pvalues, np.insert(without[-1], 1, np.nan))
