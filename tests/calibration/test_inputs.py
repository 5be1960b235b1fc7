"""What every calibrator does with input as people keep it."""

import io
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

from skunderspec import AdaptedClassifier, RobustIsotonicCalibrator
from skunderspec.calibration import ModelAdapter, calibrator_from_json
from skunderspec.exceptions import EnvironmentWarning, MissingGroupsWarning

expects_weak_sites = pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")


@pytest.fixture
def calibrated(make_calibrator):
    def fit_and_predict(scores, y, groups, sample_weight=None):
        calibrator = make_calibrator("precomputed").fit(scores, y, sample_weight, groups=groups)
        return calibrator.predict_proba(scores)

    return fit_and_predict


# scikit-learn 1.7 passes SciPy a deprecated option.
@pytest.mark.filterwarnings("error", "ignore:scipy.optimize:DeprecationWarning")
def test_cross_fitting_ordinary_input_draws_no_warning(make_calibrator, binary):
    assert make_calibrator().fit(binary.X, binary.y, groups=binary.sites).n_iter_ >= 1


@pytest.mark.filterwarnings("error")
def test_ordinary_input_draws_no_warning_and_lowers_the_brier_score(calibrated, data):
    overconfident = data.scores**3 / (data.scores**3).sum(axis=1, keepdims=True)
    events = np.eye(data.scores.shape[1])[data.y]
    after = calibrated(overconfident, data.y, data.sites)
    assert ((after - events) ** 2).mean() < 0.95 * ((overconfident - events) ** 2).mean()
    assert 0 < after.min() < after.max() < 1


def test_the_shapes_of_two_class_scores_agree(calibrated, binary):
    expected = calibrated(binary.scores, binary.y, binary.sites)
    for scores in (binary.scores[:, 1], binary.scores[:, 1:], binary.scores[:, 1].tolist()):
        assert_array_equal(calibrated(scores, binary.y, binary.sites), expected)
    logits = binary.X[:, :2]
    assert_array_equal(
        calibrated(logits, binary.y, binary.sites),
        calibrated(logits[:, 1] - logits[:, 0], binary.y, binary.sites),
    )


def test_site_labels_of_any_kind_count_by_position(calibrated, binary):
    codes = np.unique(binary.sites, return_inverse=True)[1]
    expected = calibrated(binary.scores, binary.y, codes)
    for groups in (
        binary.sites.tolist(),
        pd.Categorical(binary.sites, categories=["west", "unused", "east", "north", "south"]),
        pd.Series(binary.sites, index=np.arange(480)[::-1]),
        pd.to_datetime(codes, unit="D"),
        pl.Series(binary.sites),
    ):
        assert_allclose(calibrated(binary.scores, binary.y, groups), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda sites, y: np.full(480, "all"), "'all' is the only one"),
        (lambda sites, y: np.r_[["tiny"], sites[1:]], "'tiny' has fewer than 10 rows"),
        (lambda sites, y: np.where((sites == "east") & y, "ill", sites), "'ill' has one class"),
        (lambda sites, y: np.where(sites == "west", "East ", sites), "'East ', 'east'"),
    ],
)
def test_awkward_sites_give_a_valid_map_and_a_warning(calibrated, binary, site, message):
    with pytest.warns(EnvironmentWarning, match=message) as caught:
        probabilities = calibrated(binary.scores, binary.y, site(binary.sites, binary.y))
    assert np.abs(probabilities - binary.scores).mean() < 0.2
    assert caught[0].filename == __file__


def test_missing_groups_draw_one_warning(calibrated, binary):
    with pytest.warns(MissingGroupsWarning, match="enable_metadata_routing") as caught:
        calibrated(binary.scores, binary.y, None)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_site_without_weight_is_left_out(calibrated, binary):
    kept = binary.sites != "east"
    with pytest.warns(EnvironmentWarning, match="'east' has weight 0"):
        weighted = calibrated(binary.scores, binary.y, binary.sites, kept)
    removed = calibrated(binary.scores[kept], binary.y[kept], binary.sites[kept])
    assert_allclose(weighted[kept], removed)


def test_integer_weights_equal_repeats(calibrated, data):
    counts = np.random.default_rng(0).integers(4, size=480)
    weighted = calibrated(data.scores, data.y, data.sites, counts)
    repeated = calibrated(*(a.repeat(counts, axis=0) for a in (data.scores, data.y, data.sites)))
    assert_allclose(weighted.repeat(counts, axis=0), repeated, atol=1e-6)


