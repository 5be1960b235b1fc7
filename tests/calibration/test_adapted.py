import io
import pickle
import re
from operator import itemgetter
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures
from sklearn.tree import DecisionTreeClassifier

from skunderspec import AdaptedClassifier
from skunderspec.calibration import ModelAdapter, _features
from skunderspec.calibration._correction import PRIORS, fit_corrections
from tests import cases

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 6))
NOISE = RNG.logistic(size=3000)
LOGITS = 1.5 * X[:, 0] - X[:, 1]
Y, SHIFTED, TURNED = NOISE < LOGITS, NOISE < LOGITS - 2, LOGITS + 4 * X[:, 2] > NOISE


def true_logits(rows):
    """As a fitted model would, it gives the other columns a trace of weight."""
    columns = np.asarray(rows.toarray() if sparse.issparse(rows) else rows, dtype=float)
    return (
        1.5 * columns[:, 0]
        - columns[:, 1]
        + 1e-6 * np.sin(np.nan_to_num(columns[:, 2:])).sum(axis=1)
    )


MODEL = ModelAdapter(true_logits, classes=[False, True], output="logit")


def brier(probabilities, y):
    return brier_score_loss(y[1000:], probabilities[1000:, -1])


def adapted_brier(y, n_labels, model=MODEL, rows=X, **parameters):
    adapted = AdaptedClassifier(model, **parameters).fit(rows[:n_labels], y[:n_labels])
    return brier(adapted.predict_proba(rows), y), adapted


def test_each_correction_is_the_most_probable_one_under_its_prior(multiclass):
    p, x, y = multiclass.scores[:40], multiclass.X[:40] / 2, multiclass.y[:40]
    weights, z = 1.0 + np.arange(40) % 2, np.log(p.clip(np.exp(-12)))
    z -= z.mean(axis=1, keepdims=True)
    found, _ = fit_corrections(np.log(p), x, y, weights, np.arange(40), p)
    weights *= weights.sum() / (weights @ weights)

    def loss(v, prior):
        logits = (1 + prior.slope * v[0]) * z + prior.intercept * v[1:4]
        logits += prior.coefficient * x @ v[4:].reshape(4, 3)
        return v @ v / 2 - weights @ log_softmax(logits, axis=1)[range(40), y]

    for k, prior in enumerate(PRIORS):
        v = minimize(loss, np.zeros(16), args=(prior,)).x
        assert found.slopes[k] == pytest.approx(1 + prior.slope * v[0], abs=0.01)
        assert_allclose(found.intercepts[k], prior.intercept * v[1:4], atol=0.01)
        assert_allclose(found.coefficients[k].ravel(), prior.coefficient * v[4:], atol=0.03)


@pytest.mark.parametrize("n_labels", [10, 100, 1000])
def test_a_model_that_is_right_stays_nearly_as_it_is(n_labels):
    fits = [
        AdaptedClassifier(MODEL).fit(X[start : start + n_labels], Y[start : start + n_labels])
        for start in range(0, 1000, max(n_labels, 200))
    ]
    losses = [brier(adapted.predict_proba(X), Y) for adapted in fits]
    assert np.mean(losses) < brier(expit(LOGITS)[:, None], Y) + 0.005
    assert np.mean([adapted.mean_change_ for adapted in fits]) < 0.06


def test_it_goes_only_as_far_as_the_shift():
    score, adapted = adapted_brier(SHIFTED, 300)
    assert score < brier(expit(LOGITS - 2)[:, None], SHIFTED) + 0.004
    assert max(adapted.step_weights_, key=adapted.step_weights_.get) == "intercept and slope"
    moved = np.abs(adapted.predict_proba(X[:300])[:, 1] - expit(LOGITS[:300])).mean()
    assert adapted.mean_change_ == pytest.approx(moved)

    score, adapted = adapted_brier(TURNED, 300)
    assert score < brier(expit(LOGITS + 4 * X[:, 2])[:, None], TURNED) + 0.01
    assert adapted.step_weights_["features"] > 0.99


def test_without_features_it_equals_one_fitted_to_the_scores():
    _, adapted = adapted_brier(TURNED, 100, features=None)
    direct = AdaptedClassifier("precomputed", features=None).fit(LOGITS[:100], TURNED[:100])
    assert_allclose(adapted.predict_proba(X), direct.predict_proba(LOGITS), atol=1e-5)
    assert adapted.step_weights_["features"] == 0


