"""``penalty_weight="auto"`` keeps the penalty where there is a shortcut, and nowhere else."""

import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from torch import nn

from skunderspec import CLOvEClassifier, CLOvERegressor
from skunderspec.datasets import (
    make_linear_gaussian_classification,
    make_linear_gaussian_regression,
    make_two_bit,
)
from skunderspec.exceptions import EnvironmentWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ordinary_rows(n_rows=3000, n_features=6):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(n_rows, n_features)), rng.choice(3, n_rows, p=[0.1, 0.3, 0.6])
    return X, 1.5 * X[:, 0] - X[:, 1], rng.logistic(size=n_rows), groups


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 1))


def test_a_shortcut_is_found_and_its_evidence_shown(two_bit):
    model = CLOvEClassifier(random_state=0).fit(two_bit.X, two_bit.y, groups=two_bit.groups)
    assert (model.shortcut_found_, model.outcome_) == (True, "removed")
    assert set(model.checks_.query("subject == 'penalised'")["outcome"]) == {"passed"}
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
    assert default.outcome_ == "no shortcut"
    assert default.checks_["outcome"].tolist()[:2] == ["failed", "not reached"]
    assert default.evidence_.index.tolist() == ["plain"]
    assert (plain.shortcut_found_, plain.outcome_, plain.evidence_, plain.checks_) == (None,) * 4
    assert_array_equal(*(getattr(m, "decision_function", m.predict)(X) for m in (default, plain)))


def test_a_given_alpha_shrinks_the_trials_no_more_than_the_final_fit():
    X, signal, noise, groups = ordinary_rows()
    model = CLOvEClassifier(alpha=3000, random_state=0).fit(X, signal + noise > 0, groups=groups)
    last = {record["stage"]: record["l2"] for record in model.history_}
    assert last["plain trial: plain"] == pytest.approx(last["plain"], rel=0.15)


def test_noisier_labels_are_no_shortcut_although_a_weak_model_would_hide_them():
    X, signal, noise, groups = ordinary_rows(10_000)
    model = CLOvEClassifier(random_state=0).fit(X, signal + noise * (1 + groups) > 0, groups=groups)
    assert model.evidence_["passed"].tolist() == [True, False]
    assert (model.penalty_weight_, model.outcome_) == (0, "no shortcut")


@pytest.mark.parametrize("seed", [1, 4])
def test_labels_flipped_at_rates_that_differ_by_site_are_no_shortcut(seed):
    rng = np.random.default_rng(seed)
    X, groups = rng.normal(size=(20_000, 6)), rng.integers(3, size=20_000)
    y = (rng.logistic(size=20_000) < 3 * X[:, 0] - 2 * X[:, 1]) ^ (
        rng.random(20_000) < groups * 0.03
    )
    model = CLOvEClassifier(random_state=seed).fit(X, y, groups=groups)
    assert model.evidence_.loc["plain", "passed"]
    assert model.outcome_ == "no shortcut"
    assert model.score(X, y) > 0.83


@pytest.mark.parametrize("kind", [CLOvEClassifier, CLOvERegressor])
@pytest.mark.parametrize("told", [False, True])
def test_the_visits_of_a_patient_count_once(kind, told):
    for seed in range(3):
        rng, patients = np.random.default_rng(seed), np.arange(90).repeat(40)
        X = rng.normal(size=(90, 6))
        y = (1.5 * X[:, 0] - X[:, 1] + rng.logistic(size=90))[patients]
        # Visits that differ so much are no near copies.
        X = X[patients] + rng.normal(size=(3600, 6)) * (0.7 if told else 0.1)
        model = kind(random_state=seed).fit(
            X,
            y > 0 if kind is CLOvEClassifier else y,
            groups=patients % 3,
            clusters=patients if told else None,
        )
        assert model.evidence_.loc["plain", "p_value"] > 0.01
        assert model.outcome_ == "no shortcut"


def test_visits_that_are_no_near_copies_still_err_together():
    rng, patients = np.random.default_rng(2), np.arange(90).repeat(40)
    X = rng.normal(size=(90, 6))
    y = (1.5 * X[:, 0] - X[:, 1] + rng.logistic(size=90))[patients] > 0
    X = X[patients] + 0.5 * rng.normal(size=(3600, 6))
    model = CLOvEClassifier(random_state=0).fit(X, y, groups=patients % 3)
    assert model.evidence_.loc["plain", "p_value"] < 1e-6
    assert model.outcome_ == "no shortcut"


@pytest.mark.parametrize("seed", range(4))
def test_two_thousand_rows_a_site_show_the_two_bit_shortcut(seed):
    data = make_two_bit(2000, random_state=seed)
    model = CLOvEClassifier(random_state=seed).fit(data.X, data.y, groups=data.groups)
    assert model.score(data.X_test, data.y_test) > 0.72


def test_a_shortcut_that_too_few_sites_cannot_remove_is_reported_and_the_plain_model_kept():
    data = make_linear_gaussian_classification(2000, n_environments=3, random_state=3)
    default, plain = (
        CLOvEClassifier(penalty_weight=weight, random_state=3).fit(
            data.X, data.y, groups=data.groups
        )
        for weight in ("auto", 0)
    )
    assert (default.outcome_, default.shortcut_found_) == ("not removed", False)
    assert_array_equal(default.coef_, plain.coef_)