@pytest.mark.parametrize("scale", [1 / 480, 1000])
def test_the_scale_of_the_weights_changes_nothing(calibrated, binary, scale):
    arguments, weights = (binary.scores, binary.y, binary.sites), 1 + np.arange(480) % 3
    assert_allclose(
        calibrated(*arguments, scale * weights), calibrated(*arguments, weights), atol=1e-6
    )


def test_a_table_of_counts_is_refused_with_the_way_to_expand_it(calibrated):
    scores, y, counts = [0.1, 0.1, 0.6, 0.6] * 2, [0, 1] * 4, [900, 100, 40, 60, 800, 70, 50, 90]
    with pytest.raises(ValueError, match=r"table of counts.*np\.repeat"):
        calibrated(scores, y, np.arange(8) // 4, counts)


@pytest.mark.parametrize("labels", [["no", "yes"], [5, 7], [-1, 1], [False, True]])
def test_labels(make_calibrator, binary, labels):
    plain = make_calibrator().fit(binary.X, binary.y, groups=binary.sites)
    named = make_calibrator().fit(binary.X, np.array(labels)[binary.y], groups=binary.sites)
    assert_array_equal(named.predict_proba(binary.X), plain.predict_proba(binary.X))
    assert named.predict(binary.X).tolist() == [labels[k] for k in plain.predict(binary.X)]


@pytest.mark.parametrize("estimator", [None, "precomputed"])
def test_containers_and_types(make_calibrator, binary, estimator):
    X = (binary.X[:, :2] > 0).astype(float)
    X.flags.writeable = False
    y = binary.y.astype(np.int32)
    expected = make_calibrator(estimator).fit(X, y, groups=binary.sites).predict_proba(X)
    frames = pd.DataFrame(X, columns=["a", "b"]), pl.DataFrame(X, schema=["a", "b"])
    for other in (X.astype(np.float16), X.astype(int), X.astype(bool), X.tolist(), *frames):
        calibrator = make_calibrator(estimator).fit(other, y, groups=binary.sites)
        assert_allclose(calibrator.predict_proba(other), expected, atol=1e-5)


@pytest.mark.parametrize("estimator", [None, "precomputed", ModelAdapter(np.array, output="logit")])
def test_feature_names_are_kept_and_checked(make_calibrator, binary, estimator):
    frame = pd.DataFrame(binary.X[:, :2], columns=["a", "b"])
    calibrator = make_calibrator(estimator).fit(frame, binary.y, groups=binary.sites)
    assert calibrator.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="feature names should match"):
        calibrator.predict(frame[["b", "a"]])


def test_transform_gives_named_probabilities(make_calibrator, multiclass):
    calibrator = make_calibrator("precomputed").set_output(transform="pandas")
    features = calibrator.fit_transform(multiclass.scores, multiclass.y, groups=multiclass.sites)
    assert_array_equal(features, calibrator.predict_proba(multiclass.scores))
    assert features.columns.tolist() == calibrator.get_feature_names_out().tolist()


