import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks._data import load_environments
from benchmarks._direct_isotonic import shifted_sites
from skunderspec.calibration import RobustIsotonicCalibrator, _solver, robust_isotonic_regression
from skunderspec.metrics import environment_score, expected_calibration_error

pytestmark = pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")
EXACT = {"shrinkage": 0, "smoothing": 0, "min_probability": 0}


def fit(scores, y, groups, **parameters):
    return RobustIsotonicCalibrator("precomputed", **parameters).fit(scores, y, groups=groups)


def worst_brier(y, probabilities, groups):
    return environment_score(y, probabilities, groups=groups, metric="brier")


@pytest.mark.parametrize("objective", ["brier", "regret", "balanced"])
def test_the_exact_solution_stays_available(objective):
    scores, y, groups = shifted_sites(500, 3, seed=0)
    calibrator = fit(scores, y, groups, objective=objective, **EXACT)
    result = robust_isotonic_regression(scores, y, groups=groups, objective=objective)
    assert_allclose(calibrator.predict_proba(scores)[:, 1], result.values, atol=1e-12)
    assert_allclose(calibrator.environment_weights_, result.environment_weights)
    assert calibrator.duality_gap_ <= 1e-7


def test_with_one_site_it_interpolates_as_scikit_learn_does():
    scores, y, groups = shifted_sites(300, 1, seed=0)
    fresh = np.linspace(-1, 2, 500)
    expected = IsotonicRegression(out_of_bounds="clip").fit(scores, y).predict(fresh)
    assert_allclose(
        fit(scores, y, groups, **EXACT).predict_proba(fresh)[:, 1], expected, atol=1e-12
    )


def test_shrinkage_adds_pooled_rows_to_every_environment():
    scores, y, groups = shifted_sites(300, 5, seed=1)
    groups = np.minimum(groups, 2)
    shrunk = fit(scores, y, groups, **EXACT | {"shrinkage": 40}).predict_proba(scores)[:, 1]
    padded = robust_isotonic_regression(
        np.tile(scores, 3),
        np.tile(y, 3),
        groups=np.repeat([0, 1, 2], 300),
        sample_weight=np.concatenate([(groups == site) + 40 / 300 for site in range(3)]),
    )
    assert_allclose(shrunk, padded.values[:300], atol=1e-4)


def test_the_maps_of_several_classes_share_one_worst_case(multiclass):
    scores, y, sites = multiclass.scores.round(1), multiclass.y, multiclass.sites
    calibrator = fit(scores, y, sites, **EXACT)
    mapped = np.column_stack(
        list(map(np.interp, scores.T, calibrator.knots_, calibrator.knot_values_))
    )
    assert_allclose(calibrator.predict_proba(scores), mapped / mapped.sum(axis=1, keepdims=True))

    values, events = cp.Variable((11, 3)), np.eye(3)[y]
    direct = cp.vstack([values[(10 * scores[:, k]).round().astype(int), k] for k in range(3)]).T
    masks = [sites == site for site in np.unique(sites)]
    risks = [cp.sum_squares(direct[mask] - events[mask]) / mask.sum() for mask in masks]
    optimum = cp.Problem(cp.Minimize(cp.max(cp.hstack(risks))), [values[:-1] <= values[1:]]).solve()
    reached = max(((mapped - events)[mask] ** 2).sum(axis=1).mean() for mask in masks)
    assert reached == pytest.approx(optimum, abs=1e-6)


def test_logits_of_several_classes_count_as_their_softmax(multiclass):
    logits = np.log(multiclass.scores) + 5 * multiclass.X[:, 3:]
    from_logits = fit(logits, multiclass.y, multiclass.sites).predict_proba(logits)
    probabilities = softmax(logits, axis=1)
    expected = fit(probabilities, multiclass.y, multiclass.sites).predict_proba(probabilities)
    assert_allclose(from_logits, expected, atol=1e-9)


def test_the_noisier_site_binds_under_brier_and_not_under_regret():
    rng = np.random.default_rng(0)
    sites = np.repeat(["noisy", "shifted"], 3000)
    logits = rng.normal(size=6000) * np.where(sites == "noisy", 0.5, 4)
    y = rng.logistic(size=6000) < logits + 1.5 * (sites == "shifted")
    assert fit(logits, y, sites).binding_environments_.tolist() == ["noisy"]
    assert "shifted" in fit(logits, y, sites, objective="regret").binding_environments_


def test_scores_out_of_range_get_the_end_values():
    calibrator = fit([0, 0.1, 0.3, 0.4], [0, 0, 1, 1], [0, 1, 0, 1])
    outside = calibrator.predict_proba([-1, 0.5])
    assert_allclose(outside, calibrator.predict_proba([0, 0.4]))
    assert outside[0, 1] < 0.5 < outside[1, 1]


@pytest.mark.parametrize("transform", [expit, lambda s: expit(10 * s - 40), lambda s: 1e6 * s])
def test_preserve_ranking_keeps_the_auc_on_fresh_rows(transform):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, 5500)
    scores, y = transform(logits), rng.logistic(size=5500) < logits
    calibrator = fit(scores[:500], y[:500], np.arange(500) % 3, preserve_ranking=True)
    calibrated = calibrator.predict_proba(scores)[:, 1]
    assert roc_auc_score(y, calibrated) == roc_auc_score(y, scores)
    plain = fit(scores[:500], y[:500], np.arange(500) % 3).predict_proba(scores)[:, 1]
    assert_allclose(calibrated, plain, atol=1e-3)


