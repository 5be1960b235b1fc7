import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics as sk
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    TunedThresholdClassifierCV,
    cross_val_score,
)

from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning
from skunderspec.metrics import (
    calibration_slope,
    clove_error,
    environment_report,
    environment_score,
    expected_calibration_error,
    make_environment_scorer,
    maximum_mean_calibration_error,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 2))
SITES = np.tile(["a", "b", "c", "d"], 60)
Y = np.where(X[:, 0] + (SITES == "c") + RNG.logistic(size=240) > 0, "yes", "no")
WEIGHTS = RNG.uniform(0.2, 2, 240)
MODEL = LogisticRegression().fit(X, Y)
P = MODEL.predict_proba(X)[:, 1]


def by_site(metric, y, output, **options):
    masks = [site == SITES for site in "abcd"]
    return np.array([metric(y[m], output[m], sample_weight=WEIGHTS[m], **options) for m in masks])


@pytest.mark.parametrize(
    ("name", "reference", "output", "sign"),
    [
        ("ece", expected_calibration_error, P, -1),
        ("mmce", maximum_mean_calibration_error, P, -1),
        ("brier", sk.brier_score_loss, P, -1),
        ("log_loss", sk.log_loss, P, -1),
        ("auc", sk.roc_auc_score, P, 1),
        ("accuracy", sk.accuracy_score, MODEL.predict(X), 1),
    ],
)
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.usefixtures("routing")
def test_worst_and_mean_by_name_or_function(name, reference, output, sign, as_function):
    options = {"pos_label": "yes"} if name == "brier" else {}
    values, metric = by_site(reference, Y, output, **options), reference if as_function else name
    rows = {"groups": SITES, "sample_weight": WEIGHTS}
    each = environment_score(Y, output, metric=metric, aggregate=None, **rows, **options)
    np.testing.assert_allclose(each[list("abcd")], values)
    for aggregate, score in (("worst", (sign * values).min()), ("mean", sign * values.mean())):
        value = environment_score(Y, output, metric=metric, aggregate=aggregate, **rows, **options)
        scorer = make_environment_scorer(metric, aggregate=aggregate, **options)
        assert sign * value == pytest.approx(score)
        assert scorer(MODEL, X, Y, **rows) == pytest.approx(score)


def test_clove_is_the_sum_of_squared_mmces():
    squares = by_site(maximum_mean_calibration_error, Y, P, kind="top_label") ** 2
    value = clove_error(Y, P, groups=SITES, kind="top_label", sample_weight=WEIGHTS)
    assert value == pytest.approx(squares.sum())


def test_a_function_of_unknown_direction_must_declare_it():
    def largest(y_true, y_prob):
        return y_prob.max()

    with pytest.raises(ValueError, match="greater_is_better"):
        environment_score(Y, P, groups=SITES, metric=largest)
    assert environment_score(Y, P, groups=SITES, metric=largest, greater_is_better=False) == P.max()


def test_a_partial_function_keeps_its_direction():
    value = environment_score(
        Y, P, groups=SITES, metric=partial(expected_calibration_error, n_bins=3)
    )
    assert value == environment_score(Y, P, groups=SITES, n_bins=3)


def test_a_site_with_one_class():
    y = np.where(SITES == "a", "no", Y)
    assert environment_score(y, P, groups=SITES, aggregate=None)["a"] == pytest.approx(
        P[::4].mean()
    )
    with pytest.warns(EnvironmentWarning, match="undefined in environment 'a'"):
        worst = environment_score(y, P, groups=SITES, metric="auc", sample_weight=WEIGHTS)
    assert worst == pytest.approx(by_site(sk.roc_auc_score, Y, P)[1:].min())