def test_a_rule_with_one_score_learns_the_prevalence():
    adapted = AdaptedClassifier("precomputed").fit(np.full(200, 0.5), np.arange(200) < 20)
    assert adapted.predict_proba([0.5])[0, 1] == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize(("noise", "told"), [(0, False), (0.1, False), (0.7, True)])
def test_the_visits_of_a_patient_are_no_evidence_for_the_features(noise, told):
    rng = np.random.default_rng(1)
    wide, patients = np.hstack([X, rng.normal(size=(3000, 30))]), np.arange(200) // 5
    visits = wide[patients] + noise * rng.normal(size=(200, 36))
    adapted = AdaptedClassifier(MODEL).fit(visits, Y[patients], clusters=patients if told else None)
    assert brier(adapted.predict_proba(wide), Y) < brier(expit(LOGITS)[:, None], Y) + 0.01
    assert adapted.held_out_gain_ < 2 * adapted.held_out_gain_se_


@pytest.mark.parametrize("has_fixed_columns", [False, True])
def test_visits_that_are_no_near_copies_do_no_harm_either(has_fixed_columns):
    patients = np.arange(30).repeat(10)
    noise = np.array([0, 0, 0, 1.5, 1.5, 1.5]) if has_fixed_columns else 0.4
    visits = X[patients] + noise * np.random.default_rng(1).normal(size=(300, 6))
    adapted = AdaptedClassifier(MODEL).fit(visits, Y[patients])
    assert brier(adapted.predict_proba(X), Y) < brier(MODEL.predict_proba(X), Y) + 0.005
    assert adapted.held_out_gain_ < 2 * adapted.held_out_gain_se_


def test_scores_that_hardly_vary_get_their_spread_back():
    adapted = AdaptedClassifier("precomputed").fit(LOGITS[:100] / 100, Y[:100])
    assert brier(adapted.predict_proba(LOGITS / 100), Y) < brier(MODEL.predict_proba(X), Y) + 0.01


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_risks_of_a_rare_class_add_up_to_its_events(n_classes):
    rng = np.random.default_rng(0)
    logits = np.c_[rng.normal(size=20_000) - 5, np.zeros((20_000, n_classes - 1))]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    too_low = softmax(logits - np.log(4) * (np.arange(n_classes) == 0), axis=1).round(4)
    expected = (
        AdaptedClassifier("precomputed", features=None).fit(too_low, y).predict_proba(too_low)
    )
    assert expected[:, 0].sum() == pytest.approx(np.sum(y == 0), rel=0.05)


def test_the_held_out_gain_and_its_error_match_fresh_rows():
    fits = [
        adapted_brier(np.roll(TURNED, k), 250, rows=np.roll(X, k, axis=0))[1]
        for k in range(0, 3000, 250)
    ]
    raw = brier_score_loss(TURNED, expit(LOGITS))
    gains = [raw - brier_score_loss(TURNED, each.predict_proba(X)) for each in fits]
    claimed = np.array([each.held_out_gain_ for each in fits])
    error = np.mean([each.held_out_gain_se_ for each in fits])
    assert claimed.mean() == pytest.approx(np.mean(gains), abs=error / 2)
    assert 0.5 < np.std(claimed - gains) / error < 1.6


@pytest.mark.parametrize(
    "library", [pd.DataFrame, pl.DataFrame, pa.table, np.array, sparse.csr_array]
)
def test_only_the_columns_that_the_model_reads_are_used(library):
    order = np.argsort(Y[:300])
    rows = np.c_[np.arange(300), X[order, :2], Y[order]]
    is_named = library not in (np.array, sparse.csr_array)
    table = library(
        dict(zip(["row", "a", "b", "label"], rows.T, strict=True)) if is_named else rows
    )

    def model(table):
        return true_logits(
            (table.toarray() if sparse.issparse(table) else np.asarray(table))[:, 1:3]
        )

    adapted = AdaptedClassifier(ModelAdapter(model, classes=[False, True], output="logit"))
    assert adapted.fit(table, Y[order]).columns_used_ == (["a", "b"] if is_named else [1, 2])
    assert adapted.mean_change_ < 0.05


