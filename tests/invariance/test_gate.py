"""``penalty_weight="auto"`` keeps the penalty where there is a shortcut, and nowhere else."""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from skunderspec import CLOvEClassifier, CLOvERegressor
from skunderspec.datasets import (
    make_linear_gaussian_classification,
    make_linear_gaussian_regression,
    make_two_bit,
)
from skunderspec.exceptions import DataScaleWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ordinary_rows(n_rows=3000, n_features=6):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(n_rows, n_features)), rng.choice(3, n_rows, p=[0.1, 0.3, 0.6])
    return X, 1.5 * X[:, 0] - X[:, 1], rng.logistic(size=n_rows), groups


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 1))


def test_a_shortcut_is_found_and_its_evidence_shown(two_bit):
    model = CLOvEClassifier(random_state=0).fit(two_bit.X, two_bit.y, groups=two_bit.groups)
    assert model.shortcut_found_ is True
    assert model.penalty_weight_ == pytest.approx(600)
    plain, penalised = (model.evidence_.loc[name] for name in ("plain", "penalised"))
    assert plain.p_value < 1e-20
    assert penalised.differences < 0.2
    # The invariant feature removes 0.13 of the log loss, and both together about 0.32.
    assert penalised.skill == pytest.approx(0.13 / 0.32, abs=0.08)


@pytest.mark.parametrize("kind", [CLOvEClassifier, CLOvERegressor])
@pytest.mark.parametrize(
    "settings",
    [{}, {"module": with_dropout, "batch_size": 300, "max_iter": 100}, {"early_stopping": True}],
    ids=["linear", "module", "early stopping"],
)
def test_prevalence_and_size_are_no_shortcut_and_give_the_plain_model(kind, settings):
    X, signal, noise, groups = ordinary_rows()
    y = signal + noise + groups - 1
    y = y > 0 if kind is CLOvEClassifier else y
    default, plain = (
        kind(penalty_weight=weight, random_state=0, **settings).fit(X, y, groups=groups)
        for weight in ("auto", 0)
    )
    assert (default.shortcut_found_, default.penalty_weight_) == (False, 0)
    assert default.evidence_.index.tolist() == ["plain"]
    assert (plain.shortcut_found_, plain.evidence_) == (None, None)
    assert_array_equal(*(getattr(m, "decision_function", m.predict)(X) for m in (default, plain)))


def test_a_given_alpha_shrinks_the_trials_no_more_than_the_final_fit():
    X, signal, noise, groups = ordinary_rows()
    model = CLOvEClassifier(alpha=3000, random_state=0).fit(X, signal + noise > 0, groups=groups)
    last = {record["stage"]: record["l2"] for record in model.history_}
    assert last["plain trial: calibration"] == pytest.approx(last["calibration"], rel=0.15)


def test_noisier_labels_are_no_shortcut_although_a_weak_model_would_hide_them():
    X, signal, noise, groups = ordinary_rows(10_000)
    model = CLOvEClassifier(random_state=0).fit(X, signal + noise * (1 + groups) > 0, groups=groups)
    assert model.evidence_["passed"].tolist() == [True, False]
    assert model.penalty_weight_ == 0


def test_differences_that_cost_next_to_no_skill_to_cancel_are_no_shortcut():
    X, signal, noise, groups = ordinary_rows(40_000)
    groups = groups // 2
    y = signal * (1 + 0.2 * groups) + X[:, 2] * (2 * groups - 1) + noise > 0
    model = CLOvEClassifier(random_state=0).fit(X, y, groups=groups)
    assert model.evidence_.loc["penalised", "differences"] < 0.35
    assert not model.shortcut_found_


def test_a_shortcut_is_found_where_the_prevalence_differs_too(invariant_error):
    data = make_two_bit(10_000, spurious_noise=(0.02, 0.3), random_state=0)
    kept = (data.y == data.groups) | (np.arange(len(data.y)) % 3 == 0)
    model = CLOvEClassifier(random_state=0)
    model.fit(data.X[kept], data.y[kept], groups=data.groups[kept])
    assert model.evidence_.index.tolist() == ["plain", "penalised, balanced"]
    assert invariant_error(model, data) < 0.03

    model.set_params(warm_start=True).fit(data.X[kept], data.y[kept], groups=data.groups[kept])
    assert model.shortcut_found_
    assert invariant_error(model, data) < 0.03


