import pickle

import numpy as np
import pytest
import skops.io
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.pipeline import Pipeline, make_pipeline

from skunderspec.metrics import make_environment_scorer
from skunderspec.model_selection import (
    CalibrationRefit,
    WithinEnvironmentSplit,
    WorstEnvironmentRefit,
)

NAN = np.nan


def results(**scores):
    return {
        f"split{fold}_test_{name}": np.array(row)
        for name, rows in scores.items()
        for fold, row in enumerate(rows)
    }


def search_over_columns(agreements, **options):
    """Column 0 is right for 3 rows in 4 everywhere, column 1 as often as each site's agreement."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(agreements)), 2000)
    y = rng.random(len(groups)) < 0.5
    X = y[:, None] == (
        rng.random((len(y), 2)) < np.c_[[0.75] * len(y), np.take(agreements, groups)]
    )
    choices = [[("keep", "passthrough", [column])] for column in (0, 1)]
    model = make_pipeline(ColumnTransformer(choices[0]), LogisticRegression())
    search = GridSearchCV(model, {"columntransformer__transformers": choices}, **options)
    return clone(search).fit(X, y, groups=groups)


def test_the_worst_environment_overrules_the_mean():
    options = {"cv": LeaveOneGroupOut(), "scoring": "accuracy"}
    assert search_over_columns([0.95, 0.95, 0.6], **options).best_index_ == 1
    search = search_over_columns([0.95, 0.95, 0.6], refit=WorstEnvironmentRefit(), **options)
    assert pickle.loads(pickle.dumps(search)).best_index_ == 0


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize(("threshold", "column"), [(0.7, 0), (0.8, 1)])
def test_calibration_picks_the_stable_column_if_it_is_accurate_enough(threshold, column):
    search = search_over_columns(
        [0.95, 0.75],
        cv=WithinEnvironmentSplit(2, random_state=0),
        scoring={"accuracy": "accuracy", "ece": make_environment_scorer()},
        refit=CalibrationRefit(threshold),
    )
    assert search.best_index_ == column


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([[0.5, 0.5], [0.6, 0.9]], 1),
        ([[NAN, 0.5], [0.9, 0.6]], 1),
        ([[NAN, NAN], [0.1, 0.6]], 1),
        ([[0.9, 0.8]] * 10 + [[0.1, 0.8]], 1),
    ],
)
def test_ties_failures_and_many_folds(scores, best):
    assert WorstEnvironmentRefit("auc")(results(auc=scores, auc_2=[[1, 0]])) == best


def test_when_no_candidate_is_accurate_enough():
    scores = results(acc=[[0.6, 0.7, 0.9]], gap=[[-0.01, -0.2, NAN]])
    with pytest.warns(UserWarning, match=r"min_accuracy=0\.8.*\(0\.7\)"):
        assert CalibrationRefit(0.8, accuracy="acc", calibration="gap")(scores) == 1


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no scorer called 'score', only 'auc'"):
        WorstEnvironmentRefit()(results(auc=[[1]]))
    with pytest.raises(ValueError, match="error_score='raise'"):
        WorstEnvironmentRefit()(results(score=[[NAN, NAN]]))
    with pytest.raises(ValueError, match="min_accuracy must be a number of at most 1; got 65"):
        CalibrationRefit(65)
    with pytest.raises(ValueError, match="metric must be"):
        WorstEnvironmentRefit(len)


@pytest.mark.parametrize("rule", [WorstEnvironmentRefit("auc"), CalibrationRefit(0.6)])
def test_rules_can_be_saved(rule):
    assert pickle.loads(pickle.dumps(rule)) == rule
    assert skops.io.loads(skops.io.dumps(rule), trusted=[type(rule)]) == rule


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("rule", [CalibrationRefit(0.7, accuracy="auc"), CalibrationRefit(0.9)])
def test_with_rare_events_a_constant_never_wins(rule):
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(6000, 1)), np.arange(6000) % 3
    y = np.where(rng.logistic(size=6000) < 2 * X[:, 0] - 5, "sick", "well")
    search = GridSearchCV(
        Pipeline([("model", DummyClassifier())]),
        {"model": [DummyClassifier(), LogisticRegression()]},
        scoring={"accuracy": "accuracy", "auc": "roc_auc", "ece": make_environment_scorer()},
        cv=WithinEnvironmentSplit(2, random_state=0),
        refit=rule,
    ).fit(X, y, groups=sites)
    assert search.cv_results_["rank_test_ece"][0] == 1
    assert search.best_index_ == 1