def test_a_pipeline_reads_what_reaches_its_learner_and_needs_no_other_columns_to_predict():
    frame = pd.DataFrame(X[:600, :3], columns=["a", "b", "c"])
    frame = frame.assign(label=Y[:600], rare=np.where(np.arange(600) % 60, "no", "yes"))
    kept = make_column_transformer(("passthrough", ["a", "b"]), (OneHotEncoder(), ["rare"]))
    stump = make_pipeline(kept, DecisionTreeClassifier(max_depth=1)).fit(frame, Y[:600])
    adapted = AdaptedClassifier(FrozenEstimator(stump)).fit(frame, Y[:600])
    assert adapted.columns_used_ == ["a", "b", "rare"]
    assert_array_equal(adapted.predict(frame[["rare", "b", "a"]]), adapted.predict(frame))

    vote = VotingClassifier([("stump", stump)], voting="soft").fit(frame, Y[:600])
    assert AdaptedClassifier(vote).fit(frame, Y[:600]).columns_used_ == ["a"]
    bare = DecisionTreeClassifier(max_depth=1).fit(X[:, :3], Y)
    assert AdaptedClassifier(bare).fit(X[:50, :3], Y[:50]).columns_used_ == [0, 1, 2]


@pytest.mark.parametrize("n_visits", [2, 6])
def test_no_name_is_stored_or_gives_away_a_label(n_visits):
    patients = np.arange(30).repeat(n_visits)
    names = [f"Given{patient} Family{patient}" for patient in patients]
    frame = pd.DataFrame({"risk": LOGITS[: len(names)], "name": names, "ward": "Oncology"})
    frame.loc[::2, "ward"] = "Psychiatry"
    model = ModelAdapter(itemgetter("risk"), classes=[False, True], output="logit")
    adapted = AdaptedClassifier(model, features="passthrough").fit(frame, Y[patients])
    assert adapted.columns_used_ == ["risk", "ward"]
    assert not re.search(b"Given|Family|Psychiatry", pickle.dumps(adapted))


def test_categoricals_of_integers_and_gaps_are_features():
    unit, is_absent = np.arange(3000) % 6, X[:, 3] > 0
    truth = LOGITS + 3 * (unit % 3 == 1) + 3 * is_absent - 2.5
    columns = {
        "risk": LOGITS,
        "unit": pd.Categorical(unit),
        "lab": np.where(is_absent, np.nan, X[:, 4]),
    }
    model = ModelAdapter(itemgetter("risk"), classes=[False, True], output="logit")
    score, _ = adapted_brier(
        truth > NOISE, 500, model, pd.DataFrame(columns), features="passthrough"
    )
    assert score < brier(expit(truth)[:, None], truth > NOISE) + 0.007


def test_the_scale_of_the_weights_changes_nothing():
    expected = AdaptedClassifier(MODEL).fit(X[:60], Y[:60]).predict_proba(X)
    for weight in (1e-6, 1000):
        found = AdaptedClassifier(MODEL).fit(X[:60], Y[:60], np.full(60, weight)).predict_proba(X)
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("n_labels", [20, 300])
@pytest.mark.parametrize(
    "scores", [100 * expit(LOGITS), 600 + 20 * LOGITS, 40 * LOGITS, LOGITS - 50]
)
def test_scores_in_any_units_keep_their_ranking(scores, n_labels):
    score, adapted = adapted_brier(Y, n_labels, "precomputed", scores)
    assert roc_auc_score(Y, adapted.predict_proba(scores)[:, 1]) == roc_auc_score(Y, scores)
    assert score < brier(expit(LOGITS)[:, None], Y) + (0.03 if n_labels == 20 else 0.005)
    with pytest.raises(ValueError, match="were not probabilities"):
        adapted.predict(expit(LOGITS))


def test_sparse_rows_are_never_made_dense_to_predict(monkeypatch):
    rows = np.where(np.abs(X) > 0.5, X, 0)
    unlabeled = sparse.csr_array(rows[100:])
    adapted = AdaptedClassifier(MODEL).fit(
        sparse.csr_array(rows[:100]), TURNED[:100], X_unlabeled=unlabeled
    )
    expected = AdaptedClassifier(MODEL).fit(rows[:100], TURNED[:100], X_unlabeled=rows[100:])
    expected = expected.predict_proba(30 * rows[100:])
    adapted.estimator_ = ModelAdapter(lambda rows: rows @ [1.5, -1, 0, 0, 0, 0], output="logit")
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert_allclose(adapted.predict_proba(30 * unlabeled), expected, atol=2e-3)


def test_tables_and_sparse_rows_that_the_second_release_saved_predict_the_same():
    saved = joblib.load(Path(__file__).parent / "saved" / "adapted-0.2.0.joblib")
    for name, (adapted, rows, expected) in saved.items():
        rows = (
            sparse.csr_array(rows)
            if name == "sparse"
            else pd.DataFrame(rows).astype({"unit": "category"})
        )
        assert_allclose(adapted.predict_proba(rows), expected, atol=1e-9)
        assert b"pain" not in pickle.dumps(adapted)


