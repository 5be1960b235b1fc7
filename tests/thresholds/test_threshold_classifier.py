"""The estimator: where its scores come from, and how it lives in scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from skunderspec import AdaptedClassifier
from skunderspec.calibration import ModelAdapter
from skunderspec.thresholds import RobustThresholdClassifier, robust_threshold

_rng = np.random.default_rng(0)
SITES, Y = np.arange(1500) % 10, _rng.random(1500) < 0.3
X = _rng.normal(np.outer(Y, [2, 1, 0]) + _rng.normal(0, 0.3, (10, 3))[SITES])
MODEL = LogisticRegression().fit(X, Y)
FROZEN, P = FrozenEstimator(MODEL), MODEL.predict_proba(X)[:, 1]


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [RobustThresholdClassifier(LogisticRegression())],
    expected_failed_checks=lambda _: {
        "check_classifiers_train": "It wants predict to be the most probable class."
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_frozen_model_gets_the_functions_threshold(as_tuple):
    new, options = X[:200] - 0.3, {"metric": "specificity", "target": 0.8, "confidence": 0.85}
    fitted = RobustThresholdClassifier(FROZEN, **options)
    fitted.fit(X, Y, groups=SITES, X_unlabeled=(new,) if as_tuple else new)
    new_scores = MODEL.predict_proba(new)[:, 1]
    expected = robust_threshold(Y, P, groups=SITES, y_score_new=new_scores, **options)
    assert fitted.threshold_ == expected.threshold
    assert str(fitted.result_) == str(expected)
    assert_allclose(fitted.predict_proba(X), MODEL.predict_proba(X))
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.threshold_ <= P)


class TakesGroups(LogisticRegression):
    def fit(self, X, y, groups=None):
        return super().fit(X, y)


@pytest.mark.parametrize("model", [LogisticRegression(), TakesGroups()])
def test_an_unfitted_model_scores_sites_that_it_has_not_seen(model):
    options = {"groups": SITES, "cv": GroupKFold(5), "method": "predict_proba"}
    held_out = cross_val_predict(LogisticRegression(), X, Y, **options)
    fitted = RobustThresholdClassifier(model).fit(X, Y, groups=SITES)
    assert fitted.threshold_ == pytest.approx(robust_threshold(Y, held_out, groups=SITES).threshold)
    assert_allclose(fitted.estimator_.coef_, MODEL.coef_)


def test_the_threshold_is_in_the_units_of_the_scores():
    svm = LinearSVC().fit(X, Y)
    adapter = ModelAdapter(MODEL.decision_function, classes=[False, True], output="logit")
    sources = [
        (FrozenEstimator(svm), X, svm.decision_function(X)),
        ("precomputed", 600 + 100 * P, 600 + 100 * P),
        ("precomputed", np.c_[1 - P, P], P),
        (adapter, X, expit(MODEL.decision_function(X))),
    ]
    for source, rows, scores in sources:
        fitted = RobustThresholdClassifier(source).fit(rows, Y, groups=SITES)
        assert fitted.threshold_ == robust_threshold(Y, scores, groups=SITES).threshold
        assert_array_equal(fitted.predict(rows), scores >= fitted.threshold_)


def test_an_adapted_model_keeps_its_sensitivity():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5400, 3))
    y = rng.logistic(size=5400) < rows[:, 0] + 3 * rows[:, 2] - 3
    plain, adapted = (
        RobustThresholdClassifier(model).fit(rows[:400], y[:400]).predict(rows[400:])
        for model in (FROZEN, AdaptedClassifier(FROZEN))
    )
    assert min(recall_score(y[400:], plain), recall_score(y[400:], adapted)) >= 0.9
    assert adapted.mean() < plain.mean() - 0.2


@pytest.mark.parametrize(
    ("labels", "pos_label"),
    [
        (["no", "yes"], None),
        ([5, 7], None),
        ([-1, 1], None),
        (["healthy", "disease"], "disease"),
        ([1, 0], 0),
    ],
)
def test_any_labels_give_the_same_decisions(labels, pos_label):
    labels = np.array(labels)
    y, column = labels[Y.astype(int)], int(labels[1] > labels[0])
    expected = labels[RobustThresholdClassifier(FROZEN).fit(X, Y).predict(X).astype(int)]
    for source, rows in (FrozenEstimator(LogisticRegression().fit(X, y)), X), ("precomputed", P):
        fitted = RobustThresholdClassifier(source, pos_label=pos_label).fit(rows, y)
        assert_array_equal(fitted.predict(rows), expected)
        assert_array_equal(fitted.classes_, np.sort(labels))
        assert_allclose(fitted.predict_proba(rows)[:, column], P, atol=1e-6)
        assert fitted.pos_label_ == labels[1]


def test_a_column_may_name_the_class_to_flag():
    column, y = pd.DataFrame({"disease": P}), np.where(Y, "disease", "healthy")
    fitted = RobustThresholdClassifier("precomputed").fit(column, y)
    flagged = robust_threshold(Y, P).threshold <= P
    assert_array_equal(fitted.predict(column) == "disease", flagged)
    with pytest.raises(ValueError, match="named for the class 'healthy'"):
        fitted.predict(pd.Series(P, name="healthy"))


def test_flagging_the_healthy_is_not_assumed():
    with pytest.raises(ValueError, match=r"would be 'healthy'.* pos_label='disease'"):
        RobustThresholdClassifier(LogisticRegression()).fit(X, np.where(Y, "disease", "healthy"))


def test_near_copies_count_once_without_being_named():
    rows = np.repeat(X[:200], 10, axis=0) + np.random.default_rng(0).normal(0, 1e-4, (2000, 3))
    once = RobustThresholdClassifier(FROZEN).fit(X[:200], Y[:200]).threshold_
    copied = RobustThresholdClassifier(FROZEN).fit(rows, np.repeat(Y[:200], 10)).threshold_
    assert copied == pytest.approx(once, abs=1e-3)


def test_sites_that_lie_far_apart_are_no_copies():
    rows = np.c_[X, np.random.default_rng(0).normal(size=(10, 200))[SITES]]
    model = ModelAdapter(lambda rows: MODEL.predict_proba(rows[:, :3]), classes=[False, True])
    fitted = RobustThresholdClassifier(model).fit(rows, Y, groups=SITES)
    assert fitted.threshold_ == robust_threshold(Y, P, groups=SITES).threshold


def test_containers_and_site_labels_change_nothing():
    expected = RobustThresholdClassifier(LogisticRegression()).fit(X, Y, groups=SITES).predict(X)
    names = pd.Series(np.array(list("abcdefghij"))[SITES], index=np.arange(len(Y))[::-1])
    days, columns = np.datetime64("2024-01-01") + SITES, ["a", "b", "c"]
    inputs = [
        (X.tolist(), names.astype("category")),
        (pd.DataFrame(X, columns=columns), days),
        (pl.DataFrame(X, schema=columns), np.c_[SITES // 5, SITES % 5]),
    ]
    for rows, groups in inputs:
        fitted = RobustThresholdClassifier(LogisticRegression()).fit(rows, Y, groups=groups)
        assert_array_equal(fitted.predict(rows), expected)
        assert len(fitted.result_.table) == len(fitted.environments_) == 10
    with pytest.raises(ValueError, match="feature names"):
        fitted.fit(rows, Y, groups=SITES, X_unlabeled=rows[columns[::-1]])


def count_sites(model, X, y):
    return (model[-1] if hasattr(model, "steps") else model).result_.n_environments


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_with_routing_a_search_passes_sites_unasked(in_pipeline, routing):
    model = RobustThresholdClassifier(FROZEN)
    model = make_pipeline(StandardScaler(), model) if in_pipeline else model
    search = GridSearchCV(model, {}, cv=LeaveOneGroupOut(), scoring=count_sites)
    assert search.fit(X, Y, groups=SITES).best_score_ == 9
    assert count_sites(search.best_estimator_, X, Y) == 10


def test_routing_takes_an_alias_and_the_unlabeled_rows(routing):
    model = RobustThresholdClassifier(FROZEN)
    expected = model.fit(X, Y, groups=SITES, X_unlabeled=X - 1).threshold_
    model.set_fit_request(groups="site", X_unlabeled=True)
    search = GridSearchCV(model, {}, cv=GroupKFold(2), scoring=count_sites)
    search.fit(X, Y, groups=np.arange(len(Y)) // 30, site=SITES, X_unlabeled=(X - 1,))
    assert (search.best_score_, search.best_estimator_.threshold_) == (10, expected)


def test_lost_groups_and_a_model_that_would_be_retrained_are_refused():
    search = GridSearchCV(RobustThresholdClassifier(FROZEN), {}, cv=LeaveOneGroupOut())
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        search.fit(X, Y, groups=SITES)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        RobustThresholdClassifier(MODEL).fit(X, Y)


def test_too_few_sites_are_refused_before_any_training():
    with pytest.raises(ValueError, match=r"Pass confidence=0\.75"):
        RobustThresholdClassifier(LogisticRegression(C=-1)).fit(X, Y, groups=SITES % 3)
