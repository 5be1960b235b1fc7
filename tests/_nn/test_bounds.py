"""Codes such as 99999 cost little, telling extremes keep telling, and ordinary cells stay."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

from skunderspec._nn.scaling import fit_scaling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
N_ROWS = 3000


def table(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N_ROWS, 6))
    return X, (rng.random(N_ROWS) < expit(1.5 * X[:, 0] - X[:, 1])).astype(int), rng


def scaler(X, y, earlier=None):
    scaling = fit_scaling(X, np.ones(len(y)), y, earlier)
    return lambda rows: scaling.apply(np.array(rows, dtype=float))


@pytest.mark.parametrize(
    ("code", "n_cells"),
    [(99999, 1), (99999, 12), (99999, 151), (-999, 900), (99999, 2000), (15, 300), (1e300, 2)],
)
def test_a_code_costs_no_more_than_its_cells(code, n_cells):
    (X, y, _), (X_new, y_new, _) = table(0), table(1)
    clean = LogisticRegression().fit(X, y).score(X_new, y_new)
    X[:n_cells, 0] = code
    scale = scaler(X, y)
    assert LogisticRegression().fit(scale(X), y).score(scale(X_new), y_new) > clean - 0.02


@pytest.mark.parametrize(
    ("mean", "spread", "codes"), [(3, 1, [9]), (3, 1, [8, 9]), (55, 20, [-99]), (0, 1.5, [-9, 9])]
)
@pytest.mark.parametrize("is_code", [True, False])
def test_nines_near_the_other_values_go_only_if_they_are_codes(mean, spread, codes, is_code):
    X, _, rng = table(0)
    X[:, 0] = np.round(mean + spread * X[:, 0].clip(-2, 2))
    truth = X[:, 0].copy()
    X[:300, 0] = rng.choice(codes, 300)
    y = (truth if is_code else X[:, 0]) / spread + rng.normal(size=N_ROWS)
    bounded = fit_scaling(X, np.ones(N_ROWS), y).bound(X)
    assert LinearRegression().fit(bounded, y).coef_[0] == pytest.approx(1 / spread, rel=0.06)
    assert_array_equal(bounded[300 * is_code :], X[300 * is_code :])


def test_one_far_cell_in_a_rare_class_is_no_evidence():
    X, _, rng = table(0)
    y = (rng.random(N_ROWS) < expit(X[:, 0] - 5.5)).astype(int)
    X[y.argmax(), 0] = 99999
    assert fit_scaling(X, np.ones(N_ROWS), y).gain[0] == pytest.approx(1, abs=0.05)


def test_far_cells_whose_size_tells_the_class_keep_it():
    X, _, rng = table(0)
    X[:900, 0] = rng.uniform(100, 1000, 900)
    y = (X[:, 0] > 550).astype(int)
    assert_array_equal(fit_scaling(X, np.ones(N_ROWS), y).bound(X), X)


@pytest.mark.parametrize("kind", ["two codes", "all distinct", "of every size"])
def test_far_cells_leave_a_regression_its_slope(kind):
    X, _, rng = table(0)
    y = 1.5 * X[:, 0] + rng.normal(size=N_ROWS)
    X[:300, 0] = {
        "two codes": rng.choice([99999, -999], 300),
        "all distinct": rng.uniform(1e3, 1e5, 300),
        "of every size": rng.choice([-1, 1], 300) * 10 ** rng.uniform(0.7, 5, 300),
    }[kind]
    bounded = fit_scaling(X, np.ones(N_ROWS), y).bound(X)
    assert LinearRegression().fit(bounded, y).coef_[0] == pytest.approx(1.5, abs=0.06)


@pytest.mark.parametrize("kind", ["times 500", "times 40", "saturated"])
def test_extremes_that_tell_the_class_still_do(kind):
    X, _, rng = table(0)
    y = (rng.random(N_ROWS) < 0.03).astype(int)
    X[:, 0] = rng.lognormal(0, 0.7, N_ROWS)
    X[y == 1, 0] = 5000 if kind == "saturated" else X[y == 1, 0] * int(kind.split()[1])
    scaled = scaler(X, y)(X)
    assert roc_auc_score(y, LogisticRegression().fit(scaled, y).decision_function(scaled)) > 0.995


def test_a_long_tail_and_far_cells_that_the_target_follows_are_not_clipped():
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(0, 2, N_ROWS), rng.normal(size=N_ROWS)]
    X[:60, 1] += 400
    y = X.sum(axis=1) + rng.normal(size=N_ROWS)
    assert_array_equal(fit_scaling(X, np.ones(N_ROWS), y).bound(X), X)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_ordinary_columns_keep_their_cells_and_new_ones_are_bounded(container):
    X, y, rng = table(0)
    X[:, 2], X[:, 3] = rng.poisson(0.01, N_ROWS), np.arange(N_ROWS) < 2
    X[:, 4], X[:, 5] = rng.exponential(size=N_ROWS), (X[:, 5] > 1) * rng.normal(2000, 9, N_ROWS)
    scaling = fit_scaling(container(X), np.ones(N_ROWS), y)
    assert_array_equal(scaling.bound(X), X)
    assert np.abs(scaling.apply(np.full((1, 6), 1e9))).max() < 50


def test_sparse_rows_are_bounded_like_dense_ones():
    X, y, rng = table(0)
    X[:, 0] += 100
    X[:90, 0], X[:5, 1], X[:, 2] = 0, rng.normal(1e6, 9, 5), rng.random(N_ROWS) < 0.01
    X[7, 2] = 99999
    dense, other = (fit_scaling(rows, np.ones(N_ROWS), y) for rows in (X, sparse.csr_array(X)))
    assert_allclose(other.bound(sparse.csr_array(X)).toarray(), dense.bound(X))
    assert_allclose(other.gain, dense.gain)
    assert dense.gain.min() > 0.5


def test_a_warm_start_scales_a_column_that_has_begun_to_vary():
    X, y, _ = table(0)
    first = fit_scaling(X * [0, 1, 1, 1, 1, 1], np.ones(N_ROWS), y)
    scaled = scaler(2 * X, y, first)(2 * X)
    assert_allclose(scaled.std(axis=0), [1, 2, 2, 2, 2, 2], rtol=1e-3)


@pytest.mark.parametrize("change", ["wider", "smaller", "moved", "a code"])
def test_a_warm_start_scales_a_column_anew_that_no_longer_suits_its_scale(change):
    X, y, _ = table(0)
    first = fit_scaling(X, np.ones(N_ROWS), y)
    coded = np.where(np.arange(N_ROWS) < 300, -999, X[:, 0])
    changes = {"wider": 1000 * X[:, 0], "smaller": X[:, 0] / 1000, "moved": X[:, 0] + 100}
    X[:, 0] = changes.get(change, coded)
    assert_allclose(scaler(X, y, first)(X), scaler(X, y)(X))


def test_a_warm_start_on_rows_of_one_age_keeps_the_scale():
    X, y, _ = table(0)
    first = fit_scaling(60 + 10 * X, np.ones(N_ROWS), y)
    assert fit_scaling(60 + X / 10, np.ones(N_ROWS), y, first) is first


@given(arrays(float, (12, 2), elements=st.sampled_from([0, 1, 1.5, -999, 99999, 1e30])))
def test_any_table_is_scaled_to_moderate_numbers(X):
    assert np.abs(scaler(X, np.arange(12) % 2)(X)).max() < 12
