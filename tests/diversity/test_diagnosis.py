from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_redundant_cues
from skunderspec.shortcuts._comparison import Comparison, largest_distinct_set


@cache
def diagnosed(n_cues):
    data = make_redundant_cues(1000, n_cues=n_cues, as_frame=True, random_state=1)
    fitted = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    return data, fitted, fitted.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled)


@pytest.mark.parametrize("n_cues", [1, 2, 4])
def test_degree_counts_the_cues(n_cues):
    degree = diagnosed(n_cues)[2].degree
    assert isinstance(degree, int)
    assert degree == n_cues


def test_the_report_agrees_with_the_members_predictions_and_gradients():
    data, fitted, report = diagnosed(2)
    inside, outside = fitted.predict_members(data.X_val), fitted.predict_members(data.X_unlabeled)
    np.testing.assert_allclose(report.scores, (inside == data.y_val).mean(axis=1))
    assert report.disagreement_in_domain[0, 1] == pytest.approx(np.mean(inside[0] != inside[1]))
    assert report.disagreement_unlabeled[0, 1] == pytest.approx(np.mean(outside[0] != outside[1]))
    np.testing.assert_allclose(report.gradient_overlap, np.eye(2), atol=1e-3)
    reliance = (np.abs(fitted.input_gradients(data.X_val)) * data.X.std().to_numpy()).sum(axis=1)
    np.testing.assert_allclose(report.importances, reliance / reliance.sum(axis=1, keepdims=True))

    cues = [{name[:4] for name in names} for names in report.top_features(5)]
    assert cues in ([{"cue0"}, {"cue1"}], [{"cue1"}, {"cue0"}])
    assert str(report).startswith("Degree of underspecification 2")
    assert report.top_features()[0][0] in str(report)
    in_domain = fitted.diagnose(data.X_val, data.y_val, X_unlabeled=data.X)
    assert in_domain.degree == 1


@given(st.integers(0, 1000), st.integers(1, 8))
def test_the_rival_set_is_as_large_as_an_exhaustive_search_finds(seed, n_members):
    rng = np.random.default_rng(seed)
    fits, distinct = rng.random(n_members) < 0.8, np.triu(rng.random((n_members, n_members)) < 0.6)

    def is_valid(members):
        return fits[list(members)].all() and all(distinct[p] for p in combinations(members, 2))

    subsets = (s for size in range(n_members + 1) for s in combinations(range(n_members), size))
    rivals = largest_distinct_set(fits, distinct | distinct.T)
    assert is_valid(rivals)
    assert len(rivals) == max(len(subset) for subset in subsets if is_valid(subset))


def test_features_take_the_names_given_and_a_lone_member_is_no_rival():
    data, fitted, report = diagnosed(1)
    assert not report.table["rival"].any()
    rows = {"X_val": data.X_val, "y_val": data.y_val, "X_unlabeled": data.X_unlabeled}
    renamed = fitted.diagnose(**rows, feature_names=data.X.columns.str.upper())
    assert renamed.top_features()[0] == [name.upper() for name in report.top_features()[0]]
    with pytest.raises(ValueError, match=f"list of {data.X.shape[1]} names"):
        fitted.diagnose(**rows, feature_names=["a"])


def test_the_summary_admits_when_no_member_fits():
    summary = str(replace(diagnosed(1)[2], rivals=()))
    assert "no member is accurate enough" in summary


def quick(**options):
    return DiverseEnsembleClassifier(**{"random_state": 0, "max_iter": 100, **options})


def test_rows_that_members_memorised_are_no_evidence():
    X = np.random.default_rng(0).normal(size=(1200, 200))
    y = X[:, :100].sum(axis=1) > 0
    X[:, :100] += 0.2 * y[:, None]
    fitted = quick(independence="prediction", independence_weight=10, max_iter=200)
    fitted.fit(X[:400], y[:400], X_unlabeled=X[400:550])
    rows = {"X_val": X[600:], "y_val": y[600:]}
    report = fitted.diagnose(**rows, X_unlabeled=X[400:550][::-1].astype(np.float32))
    assert (report.degree, report.judged.sum()) == (1, 30)
    with pytest.warns(UserWarning, match="trained to disagree on every row"):
        assert fitted.diagnose(**rows, X_unlabeled=X[400:550][::-1][~report.judged]).degree == 2