@expects_weak_sites
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0]])
def test_tied_scores(calibrated, order):
    scores, y, groups = np.array([[0, 0, 0, 1], [1, 1, 0, 0], [0, 1, 0, 1]])[:, order]
    assert_allclose(calibrated(scores, y, groups), 0.5, atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("objective", ["brier", "regret", "balanced"])
@pytest.mark.parametrize("logits", [[-20, 20], [-1e-3, 1e-3], [0, 0], [-3, -3]])
def test_separated_saturated_and_constant_scores(make_calibrator, objective, logits):
    y, sites = np.arange(200) % 2, np.arange(200) // 70
    calibrator = make_calibrator("precomputed", objective=objective)
    low, high = calibrator.fit(np.array(logits)[y], y, groups=sites).predict_proba(logits)[:, 1]
    assert 0 < low <= high < 1
    assert high - low > 0.95 if logits[0] < logits[1] else high == pytest.approx(0.5, abs=1e-3)


@expects_weak_sites
@pytest.mark.filterwarnings("ignore:No calibration row")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(
    st.lists(
        st.tuples(st.floats(-50, 50), st.integers(0, 1), st.integers(0, 2)), min_size=1, max_size=19
    ),
    st.sampled_from(["brier", "regret", "balanced"]),
)
def test_any_map_is_a_monotone_distribution(make_calibrator, rows, objective):
    scores, y, groups = np.array(rows).T
    calibrator = make_calibrator("precomputed", objective=objective).fit(scores, y, groups=groups)
    probabilities = calibrator.predict_proba(np.sort(np.r_[scores, -1e9, 0.5, 1e9]))
    assert ((probabilities > 0) & (probabilities < 1)).all()
    assert_allclose(probabilities.sum(axis=1), 1)
    assert (np.diff(probabilities[:, 1]) >= -1e-15).all()


def test_row_order_and_site_names_do_not_matter(calibrated, data):
    order = np.random.default_rng(0).permutation(480)
    renamed = [site[::-1] for site in data.sites[order]]
    assert_allclose(
        calibrated(data.scores[order], data.y[order], renamed),
        calibrated(data.scores, data.y, data.sites)[order],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.full(480, np.nan)}, "X contains NaN"),
        ({"X": np.zeros(7)}, "inconsistent numbers"),
        ({"y": np.arange(480) % 3}, "scores are for 2 classes, but y holds 3"),
        ({"y": ["ill"] * 480}, "y holds 1: 'ill'"),
        ({"groups": np.arange(480)}, "row id"),
        ({"groups": [None] * 3 + ["a"] * 477}, "missing .* in 3 rows"),
    ],
)
def test_bad_input_leaves_the_calibrator_unfitted(make_calibrator, binary, change, message):
    calibrator = make_calibrator("precomputed")
    with pytest.raises(ValueError, match=message):
        calibrator.fit(**{"X": binary.scores, "y": binary.y, "groups": binary.sites} | change)
    with pytest.raises(NotFittedError):
        calibrator.predict(binary.scores)


def test_scores_for_other_classes_are_refused(make_calibrator, binary, multiclass):
    calibrator = make_calibrator("precomputed").fit(binary.scores, binary.y, groups=binary.sites)
    with pytest.raises(ValueError, match="but there are 2 classes"):
        calibrator.predict(multiclass.scores)


def test_every_parameter_is_checked(make_calibrator, binary):
    for name in make_calibrator().get_params():
        with pytest.raises(ValueError, match=f"The {name} parameter .* must be .*; got 'wrong'"):
            make_calibrator(**{name: "wrong"}).fit(binary.X, binary.y, groups=binary.sites)


class Interrupted(LogisticRegression):
    def fit(self, X, y):
        raise KeyboardInterrupt


def test_an_interrupt_propagates_and_keeps_the_previous_fit(make_calibrator, binary):
    calibrator = make_calibrator().fit(binary.X, binary.y, groups=binary.sites)
    before = calibrator.predict_proba(binary.X)
    with pytest.raises(KeyboardInterrupt):
        calibrator.set_params(estimator=Interrupted()).fit(binary.X, binary.y, groups=binary.sites)
    assert_array_equal(calibrator.predict_proba(binary.X), before)


def test_pickle_joblib_and_skops(make_calibrator, multiclass):
    calibrator = make_calibrator().fit(multiclass.X, multiclass.y, groups=multiclass.sites)
    file, packed = io.BytesIO(), skops.io.dumps(calibrator)
    joblib.dump(calibrator, file)
    file.seek(0)
    for loaded in (
        pickle.loads(pickle.dumps(calibrator)),
        joblib.load(file),
        skops.io.loads(packed, trusted=skops.io.get_untrusted_types(data=packed)),
    ):
        assert_array_equal(loaded.transform(multiclass.X), calibrator.transform(multiclass.X))


def test_the_slips_of_a_first_call_are_named(make_calibrator, binary):
    with pytest.raises(ValueError, match="as groups=sites"):
        make_calibrator().fit(binary.X, binary.y, binary.sites)
    for scores in (binary.scores[:, 1], binary.scores[:, 1].tolist()):
        with pytest.raises(ValueError, match='pass estimator="precomputed"'):
            make_calibrator().fit(scores, binary.y, groups=binary.sites)


@pytest.mark.filterwarnings("error")
def test_reversed_scores_are_refused_only_if_their_class_was_assumed(make_calibrator, binary):
    risk, y = binary.scores[:, 1], np.where(binary.y, "disease", "healthy")
    calibrator = make_calibrator("precomputed")
    for scores in (risk, binary.scores):
        with pytest.raises(ValueError, match=r"read as those of 'healthy'.*y == that_class"):
            calibrator.fit(scores, y, groups=binary.sites)
    named = pd.DataFrame(binary.scores, columns=["disease", "healthy"])
    for scores, labels in [(named, y), (risk, 1 - binary.y), (risk, 1 - 2 * binary.y)]:
        with pytest.warns(UserWarning, match="reverse the scores"):
            calibrator.fit(scores, labels, groups=binary.sites)
        assert np.ptp(calibrator.transform(scores)) < 0.2


