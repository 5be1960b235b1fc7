import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import torch
from scipy import sparse
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, matthews_corrcoef
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    LeaveOneGroupOut,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics import environment_report, make_environment_scorer
from skunderspec.model_selection import leave_one_environment_out

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
Y = np.where(X[:, 0] + RNG.logistic(size=200) > 0, "yes", "no")
SITES = np.tile(["d", "c", "b", "a"], 50)


@pytest.fixture(params=[False, True], ids=["routing off", "routing on"], autouse=True)
def _either_routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield
        assert sklearn.get_config()["enable_metadata_routing"] == request.param


def evaluate(estimator, X=X, y=Y, groups=SITES, **options):
    return leave_one_environment_out(estimator, X, y, groups=groups, **options)


@pytest.mark.parametrize(
    ("estimator", "y", "scorers"),
    [
        (LogisticRegression(), Y, {"auc": "roc_auc", "log_loss": "neg_log_loss"}),
        (make_pipeline(StandardScaler(), LinearSVC()), Y, {"accuracy": "accuracy"}),
        (AdaBoostClassifier(n_estimators=2, random_state=0), Y, {"accuracy": "accuracy"}),
        (Ridge(), X.sum(axis=1), {"r2": "r2", "mse": "neg_mean_squared_error"}),
    ],
)
def test_the_table_matches_cross_validate(estimator, y, scorers):
    table = evaluate(estimator, y=y)
    with sklearn.config_context(enable_metadata_routing=False):
        scores = cross_validate(
            estimator, X, y, groups=SITES, cv=LeaveOneGroupOut(), scoring=scorers
        )
    assert table["n_samples"].to_dict() == dict.fromkeys("abcd", 50)
    for name in scorers:
        np.testing.assert_allclose(table[name], np.abs(scores[f"test_{name}"]))


@pytest.mark.parametrize(
    ("wrap", "n_sites_seen"),
    [
        (lambda model: model, {3}),
        (lambda model: make_pipeline(StandardScaler(), model), {3}),
        (lambda model: GridSearchCV(model, {}, cv=LeaveOneGroupOut()), {2, 3}),
    ],
)
def test_groups_reach_the_estimator(wrap, n_sites_seen):
    seen = set()

    class Spy(DummyClassifier):
        __metadata_request__fit = {"groups": True}  # noqa: RUF012

        def fit(self, X, y, groups=None):
            seen.add(len(set(groups)))
            return super().fit(X, y)

    assert np.isfinite(evaluate(wrap(Spy()))).all(axis=None)
    assert seen == n_sites_seen


def test_containers():
    expected, index = evaluate(LogisticRegression()), RNG.permutation(200)
    arrow = lambda X: pa.table(dict(zip("abc", X.T, strict=True)))  # noqa: E731
    for convert in (pd.DataFrame, pl.DataFrame, arrow, sparse.coo_array, np.ndarray.tolist):
        table = evaluate(
            LogisticRegression(), convert(X), pd.Series(Y, index), pd.Series(SITES, index)
        )
        pd.testing.assert_frame_equal(table, expected)


def test_integer_weights_equal_repeated_rows():
    counts = RNG.integers(3, size=200) * (SITES != "a")
    rows, model = np.repeat(np.arange(200), counts), LogisticRegression(tol=1e-10)
    with pytest.warns(EnvironmentWarning, match="'a' has weight 0"):
        table = evaluate(model, sample_weight=counts)
    expected = evaluate(model, X[rows], Y[rows], SITES[rows])
    pd.testing.assert_frame_equal(table.iloc[:, 1:], expected.iloc[:, 1:])


def test_fit_parameters_are_split_with_the_rows():
    weights = (Y == "yes").astype(float).tolist()
    table = evaluate(DummyClassifier(), params={"sample_weight": weights}, metrics="accuracy")
    np.testing.assert_allclose(table["accuracy"], pd.Series(weights).groupby(SITES).mean())


def test_a_class_that_only_one_site_has():
    table = evaluate(LogisticRegression(), y=np.where((SITES == "a") & (Y == "no"), "odd", Y))
    assert table["log_loss"].idxmax() == "a"
    assert np.isfinite(table).all(axis=None)


def test_metrics_name_the_columns():
    listed = evaluate(LogisticRegression(), metrics=["mmce", matthews_corrcoef])
    named = evaluate(LogisticRegression(), metrics={"MCC": matthews_corrcoef})
    assert list(listed.columns) == ["n_samples", "mmce", "matthews_corrcoef"]
    assert named["MCC"].tolist() == listed["matthews_corrcoef"].tolist()


def test_two_jobs_equal_one():
    model = LogisticRegression()
    pd.testing.assert_frame_equal(evaluate(model, n_jobs=2), evaluate(model))


