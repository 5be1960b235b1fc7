"""Scores and models as other people and libraries hand them over."""

import pickle
from functools import partial
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skunderspec.calibration import (
    AdaptedClassifier,
    ModelAdapter,
    RobustIsotonicCalibrator,
    RobustLogisticCalibrator,
    calibrator_from_json,
)

LEVELS = np.array(["low", "medium", "high"])
SORTED = np.argsort(LEVELS)


@pytest.fixture(params=[RobustIsotonicCalibrator, AdaptedClassifier])
def fit(request):
    def fit(estimator, X, y):
        sites = {} if request.param is AdaptedClassifier else {"groups": np.arange(len(y)) // 240}
        return request.param(estimator).fit(X, y, **sites)

    return fit


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_named_columns_are_matched_to_the_labels(fit, multiclass, library):
    scores, y = multiclass.scores, LEVELS[multiclass.y]
    columns = dict(zip(LEVELS.tolist(), scores.T, strict=True))
    expected = fit("precomputed", scores[:, SORTED], y).predict_proba(scores[:, SORTED])
    fitted = fit("precomputed", library(columns), y)
    assert_allclose(fitted.predict_proba(library(columns)), expected)
    assert_allclose(fitted.predict_proba(library(dict(reversed(columns.items())))), expected)
    with pytest.raises(ValueError, match="no column names, so its order may be that of fit"):
        fitted.predict(scores)


def test_names_reach_calibrate_json_and_an_absent_class(multiclass):
    frame, kept = pd.DataFrame(multiclass.scores, columns=LEVELS), multiclass.y != 1
    calibrator = RobustLogisticCalibrator("precomputed")
    with pytest.warns(UserWarning, match="No calibration row has class 'medium'"):
        calibrator.fit(frame[kept], LEVELS[multiclass.y][kept], groups=multiclass.sites[kept])
    expected = calibrator.calibrate(multiclass.scores[:, SORTED])
    assert_array_equal(calibrator.calibrate(frame), expected)
    assert_array_equal(calibrator_from_json(calibrator.to_json()).predict_proba(frame), expected)


def test_names_that_half_match_are_refused(fit, multiclass, binary):
    frame = pd.DataFrame(multiclass.scores, columns=["low", "mid", "high"])
    with pytest.raises(ValueError, match="'mid'"):
        fit("precomputed", frame, LEVELS[multiclass.y])
    risk = pd.DataFrame({"ill": binary.scores[:, 1]})
    with pytest.raises(ValueError, match="named for the class 'ill'"):
        fit("precomputed", risk, np.where(binary.y, "ill", "well"))


def test_an_adapter_matches_the_models_own_names(multiclass):
    scores = multiclass.scores
    framed = ModelAdapter(lambda p: pd.DataFrame(p, columns=LEVELS), classes=LEVELS[SORTED])
    assert_array_equal(framed.predict_proba(scores), scores[:, SORTED])
    model = LogisticRegression().fit(multiclass.X, LEVELS[multiclass.y])
    found = ModelAdapter(model, classes=LEVELS).predict(multiclass.X)
    assert_array_equal(found, model.predict(multiclass.X))
    module = torch.nn.Identity()
    module.config = SimpleNamespace(id2label=dict(enumerate(LEVELS.tolist())))
    found = ModelAdapter(module, classes=LEVELS[SORTED]).predict_proba(np.log(scores))
    assert_allclose(found, scores[:, SORTED], atol=1e-6)


@pytest.mark.parametrize(
    "names", [["lab 0", "lab 1", "lab 2", "lab 3"], [10, 11, 12, 13], range(4)]
)
@pytest.mark.parametrize("wrap", [FrozenEstimator, lambda model: ModelAdapter(model.booster_)])
def test_lightgbm_never_gets_its_features_in_another_order(fit, binary, wrap, names):
    frame = pd.DataFrame(binary.X, columns=names)
    model = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(frame, binary.y)
    fitted = fit(wrap(model), frame, binary.y)
    assert fitted.score(frame, binary.y) > 0.7
    for call in (lambda X: fit(wrap(model), X, binary.y), fitted.predict):
        with pytest.raises(ValueError, match="feature names should match"):
            call(frame.iloc[:, ::-1])


@pytest.mark.parametrize("library", [pl.from_pandas, pa.table])
def test_xgboost_never_gets_another_librarys_columns_in_another_order(fit, binary, library):
    frame = pd.DataFrame(binary.X).add_prefix("x")
    model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(frame, binary.y)
    for wrapped in (FrozenEstimator(model), ModelAdapter(model.get_booster())):
        fitted = fit(wrapped, library(frame), binary.y)
        for call in (partial(fit, wrapped, y=binary.y), fitted.predict):
            with pytest.raises(ValueError, match="feature names should match"):
                call(library(frame.iloc[:, ::-1]))


def test_numbered_columns_must_keep_the_order_of_fit(fit, binary):
    frame = pd.DataFrame(binary.X, columns=[3, 7, 8, 9])
    fitted = fit(FrozenEstimator(LogisticRegression().fit(frame, binary.y)), frame, binary.y)
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(frame.iloc[:, ::-1])


def test_lightgbms_one_against_all_probabilities_are_normalised(multiclass):
    settings = {"objective": "multiclassova", "num_class": 3, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(multiclass.X, multiclass.y), 5)
    raw = booster.predict(multiclass.X)
    for model in (booster, lightgbm.Booster(model_str=booster.model_to_string())):
        found = ModelAdapter(model, classes=range(3)).predict_proba(multiclass.X)
        assert_allclose(found, raw / raw.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("classes", [np.array([]), np.array(["ill", "well"])])
def test_a_catboost_regressor_gives_risks_and_a_raw_classifier_logits(binary, classes):
    class CatBoost:
        """What the adapter sees of one. Its regressors have empty classes_."""

        __module__, classes_ = "catboost.core", classes
        get_all_params = dict

        def predict(self, X):
            return X[:, 0] if len(classes) else 1 / (1 + np.exp(-X[:, 0]))

    adapter = ModelAdapter(CatBoost())
    assert adapter.classes_.tolist() == (classes.tolist() or [0, 1])
    assert_allclose(adapter.predict_proba(binary.X)[:, 1], 1 / (1 + np.exp(-binary.X[:, 0])))


@pytest.mark.parametrize("source", ["precomputed", ModelAdapter(lambda p: p)])
@pytest.mark.parametrize(("rounded", "exact"), [(1.0000001, 1), (-1e-9, 0)])
def test_rounding_does_not_turn_probabilities_into_logits(fit, binary, source, rounded, exact):
    given, meant = (np.r_[first, binary.scores[1:, 1]] for first in (rounded, exact))
    fitted = fit(source, given, binary.y)
    assert fitted.score_type_ == "probability"
    expected = fit(source, meant, binary.y).predict_proba(meant)
    assert_allclose(fitted.predict_proba(given), expected, atol=1e-8)


@pytest.mark.parametrize("model", [LogisticRegression(), RidgeClassifier()])
def test_a_classifier_in_an_adapter_equals_the_frozen_one(fit, data, model):
    y = LEVELS[data.y]
    adapted, frozen = (
        fit(wrap(model.fit(data.X, y)), data.X, y) for wrap in (ModelAdapter, FrozenEstimator)
    )
    assert_allclose(adapted.predict_proba(data.X), frozen.predict_proba(data.X))


def test_a_classifier_of_labels_alone_is_refused(binary):
    model = OutputCodeClassifier(RidgeClassifier(), random_state=0).fit(binary.X, binary.y)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        ModelAdapter(model).predict_proba(binary.X)


@pytest.mark.parametrize("wrap", [lambda adapter: adapter, FrozenEstimator])
@pytest.mark.parametrize("kind", ["labels", "sigmoid", "all trees"])
def test_a_map_of_the_first_release_keeps_the_scores_that_it_was_fitted_to(binary, kind, wrap):
    if kind == "labels":
        model = LogisticRegression().fit(binary.X, binary.y)
        as_read_then = ModelAdapter(model.predict)
    elif kind == "all trees":
        settings = {"objective": "binary:logistic", "nthread": 1}
        model = xgboost.train(settings, xgboost.DMatrix(binary.X, binary.y), 6)
        model.set_attr(best_iteration="1")
        as_read_then = ModelAdapter(model.inplace_predict)
    else:
        model = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Sigmoid())
        model[0].weight.data = torch.tensor([[-1.0, 1, 0, 0]])
        as_read_then = ModelAdapter(model, output="logit")
    old = RobustIsotonicCalibrator(wrap(as_read_then)).fit(binary.X, binary.y, groups=binary.sites)
    loaded = RobustIsotonicCalibrator.__new__(RobustIsotonicCalibrator)
    sources = dict.fromkeys(["estimator", "estimator_"], wrap(ModelAdapter(model)))
    loaded.__setstate__(vars(old) | sources)
    found = pickle.loads(pickle.dumps(loaded)).predict_proba(binary.X)
    assert_array_equal(found, old.predict_proba(binary.X))


@pytest.mark.parametrize(
    "settings",
    [{"early_stopping_rounds": 5}, {"booster": "gblinear"}, {"objective": "multi:softmax"}],
    ids=str,
)
def test_an_xgboost_booster_predicts_as_its_classifier(multiclass, settings):
    X, y = multiclass.X, multiclass.y
    model = xgboost.XGBClassifier(n_estimators=20, learning_rate=0.8, n_jobs=1, **settings)
    model.fit(X[:240], y[:240], eval_set=[(X[240:], y[240:])], verbose=False)
    adapter = ModelAdapter(model.get_booster(), classes=range(3))
    for rows in (X, xgboost.DMatrix(X)):
        assert_allclose(adapter.predict_proba(rows), model.predict_proba(X), atol=1e-6)


def test_a_lightgbm_booster_that_stopped_early_uses_its_best_round(binary):
    train, held = (lightgbm.Dataset(binary.X[k::2], binary.y[k::2]) for k in range(2))
    settings = {"objective": "binary", "learning_rate": 0.8, "verbose": -1, "num_threads": 1}
    stopping = [lightgbm.early_stopping(5, verbose=False)]
    booster = lightgbm.train(
        settings, train, 50, [held], keep_training_booster=True, callbacks=stopping
    )
    assert booster.best_iteration < booster.current_iteration()
    expected = booster.predict(binary.X, num_iteration=booster.best_iteration)
    assert_allclose(ModelAdapter(booster).predict_proba(binary.X)[:, 1], expected)


@pytest.mark.parametrize("wrap", [FrozenEstimator, ModelAdapter, clone])
def test_scores_of_pairs_of_classes_are_refused(multiclass, wrap):
    model = make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo"))
    calibrator = RobustIsotonicCalibrator(wrap(model.fit(multiclass.X, multiclass.y)))
    with pytest.raises(ValueError, match='decision_function_shape="ovr"'):
        calibrator.fit(multiclass.X, multiclass.y, groups=multiclass.sites)


class KerasOnTorch(torch.nn.Module):
    """What the adapter sees of a Keras model whose backend is torch."""

    def __init__(self, activation):
        super().__init__()
        self.layers = [SimpleNamespace(activation=activation)]

    def predict(self, x, batch_size=None, verbose="auto"):
        assert verbose == 0
        return self.layers[0].activation(torch.tensor(x[:, :1])).numpy()


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.clone, lambda z: z.sigmoid()])
def test_a_keras_model_is_squashed_once(binary, activation):
    found = ModelAdapter(KerasOnTorch(activation)).predict_proba(binary.X)
    assert_allclose(found[:, 1], 1 / (1 + np.exp(-binary.X[:, 0])))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_search_that_splits_by_group_gets_the_groups_with_routing_off(binary, in_pipeline):
    search = GridSearchCV(LogisticRegression(), {"C": [1]}, cv=GroupKFold(2))
    estimator = make_pipeline(StandardScaler(), search) if in_pipeline else search
    weights = None if in_pipeline else 1.0 + binary.y
    found, expected = (
        RobustLogisticCalibrator(model, cv=GroupKFold(2))
        .fit(binary.X, binary.y, weights, groups=binary.sites)
        .predict_proba(binary.X)
        for model in (
            estimator,
            make_pipeline(StandardScaler(), search.estimator) if in_pipeline else search.estimator,
        )
    )
    assert_allclose(found, expected)


def test_a_pyarrow_table_and_groups_of_two_columns_are_cross_fitted(binary):
    frame = pd.DataFrame(binary.X).add_prefix("x")
    groups = pd.DataFrame({"north": binary.sites < "p", "odd": np.arange(480) % 2})
    found, expected = (
        RobustLogisticCalibrator(cv=GroupKFold(4)).fit(X, binary.y, groups=sites).predict_proba(X)
        for X, sites in [(pa.table(frame), groups), (frame, binary.sites)]
    )
    assert_allclose(found, expected, atol=1e-6)


def test_a_text_column_where_a_number_was_fitted_is_named(binary):
    frame = pd.DataFrame(binary.X).add_prefix("x")
    calibrator = RobustLogisticCalibrator().fit(frame, binary.y, groups=binary.sites)
    with pytest.raises(ValueError, match="column 'x1' holds 'high'"):
        calibrator.predict(frame.assign(x1=pd.Categorical(["high"] * 480)))
