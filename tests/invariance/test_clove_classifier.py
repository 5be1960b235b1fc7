"""CLOvEClassifier reaches the known invariant predictors, and is logistic regression without."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from skunderspec import CLOvEClassifier
from skunderspec.datasets import make_linear_gaussian_classification, make_two_bit
from skunderspec.exceptions import CollapseWarning
from skunderspec.invariance import _batches
from skunderspec.metrics import maximum_mean_calibration_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(data, X=None, **settings):
    model = CLOvEClassifier(random_state=0, **settings)
    return model.fit(data.X if X is None else X, data.y, groups=data.groups)


@pytest.mark.parametrize("layers", [(), (16, 16)])
@pytest.mark.parametrize(("flips", "spurious"), [(0.25, (0.1, 0.2)), (0.1, (0.2, 0.25))])
def test_both_two_bit_settings(layers, flips, spurious, invariant_error):
    data = make_two_bit(100_000, invariant_noise=flips, spurious_noise=spurious, random_state=0)
    assert invariant_error(fit(data, hidden_layer_sizes=layers), data) < 0.03


@pytest.mark.parametrize("n_classes", [2, 3])
def test_spurious_gaussian_features_get_no_weight(n_classes):
    data = make_linear_gaussian_classification(
        1500, n_environments=8, n_spurious=2, n_classes=n_classes, spread=1.0, random_state=0
    )
    model, ordinary = fit(data), fit(data, penalty_weight=0)
    spurious, invariant = model.coef_[:, data.spurious], model.coef_[:, ~data.spurious]
    assert np.linalg.norm(spurious) < 0.1 * np.linalg.norm(invariant)
    assert np.linalg.norm(model.coef_ - data.coef) < 0.35 * np.linalg.norm(data.coef)
    assert model.score(data.X_test, data.y_test) > ordinary.score(data.X_test, data.y_test) + 0.2


@pytest.mark.parametrize(("n_environments", "rows", "seed"), [(30, 700, 1), (12, 1500, 12)])
def test_small_environments_lead_neither_to_a_constant_nor_to_erm(n_environments, rows, seed):
    data = make_linear_gaussian_classification(
        rows, n_environments=n_environments, random_state=seed
    )
    model = fit(data, penalty_weight=len(data.y) / 10)
    assert model.score(data.X_test, data.y_test) > 0.75


@pytest.mark.parametrize("n_classes", [2, 3])
def test_without_a_penalty_it_is_logistic_regression_in_the_units_of_X(n_classes):
    data = make_linear_gaussian_classification(200, n_classes=n_classes, random_state=0)
    X = data.X * np.geomspace(0.2, 5, 10) + 3
    model = fit(data, X, penalty_weight=0, alpha=0, tol=0)
    reference = LogisticRegression(C=1e6, solver="newton-cholesky", tol=1e-8).fit(X, data.y)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-3)
    assert_allclose(model.coef_, reference.coef_, atol=0.02)
    assert_allclose((X @ model.coef_.T + model.intercept_).squeeze(), model.decision_function(X))


def test_only_a_linear_model_has_coef(two_bit):
    model = fit(two_bit, hidden_layer_sizes=(4,), penalty_weight=0, max_iter=5)
    assert [coef.shape for coef in model.coefs_] == [(2, 4), (4, 1)]
    with pytest.raises(AttributeError, match=r"hidden_layer_sizes=\(\)"):
        _ = model.coef_


def test_sparse_rows_give_the_dense_result(gaussian):
    expected = fit(gaussian, max_iter=20).coef_
    assert_allclose(fit(gaussian, sparse.csr_array(gaussian.X), max_iter=20).coef_, expected, 1e-3)


def test_integer_weights_equal_repeated_rows(two_bit):
    weights = np.random.default_rng(0).integers(4, size=len(two_bit.y))
    X, y, groups = (np.repeat(two_bit[name], weights, axis=0) for name in ("X", "y", "groups"))
    repeated = CLOvEClassifier(penalty_weight=900, random_state=0).fit(X, y, groups=groups)
    weighted = CLOvEClassifier(penalty_weight=900, random_state=0)
    weighted.fit(two_bit.X, two_bit.y, weights, groups=two_bit.groups)
    assert_allclose(weighted.coef_, repeated.coef_, atol=1e-3)


def test_minibatches_reach_the_invariant_predictor(invariant_error):
    data = make_two_bit(10_000, spurious_noise=(0.02, 0.3), random_state=0)
    model = fit(data, batch_size=4096, max_iter=150, learning_rate_init=0.03)
    assert model.solver_ == "adam"
    assert model.penalty_weight_ == pytest.approx(409.6)
    assert invariant_error(model, data) < 0.06


def test_rows_too_many_for_one_batch_are_drawn_equally_from_the_environments(monkeypatch):
    monkeypatch.setattr(_batches, "_FULL_BATCH_CELLS", 1000)
    monkeypatch.setattr(_batches, "ROWS_PER_ENVIRONMENT", 200)
    drawn, partition_rows = [], _batches.partition_rows

    def record(codes, *others):
        drawn.append(codes.bincount().tolist())
        return partition_rows(codes, *others)

    monkeypatch.setattr(_batches, "partition_rows", record)
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(3450, 2)), np.repeat(["a", "b", "c"], [3000, 300, 150])
    model = CLOvEClassifier(penalty_weight=1, max_iter=25, random_state=0)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, X[:, 0] > 0, groups=groups)
    assert len(drawn) >= 50
    assert all(counts == [200, 200, 150] for counts in drawn)


def test_the_laplacian_objective_is_the_log_loss_plus_the_sum_of_squared_mmce(gaussian):
    def squared_mmce(model):
        proba = model.predict_proba(gaussian.X)
        correct = model.predict(gaussian.X) == gaussian.y
        return sum(
            maximum_mean_calibration_error(correct[rows], proba[rows].max(axis=1), squared=True)
            for rows in gaussian.groups == model.environments_[:, None]
        )

    with warnings.catch_warnings(action="ignore", category=CollapseWarning):
        model = fit(gaussian, kernel="laplacian", penalty_weight=20, alpha=0)
    last = model.history_[-1]
    assert last["penalty"] == pytest.approx(20 * squared_mmce(model), rel=1e-2)
    assert last["log_loss"] == pytest.approx(
        log_loss(gaussian.y, model.predict_proba(gaussian.X)), rel=1e-3
    )


def test_the_history_names_every_stage_and_term(two_bit):
    model = fit(two_bit, warm_up=10, max_iter=20)
    last = {record["stage"]: record for record in model.history_}
    assert list(last) == [
        *(f"plain trial: {stage}" for stage in ("warm-up", "plain")),
        *(f"penalised trial: {stage}" for stage in ("warm-up", "agreement", "calibration")),
        "agreement",
        "calibration",
    ]
    assert "penalty" not in last["penalised trial: warm-up"]
    final = last["calibration"]
    assert final["loss"] == pytest.approx(final["log_loss"] + final["penalty"] + final["l2"])
    assert model.n_iter_ == sum(record["step"] for record in last.values())


def test_early_stopping_ends_an_overfitting_network():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 30))
    y, groups = X[:, 0] + rng.normal(size=600) > 0, np.arange(300) % 2
    losses = {}
    for stop in (False, True):
        model = CLOvEClassifier(
            hidden_layer_sizes=(16,), penalty_weight=0, alpha=0, solver="adam", random_state=0
        ).set_params(early_stopping=stop, n_iter_no_change=2, max_iter=150)
        model.fit(X[:300], y[:300], groups=groups)
        losses[model.n_iter_] = log_loss(y[300:], model.predict_proba(X[300:]))
    assert min(losses) < 150
    assert losses[min(losses)] < 0.75 * losses[150]


def test_lbfgs_refuses_a_batch_size(two_bit):
    with pytest.raises(ValueError, match="batch_size=64"):
        fit(two_bit, solver="lbfgs", batch_size=64)