def test_integer_weights_equal_repeats_and_zero_equals_removal():
    counts = np.arange(60) % 4
    weighted = AdaptedClassifier(MODEL).fit(X[:60], TURNED[:60], counts)
    repeated = AdaptedClassifier(MODEL).fit(X[:60].repeat(counts, 0), TURNED[:60].repeat(counts))
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("n_labels", [1, 2, 15])
def test_labels_of_one_class_move_it_that_way(n_labels):
    with pytest.warns(UserWarning, match="No labelled row has class False"):
        adapted = AdaptedClassifier(MODEL).fit(X[:n_labels], [True] * n_labels)
    assert expit(LOGITS).mean() < adapted.predict_proba(X)[:, 1].mean() < 0.99


def test_an_absent_class_keeps_its_column_and_an_unknown_one_is_refused(multiclass):
    model = LogisticRegression().fit(multiclass.X, multiclass.y)
    rows = np.flatnonzero(multiclass.y != 1)[:8]
    adapted = AdaptedClassifier(FrozenEstimator(model))
    with pytest.warns(UserWarning, match="No labelled row has class 1,"):
        adapted.fit(multiclass.X[rows], multiclass.y[rows])
    assert set(adapted.predict(multiclass.X)) == {0, 1, 2}
    with pytest.raises(ValueError, match="does not know: 3"):
        adapted.fit(multiclass.X, multiclass.y + 1)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_reaches_the_model_untouched_and_its_text_and_gaps_are_used(library):
    ward = np.array(["north", "south", None])[np.arange(3000) % 3]
    notes = [f"Patient {row} is {'frail' if x > 0 else 'well'}" for row, x in enumerate(X[:, 3])]
    y = LOGITS + 3 * (ward == "north") + 4 * (X[:, 3] > 0) - 3 > NOISE
    columns = {
        "risk": LOGITS.tolist(),
        "gaps": [None if x > 1 else x for x in X[:, 4]],
        "ward": ward.tolist(),
        "notes": notes,
        "day": pd.date_range("2024", periods=3000).to_pydatetime().tolist(),
    }
    table, labelled = library(columns), library({k: v[:400] for k, v in columns.items()})
    seen = []

    def model(rows):
        seen.append(rows)
        return np.asarray(rows["risk"])

    adapted = AdaptedClassifier(ModelAdapter(model, classes=[False, True], output="logit"))
    adapted.set_params(features="passthrough").fit(labelled, y[:400], X_unlabeled=table)
    best = expit(LOGITS + 3 * (ward == "north") + 4 * (X[:, 3] > 0) - 3)[:, None]
    assert brier(adapted.predict_proba(table), y) < brier(best, y) + 0.015
    assert adapted.columns_used_ == ["risk", "gaps", "ward", "notes"]
    assert seen[0] is labelled
    assert seen[-1] is table


def test_columns_are_checked_by_name_and_text_among_numbers_is_named():
    frame = pd.DataFrame(X[:50]).add_prefix("x")
    model = ModelAdapter(lambda rows: rows["x0"], classes=[False, True], output="logit")
    adapted = AdaptedClassifier(model, features="passthrough").fit(frame, Y[:50])
    with pytest.raises(ValueError, match="feature names should match"):
        adapted.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="X_unlabeled lacks the columns 'x0'"):
        adapted.fit(frame, Y[:50], X_unlabeled=frame.iloc[:, 1:])
    with pytest.raises(ValueError, match="column 'x3' holds 'high'"):
        adapted.predict(frame.assign(x3=pd.Categorical(["high"] * 50)))


def test_units_constant_columns_and_a_wild_cell_do_no_harm():
    expected, _ = adapted_brier(TURNED, 100)
    awkward = np.column_stack([X * [1, 1, 1e6, 1e-6, 1, 1] + [0, 0, 1e9, 0, 0, 0], [3] * 3000])
    assert adapted_brier(TURNED, 100, rows=awkward)[0] == pytest.approx(expected, abs=1e-4)
    awkward[0, 2], awkward[1, 3], awkward[1500, 4] = 1e15, np.inf, -1e300
    assert adapted_brier(TURNED, 100, rows=awkward)[0] < expected + 0.01