def test_one_environment_is_refused():
    with pytest.raises(ValueError, match="at least two, but groups holds only 'a'"):
        evaluate(LogisticRegression(), groups=["a"] * 200)


def test_every_measure_of_the_report_can_be_asked_for():
    with sklearn.config_context(enable_metadata_routing=False):
        p = cross_val_predict(
            LogisticRegression(), X, Y, groups=SITES, cv=LeaveOneGroupOut(), method="predict_proba"
        )
    for options in ({"threshold": 0.3}, {"threshold": 0.3, "pos_label": "no"}):
        report = environment_report(Y, p, groups=SITES, n_resamples=0, **options)
        report = report.drop(columns="n_events")
        table = evaluate(LogisticRegression(), metrics=list(report.columns[1:]), **options)
        pd.testing.assert_frame_equal(table, report)
    assert "net_benefit" in evaluate(LogisticRegression(), threshold=0.3)
    with pytest.raises(ValueError, match="Pass it as threshold="):
        evaluate(LogisticRegression(), metrics="npv")


def test_scorers_and_their_names_are_metrics_too():
    def my_error(y_true, y_pred, sample_weight=None):
        return np.average((y_true - y_pred) ** 2, weights=sample_weight)

    def by_hand(estimator, X, y, sample_weight):
        return my_error(y, estimator.predict_proba(X)[:, 1], sample_weight)

    with sklearn.config_context(enable_metadata_routing=True):
        ours = make_environment_scorer("brier")
        model = LogisticRegression().set_fit_request(sample_weight=True)
    made = make_scorer(my_error, response_method="predict_proba")
    metrics = ["brier", made, by_hand, "neg_brier_score", ours]
    table = evaluate(model, y=Y == "yes", metrics=metrics, sample_weight=np.arange(200) % 3 + 1)
    np.testing.assert_allclose(table.iloc[:, 1:], np.outer(table["brier"], [1, 1, 1, -1, -1]))


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (LogisticRegression(), {"sample_weight": np.arange(200) % 3}),
        (AdaBoostClassifier(n_estimators=2, random_state=0), {}),
        (
            make_pipeline(StandardScaler(), LogisticRegression()),
            {"logisticregression__sample_weight": np.arange(200) % 3},
        ),
    ],
)
def test_a_search_by_groups_needs_no_routing(model, params):
    search = GridSearchCV(model, {}, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=False):
        pd.testing.assert_frame_equal(
            evaluate(search, params=params), evaluate(model, params=params)
        )


def test_weights_reach_the_steps_of_a_pipeline_without_routing():
    counts = np.arange(200) % 3
    rows, model = np.repeat(np.arange(200), counts), LogisticRegression(tol=1e-10)
    expected = evaluate(make_pipeline(StandardScaler(), model), X[rows], Y[rows], SITES[rows])
    for last in (model, GridSearchCV(model, {}, cv=GroupKFold(2), scoring="roc_auc")):
        with sklearn.config_context(enable_metadata_routing=False):
            table = evaluate(make_pipeline(StandardScaler(), last), sample_weight=counts)
        pd.testing.assert_frame_equal(table.iloc[:, 1:], expected.iloc[:, 1:])


def test_groups_of_several_columns_reach_a_splitter():
    groups = pd.DataFrame({"hospital": SITES > "b", "year": np.arange(200) % 2})
    search = GridSearchCV(LogisticRegression(), {}, cv=GroupKFold(2))
    table, expected = evaluate(search, groups=groups), evaluate(LogisticRegression())
    np.testing.assert_allclose(table.sort_values("brier"), expected.sort_values("brier"))


def test_a_precomputed_kernel_is_cut_both_ways():
    table = evaluate(SVC(kernel="precomputed"), X @ X.T)
    pd.testing.assert_frame_equal(table, evaluate(SVC(kernel="linear")))


def test_a_mapping_of_arrays_and_a_dataset_that_is_read_only_by_the_model():
    reads = []

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, row):
            reads.append(row)
            return X[row]

    def read(X):
        return np.c_[X["a"], X["b"]] if isinstance(X, dict) else np.array(list(X))

    class Reader(LogisticRegression):
        def fit(self, X, y):
            return super().fit(read(X), y)

        def predict_proba(self, X):
            return super().predict_proba(read(X))

    model = Reader()
    for inputs in ({"a": X[:, 0], "b": torch.tensor(X[:, 1:])}, Rows()):
        table = evaluate(model, inputs, metrics="brier")
        pd.testing.assert_frame_equal(table, evaluate(LogisticRegression(), metrics="brier"))
    assert len(reads) == 4 * 200
    with pytest.raises(ValueError, match="X has 200 rows, which is inconsistent with the 199"):
        evaluate(model, Rows(), Y[1:])
