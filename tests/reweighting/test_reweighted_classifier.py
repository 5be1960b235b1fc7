from functools import partial

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

from benchmarks._data import load_environments
from benchmarks._shortcut_tasks import TASKS, load_task, worst_cell
from skunderspec import ReweightedClassifier
from skunderspec.datasets import make_confounded_environments
from tests import cases
from tests.cases import shortcut_data

pytestmark = cases.QUIET
DATA = shortcut_data()


def fitted(data=DATA, estimator=None, **changes):
    inputs = {"X": data.X, "y": data.y, "groups": data.groups} | changes
    return ReweightedClassifier(estimator, random_state=0).fit(**inputs)


def worst(model, data=DATA):
    return worst_cell(model.predict(data.X_test), data.y_test, data.attribute_test)


@pytest.mark.filterwarnings("ignore::skunderspec.exceptions.MissingGroupsWarning")
@parametrize_with_checks([ReweightedClassifier(), ReweightedClassifier(LogisticRegression())])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RidgeClassifier(),
        HistGradientBoostingClassifier(max_iter=20, random_state=0),
        RandomForestClassifier(20, random_state=0),
        XGBClassifier(n_estimators=20, n_jobs=1),
        LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_any_classifier_gains_in_its_worst_cell(estimator):
    model = fitted(estimator=estimator)
    assert model.shortcut_found_
    assert model.evidence_["passed"].all()
    assert worst(model) > worst(clone(estimator).fit(DATA.X, DATA.y)) + 20
    assert hasattr(model, "predict_proba") == hasattr(estimator, "predict_proba")


def test_a_model_that_fits_every_row_is_given_fewer_rows():
    model = fitted(estimator=RandomForestClassifier(20, bootstrap=False))
    assert model.method_ == "subsample"
    assert np.count_nonzero(model.row_weights_) <= 2.1 * model.marked_rows_.sum()
    assert model.row_weights_[model.marked_rows_].all()


def test_the_marked_rows_are_those_where_the_shortcut_fails_and_get_half_the_weight():
    model = fitted(estimator=LogisticRegression())
    failing = DATA.y != DATA.attribute
    assert list(model.source_environments_) == [0]
    assert failing[model.marked_rows_].mean() > 0.9
    assert model.marked_rows_[failing].mean() > 0.8
    totals = pd.Series(model.row_weights_).groupby([DATA.y, model.marked_rows_]).sum()
    assert_allclose(totals / totals.sum(), 0.25, atol=0.002)
    by_hand = LogisticRegression().fit(DATA.X, DATA.y, model.row_weights_)
    assert_allclose(model.predict_proba(DATA.X), by_hand.predict_proba(DATA.X), atol=1e-3)


@pytest.mark.parametrize(
    ("n_classes", "agreement"),
    [(3, (0.99, 0.85)), (2, (0.99, 0.85) * 25), (2, np.linspace(0.8, 1, 7)), (2, (0.8, 0.99))],
    ids=["three classes", "fifty", "graded", "last is easiest"],
)
def test_several_classes_and_environments(n_classes, agreement):
    data = shortcut_data(2000, n_classes, agreement)
    model, plain = fitted(data), fitted(data, groups=0 * data.y)
    assert model.shortcut_found_
    assert worst(model, data) > worst(plain, data) + 20


def test_a_rare_class_keeps_its_share():
    rows = (DATA.y == 0) | (np.arange(len(DATA.y)) % 4 == 0)
    model = fitted(X=DATA.X[rows], y=DATA.y[rows], groups=DATA.groups[rows])
    assert model.shortcut_found_
    assert np.average(DATA.y[rows], weights=model.row_weights_) == pytest.approx(
        DATA.y[rows].mean()
    )


def without_shortcut(kind, seed):
    """Two environments that differ in one harmless way, though a shortcut is there to be had."""
    data, rng = shortcut_data(400, agreement=(0.9, 0.9), seed=seed), np.random.default_rng(seed)
    X, y, groups, lots = data.X, data.y, data.groups, rng.random(len(data.y))
    if kind == "label noise":
        return X[:, :2], y ^ ((lots < 0.2) & (groups == 1)), groups
    if kind == "visible prevalence":
        X = np.column_stack([X, groups])
    dropped = {"nothing": False, "size": groups == 1}.get(kind, y == groups) & (lots < 0.8)
    return X[~dropped], y[~dropped], groups[~dropped]


@pytest.mark.parametrize(
    "kind", ["nothing", "size", "prevalence", "visible prevalence", "label noise"]
)
def test_harmless_differences_are_no_shortcut(kind):
    draws = [without_shortcut(kind, seed) for seed in range(20)]
    assert sum(fitted(X=X, y=y, groups=groups).shortcut_found_ for X, y, groups in draws) <= 1


@pytest.mark.parametrize(
    ("load", "seed"),
    [
        (partial(load_digits, return_X_y=True), 100),
        (partial(make_classification, 3000, n_informative=5, random_state=0), 3),
    ],
    ids=["fools levelled classes", "fools pooled classes"],
)
def test_regions_with_their_own_prevalence_need_both_weightings(load, seed):
    X, y = load()
    X = StandardScaler().fit_transform(X)
    regions = KMeans(3, n_init=1, random_state=seed).fit_predict(X)
    rows = regions != np.bincount(regions).argmax()
    assert not fitted(X=X[rows], y=y[rows] % 2, groups=regions[rows]).shortcut_found_


