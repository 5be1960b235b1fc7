import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from statsmodels.stats.contingency_tables import StratifiedTable

from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._sites import accuracy_on_excess, compare_sites
from skunderspec.shortcuts._trials import LinearTrial, make_folds
from skunderspec.shortcuts._weights import removal_weights, shrink, subsample


def cue_of(y, values, sites=None, units=None):
    units = np.arange(len(y)) if units is None else units
    levels = [str(value) for value in range(values.max() + 1)]
    return Cue(Sample(y, np.ones(len(y)), units, sites), "column", "", "", levels, values, None)


def draw(rng, sites, log_odds_ratios, prevalence=0.5, lean=0):
    y = 1 * (rng.random(len(sites)) < prevalence)
    return y, 1 * (rng.logistic(size=len(y)) < lean + log_odds_ratios * (y - 0.5))


def test_removal_by_hand():
    """Factors 5 and 5/9 leave 36 effective rows of 100, so each class sums to 36."""
    y, fails = np.repeat([0, 1], 100), np.arange(200) % 10 == 0
    weights = shrink(removal_weights(y, [y ^ fails], np.ones(200)), np.ones(200))
    assert_allclose(weights, np.where(fails, 1.8, 0.2))


def test_a_lone_failing_row_does_not_take_over_its_class():
    y = np.repeat([0, 1], 5000)
    weights = removal_weights(y, [y ^ (np.arange(10_000) % 5000 == 0)], np.ones(10_000))
    assert weights[0] < 0.02 * weights[y == 0].sum()


def test_one_failing_row_in_each_cell_balances_four_classes():
    y, at = np.repeat(range(4), 80), np.arange(320) % 80
    values = np.where(at < 4, at, y)
    shares = pd.crosstab(y, values, removal_weights(y, [values], np.ones(320)), aggfunc="sum")
    assert_allclose(shares, 20)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(2, 3), st.integers(1, 2))
def test_the_cues_become_independent_of_the_label_and_classes_keep_their_shares(
    seed, n_classes, n_cues
):
    rng = np.random.default_rng(seed)
    y, weights = np.arange(900) % 5 % n_classes, rng.uniform(0.5, 2, 900)
    cues = [np.where(rng.random(900) < 0.4, y, rng.integers(3, size=900)) for _ in range(n_cues)]
    wanted = removal_weights(y, cues, weights)
    fewer = subsample(y, wanted, weights, rng.permutation(900))
    for new, tolerance in (wanted, 1e-3), (fewer, 0.08):
        assert_allclose(np.bincount(y, new / new.sum()), np.bincount(y, weights / weights.sum()))
        for values in cues:
            shares = pd.crosstab(y, values, new, aggfunc="sum", normalize="index")
            assert np.ptp(shares, axis=0).max() < tolerance


def test_the_ridge_leaves_each_row_out():
    rng = np.random.default_rng(0)
    X, target = rng.normal(size=(30, 4)).astype(np.float32), rng.normal(size=30)
    X, target = X - X.mean(axis=0), target - target.mean()
    reference = SklearnRidge(3 * X.var(axis=0).sum(), fit_intercept=False)
    expected = cross_val_predict(reference, X, target, cv=LeaveOneOut())
    assert_allclose(Ridge(X, 0).fit(target[:, None])[1][:, 0], expected, atol=1e-5)


def test_the_linear_trial_is_a_cross_validated_weighted_ridge():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(80, 5)), np.arange(80) % 2, rng.uniform(0.2, 2, 80)
    trial = LinearTrial(X, cue_of(y, y).sample, 0)
    signs, folds = 2 * y - 1, make_folds(trial.sample, None, 0)
    expected = cross_val_predict(
        SklearnRidge(trial.penalty), X, signs, cv=folds, params={"sample_weight": weights}
    )
    assert_allclose(trial(weights), signs * expected, atol=1e-6)


def test_with_two_classes_and_values_the_test_is_breslow_and_days():
    sites = np.repeat([0, 1, 2], 3000)
    y, values = draw(
        np.random.default_rng(0), sites, np.array([2, 2.05, 2])[sites], (1 + sites) / 5
    )
    tables = [pd.crosstab(y[sites == site], values[sites == site]).values for site in range(3)]
    expected = StratifiedTable(tables).test_equal_odds().pvalue
    assert 0.01 < expected < 0.9
    assert compare_sites(cue_of(y, values, sites)).p_value == pytest.approx(expected, rel=0.03)


def test_the_spread_is_that_of_the_sites_log_odds_ratios():
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(30), 500)
    ratios = rng.normal(2, 0.7, 30)
    test = compare_sites(cue_of(*draw(rng, sites, ratios[sites]), sites))
    assert test.spread == pytest.approx(ratios.std(), rel=0.15)


@pytest.mark.parametrize(("n_sites", "size", "n_copies"), [(40, 25, 1), (3, 60, 8)])
def test_the_level_holds_whatever_each_sites_prevalence_and_share_of_the_cue(
    n_sites, size, n_copies
):
    rng, sites, p_values = np.random.default_rng(0), np.repeat(np.arange(n_sites), size), []
    rows = np.repeat(np.arange(len(sites)), n_copies)
    for _ in range(150):
        prevalence, lean = rng.uniform(0.2, 0.8, n_sites), rng.normal(0, 0.5, n_sites)
        y, values = draw(rng, sites, 3, prevalence[sites], lean[sites])
        p_values.append(compare_sites(cue_of(y[rows], values[rows], sites[rows], rows)).p_value)
    assert 0.005 < np.mean(np.array(p_values) <= 0.05) < 0.1


def test_the_accuracy_on_the_extra_failures_is_told_from_that_on_the_others():
    """A tenth of the rows fail everywhere, and are right. One site adds as many that are wrong."""
    at, sites = np.arange(8000), np.repeat([0, 1], 4000)
    y, common, extra = at % 2, at // 2 % 10 == 0, (at // 2 % 10 == 1) & (sites == 1)
    test = compare_sites(cue_of(y, y ^ (common | extra), sites))
    assert accuracy_on_excess(test, 1.0 * ~extra) == pytest.approx(0, abs=0.02)
    assert accuracy_on_excess(test, 1.0 * ~common) == pytest.approx(1, abs=0.02)