@pytest.mark.usefixtures("routing")
def test_the_scorer_knows_classes_that_either_side_lacks():
    y = np.array(["x", "y", "z"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    scorer, some, one_site = make_environment_scorer("brier"), y != "y", np.zeros(240)
    full, lacking = LogisticRegression().fit(X, y), LogisticRegression().fit(X[some], y[some])
    expected = sk.brier_score_loss(y[some], full.predict_proba(X[some]), labels=full.classes_)
    assert scorer(full, X[some], y[some], groups=one_site[some]) == pytest.approx(-expected)
    expected = sk.brier_score_loss(y, np.insert(lacking.predict_proba(X), 1, 0, axis=1))
    assert scorer(lacking, X, y, groups=one_site) == pytest.approx(-expected)


def test_the_scorer_refuses_at_once_without_routing():
    with pytest.raises(RuntimeError, match=r"set_config\(enable_metadata_routing=True\)"):
        make_environment_scorer()


@pytest.mark.usefixtures("routing")
def test_the_scorer_refuses_bad_parameters_at_once():
    for parameter in ("metric", "aggregate", "n_bins", "response_method"):
        with pytest.raises(ValueError, match=f"{parameter} must be"):
            make_environment_scorer(**{parameter: "wrong"})
    with pytest.raises(TypeError, match="bins"):
        make_environment_scorer("ece", bins=3)
    with pytest.raises(TypeError, match="site"):
        make_environment_scorer().set_score_request(site=True)
    with pytest.warns(MissingGroupsWarning):
        assert make_environment_scorer()(MODEL, X, Y) == -expected_calibration_error(Y, P)


@pytest.mark.usefixtures("routing")
def test_a_search_routes_groups_and_weights_and_can_be_saved():
    model = LogisticRegression().set_fit_request(sample_weight=True)
    search = GridSearchCV(model, {"C": [1]}, cv=KFold(2), scoring=make_environment_scorer())
    search = clone(search).fit(X, Y, groups=SITES, sample_weight=WEIGHTS)
    p = clone(model).fit(X[120:], Y[120:], WEIGHTS[120:]).predict_proba(X[:120])
    expected = environment_score(Y[:120], p, groups=SITES[:120], sample_weight=WEIGHTS[:120])
    assert search.cv_results_["split0_test_score"] == pytest.approx([-expected])
    loaded = pickle.loads(pickle.dumps(search))
    assert loaded.score(X, Y, groups=SITES) == search.score(X, Y, groups=SITES)


@pytest.mark.usefixtures("routing")
def test_splitting_by_patient_while_scoring_by_site():
    patients, cv = np.arange(240) // 3, GroupKFold(2)
    scorer = make_environment_scorer("neg_mean_squared_error").set_score_request(groups="site")
    params = {"groups": patients, "site": pd.Series(SITES)}
    scores = cross_val_score(LinearRegression(), X, P, cv=cv, scoring=scorer, params=params)
    train, test = next(cv.split(X, groups=patients))
    errors = (LinearRegression().fit(X[train], P[train]).predict(X[test]) - P[test]) ** 2
    assert scores[0] == pytest.approx(-pd.Series(errors).groupby(SITES[test]).mean().max())


@pytest.mark.usefixtures("routing")
def test_nested_searches_give_finite_scores():
    options = {"cv": LeaveOneGroupOut(), "scoring": make_environment_scorer()}
    search = GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, **options)
    scores = cross_val_score(search, X, Y, params={"groups": SITES}, **options)
    assert np.isfinite(scores).sum() == 4


REPORT = environment_report(Y, P, groups=SITES, threshold=0.4, sample_weight=WEIGHTS, n_resamples=0)
DISTANCES = {"observed_expected": np.log, "slope": lambda slope: slope - 1, "intercept": np.array}


@pytest.mark.parametrize("name", REPORT.columns[2:])
@pytest.mark.usefixtures("routing")
def test_every_measure_of_the_report_has_a_name(name):
    options = {"threshold": 0.4} if name in REPORT.loc[:, "sensitivity":] else {}
    rows, values = {"groups": SITES, "sample_weight": WEIGHTS}, REPORT[name]
    scores = -values if name in ("brier", "log_loss", "ece") else values
    if name in DISTANCES:
        scores = -np.abs(DISTANCES[name](values))
    score = partial(environment_score, Y, P, metric=name, **rows, **options)
    np.testing.assert_allclose(score(aggregate=None), values)
    assert score() == pytest.approx(values.iloc[scores.argmin()])
    for aggregate, expected in (("worst", scores.min()), ("mean", scores.mean())):
        scorer = make_environment_scorer(name, aggregate=aggregate, **options)
        saved = pickle.dumps(scorer)
        assert saved.count(b"skunderspec.") == 1  # the scorer's own class
        assert pickle.loads(saved)(MODEL, X, Y, **rows) == pytest.approx(expected)


def test_a_slope_given_as_a_function_is_ranked_alike_unless_told_otherwise():
    score = partial(environment_score, Y, P, groups=SITES)
    assert score(metric=calibration_slope) == score(metric="slope")
    highest = score(metric="slope", aggregate=None).max()
    assert score(metric=calibration_slope, greater_is_better=False) == highest


@pytest.mark.usefixtures("routing")
def test_a_site_with_no_events_or_no_treated_rows_is_the_worst():
    y, at_a = np.where(SITES == "a", "no", Y), P[SITES == "a"]
    assert environment_score(y, P, groups=SITES, metric="observed_expected") == 0
    score = make_environment_scorer("observed_expected")(MODEL, X, y, groups=SITES)
    assert score == pytest.approx(np.log(0.5 / at_a.sum()))
    shift = environment_score(y, P, groups=SITES, metric="intercept")
    assert expit(logit(at_a) + shift).sum() == pytest.approx(0.5, rel=0.05)
    timid = np.where(SITES == "a", P / 10, P)
    assert environment_score(Y, timid, groups=SITES, metric="ppv", threshold=0.5) == 0


@pytest.mark.usefixtures("routing")
def test_a_missing_threshold_is_refused_at_once():
    with pytest.raises(ValueError, match="Pass it as threshold="):
        make_environment_scorer("net_benefit")
    with pytest.raises(ValueError, match="Pass it as threshold="):
        environment_score(Y, P, groups=SITES, metric="ppv")
    with pytest.raises(ValueError, match="threshold must be a probability"):
        make_environment_scorer("sensitivity", threshold=20)


@pytest.mark.parametrize("method", ["predict_proba", "decision_function"])
@pytest.mark.parametrize(
    ("pair", "metric", "options"),
    [
        ([1, 2], sk.average_precision_score, {}),
        ([1, 2], sk.average_precision_score, {"pos_label": 2}),
        ([0, 1], partial(sk.average_precision_score, pos_label=0), {}),
        (["no", "yes"], sk.average_precision_score, {"pos_label": "no"}),
        ([1, 2], sk.roc_auc_score, {}),
    ],
)
@pytest.mark.usefixtures("routing")
def test_the_scores_are_those_of_the_metrics_positive_class(method, pair, metric, options):
    y = np.where(Y == "no", *pair)
    model = LogisticRegression().fit(X, y)
    ours = make_environment_scorer(metric, response_method=method, **options)
    theirs = sk.make_scorer(metric, response_method=method, **options)
    assert ours(model, X, y, groups=np.zeros(240)) == pytest.approx(theirs(model, X, y))


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("balanced_accuracy", {}),
        (sk.f1_score, {"pos_label": "no"}),
        ("net_benefit", {"threshold": 0.3}),
        ("net_benefit", {"threshold": 0.3, "pos_label": "no"}),
    ],
)
@pytest.mark.usefixtures("routing")
def test_a_scorer_tunes_a_threshold(metric, options):
    scorer, cuts = make_environment_scorer(metric, **options), np.linspace(0.2, 0.8, 7)
    tuned = TunedThresholdClassifierCV(
        MODEL, scoring=scorer, cv="prefit", refit=False, thresholds=cuts
    ).fit(X, Y, groups=SITES)
    predicted = pickle.loads(pickle.dumps(tuned)).predict(X)
    if metric == "net_benefit":
        predicted = 1.0 * (predicted == options.get("pos_label", "yes"))
    expected = environment_score(Y, predicted, groups=SITES, metric=metric, **options)
    assert tuned.best_score_ == pytest.approx(expected)
