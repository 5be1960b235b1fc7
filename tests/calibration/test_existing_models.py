import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline

from skunderspec.calibration import ModelAdapter, RobustIsotonicCalibrator

MODELS = {
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5, n_jobs=1),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1),
    "decision function only": RidgeClassifier,
}


def forbid_fit(*args, **kwargs):
    raise AssertionError("a frozen model was trained")


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("kind", MODELS)
def test_a_frozen_model_equals_its_precomputed_scores(make_calibrator, data, kind):
    model = MODELS[kind]().fit(data.X, data.y)
    model.fit = forbid_fit
    scores = getattr(model, "predict_proba", None) or model.decision_function
    frozen = clone(make_calibrator(FrozenEstimator(model))).fit(data.X, data.y, groups=data.sites)
    direct = make_calibrator("precomputed").fit(scores(data.X), data.y, groups=data.sites)
    assert_array_equal(frozen.predict_proba(data.X), direct.predict_proba(scores(data.X)))


def test_four_calibration_rows(make_calibrator, binary):
    model = FrozenEstimator(LogisticRegression().fit(binary.X, binary.y))
    with pytest.warns(UserWarning, match="fewer than 10 rows"):
        calibrator = make_calibrator(model).fit(binary.X[:4], [0, 1, 1, 0], groups=[0, 0, 1, 1])
    assert 0 < calibrator.predict_proba(binary.X).min() <= 0.5


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("kind", ["xgboost", "lightgbm"])
def test_boosters(data, kind):
    model = MODELS[kind]().fit(data.X, data.y)
    booster = model.get_booster() if kind == "xgboost" else model.booster_
    adapter = ModelAdapter(booster, classes=model.classes_)
    assert_allclose(adapter.predict_proba(data.X), model.predict_proba(data.X), atol=1e-6)
    X = xgboost.DMatrix(data.X) if kind == "xgboost" else data.X
    calibrator = RobustIsotonicCalibrator(adapter).fit(X, data.y, groups=data.sites)
    assert calibrator.score(X, data.y) > 0.6


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, csr_array, torch.tensor])
@pytest.mark.parametrize("n_outputs", [1, 2, 3])
def test_a_torch_module_runs_in_evaluation_mode_and_is_left_as_it_was(binary, container, n_outputs):
    module = torch.nn.Sequential(
        torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, n_outputs)
    )
    logits = module.eval()(torch.tensor(binary.X).float()).detach()
    expected = logits.sigmoid() if n_outputs == 1 else logits.softmax(dim=1)
    module.train()[1].eval()

    adapter = ModelAdapter(module, classes=range(max(n_outputs, 2)), batch_size=100)
    probabilities = adapter.predict_proba(container(binary.X))
    assert_allclose(probabilities[:, -n_outputs:], expected, atol=1e-6)
    assert [part.training for part in module] == [True, False, True]
    assert module[0].num_batches_tracked == 0
    assert clone(adapter).model is module


def test_a_torch_module_gets_token_ids_as_integers(make_calibrator, binary):
    tokens = np.random.default_rng(0).integers(9, size=(480, 3), dtype=np.int16)
    adapter = ModelAdapter(torch.nn.EmbeddingBag(9, 2))
    calibrator = make_calibrator(adapter).fit(tokens, binary.y, groups=binary.sites)
    assert calibrator.score_type_ == "logit"
    assert calibrator.predict(tokens).shape == (480,)


