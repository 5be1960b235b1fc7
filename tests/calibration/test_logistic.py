import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, softmax
from sklearn.exceptions import ConvergenceWarning

from benchmarks._direct_isotonic import shifted_sites
from skunderspec.calibration import RobustLogisticCalibrator


def fit(scores, y, groups, **parameters):
    calibrator = RobustLogisticCalibrator("precomputed", shrinkage=0, **parameters)
    return calibrator.fit(scores, y, groups=groups)


@pytest.mark.parametrize("objective", ["brier", "regret", "balanced", "pooled"])
@pytest.mark.parametrize("method", ["sigmoid", "temperature"])
@pytest.mark.parametrize("seed", range(2))
def test_no_point_of_a_grid_is_better(objective, method, seed):
    scores, y, groups = shifted_sites(400, 4, seed)
    groups = np.minimum(groups, 2)
    membership = np.eye(3)[groups] / np.bincount(groups)
    slopes, intercepts = np.meshgrid(
        np.linspace(0, 2.5, 101), np.linspace(-2, 2, 101) if method == "sigmoid" else 0
    )
    grid = expit(slopes.reshape(-1, 1) * logit(scores) + intercepts.reshape(-1, 1))
    grid_risks = (grid - y) ** 2 @ membership
    combine = {
        "brier": lambda risks: risks.max(axis=-1),
        "regret": lambda risks: (risks - grid_risks.min(axis=0)).max(axis=-1),
        "balanced": lambda risks: risks.mean(axis=-1),
        "pooled": lambda risks: risks @ np.bincount(groups) / 400,
    }[objective]

    calibrator = fit(scores, y, groups, method=method, objective=objective)
    risks = (calibrator.predict_proba(scores)[:, 1] - y) ** 2 @ membership
    grid_error = 3e-5 if objective == "regret" else 1e-7
    assert combine(risks) <= combine(grid_risks).min() + grid_error
    assert calibrator.environment_weights_.sum() == pytest.approx(1)
    if objective == "brier":
        assert_allclose(risks[calibrator.environment_weights_ > 1e-6], risks.max(), atol=1e-7)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e4, 1e6), (1e-3, -5)])
@pytest.mark.parametrize("intercept", [0.5, -6])
def test_recovers_a_true_sigmoid_in_any_units_and_for_rare_events(scale, shift, intercept):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 40_000)
    y = rng.logistic(size=40_000) < 0.7 * logits + intercept
    calibrator = fit(scale * logits + shift, y, np.arange(40_000) % 3)
    assert calibrator.slopes_[0] * scale == pytest.approx(0.7, abs=0.1)
    assert logit(calibrator.calibrate([shift])[0, 1]) == pytest.approx(intercept, abs=0.4)


def test_temperature_of_several_classes_is_optimal_and_keeps_the_predictions(multiclass):
    logits, y = 30 * np.log(multiclass.scores), multiclass.y
    calibrator = fit(logits, y, multiclass.sites, method="temperature")
    best = minimize_scalar(
        lambda t: ((softmax(logits / t, axis=1) - np.eye(3)[y]) ** 2).sum(), bounds=(1, 200)
    )
    assert calibrator.temperature_ == pytest.approx(best.x, rel=1e-3)
    assert_array_equal(calibrator.predict(logits), logits.argmax(axis=1))


def test_sigmoids_of_several_classes_are_the_one_against_the_rest_fits(multiclass):
    scores, y, sites = multiclass.scores, multiclass.y, multiclass.sites
    each = [fit(scores[:, k], y == k, sites).slopes_[0] for k in range(3)]
    assert_allclose(fit(scores, y, sites).slopes_, each, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The scores are read as")
def test_reversed_scores_give_a_flat_map_and_never_a_falling_one(binary):
    calibrator = fit(binary.scores[:, 0], binary.y, binary.sites)
    assert_allclose(calibrator.predict_proba([0.01, 0.99])[:, 1], binary.y.mean(), atol=1e-6)


def test_too_few_iterations_draw_a_warning(binary):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fit(binary.scores, binary.y, binary.sites, max_iter=1)


@pytest.mark.filterwarnings("ignore:Environment")
def test_an_intercept_alone_makes_the_risks_add_up_to_the_events():
    scores, y = np.repeat([0.2, 0.5], 10), np.arange(20) % 10 < np.repeat([7, 6], 10)
    calibrator = RobustLogisticCalibrator("precomputed", method="intercept")
    calibrator.fit(scores, y, groups=["a"] * 20)
    assert_allclose(calibrator.predict_proba([0.2, 0.5])[:, 1], [0.5, 0.8], atol=1e-7)
    document = json.loads(calibrator.to_json())
    assert document["method"] == "sigmoid"
    assert document["maps"] == [{"slope": 1, "intercept": pytest.approx(np.log(4))}]


@pytest.mark.parametrize("objective", ["brier", "regret", "balanced", "pooled"])
def test_an_intercept_combines_the_log_losses_by_its_objective(objective):
    scores, y, groups = shifted_sites(600, 4, seed=3)
    groups, shifts = np.minimum(groups, 2), np.linspace(-3, 3, 3001)
    losses = np.logaddexp(0, (1 - 2 * y) * (logit(scores) + shifts[:, None]))
    risks = losses @ (np.eye(3)[groups] / np.bincount(groups))
    combined = {
        "brier": risks.max(axis=1),
        "regret": (risks - risks.min(axis=0)).max(axis=1),
        "balanced": risks.mean(axis=1),
        "pooled": losses.mean(axis=1),
    }[objective]
    calibrator = fit(scores, y, groups, method="intercept", objective=objective)
    assert calibrator.intercepts_[0] == pytest.approx(shifts[combined.argmin()], abs=0.003)


def test_scores_whose_squares_underflow_give_a_flat_map(binary):
    calibrator = fit(1e-320 * (binary.scores[:, 1] - 0.9), binary.y, binary.sites)
    assert np.isfinite(calibrator.slopes_).all()