def test_min_probability():
    scores = np.linspace(0, 1, 100)
    calibrated = fit(scores, scores > 0.5, np.arange(100) % 2, min_probability=0.1)
    assert_allclose(calibrated.predict_proba([0, 1])[:, 1], [0.1, 0.9])


def test_smoothing_helps_a_sigmoid_truth_and_spares_a_stepped_one():
    def error(truth, n_samples, smoothing):
        logits = np.linspace(-3, 3, n_samples)
        y = np.random.default_rng(0).uniform(size=n_samples) < truth(logits)
        calibrator = fit(logits, y, np.zeros(n_samples), smoothing=smoothing)
        return np.mean((calibrator.predict_proba(logits)[:, 1] - truth(logits)) ** 2)

    def stepped(logits):
        return np.where(logits > 1, 0.9, 0.2)

    assert error(expit, 500, "auto") < 0.7 * error(expit, 500, 0)
    assert error(stepped, 20_000, "auto") < 0.05 * error(stepped, 20_000, 0.5)


def test_a_small_site_with_the_opposite_offset_is_protected_on_fresh_rows():
    rng = np.random.default_rng(0)
    sites, logits = np.repeat([0, 1], [18_000, 2_000]), rng.normal(0, 1.5, 20_000)
    y, fresh_y = rng.logistic(size=(2, 20_000)) < logits + 2 * sites - 1
    robust = fit(logits, y, sites).predict_proba(logits)
    pooled = IsotonicRegression().fit_transform(logits, y)
    assert worst_brier(fresh_y, robust, sites) < worst_brier(fresh_y, pooled, sites) - 0.04


@pytest.mark.usefixtures("real_data")
def test_the_worst_country_of_the_stroke_trial_beats_pooled_isotonic():
    X, y, countries, preprocessor = load_environments("ist_stroke")
    X = preprocessor.fit_transform(X)
    train, rest = train_test_split(np.arange(len(y)), train_size=0.4, random_state=0)
    model = HistGradientBoostingClassifier(random_state=0).fit(X[train], y[train])
    scores = model.predict_proba(X)[:, 1]

    gains = []
    for seed in range(10):
        seen, fresh = train_test_split(rest, train_size=0.5, random_state=seed)
        robust = RobustIsotonicCalibrator(FrozenEstimator(model))
        robust.fit(X[seen], y[seen], groups=countries[seen])
        pooled = IsotonicRegression(out_of_bounds="clip").fit(scores[seen], y[seen])
        gains.append(
            [
                worst_brier(y[rows], pooled.predict(scores[rows]), countries[rows])
                - worst_brier(y[rows], robust.calibrate(scores[rows]), countries[rows])
                for rows in (seen, fresh)
            ]
        )
    on_seen, on_fresh = np.transpose(gains)
    assert on_seen.min() > 0
    assert on_fresh.mean() > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_preserve_ranking_keeps_the_rate_of_a_rare_class(sign):
    rng = np.random.default_rng(0)
    logits = sign * rng.normal(-8, 1.5, 60_000)
    y = rng.logistic(size=60_000) < logits
    calibrator = fit(expit(logits), y, np.zeros(60_000), preserve_ranking=True)
    probabilities = calibrator.predict_proba(expit(logits))
    assert_allclose(probabilities.mean(axis=0), [1 - y.mean(), y.mean()], rtol=0.05)
    assert roc_auc_score(y, probabilities[:, 1]) == roc_auc_score(y, logits)


def test_with_many_classes_the_default_is_no_worse_than_the_exact_map(real_data):
    arrays = np.load(real_data / "scores" / "20news_cleanlab.npz")
    scores, y = arrays["probs"], arrays["y"]
    default, exact = (
        fit(scores[::2], y[::2], np.zeros(len(y[::2])), **settings).predict_proba(scores[1::2])
        for settings in ({}, {"smoothing": 0})
    )
    for metric in (expected_calibration_error, brier_score_loss):
        assert metric(y[1::2], default) <= metric(y[1::2], exact)


def test_many_unlikely_classes_do_not_make_the_likely_one_underconfident():
    rng = np.random.default_rng(0)
    logits = rng.normal(scale=12, size=(3000, 15))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    y[::30] = rng.integers(15, size=100)
    scores = softmax(logits / 4, axis=1).round(1)
    probabilities = fit(scores[::2], y[::2], np.zeros(1500)).predict_proba(scores[1::2])
    accuracy = np.mean(probabilities.argmax(axis=1) == y[1::2])
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.03)


def test_the_cone_program_takes_over_where_the_ascent_stalls(monkeypatch, multiclass):
    arguments = multiclass.scores, multiclass.y, multiclass.sites
    expected = fit(*arguments, **EXACT)
    monkeypatch.setattr(_solver, "_ascend", lambda *_: None)
    found = fit(*arguments, **EXACT)
    assert found.duality_gap_ <= 1e-7
    assert_allclose(found.environment_weights_, expected.environment_weights_, atol=1e-3)