def test_a_shortcut_is_found_where_X_explains_the_prevalence():
    rng = np.random.default_rng(0)
    groups = np.arange(30_000) % 2
    cause = rng.normal(size=len(groups)) + 0.4 * (2 * groups - 1)
    y = 1.5 * cause + rng.logistic(size=len(groups)) > 0
    effect = y ^ (rng.random(len(groups)) < np.where(groups, 0.02, 0.3))
    model = CLOvEClassifier(random_state=0).fit(np.c_[cause, effect], y, groups=groups)
    assert model.shortcut_found_
    assert_allclose(model.coef_[0], [1.5, 0], atol=0.25)


def test_the_regressor_finds_a_shortcut_under_heavy_tails():
    data = make_linear_gaussian_regression(2000, n_invariant=3, n_spurious=2, random_state=0)
    y = data.y + 0.5 * np.random.default_rng(0).standard_t(3, len(data.y))
    model = CLOvERegressor(random_state=0).fit(data.X, y, groups=data.groups)
    assert model.shortcut_found_
    assert_allclose(model.coef_, data.coef, atol=0.2)


def test_a_table_of_counts_stands_for_its_rows(two_bit, invariant_error):
    rows = pd.DataFrame(np.column_stack([two_bit.X, two_bit.y, two_bit.groups]))
    counts = rows.value_counts()
    table = counts.index.to_frame().to_numpy()
    model = CLOvEClassifier(random_state=0)
    model.fit(table[:, :2], table[:, 2], counts.to_numpy(), groups=table[:, 3])
    assert model.penalty_weight_ == pytest.approx(600)
    assert invariant_error(model, two_bit) < 0.03


def test_other_weights_count_by_their_effective_number(two_bit):
    weights = np.random.default_rng(0).integers(1, 1000, len(two_bit.y))
    model = CLOvEClassifier(random_state=0)
    model.fit(two_bit.X, two_bit.y, weights, groups=two_bit.groups)
    assert model.penalty_weight_ == pytest.approx(weights.sum() ** 2 / (weights**2).sum() / 10)


def test_the_names_of_the_environments_change_nothing(two_bit):
    first, second = (
        CLOvEClassifier(random_state=0).fit(two_bit.X, two_bit.y, groups=groups).evidence_
        for groups in (two_bit.groups, np.array(["b", "a"])[two_bit.groups])
    )
    pd.testing.assert_frame_equal(first, second, rtol=1e-2)


def test_the_refit_undoes_the_noise_that_many_environments_add():
    data = make_linear_gaussian_classification(2500, spread=1.0, random_state=0)
    errors = [
        np.linalg.norm(model.fit(data.X, data.y, groups=data.groups).coef_ - data.coef)
        for model in (CLOvEClassifier(penalty_weight=w, random_state=0) for w in ("auto", 3000))
    ]
    assert errors[0] < min(errors[1] / 2, 0.2 * np.linalg.norm(data.coef))


@pytest.mark.parametrize("name", ["CLOvEClassifier", "CLOvERegressor"])
def test_a_file_of_the_first_release_has_no_verdict(name):
    model = joblib.load(Path(__file__).parents[1] / "saved" / "0.1.0" / f"{name}.joblib")
    assert (model.shortcut_found_, model.evidence_) == (None, None)


def test_the_batches_of_gas_sensors_hide_no_shortcut(real_data):
    arrays = np.load(real_data / "environments" / "gas_sensor_drift.npz")
    with pytest.warns(DataScaleWarning, match="in 1 of the rows"):
        model = CLOvEClassifier(random_state=0).fit(
            arrays["X"], arrays["y"], groups=arrays["groups"]
        )
    assert model.penalty_weight_ == 0
