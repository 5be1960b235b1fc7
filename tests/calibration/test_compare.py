import pickle
from functools import partial

import numpy as np
import pytest
import skops.io
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import stats
from scipy.special import expit
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from skunderspec.calibration import ModelAdapter, RobustLogisticCalibrator, compare_calibrators
from skunderspec.calibration._compare import _CANDIDATES, _choose, _Scores
from skunderspec.metrics import expected_calibration_error


def sites_with(truth, n_samples=3000, n_sites=4):
    rng = np.random.default_rng(0)
    logits, sites = rng.normal(0, 1.5, n_samples), np.arange(n_samples) % n_sites
    return expit(logits), rng.uniform(size=n_samples) < truth(logits, sites), sites


def test_the_table_equals_a_loop_over_held_out_sites(data):
    scores, y, sites = data.scores, data.y, data.sites
    weights, labels = 1 + np.arange(480) % 3, range(scores.shape[1])
    comparison = compare_calibrators(
        "precomputed", scores, y, groups=sites, sample_weight=weights, candidates=["sigmoid_brier"]
    )
    raw, brier, ece, row_variances = [], [], [], []
    for site in np.unique(sites):
        out = sites == site
        calibrator = RobustLogisticCalibrator("precomputed", objective="brier")
        calibrator.fit(scores[~out], y[~out], weights[~out], groups=sites[~out])
        held_out = {"sample_weight": weights[out], "labels": labels}
        raw.append(brier_score_loss(y[out], scores[out], **held_out))
        brier.append(brier_score_loss(y[out], calibrator.predict_proba(scores[out]), **held_out))
        ece.append(
            expected_calibration_error(y[out], calibrator.transform(scores[out]), **held_out)
        )
        # Each row's change in squared error under every label, which the model's scores weigh.
        errors = [p[:, None] - np.eye(len(labels)) for p in (calibrator.transform(scores), scores)]
        changes = (errors[0] ** 2 - errors[1] ** 2).sum(axis=2) / (2 if len(labels) == 2 else 1)
        variances = (scores * changes**2).sum(axis=1) - (scores * changes).sum(axis=1) ** 2
        row_variances.append(weights[out] ** 2 @ variances[out] / weights[out].sum() ** 2)

    assert_allclose(comparison.environment_scores, np.transpose([raw, brier]))
    row = comparison.table.loc["sigmoid_brier"]
    assert_allclose(row[["brier", "brier_se"]], [np.mean(brier), stats.sem(brier)])
    assert_allclose(row[["worst_brier", "ece"]], [max(brier), np.mean(ece)])
    assert_allclose(row["change_se"], stats.sem(np.subtract(brier, raw)))
    assert_allclose(row["change_noise"], np.sqrt(np.sum(row_variances)) / len(raw))
    interval = stats.ttest_rel(brier, raw).confidence_interval()
    assert_allclose(row[["change_low", "change_high"]], interval)


def test_weights_and_visits_are_no_evidence_against_a_calibrated_model():
    rng = np.random.default_rng(0)
    logits, sites = rng.normal(size=240), np.arange(240) % 3
    y, patients = rng.logistic(size=240) < logits, np.arange(240).repeat(8)
    compare = partial(compare_calibrators, "precomputed", candidates=["sigmoid_balanced"])
    expected = compare(logits, y, groups=sites).table
    assert_allclose(
        compare(logits, y, groups=sites, sample_weight=np.full(240, 1000)).table,
        expected,
        atol=1e-9,
    )
    visits = logits[patients] + 1e-7 * rng.normal(size=len(patients))
    found = compare(visits, y[patients], groups=sites[patients], clusters=patients).table
    assert_allclose(found["change_noise"], expected["change_noise"], atol=1e-6)


def test_the_pooled_baseline_is_plain_isotonic_regression():
    scores, y, sites = sites_with(lambda logits, sites: expit(logits + sites / 4))
    comparison = compare_calibrators(
        "precomputed", scores, y, groups=sites, candidates=["isotonic_pooled"]
    )
    pooled = IsotonicRegression(out_of_bounds="clip").fit(scores[sites > 0], y[sites > 0])
    expected = brier_score_loss(y[sites == 0], pooled.predict(scores[sites == 0]))
    assert comparison.environment_scores.loc[0, "isotonic_pooled"] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("truth", "family"),
    [
        (lambda logits, sites: expit(logits), "none"),
        (lambda logits, sites: expit(logits + sites - 1.5), "none"),
        (lambda logits, sites: expit(logits / 3), "temperature"),
        (lambda logits, sites: expit(logits - 1.5), "sigmoid"),
        (lambda logits, sites: np.where(logits > 1, 0.9, 0.3), "isotonic"),
    ],
)
def test_it_chooses_the_simplest_family_that_holds(truth, family):
    scores, y, sites = sites_with(truth)
    assert compare_calibrators("precomputed", scores, y, groups=sites).best_name.startswith(family)