def test_labels_that_are_noise_have_no_rivals():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(900, 6)), rng.integers(2, size=900)
    fitted = quick(n_estimators=6).fit(X[:300], y[:300])
    report = fitted.diagnose(X[300:600], y[300:600], X_unlabeled=X[600:])
    assert (report.degree, report.rivals) == (1, ())
    assert "no member beats chance" in str(report)


def test_two_cues_of_a_rare_class_are_counted():
    rng = np.random.default_rng(0)
    y, y_val, first, second = rng.random((4, 2000)) < 0.04

    def rows(*cues):
        shared = np.stack(cues, axis=1) * 5 + rng.normal(size=(2000, 2))
        return np.repeat(shared, 3, axis=1) + rng.normal(size=(2000, 6)) / 2

    fitted = quick(max_iter=200).fit(rows(y, y), y)
    report = fitted.diagnose(rows(y_val, y_val), y_val, X_unlabeled=rows(first, second))
    assert report.disagreement_unlabeled[0, 1] < 0.1
    assert report.degree == 2


def test_many_noisy_members_are_not_rivals_by_luck():
    rng = np.random.default_rng(0)
    y, others = rng.integers(2, size=60), rng.integers(2, size=200)
    inside, outside = (truth ^ (rng.random((12, len(truth))) < 0.2) for truth in (y, others))
    before, after = (
        comparison := Comparison(
            np.eye(2)[inside], y, np.eye(2)[outside], np.arange(60), np.arange(200)
        )
    ).disagreements
    assert (after - before).max() > 0.1
    assert len(comparison.distinct_members(comparison.beats_chance, 0.1)) == 1


def test_target_rows_as_validation_rows_draw_a_warning(recwarn):
    data, fitted, _ = diagnosed(2)
    assert not recwarn
    for X, y in zip(data.X_target, data.y_target, strict=True):
        with pytest.warns(UserWarning, match="held-out rows of the training domain"):
            fitted.diagnose(X, y, X_unlabeled=data.X_unlabeled)


def test_a_rare_column_is_ranked_by_its_effect():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=2000), rng.random(2000) < 0.01])
    y = X[:, 0] + 6 * X[:, 1] + rng.logistic(size=2000) > 0
    fitted = quick(n_estimators=1, hidden_layer_sizes=(), max_iter=200).fit(X, y)
    slopes = np.abs(fitted.input_gradients(X[:1])[0, 0])
    assert slopes[1] > slopes[0]
    assert fitted.diagnose(X, y, X_unlabeled=X).top_features() == [["x0", "x1"]]


@pytest.mark.parametrize("is_in_fit", [False, True])
def test_readings_that_drift_apart_are_one_explanation(is_in_fit):
    rng = np.random.default_rng(0)
    quantity = rng.normal(size=3000)
    X, y = quantity[:, None] + 0.5 * rng.normal(size=(3000, 12)), quantity > 0
    drifted = X[2000:] + rng.normal(size=12)
    fitted = quick().fit(X[:1000], y[:1000], X_unlabeled=drifted if is_in_fit else None)
    report = fitted.diagnose(X[1000:2000], y[1000:2000], X_unlabeled=drifted)
    assert (report.disagreement_unlabeled - report.disagreement_in_domain).max() > 0.1
    assert report.degree == 1
    assert report.checks.groupby("check")["outcome"].unique().map(set).tolist() == [
        {"passed"},
        {"passed"},
        {"failed"},
    ]


@pytest.mark.parametrize("is_told", [False, True])
def test_a_patients_visits_show_no_cues_in_noise(is_told):
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(90), 20)
    X = rng.normal(size=(90, 24))[patients] + (0.7 if is_told else 0.1) * rng.normal(
        size=(1800, 24)
    )
    y, groups = rng.integers(2, size=90)[patients], np.arange(24) // 8
    fitted = quick(feature_groups=groups).fit(X, y, clusters=patients if is_told else None)
    assert fitted.cues_.n_cues == 0
    checks = fitted.cues_.checks.query("subject == 'feature_groups'")
    assert checks["outcome"].tolist() == ["failed", "not reached"]
