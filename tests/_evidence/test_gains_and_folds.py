import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from skunderspec._evidence import (
    Check,
    assign_folds,
    checks_table,
    evidence_weights,
    paired_gain,
    sample_rows,
    split_folds,
)

DIFFERENCES = np.random.default_rng(0).normal(0.2, size=60)


def test_a_gain_over_rows_is_the_t_test():
    gain = paired_gain(DIFFERENCES, np.arange(60))
    test = stats.ttest_1samp(DIFFERENCES, 0, alternative="greater")
    assert gain.p_value == pytest.approx(test.pvalue)
    assert gain.lower_bound(0.9) == pytest.approx(test.confidence_interval(0.9).low)


def test_a_gain_over_clusters_has_the_sandwich_error():
    units = np.arange(60) // 5
    fit = sm.OLS(DIFFERENCES, np.ones(60)).fit(cov_type="cluster", cov_kwds={"groups": units})
    assert paired_gain(DIFFERENCES, units).error == pytest.approx(fit.bse[0])


@given(scale=st.floats(1e-6, 1e6), n_copies=st.integers(1, 5))
def test_neither_the_weights_scale_nor_copies_add_evidence(scale, n_copies):
    weights, units = 1 + np.arange(60) % 3, np.tile(np.arange(60), n_copies)
    expected = paired_gain(DIFFERENCES, np.arange(60), weights)
    found = paired_gain(DIFFERENCES[units], units, scale * weights[units])
    assert_allclose(list(vars(found).values()), list(vars(expected).values()))
    assert evidence_weights(scale * weights[units], units).sum() == pytest.approx(120**2 / 280)


def test_one_unit_is_no_evidence():
    gain = paired_gain(DIFFERENCES + 9, np.zeros(60, dtype=int))
    assert (gain.p_value, gain.lower_bound()) == (1, -np.inf)
    assert split_folds(np.zeros(60), 5) == []


@given(seed=st.integers(0, 999), n_folds=st.integers(2, 6))
def test_folds_keep_units_whole_and_spread_a_rare_class(seed, n_folds):
    rng = np.random.default_rng(seed)
    units, y = 3 * rng.integers(80, size=300), rng.random(300) < 0.05
    folds = assign_folds(units, n_folds, strata=y, random_state=seed)
    assert len(set(zip(units, folds, strict=True))) == len(set(units))
    sick_units = [len(set(units[y & (folds == fold)])) for fold in range(n_folds)]
    assert np.ptp(sick_units) <= 1
    held_out = [test for _, test in split_folds(units, n_folds, strata=y, random_state=seed)]
    assert sorted(np.concatenate(held_out)) == list(range(300))


def test_a_sample_sees_both_of_two_alternating_classes():
    assert np.mean(sample_rows(12_000, 3000) % 2) == pytest.approx(0.5, abs=0.03)


def test_the_table_tells_three_outcomes_apart():
    checks = [Check.at_most("a", 1, 2), Check.at_least("b", np.nan, 2), Check.not_reached("c")]
    assert checks_table(checks)["outcome"].tolist() == ["passed", "failed", "not reached"]
