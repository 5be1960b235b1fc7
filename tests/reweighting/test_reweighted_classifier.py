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
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import estimator_checks
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

from benchmarks._data import load_environments
from benchmarks._shortcut_tasks import load_task, worst_cell
from skunderspec import ReweightedClassifier
from skunderspec.datasets import make_confounded_environments
from tests import cases
from tests.cases import shortcut_data
from tests.shortcuts.data import hospital

pytestmark = cases.QUIET
DATA = shortcut_data()


def fitted(data=DATA, estimator=None, **changes):
    inputs = {"X": data.X, "y": data.y, "groups": data.groups} | changes
    return ReweightedClassifier(estimator, random_state=0).fit(**inputs)


def worst(model, data=DATA):
    return worst_cell(model.predict(data.X_test), data.y_test, data.attribute_test)


@pytest.mark.filterwarnings("ignore::skunderspec.exceptions.MissingGroupsWarning")
@parametrize_with_checks([ReweightedClassifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_classifier_data_not_an_array,
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_dtype_object,
        estimator_checks.check_estimators_empty_data_messages,
        estimator_checks.check_estimators_nan_inf,
        estimator_checks.check_estimators_overwrite_params,
        estimator_checks.check_fit2d_1sample,
        estimator_checks.check_n_features_in_after_fitting,
    ],
)
def test_a_given_model_checks_its_own_input(check):
    check("ReweightedClassifier", ReweightedClassifier(LogisticRegression(), remove=0))


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RidgeClassifier(),
        RandomForestClassifier(8, random_state=0),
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
    model = fitted(estimator=DecisionTreeClassifier())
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
    model, plain = fitted(data), LogisticRegression().fit(data.X, data.y)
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
    draws = [without_shortcut(kind, seed) for seed in range(4)]
    assert not any(fitted(X=X, y=y, groups=groups).removed_ for X, y, groups in draws)


@pytest.mark.parametrize(
    ("load", "seed"),
    [
        (partial(load_digits, return_X_y=True), 100),
        (partial(make_classification, 3000, n_informative=5, random_state=0), 3),
    ],
    ids=["digits", "clusters"],
)
def test_regions_with_their_own_prevalence_show_no_shortcut(load, seed):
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
    inner = make_pipeline(StandardScaler(), LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1))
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
    data = make_confounded_environments(*load_task("dog-horse"), random_state=0)
    assert worst(fitted(data), data) > 70  # 30 for the plain model


@pytest.mark.usefixtures("real_data")
def test_natural_differences_do_no_harm():
    X, y, groups, _ = load_environments("heart_disease")
    for left_out in np.unique(groups):
        rows = groups != left_out
        assert not fitted(X=X[rows], y=y[rows], groups=groups[rows], X_unlabeled=X[~rows]).removed_


@pytest.mark.parametrize("scale", [1e-4, 1000])
def test_the_scale_of_the_weights_changes_nothing(scale):
    weighted = fitted(sample_weight=np.full(len(DATA.y), scale))
    assert_allclose(weighted.predict_proba(DATA.X), fitted().predict_proba(DATA.X), atol=1e-6)


@pytest.mark.parametrize(
    ("remove", "given", "is_removed"),
    [
        (1, {}, True),
        (["x3"], {}, True),
        ("auto", {"attributes": np.where(np.arange(len(DATA.y)) % 30, None, DATA.attribute)}, True),
        ("auto", {"X_unlabeled": DATA.X_test}, True),
        ("auto", {"X_unlabeled": DATA.X}, False),
        (0, {"groups": DATA.groups}, False),
    ],
    ids=["the first", "by name", "a few attributes", "a target", "the same rows", "none"],
)
def test_what_is_removed(remove, given, is_removed):
    model = ReweightedClassifier(remove=remove, random_state=0).fit(DATA.X, DATA.y, **given)
    assert len(model.removed_) == is_removed
    assert (worst(model) > 70) == is_removed


@pytest.mark.parametrize("class_weight", ["balanced", {1: 3}])
def test_class_weights_are_those_of_scikit_learn(class_weight):
    rows = (DATA.y == 0) | (np.arange(len(DATA.y)) % 4 == 0)
    X, y = DATA.X[rows], DATA.y[rows]
    model = ReweightedClassifier(remove=0, class_weight=class_weight).fit(X, y)
    expected = compute_sample_weight(class_weight, y)
    assert_allclose(model.row_weights_, expected)
    weights = model.set_params(remove=1).fit(X, y).row_weights_
    assert np.average(y, weights=weights) == pytest.approx(np.average(y, weights=expected))


def test_a_cue_that_never_fails_cannot_be_removed():
    X = np.column_stack([DATA.X[:, :2], DATA.y])
    with pytest.raises(ValueError, match="'x2' hardly ever fails"):
        ReweightedClassifier(remove=["x2"]).fit(X, DATA.y)
    with pytest.warns(UserWarning, match="'x2' hardly ever fails"):
        assert "x2" not in ReweightedClassifier(remove=1).fit(X, DATA.y).removed_
    with pytest.raises(ValueError, match="no cue 'age'"):
        ReweightedClassifier(remove=["age"]).fit(X, DATA.y)


def test_the_default_model_takes_a_raw_frame():
    data, new = hospital(), hospital(seed=1)
    model = fitted(X=data.X, y=data.y, groups=data.groups)
    assert model.removed_ == ["lactate"]
    assert list(model.source_environments_) == ["North"]
    with_test, without = (model.predict_proba(new.X.assign(lactate=v)) for v in (2, np.nan))
    assert np.abs(with_test - without).mean() < 0.05


def test_no_row_is_dropped_for_a_wild_value():
    """The marker is 500 times higher in the few who are sick, and one cell is a code."""
    rng = np.random.default_rng(0)
    y, X = np.arange(600) % 30 == 0, rng.lognormal(size=(600, 3))
    X[y, 0] *= 500
    X[1, 1] = 99999
    model = ReweightedClassifier(remove=0).fit(X, y)
    assert model.row_weights_.all()
    assert roc_auc_score(y, model.decision_function(X)) > 0.99