def test_without_a_shortcut_the_result_is_exactly_the_plain_model():
    X, y, groups = without_shortcut("nothing", 0)
    plain = make_pipeline(StandardScaler(), RandomForestClassifier(5, random_state=0))
    model = fitted(estimator=plain, X=X, y=y, groups=groups)
    assert_array_equal(model.predict_proba(X), plain.fit(X, y).predict_proba(X))
    assert (model.shortcut_found_, model.method_) == (False, None)
    assert_array_equal(model.row_weights_, 1)
    assert not model.evidence_["passed"]["p_value"]


@pytest.mark.parametrize("routed", [False, True])
def test_a_pipeline_gets_a_table_with_text_gaps_and_a_category_of_one_row(routed, tmp_path):
    frame = (
        pd.DataFrame(DATA.X).add_prefix("x").assign(ward=["rare"] + ["east"] * (len(DATA.y) - 1))
    )
    frame.loc[::50, "x4"] = np.nan
    encoder = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    inner = make_pipeline(StandardScaler(), HistGradientBoostingClassifier(max_iter=10))
    pipeline = make_pipeline(encoder, inner, memory=str(tmp_path))
    with config_context(enable_metadata_routing=routed):
        model = fitted(estimator=pipeline, X=frame, sample_weight=np.ones(len(frame)))
    assert model.shortcut_found_
    assert np.mean((model.predict(frame) == DATA.y)[DATA.y != DATA.attribute]) > 0.6
    assert list(model.feature_names_in_) == list(frame)
    assert not hasattr(encoder, "transformers_")


def test_an_earlier_step_that_asks_for_the_users_weights_gets_them(routing):
    scaler, weights = StandardScaler().set_fit_request(sample_weight=True), 1.0 + DATA.y
    model = fitted(estimator=make_pipeline(scaler, LogisticRegression()), sample_weight=weights)
    assert_allclose(model.estimator_[0].mean_, np.average(DATA.X, axis=0, weights=weights))


def test_a_list_of_texts():
    moods = np.where(DATA.X[:, 1] > DATA.X[:, 0], "good ", "poor ")
    texts = np.char.add(moods, np.array(["phone", "book"])[DATA.attribute]).tolist()
    model = fitted(estimator=make_pipeline(CountVectorizer(), LogisticRegression()), X=texts)
    assert model.predict(["good phone", "poor book"]).tolist() == [1, 0]


def test_the_default_model_takes_sparse_rows_at_either_end():
    dense, rows = fitted(), sparse.csr_array(DATA.X)
    assert_allclose(dense.predict_proba(rows), dense.predict_proba(DATA.X))
    assert_allclose(fitted(X=rows).predict_proba(DATA.X), dense.predict_proba(DATA.X), atol=0.01)


def test_xgboost_survives_a_class_that_the_easy_environment_lacks():
    data = shortcut_data(600, 3, (0.99, 0.8))
    rows = (data.groups == 1) | (data.y != 1)
    inputs = {"X": data.X[rows], "y": data.y[rows], "groups": data.groups[rows]}
    model = fitted(estimator=XGBClassifier(n_estimators=10, n_jobs=1), **inputs)
    assert model.marked_rows_.any()


def test_a_weight_of_zero_is_removal():
    kept = np.arange(len(DATA.y)) % 5 > 0
    model = fitted(sample_weight=kept, y=np.where(kept, DATA.y, 7))
    removed = fitted(X=DATA.X[kept], y=DATA.y[kept], groups=DATA.groups[kept])
    assert model.shortcut_found_
    assert_allclose(model.predict_proba(DATA.X), removed.predict_proba(DATA.X))
    assert_array_equal(model.row_weights_[~kept], 0)


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsClassifier(),
        make_pipeline(StandardScaler(), KNeighborsClassifier()),
        LinearRegression(),
        LogisticRegression,
        SVC(kernel="precomputed"),
        FrozenEstimator(LogisticRegression().fit(DATA.X, DATA.y)),
    ],
    ids=["no weights", "in a pipeline", "regressor", "class", "kernel", "frozen"],
)
def test_what_cannot_be_reweighted_is_refused(estimator):
    with pytest.raises(ValueError, match="a classifier whose fit takes sample_weight"):
        fitted(estimator=estimator)


@pytest.mark.usefixtures("real_data")
def test_the_worst_cell_of_real_embeddings():
    tasks = [make_confounded_environments(*load_task(name), random_state=0) for name in TASKS]
    assert np.mean([worst(fitted(data), data) for data in tasks]) > 60


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", ["heart_disease", "ist_stroke", "gas_sensor_drift"])
def test_natural_differences_do_no_harm(name):
    X, y, groups, preprocessor = load_environments(name)
    X = preprocessor.fit_transform(X)
    for left_out in np.unique(groups)[-2:]:
        rows = groups != left_out
        model = fitted(X=X[rows], y=y[rows], groups=groups[rows])
        assert not model.shortcut_found_


def test_weights_that_sum_to_one_do_not_flatten_the_default_model():
    X, y, sites = cases.site_data()
    plain, weighted = (
        ReweightedClassifier(random_state=0).fit(X, y, weights, groups=sites).predict_proba(X)
        for weights in (None, np.full(len(y), 1 / len(y)))
    )
    assert_allclose(weighted, plain, atol=1e-6)
