"""Each method to compare with does what its authors say, and fails where it is known to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from torch import nn

from skunderspec import MultiEnvironmentClassifier
from skunderspec.datasets import make_two_bit
from skunderspec.metrics import make_environment_scorer
from skunderspec.model_selection import CalibrationRefit, WithinEnvironmentSplit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PENALTIES = ["irm", "vrex", "group_dro", "coral"]


def fit(data, penalty, **settings):
    model = MultiEnvironmentClassifier(penalty, random_state=0, **settings)
    return model.fit(data.X, data.y, groups=data.groups)


def risks(logits, data):
    losses = np.logaddexp(0, logits * (1 - 2 * data.y))
    return np.bincount(data.groups, losses) / np.bincount(data.groups)


def irm_objective(logits, data):
    slopes = (risks(1.0001 * logits, data) - risks(0.9999 * logits, data)) / 0.0002
    return risks(logits, data).mean() + 5 * np.mean(slopes**2)


def vrex_objective(logits, data):
    return risks(logits, data).mean() + 5 * risks(logits, data).var()


def worst_risk(logits, data):
    return risks(logits, data).max()


def coral_objective(logits, data):
    first, second = (logits[data.groups == environment] for environment in (0, 1))
    gaps = np.array([first.mean() - second.mean(), first.var() - second.var()])
    return risks(logits, data).mean() + 5 * gaps @ gaps / 2


@pytest.mark.parametrize(
    ("penalty", "weight", "objective"),
    [
        ("irm", 5, irm_objective),
        ("vrex", 5, vrex_objective),
        ("group_dro", 0.1, worst_risk),
        ("coral", 5, coral_objective),
    ],
)
def test_the_fit_minimises_the_objective_as_well_as_scipy(two_bit, penalty, weight, objective):
    def value(parameters):
        return objective(two_bit.X @ parameters[:2] + parameters[2], two_bit)

    model = fit(two_bit, penalty, penalty_weight=weight, alpha=0)
    reference = minimize(value, [0.5, 0.5, 0.1], method="Nelder-Mead")
    assert value([*model.coef_[0], *model.intercept_]) == pytest.approx(reference.fun, abs=1e-3)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_weight_of_zero_is_ordinary_training(two_bit, penalty):
    model = fit(two_bit, penalty, penalty_weight=0, alpha=0, learning_rate_init=0.1, max_iter=150)
    reference = LogisticRegression(C=1e6).fit(two_bit.X, two_bit.y)
    assert_allclose(model.coef_, reference.coef_, atol=0.01)


def test_irm_solves_the_first_two_bit_setting_but_not_the_second(invariant_error):
    first = make_two_bit(50_000, random_state=0)
    assert invariant_error(fit(first, "irm", penalty_weight=1e4), first) < 0.05

    second = make_two_bit(50_000, invariant_noise=0.1, spurious_noise=(0.2, 0.25), random_state=0)
    proba = fit(second, "irm", penalty_weight=1e4).predict_proba(second.X_test)
    assert log_loss(second.y_test, proba) > 0.35  # the invariant predictor has 0.325


@pytest.mark.parametrize("built_in", [True, False])
def test_coral_aligns_the_last_hidden_layer(built_in):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(600, 2)), np.arange(600) % 2
    y = X[:, 0] + rng.normal(size=600) > 0
    X[:, 1] += 3 * groups

    def module():
        return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def reliance_on_the_site(weight):
        network = {"hidden_layer_sizes": (4,)} if built_in else {"module": module}
        model = MultiEnvironmentClassifier("coral", penalty_weight=weight, alpha=0, **network)
        model.set_params(solver="adam", learning_rate_init=0.03, max_iter=100, random_state=0)
        model.fit(X, y, groups=groups)
        first = model.coefs_[0].T if built_in else model.module_[0].weight.detach().numpy()
        return np.linalg.norm(first[:, 1]) / np.linalg.norm(first[:, 0])

    assert reliance_on_the_site(100) < reliance_on_the_site(0) / 3


def test_one_search_compares_all_four(routing):
    two_bit = make_two_bit(20_000, spurious_noise=(0.02, 0.3), random_state=0)
    grid = [
        {"penalty": ["irm", "vrex", "coral"], "penalty_weight": [0.1, 1000]},
        {"penalty": ["group_dro"], "max_iter": [300]},
    ]
    search = GridSearchCV(
        MultiEnvironmentClassifier(max_iter=50, random_state=0),
        grid,
        cv=WithinEnvironmentSplit(1, test_size=0.5, random_state=0),
        scoring={"accuracy": "accuracy", "ece": make_environment_scorer("ece")},
        refit=CalibrationRefit(0.7),
        error_score="raise",
    ).fit(two_bit.X, two_bit.y, groups=two_bit.groups)
    assert np.isfinite(search.cv_results_["mean_test_ece"]).sum() == 7
    assert search.best_estimator_.score(two_bit.X_test, two_bit.y_test) > 0.73


def test_group_dro_refuses_lbfgs(two_bit):
    with pytest.raises(ValueError, match="solver='auto' or 'adam'"):
        fit(two_bit, "group_dro", solver="lbfgs")
