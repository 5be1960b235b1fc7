import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import chi2_contingency

from skunderspec.reweighting._difficulty import compare_difficulty, find_hard_rows
from skunderspec.reweighting._refitter import Answers
from skunderspec.reweighting._weights import balance_classes, subsample, upweight


def test_upweighting_by_hand():
    """Factors 5 and 5/9 leave 3.6 effective rows of 10, so each class sums to 3.6."""
    y, marked = np.repeat([0, 1], 10), np.arange(20) % 10 == 0
    assert_allclose(upweight(y, marked, np.ones(20)), np.where(marked, 1.8, 0.2))


def test_a_lone_marked_row_does_not_take_over_its_class():
    weights = upweight(np.zeros(5000, dtype=int), np.arange(5000) == 0, np.ones(5000))
    assert weights[0] / weights[1] == pytest.approx(100)


@given(st.integers(0, 999), st.floats(0, 1))
def test_both_methods_keep_the_shares_of_the_classes_and_every_marked_row(seed, share):
    rng = np.random.default_rng(seed)
    y, marked, weights = np.arange(90) % 5 % 3, rng.random(90) < share, rng.lognormal(size=90)
    for new in upweight(y, marked, weights), subsample(y, marked, weights, rng.random(90)):
        assert_allclose(np.bincount(y, new / new.sum()), np.bincount(y, weights / weights.sum()))
        assert new.min() >= 0
        assert new[marked].all()


def test_balancing_hides_each_environments_prevalence():
    environments = np.repeat([0, 1], [2000, 4000])
    y = (np.arange(6000) % 10 < np.where(environments, 7, 1)).astype(int)
    totals = pd.Series(balance_classes(y, environments, np.ones(6000))).groupby([environments, y])
    assert_allclose(totals.sum(), [1000, 1000, 2000, 2000], rtol=0.02)


def test_the_least_sure_rows_are_hard_even_if_they_are_right():
    answers = Answers(np.arange(100) != 50, np.linspace(0.6, 1, 100))
    hard = find_hard_rows(answers, np.zeros(100, dtype=int))
    assert np.flatnonzero(hard).tolist() == [0, 1, 2, 3, 4, 50]


def compare(hard, y, environments, seed=0):
    rng = np.random.RandomState(seed)
    return compare_difficulty(hard, y, environments, np.ones(len(y)), rng)


def test_with_one_class_the_p_value_is_pearsons():
    environments = np.repeat([0, 1, 2], 1000)
    hard = np.tile(np.arange(1000), 3) < np.array([120, 100, 128])[environments]
    result = compare(hard, 0 * environments, environments)
    expected = chi2_contingency(pd.crosstab(hard, environments)).pvalue
    assert result.p_value == pytest.approx(expected, abs=0.03)
    assert result.easy.tolist() == [1]
    assert result.ratio == pytest.approx(100 / 124)


def test_the_level_holds_for_many_small_environments_of_unequal_prevalence():
    rng, environments, p_values = np.random.default_rng(0), np.arange(1000) % 50, []
    for seed in range(200):
        y = (rng.random(1000) < 0.1 + environments / 60).astype(int)
        hard = rng.random(1000) < np.where(y, 0.1, 0.01)
        p_values.append(compare(hard, y, environments, seed).p_value)
    assert 0.01 < np.mean(np.array(p_values) <= 0.05) < 0.09
