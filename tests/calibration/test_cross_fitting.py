import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_validate,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skunderspec.calibration import RobustIsotonicCalibrator

EXACT = {"shrinkage": 0, "smoothing": 0, "min_probability": 0}
either_routing = pytest.mark.parametrize("enabled", [False, True], ids=["unrouted", "routed"])


def fit_on_scores(scores, y, sites, weights=None, **parameters):
    return RobustIsotonicCalibrator("precomputed", **parameters).fit(
        scores, y, weights, groups=sites
    )


@either_routing
def test_a_group_splitter_gets_the_sites(data, enabled):
    X, y, sites = data.X, data.y, data.sites
    scores = cross_val_predict(
        LogisticRegression(), X, y, groups=sites, cv=GroupKFold(3), method="predict_proba"
    )
    final_scores = LogisticRegression().fit(X, y).predict_proba(X)
    with sklearn.config_context(enable_metadata_routing=enabled):
        calibrator = RobustIsotonicCalibrator(LogisticRegression(), cv=GroupKFold(3))
        calibrator.fit(X, y, groups=sites)
        assert sklearn.get_config()["enable_metadata_routing"] is enabled
    expected = fit_on_scores(scores, y, sites).predict_proba(final_scores)
    assert_allclose(calibrator.predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("cv", [ShuffleSplit(4, test_size=0.5, random_state=0), TimeSeriesSplit(3)])
def test_splitters_that_test_a_row_never_or_twice(binary, cv):
    X, y = binary.X, binary.y
    folds = list(cv.split(X))
    scores = [RidgeClassifier().fit(X[a], y[a]).decision_function(X[b]) for a, b in folds]
    tested = np.concatenate([test for _, test in folds])
    weights = 1 / np.bincount(tested)[tested]
    expected = fit_on_scores(np.hstack(scores), y[tested], binary.sites[tested], weights, **EXACT)
    calibrator = RobustIsotonicCalibrator(RidgeClassifier(), cv=folds, **EXACT)
    calibrator.fit(X, y, groups=binary.sites)
    assert_allclose(calibrator.calibrate([-1, 0, 1]), expected.calibrate([-1, 0, 1]), atol=1e-6)


class Remembers(KNeighborsClassifier):
    """Certain only of a patient that it was trained on, whom the last column names."""

    def predict_proba(self, X):
        is_seen = np.isin(X[:, -1], self._fit_X[:, -1])
        return np.c_[~is_seen, is_seen] * 0.5 + 0.25


@either_routing
@pytest.mark.parametrize("known_by", ["clusters", "near copies", "sites"])
def test_no_patient_is_scored_by_a_model_that_saw_them(binary, known_by, enabled):
    rng = np.random.default_rng(0)
    patients = rng.permutation(300) % 60
    noise = 0.002 if known_by == "near copies" else 3
    X = np.c_[binary.X[patients] + noise * rng.normal(size=(300, 4)), patients]
    y, clusters = binary.y[patients], patients if known_by == "clusters" else None
    sites = patients % 3 if known_by == "sites" else rng.integers(3, size=300)
    with sklearn.config_context(enable_metadata_routing=enabled):
        calibrator = RobustIsotonicCalibrator(Remembers()).fit(
            X, y, groups=sites, clusters=clusters
        )
        assert calibrator.score_range_.tolist() == [0.25, 0.25]
        if known_by != "sites":
            with pytest.raises(ValueError, match="on both sides of a split"):
                calibrator.set_params(cv=KFold(3)).fit(X, y, groups=sites, clusters=clusters)


def test_weights_reach_the_steps_of_a_pipeline_with_routing_off(binary):
    X, y, weights = binary.X, binary.y, 1 + 5 * binary.y
    pipeline = make_pipeline("passthrough", LogisticRegression())
    fitted = RobustIsotonicCalibrator(pipeline).fit(X, y, weights, groups=binary.sites).estimator_
    assert_allclose(fitted[-1].intercept_, LogisticRegression().fit(X, y, weights).intercept_)


def test_a_fold_that_lacks_a_class(multiclass):
    X, y = multiclass.X, np.where(np.arange(480) < 300, multiclass.y // 2 * 2, multiclass.y)
    calibrator = RobustIsotonicCalibrator(cv=KFold(2)).fit(X, y, groups=multiclass.sites)
    assert (calibrator.predict(X) == y).mean() > 0.5
    with pytest.raises(ValueError, match="lacks class 1"):
        calibrator.set_params(estimator=RidgeClassifier()).fit(X, y, groups=multiclass.sites)


class Recorder(LogisticRegression):
    __metadata_request__fit = {"groups": True, "sample_weight": True, "extra": True}  # noqa: RUF012
    calls = []  # noqa: RUF012

    def fit(self, X, y, sample_weight=None, groups=None, extra=None):
        self.calls.append((set(groups), len(sample_weight) == len(X), extra))
        return super().fit(X, y, sample_weight)


@either_routing
def test_the_model_gets_its_share_of_the_metadata(binary, enabled):
    Recorder.calls.clear()
    with sklearn.config_context(enable_metadata_routing=enabled):
        calibrator = RobustIsotonicCalibrator(Recorder(), cv=LeaveOneGroupOut())
        calibrator.fit(binary.X, binary.y, np.ones(480), groups=binary.sites, extra=("whole",))
    assert [len(sites) for sites, *_ in Recorder.calls] == [4, 3, 3, 3, 3]
    assert {tuple(rest) for _, *rest in Recorder.calls} == {(True, ("whole",))}


def test_metadata_that_reaches_nobody_is_reported(binary):
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        RobustIsotonicCalibrator(KNeighborsClassifier()).fit(
            binary.X, binary.y, np.ones(480), groups=binary.sites
        )
    with pytest.raises(TypeError, match="fit got group,"):
        RobustIsotonicCalibrator("precomputed").fit(binary.scores, binary.y, group=binary.sites)


def search():
    pipeline = make_pipeline(StandardScaler(), RobustIsotonicCalibrator(cv=GroupKFold(2)))
    grid = {"robustisotoniccalibrator__objective": ["balanced"]}
    return GridSearchCV(pipeline, grid, cv=LeaveOneGroupOut(), scoring=count_environments)


def count_environments(pipeline, X, y):
    return len(pipeline[-1].environments_)


@pytest.mark.usefixtures("routing")
def test_groups_arrive_through_nested_searches_with_no_request(binary):
    outer = cross_validate(
        search(),
        binary.X,
        binary.y,
        params={"groups": binary.sites},
        cv=LeaveOneGroupOut(),
        return_estimator=True,
    )
    assert outer["test_score"].tolist() == [3] * 4
    assert [inner.best_score_ for inner in outer["estimator"]] == [2] * 4


def test_without_routing_a_search_that_loses_the_groups_is_refused(binary):
    unrouted = search().set_params(estimator__robustisotoniccalibrator__cv=2)
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        unrouted.fit(binary.X, binary.y, groups=binary.sites)


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("inner_cv", [None, GroupKFold(5)])
def test_split_by_patient_and_calibrate_by_hospital(binary, inner_cv):
    X, y, patients = binary.X, binary.y, np.arange(480) // 8
    calibrator = RobustIsotonicCalibrator(cv=inner_cv).set_fit_request(groups="site")
    outer = cross_validate(
        calibrator,
        X,
        y,
        cv=GroupKFold(2),
        params={"groups": patients, "site": binary.sites},
        return_estimator=True,
    )
    for fitted in outer["estimator"]:
        assert fitted.environments_.tolist() == ["east", "north", "south", "west"]

    folds = inner_cv and list(inner_cv.split(X, y, patients))
    expected = RobustIsotonicCalibrator(cv=folds).fit(X, y, groups=binary.sites)
    calibrator.fit(X, y, groups=patients, site=binary.sites)
    assert_array_equal(calibrator.predict_proba(X), expected.predict_proba(X))


@pytest.mark.usefixtures("routing")
def test_the_splitter_can_ask_for_patients_instead(binary):
    X, y, patients = binary.X, binary.y, np.arange(480) // 8
    calibrator = RobustIsotonicCalibrator(cv=GroupKFold(5).set_split_request(groups="patient"))
    calibrator.fit(X, y, groups=binary.sites, patient=patients)
    expected = RobustIsotonicCalibrator(cv=list(GroupKFold(5).split(X, y, patients)))
    assert_array_equal(calibrator.transform(X), expected.fit_transform(X, y, groups=binary.sites))