def test_a_transformer_gives_the_features():
    y = LOGITS + 6 * X[:, 2] * X[:, 3] > NOISE
    products = PolynomialFeatures(interaction_only=True)
    assert adapted_brier(y, 300, features=products)[0] < adapted_brier(y, 300)[0] - 0.08
    assert not hasattr(products, "n_features_in_")

    adapted = AdaptedClassifier(MODEL, features=PCA(2)).fit(X[:20], y[:20], X_unlabeled=(X[20:],))
    assert_allclose(adapted.transformer_.mean_, X.mean(axis=0))
    frozen = FrozenEstimator(PCA(2).fit(X[:9]))
    assert adapted.set_params(features=frozen).fit(X[:20], y[:20]).transformer_.n_samples_ == 9


@pytest.mark.parametrize("features", ["passthrough", TfidfVectorizer()])
def test_a_list_of_texts(features):
    texts = [f"a {'fine' if x > 0 else 'dull'} book, number {k}" for k, x in enumerate(X[:200, 0])]
    y, undecided = X[:200, 0] > 0, ModelAdapter(lambda rows: np.full(len(rows), 0.5))
    adapted = AdaptedClassifier(undecided, features=features).fit(texts[:40], y[:40].astype(int))
    assert adapted.score(texts[40:], y[40:]) == 1


def test_unlabeled_rows_in_other_units_are_refused():
    with pytest.raises(ValueError, match="X_unlabeled"):
        AdaptedClassifier(MODEL).fit(X[:30], Y[:30], X_unlabeled=100 * X)


def test_too_many_cells_are_refused_but_empty_sparse_columns_do_not_count(monkeypatch):
    monkeypatch.setattr(_features, "MAX_CELLS", 600)
    wide = sparse.hstack([X[:101], sparse.csr_array((101, 1000))], "csr")
    assert AdaptedClassifier(MODEL).fit(wide[:100], Y[:100]).score(wide, Y[:101]) > 0.7
    with pytest.raises(ValueError, match=r"limit is 600 cells.*TruncatedSVD"):
        AdaptedClassifier(MODEL).fit(wide, Y[:101])


def test_a_trained_model_is_never_trained_again_and_an_untrained_one_is_refused():
    model = LogisticRegression().fit(X, Y)
    before = model.coef_.copy()
    adapted = AdaptedClassifier(model).fit(X[:50], TURNED[:50])
    assert_array_equal(model.coef_, before)
    with pytest.raises(NotFittedError, match="FrozenEstimator"):
        clone(adapted).fit(X[:50], TURNED[:50])


def test_a_search_chooses_the_features():
    search = GridSearchCV(AdaptedClassifier(MODEL), {"features": [None, "auto"]}, cv=2)
    search.fit(X[:120], TURNED[:120], X_unlabeled=(X[120:240],))
    assert search.best_params_ == {"features": "auto"}


def test_saving_names_no_private_class(multiclass):
    frame = pd.DataFrame(softmax(multiclass.X[:, :3], axis=1)).add_prefix("score ")
    adapted = AdaptedClassifier("precomputed").fit(frame[:50], multiclass.y[:50])
    packed = skops.io.dumps(adapted)
    untrusted = skops.io.get_untrusted_types(data=packed)
    assert [name.rpartition(".")[2] for name in untrusted] == ["AdaptedClassifier"]
    for loaded in pickle.load(io.BytesIO(pickle.dumps(adapted))), skops.io.loads(packed, untrusted):
        assert_array_equal(loaded.predict_proba(frame), adapted.predict_proba(frame))


def test_it_wraps_the_member_that_an_ensemble_selects():
    member = cases.ENSEMBLE.make(max_iter=10).fit(X[:300], Y[:300]).select(X[:50], TURNED[:50])
    score, _ = adapted_brier(TURNED, 200, model=FrozenEstimator(member))
    assert score < brier(member.predict_proba(X), TURNED) - 0.05


def test_the_scores_alone_take_token_ids_padded_to_another_length():
    adapted = AdaptedClassifier(MODEL, features=None).fit(X[:50], SHIFTED[:50])
    assert_array_equal(adapted.predict_proba(np.c_[X, 0 * X]), adapted.predict_proba(X))


@pytest.mark.filterwarnings("ignore:No labelled row")
def test_a_few_labels_that_happen_to_agree_are_no_sure_gain():
    adapted = AdaptedClassifier(MODEL).fit(X[np.abs(LOGITS + 0.8) < 0.1][:9], [False] * 9)
    assert 0 < adapted.held_out_gain_ < 2 * adapted.held_out_gain_se_