def test_a_function_gets_the_very_object_and_keeps_its_class_order(make_calibrator, binary):
    X = {"risk": binary.scores[:, 1]}

    def model(given):
        assert given is X
        return given["risk"]

    labels = np.array(["well", "ill"])
    calibrator = make_calibrator(ModelAdapter(model, classes=labels))
    calibrator.fit(X, labels[binary.y], groups=binary.sites)
    direct = make_calibrator("precomputed").fit(X["risk"], binary.y, groups=binary.sites)
    assert_array_equal(calibrator.predict(X), labels[direct.predict(X["risk"])])


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (expit, "wrap a Booster, a torch module or a function in .*ModelAdapter"),
        (ModelAdapter(lambda X: X[:, 0]), 'Pass output="logit"'),
        (ModelAdapter(expit), "shape \\(480, 4\\), but classes has 2"),
        (ModelAdapter(lambda X: np.full(480, np.nan)), "model's output contains NaN"),
        (ModelAdapter("model.json"), "The model parameter"),
        (ModelAdapter(expit, classes=[1, 1]), "The classes parameter"),
        (ModelAdapter(expit, output="margin"), "The output parameter"),
    ],
)
def test_models_that_cannot_be_read(binary, estimator, message):
    with pytest.raises(ValueError, match=message):
        RobustIsotonicCalibrator(estimator).fit(binary.X, binary.y, groups=binary.sites)


def test_a_frozen_model_must_be_fitted_and_a_fitted_one_must_be_frozen(binary):
    arguments = {"X": binary.X, "y": binary.y, "groups": binary.sites}
    with pytest.raises(NotFittedError):
        RobustIsotonicCalibrator(FrozenEstimator(LogisticRegression())).fit(**arguments)
    with pytest.raises(ValueError, match=r"FrozenEstimator.*clone"):
        RobustIsotonicCalibrator(LogisticRegression().fit(binary.X, binary.y)).fit(**arguments)


@pytest.mark.parametrize("frozen", [True, False])
def test_categories_nan_and_text_reach_the_model_intact(make_calibrator, binary, frozen):
    frame = pd.DataFrame(binary.X).add_prefix("x").assign(ward=pd.Categorical(binary.sites))
    frame.iloc[::7, 0] = np.nan
    texts = [f"{'good' if x1 > x0 else 'poor'} product" for x0, x1 in binary.X[:, :2]]
    for model, X in [
        (HistGradientBoostingClassifier(max_iter=5), frame),
        (make_pipeline(TfidfVectorizer(), LogisticRegression()), texts),
        (LogisticRegression(), csr_array(binary.X).tocoo()),
    ]:
        estimator = FrozenEstimator(model.fit(X, binary.y)) if frozen else model
        calibrator = make_calibrator(estimator, cv=2).fit(X, binary.y, groups=binary.sites)
        assert calibrator.score(X, binary.y) > 0.7
    assert frame["x0"].isna().sum() == 69


@pytest.mark.parametrize("precomputed", [True, False])
def test_a_class_missing_from_the_calibration_rows(make_calibrator, multiclass, precomputed):
    model = LogisticRegression().fit(multiclass.X, multiclass.y)
    X = model.predict_proba(multiclass.X) if precomputed else multiclass.X
    kept = multiclass.y != 1
    calibrator = make_calibrator("precomputed" if precomputed else FrozenEstimator(model))
    with pytest.warns(UserWarning, match="No calibration row has class 1,"):
        calibrator.fit(X[kept], multiclass.y[kept], groups=multiclass.sites[kept])
    assert calibrator.classes_.tolist() == [0, 1, 2]
    assert_allclose(calibrator.predict_proba(X).sum(axis=1), 1)
    assert 1 in calibrator.predict(X)


@pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")
@pytest.mark.parametrize("label", [0, 1])
def test_rows_of_one_class_leave_a_binary_model_alone(make_calibrator, binary, label):
    model = LogisticRegression().fit(binary.X, binary.y)
    calibrator = make_calibrator(FrozenEstimator(model))
    with pytest.warns(UserWarning, match=f"No calibration row has class {1 - label}"):
        calibrator.fit(binary.X, np.full(480, label), groups=binary.sites)
    assert_allclose(calibrator.predict_proba(binary.X), model.predict_proba(binary.X), atol=2e-3)


def test_an_unknown_label_is_an_error(make_calibrator, binary):
    model = FrozenEstimator(LogisticRegression().fit(binary.X, binary.y))
    with pytest.raises(ValueError, match="does not know: 2"):
        make_calibrator(model).fit(binary.X, binary.y + 1, groups=binary.sites)
