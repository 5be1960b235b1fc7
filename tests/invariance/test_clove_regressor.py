"""CLOvERegressor recovers the causal weights, and is least squares without its penalty."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_squared_error

from skunderspec import CLOvERegressor
from skunderspec.datasets import make_linear_gaussian_regression
from skunderspec.exceptions import CollapseWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def data():
    return make_linear_gaussian_regression(1000, n_invariant=3, n_spurious=2, random_state=0)


def fit(data, y=None, **settings):
    model = CLOvERegressor(random_state=0, **settings)
    return model.fit(data.X, data.y if y is None else y, groups=data.groups)


@pytest.mark.parametrize(
    "settings",
    [{}, {"kernel": "laplacian", "warm_up": 10}, {"batch_size": 4000, "max_iter": 200}],
    ids=["default", "laplacian", "minibatches"],
)
def test_the_causal_weights_are_recovered(data, settings):
    assert_allclose(fit(data, **settings).coef_, data.coef, atol=0.1)


def test_a_network_predicts_where_least_squares_fails(data):
    errors = [
        mean_squared_error(data.y_test, model.predict(data.X_test))
        for model in (fit(data, hidden_layer_sizes=(4,)), LinearRegression().fit(data.X, data.y))
    ]
    assert errors[0] < 1.5
    assert errors[1] > 3


def test_without_a_penalty_it_is_least_squares(data):
    y = 1000 * data.y - 50
    model, reference = fit(data, y, penalty_weight=0, alpha=0), LinearRegression().fit(data.X, y)
    assert_allclose(model.coef_, reference.coef_, atol=0.1)
    assert model.intercept_ == pytest.approx(reference.intercept_, abs=0.1)


def test_the_units_of_y_do_not_matter(data):
    plain, scaled = fit(data, max_iter=20), fit(data, 1e6 * data.y + 7, max_iter=20)
    assert_allclose((scaled.predict(data.X_test) - 7) / 1e6, plain.predict(data.X_test), atol=1e-3)


def test_a_module_predicts_in_the_units_of_y(data):
    model = fit(data, 5 * data.y + 2, module=lambda: torch.nn.Linear(5, 1), solver="lbfgs")
    assert_allclose(model.module_.weight.detach()[0], 5 * data.coef, atol=0.5)
    assert model.module_.bias.item() == pytest.approx(2, abs=0.5)


def test_the_automatic_weight_falls_when_the_noise_differs_between_environments(data):
    noise = np.random.default_rng(0).normal(size=len(data.y)) * (data.groups % 2) * 2
    X = data.X[:, ~data.spurious]
    model = CLOvERegressor(random_state=0).fit(X, data.y + noise, groups=data.groups)
    assert model.penalty_weight_ < len(X) / 50
    insistent = CLOvERegressor(penalty_weight=len(X) / 10, random_state=0)
    with warnings.catch_warnings(action="ignore", category=CollapseWarning):
        insistent.fit(X, data.y + noise, groups=data.groups)
    assert model.score(X, data.y) > insistent.score(X, data.y) + 0.1


def test_a_constant_target_is_predicted(data):
    assert_allclose(fit(data, np.full(len(data.y), 3.5), max_iter=5).predict(data.X_test), 3.5)


@pytest.mark.parametrize("code", [99999, -999])
def test_a_code_among_the_targets_is_refused_unless_its_rows_have_no_weight(code):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y, sites = np.r_[code, 50 + 10 * X[1:, 0]], np.arange(200) % 2
    model = CLOvERegressor(penalty_weight=0)
    with pytest.raises(ValueError, match=f"y is {code} "):
        model.fit(X, y, groups=sites)
    model.fit(X, y, groups=sites, sample_weight=y != code)
    assert model.coef_[0] == pytest.approx(10, abs=0.1)
