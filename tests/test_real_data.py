"""The estimators work end to end on real tables, in a Pipeline and a grid search."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skunderspec
from benchmarks._data import load_environments
from benchmarks.penalty_weight import HABITS, mean_auc, stroke_with_a_test
from skunderspec.metrics import make_environment_scorer

pytestmark = pytest.mark.usefixtures("real_data", "routing")


def test_the_manuals_search_keeps_a_shortcut_out_of_the_stroke_trial():
    (X, y, countries), (X_test, y_test) = stroke_with_a_test(HABITS["2/98% or 30/70%"], seed=0)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), skunderspec.CLOvEClassifier(random_state=0)),
        {"cloveclassifier__alpha": [1, 100]},
        cv=GroupKFold(2),
        scoring=make_environment_scorer("brier"),
        error_score="raise",
    ).fit(X, y, groups=countries)
    first, second = search.cv_results_["mean_test_score"]
    assert first != second
    assert -0.3 < search.best_score_ < 0
    assert list(search.best_estimator_[-1].environments_) == sorted(set(countries))
    plain = LogisticRegression(max_iter=500).fit(X, y)
    assert mean_auc(plain, X_test, y_test) < 0.7
    assert mean_auc(search, X_test, y_test) > 0.78


def test_clove_leaves_the_natural_differences_of_ten_stations_alone():
    table, y, stations, preprocessor = load_environments("weather_aus")
    rng = np.random.default_rng(5)
    rows = np.isin(stations, rng.choice(np.unique(stations), 10, replace=False))
    X = preprocessor.fit_transform(table[rows])
    model = skunderspec.CLOvEClassifier(random_state=5).fit(X, y[rows], groups=stations[rows])
    assert not model.shortcut_found_
    assert model.checks_.set_index("check")["outcome"]["directions in which it differs"] == "failed"


def test_robust_isotonic_helps_the_worst_country_of_the_stroke_trial():
    X, y, countries, _ = load_environments("ist_stroke")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    X_train, X, y_train, y, _, countries = train_test_split(
        X, y, countries, test_size=0.5, random_state=0
    )
    model = HistGradientBoostingClassifier(max_iter=50, random_state=0).fit(X_train, y_train)
    calibrator = skunderspec.RobustIsotonicCalibrator(FrozenEstimator(model))
    robust = calibrator.fit(X, y, groups=countries).predict_proba(X)[:, 1]
    pooled = IsotonicRegression().fit_transform(model.predict_proba(X)[:, 1], y)
    errors = pd.DataFrame({"robust": robust - y, "pooled": pooled - y}) ** 2
    worst = errors.groupby(countries).mean().max()
    assert worst["robust"] < worst["pooled"]


@pytest.fixture
def gas():
    """Training and test rows from the early batches, and the later batches without labels."""
    X, y, batches, _ = load_environments("gas_sensor_drift")
    early = np.isin(batches, np.unique(batches)[:4])
    return *train_test_split(X[early], y[early], random_state=0), X[~early][::8]


@pytest.mark.filterwarnings("error::skunderspec.exceptions.DataScaleWarning")
def test_unlabeled_gas_readings_are_scaled_on_their_way_to_the_ensemble(gas):
    X, X_test, y, y_test, later = gas
    settings = {"n_estimators": 3, "max_iter": 150, "random_state": 0}
    ensemble = skunderspec.DiverseEnsembleClassifier(**settings).set_fit_request(X_unlabeled=True)
    pipeline = make_pipeline(StandardScaler(), ensemble, transform_input=["X_unlabeled"])
    pipeline.fit(X, y, X_unlabeled=later)
    assert pipeline.score(X_test, y_test) > 0.9

    scale = pipeline[0].transform
    direct = skunderspec.DiverseEnsembleClassifier(**settings)
    direct.fit(scale(X), y, X_unlabeled=scale(later))
    members = [model.predict_proba_members(scale(X_test)) for model in (ensemble, direct)]
    assert_allclose(*members, atol=1e-4)


@pytest.mark.parametrize("method", ["pca", "vae"])
def test_the_manifold_of_gas_readings_keeps_the_classes_apart(gas, method):
    X, X_test, y, y_test, _ = gas
    projector = skunderspec.ManifoldProjector(10, method=method, max_iter=200, random_state=0)
    pipeline = make_pipeline(StandardScaler(), projector, LogisticRegression(max_iter=1000))
    assert pipeline.fit(X, y).score(X_test, y_test) > 0.9
    assert pipeline[-1].n_features_in_ == 10