def test_a_calibrated_model_is_rarely_changed_on_the_luck_of_three_sites():
    def is_changed(seed):
        rng = np.random.default_rng(seed)
        logits, sites = rng.normal(0, 1.5, 600), np.arange(600) % 3
        y, simple = rng.logistic(size=600) < logits, ["temperature_balanced", "sigmoid_balanced"]
        comparison = compare_calibrators("precomputed", logits, y, groups=sites, candidates=simple)
        return comparison.best_name != "none"

    assert sum(map(is_changed, range(25))) <= 2


def test_a_large_gain_at_one_site_of_three_is_taken():
    slopes = np.array([0.1, 0.4, 0.6])
    scores, y, sites = sites_with(lambda logits, sites: expit(slopes[sites] * logits), n_sites=3)
    comparison = compare_calibrators(
        "precomputed", scores, y, groups=sites, candidates=["temperature_balanced"]
    )
    assert comparison.table.loc["temperature_balanced", "change_high"] > 0
    assert comparison.best_name == "temperature_balanced"


def test_evidence_decides_how_readily_the_model_is_changed():
    scores, y, sites = sites_with(lambda logits, sites: expit(logits - 1))
    arguments = {"groups": sites, "candidates": ["temperature_balanced", "sigmoid_balanced"]}
    eager = compare_calibrators("precomputed", scores, y, evidence=0, **arguments)
    assert eager.best_name == eager.table["brier"].idxmin() == "sigmoid_balanced"
    wary = compare_calibrators("precomputed", scores, y, evidence=1000, **arguments)
    assert repr(wary).endswith("Best choice: leave the model alone")
    assert_array_equal(wary.best_estimator.predict_proba(scores)[:, 1], scores)


@pytest.mark.parametrize("frozen", [True, False])
def test_the_best_estimator_equals_a_fresh_fit_and_can_be_saved(binary, frozen):
    model = LogisticRegression(C=5e-3)
    estimator = FrozenEstimator(model.fit(binary.X, binary.y)) if frozen else model
    comparison = compare_calibrators(
        estimator,
        binary.X,
        binary.y,
        groups=binary.sites,
        candidates=["isotonic_regret"],
        evidence=0,
    )
    assert comparison.best_name == "isotonic_regret"
    expected = clone(comparison.best_estimator).fit_transform(
        binary.X, binary.y, groups=binary.sites
    )

    packed = skops.io.dumps(comparison)
    for loaded in (
        pickle.loads(pickle.dumps(comparison)),
        skops.io.loads(packed, trusted=skops.io.get_untrusted_types(data=packed)),
    ):
        assert_frame_equal(loaded.table, comparison.table)
        assert_array_equal(loaded.best_estimator.predict_proba(binary.X), expected)


def test_many_sites_share_folds_and_keep_their_own_scores():
    scores, y, sites = sites_with(lambda logits, sites: expit(logits), n_sites=70)
    comparison = compare_calibrators("precomputed", scores, y, groups=sites, candidates=[])
    expected = np.bincount(sites, (scores - y) ** 2) / np.bincount(sites)
    assert_allclose(comparison.environment_scores["none"], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": None}, "at least two, but groups holds none"),
        ({"groups": ["a"] * 480}, "at least two, but groups holds only the label 'a'"),
        ({"groups": np.arange(480)}, "row id"),
        ({"candidates": ["spline"]}, "candidates must be .*'isotonic_brier'"),
        ({"candidates": "none"}, "candidates must be"),
        ({"candidates": [expit]}, "candidates must be"),
        ({"candidates": {"none": LogisticRegression()}}, "Two candidates are named 'none'"),
        ({"candidates": [RobustLogisticCalibrator(method="beta")]}, "The method parameter"),
        ({"min_gain": -1}, "min_gain must be"),
        ({"evidence": -1}, "evidence must be"),
        ({"estimator": expit}, "ModelAdapter"),
        ({"n_jobs": 0}, "n_jobs must be"),
    ],
)
def test_bad_input(binary, change, message):
    arguments = {"estimator": None, "X": binary.X, "y": binary.y, "groups": binary.sites} | change
    with pytest.raises(ValueError, match=message):
        compare_calibrators(**arguments)


