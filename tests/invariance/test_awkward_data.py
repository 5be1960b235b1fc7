"""Rare events, heavy tails, unequal weights and one-class groups, against scikit-learn's fits."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

from skunderspec import CLOvEClassifier, CLOvERegressor, MultiEnvironmentClassifier
from skunderspec.exceptions import CollapseWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rows(n_rows=3000, intercept=0, seed=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    y = rng.logistic(size=n_rows) < 1.5 * X[:, 0] - X[:, 1] + intercept
    return X, y, rng.integers(3, size=n_rows)


def perceptron(bias=True):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1, bias=bias))


def convolution():
    return nn.Sequential(nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 2, 1), nn.Flatten())


@pytest.mark.parametrize(
    "model",
    [
        CLOvEClassifier(),
        CLOvEClassifier(penalty_weight=100),
        CLOvEClassifier(module=perceptron, penalty_weight=0),
        CLOvEClassifier(module=convolution, penalty_weight=0),
        MultiEnvironmentClassifier("irm"),
    ],
    ids=["default", "penalised", "perceptron", "convolution", "irm"],
)
def test_rare_events_get_their_frequency_under_adam(model):
    X, y, groups = rows(100_000, intercept=-8)
    model = clone(model).set_params(batch_size=900, max_iter=150, random_state=0)
    mean = model.fit(X, y, groups=groups).predict_proba(X)[:, 1].mean()
    assert mean == pytest.approx(y.mean(), rel=0.2)


def test_many_classes_are_not_shifted_to_the_frequencies_of_a_few_batches():
    y = np.arange(3000) % 30
    module = nn.Linear(30, 30)
    module.weight.data, module.bias.data = 6 * torch.eye(30), torch.zeros(30)
    model = CLOvEClassifier(module=module, penalty_weight=0, batch_size=64, max_iter=25)
    model.set_params(learning_rate_init=1e-9, random_state=0)
    model.fit(np.eye(30)[y], y, groups=np.zeros(3000))
    assert model.module_.bias.abs().max() < 1e-6


def test_rare_events_that_a_module_cannot_reach_draw_a_warning():
    X, y, groups = rows(20_000, intercept=-8)
    model = CLOvEClassifier(module=lambda: perceptron(bias=False), penalty_weight=0, random_state=0)
    with pytest.warns(ConvergenceWarning, match="trainable bias"):
        model.set_params(batch_size=300, max_iter=25).fit(X, y, groups=groups)


@pytest.mark.parametrize("weight", ["auto", 300])
def test_heavy_tails_cost_nothing(weight):
    X, _, groups = rows()
    y = 2 * X[:, 0] - X[:, 1] + np.random.default_rng(0).standard_t(3, len(X))
    model = CLOvERegressor(penalty_weight=weight, random_state=0).fit(X, y, groups=groups)
    assert model.score(X, y) > LinearRegression().fit(X, y).score(X, y) - 0.02


def test_very_unequal_weights_cost_nothing():
    (X, y, groups), test = rows(8000), rows(seed=2)[:2]
    weights = np.random.default_rng(0).lognormal(0, 2, len(y))
    model = CLOvEClassifier(random_state=0).fit(X, y, weights, groups=groups)
    assert model.score(*test) > LogisticRegression().fit(X, y, weights).score(*test) - 0.005


@pytest.mark.parametrize("kind", [CLOvEClassifier, CLOvERegressor, MultiEnvironmentClassifier])
def test_a_wild_cell_costs_next_to_nothing(kind):
    (X, y, groups), test = rows(), rows(seed=2)[:2]
    expected = kind(random_state=0).fit(X, y, groups=groups).score(*test)
    X[y.argmin(), 0] = 99999
    model = kind(random_state=0).fit(X, y, groups=groups)
    assert model.score(*test) == pytest.approx(expected, abs=0.01)


def test_the_extreme_values_of_a_rare_class_are_learnt():
    X, _, groups = rows()
    y = np.arange(len(X)) % 33 == 0
    X[:, 0] = np.exp(X[:, 0] / 3) * np.where(y, 500, 1)
    assert CLOvEClassifier(random_state=0).fit(X, y, groups=groups).score(X, y) > 0.999


def test_labels_that_alternate_give_the_intercept_of_any_other_order():
    y, rng = np.arange(12_000) % 2, np.random.default_rng(0)
    X = (y ^ (rng.random(12_000) < 0.25))[:, None] * 2.0 - 1
    model = CLOvEClassifier(random_state=0).fit(X, y, groups=rng.integers(3, size=12_000))
    assert [*model.coef_[0], *model.intercept_] == pytest.approx([np.log(3), 0], abs=0.06)


def test_group_dro_with_a_group_for_each_class_and_attribute():
    rng = np.random.default_rng(0)

    def draw(n_rows, agreement):
        y = rng.integers(2, size=n_rows)
        attribute = y ^ (rng.random(n_rows) > agreement)
        X = rng.normal(size=(n_rows, 2)) + np.column_stack([2 * y - 1, 4 * attribute - 2])
        return X, y, 2 * y + attribute

    (X, y, groups), (X_test, y_test, cells) = draw(4000, 0.95), draw(20_000, 0.5)
    model = MultiEnvironmentClassifier("group_dro", random_state=0).fit(X, y, groups=groups)
    reweighted = LogisticRegression().fit(X, y, 1000 / np.bincount(groups)[groups])
    worst, reference = (
        (np.bincount(cells, m.predict(X_test) == y_test) / np.bincount(cells)).min()
        for m in (model, reweighted)
    )
    assert worst > reference - 0.02


def test_coral_with_a_huge_weight_warns_of_its_collapse():
    X, y, groups = rows()
    with pytest.warns(CollapseWarning):
        MultiEnvironmentClassifier("coral", penalty_weight=1e6, random_state=0).fit(
            X, y, groups=groups
        )


@pytest.mark.parametrize("kind", [CLOvEClassifier, CLOvERegressor])
@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "adam", "max_iter": 5},
        {"solver": "adam", "max_iter": 5, "penalty_weight": 1},
        {"batch_size": 500, "max_iter": 50, "learning_rate_init": 1e-5},
        {"module": perceptron, "max_iter": 25, "learning_rate_init": 1e-6},
    ],
    ids=["few steps", "penalised", "low rate", "module"],
)
def test_a_fit_that_stops_short_says_so(kind, settings):
    X, y, groups = rows()
    with pytest.warns(ConvergenceWarning, match="Raise max_iter") as caught:
        kind(random_state=0, **settings).fit(X, y, groups=groups)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("penalty", ["irm", "vrex", "group_dro", "coral"])
@pytest.mark.parametrize("steps", [5, 50])
def test_so_do_the_other_methods(penalty, steps):
    X, y, groups = rows()
    model = MultiEnvironmentClassifier(penalty, solver="adam", max_iter=steps, random_state=0)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        model.fit(X, y, groups=groups)


@pytest.mark.parametrize("settings", [{"alpha": 3000}, {"module": perceptron, "batch_size": 32}])
def test_strong_shrinkage_and_small_batches_are_not_mistaken_for_that(settings):
    X, y, groups = rows()
    model = CLOvEClassifier(penalty_weight=0, solver="adam", max_iter=200, random_state=0)
    assert model.set_params(**settings).fit(X, y, groups=groups).score(X, y) > 0.72