def test_columns_of_several_classes_in_another_order_are_refused(make_calibrator, multiclass):
    y = np.array(["low", "medium", "high"])[multiclass.y]
    with pytest.raises(ValueError, match="clearly lower for that class"):
        make_calibrator("precomputed").fit(multiclass.scores, y, groups=multiclass.sites)


@pytest.mark.filterwarnings("error")
def test_scores_in_other_units_than_at_fit_are_refused(make_calibrator, binary):
    risk = binary.scores[:, 1]
    logits = np.log(risk / (1 - risk))
    calibrator = make_calibrator("precomputed").fit(risk, binary.y, groups=binary.sites)
    assert np.isfinite(calibrator.predict_proba([-1, 0.5])).all()
    for wrong in (100 * risk, logits, [45]):
        with pytest.raises(ValueError, match="not logits or percentages"):
            calibrator.predict_proba(wrong)
    calibrator.fit(logits, binary.y, groups=binary.sites)
    for fitted in (calibrator, calibrator_from_json(calibrator.to_json())):
        assert np.isfinite(fitted.predict_proba([0.2, 0.9])).all()
        for wrong in (risk[:20], binary.scores[:1]):
            with pytest.raises(ValueError, match="were not probabilities"):
                fitted.predict_proba(wrong)


@pytest.mark.parametrize("estimator", [RobustIsotonicCalibrator, AdaptedClassifier])
@pytest.mark.filterwarnings("ignore:No groups")
def test_logits_percentages_and_points_are_told_apart_and_their_codes_refused(estimator, binary):
    risk = binary.scores[:, 1]
    logits = np.log(risk / (1 - risk))
    kinds = logits, 100 * risk, 600 + 30 * logits
    for scores in kinds:
        fitted = estimator("precomputed").fit(scores, binary.y)
        fitted.predict(np.sort(scores)[-30:] + 3)  # a sicker site
        for other in (each for each in kinds if each is not scores):
            with pytest.raises(ValueError, match="in the units of fit"):
                fitted.predict(other)
        coded = np.where(np.arange(480) == 17, 9999, scores)
        with pytest.raises(ValueError, match="row 17 holds 9999"):
            fitted.predict(coded)
        with pytest.raises(ValueError, match="row 17 holds 9999"):
            fitted.fit(coded, binary.y)


@pytest.mark.parametrize("code", [999, -1, 9])
def test_a_code_among_probabilities_is_refused_with_its_row(make_calibrator, binary, code):
    risk = binary.scores[:, 1]
    coded, calibrator = np.where(np.arange(480) == 17, code, risk), make_calibrator("precomputed")
    with pytest.raises(ValueError, match=f"row 17 holds {code}"):
        calibrator.fit(coded, binary.y, groups=binary.sites)
    calibrator.fit(coded, binary.y, coded == risk, groups=binary.sites)
    with pytest.raises(ValueError, match=f"row 17 holds {code}"):
        calibrator.predict(coded)


def test_percentages_get_a_map_that_takes_any_units_or_are_refused(make_calibrator, binary):
    percent, calibrator = 100 * binary.scores[:, 1], make_calibrator("precomputed")
    if getattr(calibrator, "method", None) == "temperature":
        with pytest.raises(ValueError, match="Divide percentages by 100"):
            calibrator.fit(percent, binary.y, groups=binary.sites)
    else:
        assert calibrator.fit(percent, binary.y, groups=binary.sites).score(percent, binary.y) > 0.7


def test_features_passed_as_scores_are_named_as_a_cause(make_calibrator, binary):
    with pytest.warns(UserWarning, match="If X holds features"):
        make_calibrator("precomputed").fit(binary.X, binary.y, groups=binary.sites)


def test_scores_from_a_frame_at_fit_may_come_as_a_list_later(make_calibrator, binary):
    frame = pd.DataFrame({"risk": binary.scores[:, 1]})
    calibrator = make_calibrator("precomputed").fit(frame, binary.y, groups=binary.sites)
    expected = calibrator.predict_proba(frame)
    assert_array_equal(calibrator.predict_proba(frame["risk"].tolist()), expected)