@pytest.mark.parametrize("fault", [None, "spread", "slope"])
def test_an_unstable_column_is_told_from_the_natural_differences_of_weather(fault, real_data):
    warnings.simplefilter("ignore", EnvironmentWarning)
    table = pd.read_csv(real_data / "environments" / "weather_aus.csv.gz")
    table = table.dropna(subset="Temp3pm").sample(12_000, random_state=0)
    X = table[["MinTemp", "WindSpeed9am", "Humidity9am", "Pressure9am", "Temp9am"]]
    X, y, sites = X.fillna(X.median()), table["Temp3pm"], pd.factorize(table["group"])[0]
    plain = LinearRegression().fit(X, y).coef_
    noise = np.random.default_rng(0).normal(size=len(y))
    if fault == "spread":
        X["echo"] = y + noise * np.linspace(0.5, 6, 49)[sites]
    elif fault == "slope":
        X["echo"] = y * np.linspace(0.3, 1.5, 49)[sites] + noise
    model = CLOvERegressor(random_state=0).fit(X, y, groups=sites)
    assert_allclose(model.coef_, [*plain, 0][: X.shape[1]], atol=0.005)
    assert ("without column echo" in model.evidence_.index) == bool(fault)


def test_a_warm_start_looks_again_when_a_second_site_arrives(two_bit, invariant_error):
    first = two_bit.groups == 0
    model = CLOvEClassifier(warm_start=True, random_state=0)
    with pytest.warns(EnvironmentWarning):
        model.fit(two_bit.X[first], two_bit.y[first], groups=two_bit.groups[first])
    assert invariant_error(model.fit(two_bit.X, two_bit.y, groups=two_bit.groups), two_bit) < 0.03


def test_a_warm_start_keeps_out_a_column_that_was_removed():
    data = make_two_bit(2000, random_state=3)
    model = CLOvEClassifier(warm_start=True, random_state=3).fit(data.X, data.y, groups=data.groups)
    assert model.evidence_.index[-1] == "without column 1"
    model = pickle.loads(pickle.dumps(model)).fit(data.X, data.y, groups=np.arange(4000) % 2)
    assert_allclose(model.coef_, [[1.1, 0]], atol=0.1)


def test_a_warm_start_learns_a_column_that_was_constant():
    X, signal, noise, groups = ordinary_rows()
    y, model = signal + noise > 0, CLOvEClassifier(warm_start=True, random_state=0)
    cold = CLOvEClassifier(random_state=0).fit(X, y, groups=groups)
    model.fit(X * [0, 1, 1, 1, 1, 1], y, groups=groups).fit(X, y, groups=groups)
    assert_allclose(model.coef_, cold.coef_, atol=0.01)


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


@pytest.mark.parametrize("split_a_row", [False, True])
def test_a_table_of_counts_is_refused_and_works_once_it_is_expanded(split_a_row, two_bit):
    warnings.simplefilter("ignore", EnvironmentWarning)
    rows = pd.DataFrame(np.column_stack([two_bit.X, two_bit.y, two_bit.groups]))
    table = rows.value_counts().reset_index().to_numpy()
    if split_a_row:
        table = np.vstack([table, [*table[0, :4], 5]])
        table[0, 4] -= 5
    X, y, groups, counts = table[:, :2], *table[:, 2:].T
    for weight in ("auto", 600):
        with pytest.raises(ValueError, match=r"sum to 6,000.*np\.repeat"):
            CLOvEClassifier(penalty_weight=weight).fit(X, y, counts, groups=groups)
    rows = np.repeat(np.arange(len(y)), counts.astype(int))
    model = CLOvEClassifier(random_state=0).fit(X[rows], y[rows], groups=groups[rows])
    assert_allclose(model.coef_, [[1.1, 0]], atol=0.15)


@given(scale=st.floats(1e-6, 1e6))
@hypothesis_settings(max_examples=4)
def test_the_scale_of_the_weights_changes_neither_the_evidence_nor_the_model(scale):
    X, signal, noise, groups = ordinary_rows(1500)
    weights = np.random.default_rng(0).lognormal(size=len(X))
    first, second = (
        CLOvEClassifier(random_state=0).fit(X, signal + noise > 0, w, groups=groups)
        for w in (weights, scale * weights)
    )
    assert_allclose(first.checks_["value"], second.checks_["value"], rtol=1e-4)
    assert_allclose(first.coef_, second.coef_, atol=1e-6)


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


def test_unused_directions_avoid_the_noise_that_many_environments_add_to_the_penalty():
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


def test_the_batches_of_gas_sensors_leave_the_plain_model(real_data):
    arrays = np.load(real_data / "environments" / "gas_sensor_drift.npz")
    model = CLOvEClassifier(random_state=0).fit(arrays["X"], arrays["y"], groups=arrays["groups"])
    assert not model.shortcut_found_


def test_a_column_that_the_penalty_only_shrinks_is_dropped():
    rng, sites = np.random.default_rng(0), np.arange(3000) % 2
    X = rng.normal(size=(3000, 3))
    y = X @ [1, 0.5, 0] + rng.normal(size=3000)
    X = np.c_[X, y + np.array([0.2, 1])[sites] * rng.normal(size=3000)]
    model = CLOvERegressor(random_state=0).fit(X, y, groups=sites)
    np.testing.assert_allclose(model.coef_, [1, 0.5, 0, 0], atol=0.06)