def test_a_gain_that_is_only_rounding_leaves_the_model_alone():
    scores, y, sites = [0.5] * 40, [0, 1] * 20, ["a"] * 20 + ["b"] * 20
    assert compare_calibrators("precomputed", scores, y, groups=sites).best_name == "none"


def test_what_the_folds_share_changes_no_candidates_score():
    scores, y, sites = sites_with(lambda logits, sites: expit(logits / 2 + sites / 3), 6000)
    weights = 1 + np.arange(6000) % 3
    with parallel_config("threading"):
        comparison = compare_calibrators(
            "precomputed", scores, y, groups=sites, sample_weight=weights, n_jobs=2
        )
    seen, out = sites != 2, sites == 2
    for name, candidate in _CANDIDATES.items():
        alone = clone(candidate).set_params(estimator="precomputed")
        alone.fit(scores[seen], y[seen], weights[seen], groups=sites[seen])
        brier = brier_score_loss(y[out], alone.transform(scores[out]), sample_weight=weights[out])
        assert comparison.environment_scores.loc[2, name] == pytest.approx(brier, abs=2e-5)


def test_a_certain_gain_that_is_too_small_is_not_taken():
    scores, y, sites = sites_with(lambda logits, sites: expit(logits / 2))
    arguments = {"groups": sites, "candidates": ["temperature_balanced"]}
    gain = -compare_calibrators("precomputed", scores, y, **arguments).table["change"].min()
    for min_gain, expected in [(0.9 * gain, "temperature_balanced"), (1.1 * gain, "none")]:
        comparison = compare_calibrators("precomputed", scores, y, min_gain=min_gain, **arguments)
        assert comparison.best_name == expected


def test_among_equals_of_one_kind_the_best_at_the_worst_site_is_chosen():
    brier = np.array([[0.3, 0.25, 0.24], [0.3, 0.2, 0.21], [0.3, 0.2, 0.205]])
    names = ["none", "temperature_balanced", "temperature_brier"]
    assert _choose(names, _Scores(brier, brier, brier, 0 * brier), 1, 0) == 2
    names[2] = "sigmoid_brier"
    assert _choose(names, _Scores(brier, brier, brier, 0 * brier), 1, 0) == 1


class Pessimist(RobustLogisticCalibrator):
    def predict_proba(self, X):
        return np.tile([0.75, 0.25], (len(X), 1))


def test_ones_own_candidates_are_scored_and_can_win():
    scores, y, sites = sites_with(lambda logits, sites: np.where(logits > 1, 0.9, 0.3))
    own = {
        "shift": RobustLogisticCalibrator(method="intercept"),
        "pessimist": Pessimist(),
        "platt": LogisticRegression(),
        "steps": IsotonicRegression(),
    }
    model = ModelAdapter(np.asarray)
    comparison = compare_calibrators(model, scores, y, groups=sites, candidates=own)
    seen, out = sites > 0, sites == 0
    shift = clone(own["shift"]).set_params(estimator=model)
    expected = [
        scores[out],
        shift.fit(scores[seen], y[seen], groups=sites[seen]).predict_proba(scores[out]),
        np.full(out.sum(), 0.25),
        LogisticRegression().fit(scores[seen, None], y[seen]).predict_proba(scores[out, None]),
        IsotonicRegression(out_of_bounds="clip").fit(scores[seen], y[seen]).predict(scores[out]),
    ]
    assert comparison.table.index.tolist() == ["none", *own]
    assert_allclose(
        comparison.environment_scores.loc[0], [brier_score_loss(y[out], p) for p in expected]
    )
    assert comparison.best_name == "steps"
    best = pickle.loads(pickle.dumps(comparison)).best_estimator
    assert_allclose(best.predict_proba(scores)[:, 1], IsotonicRegression().fit_transform(scores, y))
    assert not hasattr(own["steps"], "X_min_")
    with pytest.raises(ValueError, match="joblib"):
        best.to_json()


def test_names_and_ones_own_candidates_mix(multiclass):
    candidates = [LogisticRegression(C=2), "sigmoid_pooled", ("mine", RobustLogisticCalibrator())]
    arguments = {"X": multiclass.scores, "y": multiclass.y, "groups": multiclass.sites}
    table = compare_calibrators("precomputed", candidates=candidates, **arguments).table
    assert table.index.tolist() == ["none", "sigmoid_pooled", "LogisticRegression(C=2)", "mine"]
    with pytest.raises(ValueError, match="IsotonicRegression has no predict_proba"):
        compare_calibrators("precomputed", candidates=[IsotonicRegression()], **arguments)
