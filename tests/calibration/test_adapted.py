import io
import pickle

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
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import PolynomialFeatures

from skunderspec import AdaptedClassifier
from skunderspec.calibration import ModelAdapter, _features
from skunderspec.calibration._correction import PRIORS, fit_corrections
from skunderspec.exceptions import DataScaleWarning
from tests import cases

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 6))
NOISE = RNG.logistic(size=3000)
LOGITS = 1.5 * X[:, 0] - X[:, 1]
Y, SHIFTED, TURNED = NOISE < LOGITS, NOISE < LOGITS - 2, LOGITS + 4 * X[:, 2] > NOISE


def true_logits(rows):
    columns = np.asarray(rows.toarray() if sparse.issparse(rows) else rows, dtype=float)
    return 1.5 * columns[:, 0] - columns[:, 1]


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
    found = fit_corrections(p, x, y, weights)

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
    assert_allclose(adapted.predict_proba(X), direct.predict_proba(LOGITS))
    assert adapted.step_weights_["features"] == 0


def test_a_rule_with_one_score_learns_the_prevalence():
    adapted = AdaptedClassifier("precomputed").fit(np.full(200, 0.5), np.arange(200) < 20)
    assert adapted.predict_proba([0.5])[0, 1] == pytest.approx(0.1, abs=0.025)


def test_copies_of_a_row_are_no_evidence_for_the_features():
    wide = np.hstack([X, np.random.default_rng(1).normal(size=(3000, 50))])
    adapted = AdaptedClassifier(MODEL).fit(wide[:40].repeat(4, axis=0), Y[:40].repeat(4))
    assert brier(adapted.predict_proba(wide), Y) < brier(expit(LOGITS)[:, None], Y) + 0.03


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
    adapted.fit(labelled, y[:400], X_unlabeled=table)
    best = expit(LOGITS + 3 * (ward == "north") + 4 * (X[:, 3] > 0) - 3)[:, None]
    assert brier(adapted.predict_proba(table), y) < brier(best, y) + 0.015
    assert seen[0] is labelled
    assert seen[-1] is table


def test_columns_are_checked_by_name_and_text_among_numbers_is_named():
    frame = pd.DataFrame(X[:50]).add_prefix("x")
    model = ModelAdapter(lambda rows: rows["x0"], classes=[False, True], output="logit")
    adapted = AdaptedClassifier(model).fit(frame, Y[:50])
    with pytest.raises(ValueError, match="feature names should match"):
        adapted.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="feature names should match"):
        adapted.fit(frame, Y[:50], X_unlabeled=frame.iloc[:, ::-1])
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


def test_unlabeled_rows_in_other_units_draw_a_warning():
    with pytest.warns(DataScaleWarning, match="X_unlabeled"):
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
    search = GridSearchCV(AdaptedClassifier(MODEL), {"features": [None, "passthrough"]}, cv=2)
    search.fit(X[:120], TURNED[:120], X_unlabeled=(X[120:240],))
    assert search.best_params_ == {"features": "passthrough"}


def test_saving_names_no_private_class(multiclass):
    frame = pd.DataFrame(softmax(multiclass.X[:, :3], axis=1)).add_prefix("score ")
    adapted = AdaptedClassifier("precomputed").fit(frame[:50], multiclass.y[:50])
    packed = skops.io.dumps(adapted)
    untrusted = skops.io.get_untrusted_types(data=packed)
    assert [name.rpartition(".")[2] for name in untrusted] == ["AdaptedClassifier"]
    for loaded in pickle.load(io.BytesIO(pickle.dumps(adapted))), skops.io.loads(packed, untrusted):
        assert_array_equal(loaded.predict_proba(frame), adapted.predict_proba(frame))


def test_it_wraps_the_member_that_an_ensemble_selects():
    member = cases.ENSEMBLE.make(max_iter=30).fit(X[:500], Y[:500]).select(X[:50], TURNED[:50])
    score, _ = adapted_brier(TURNED, 200, model=FrozenEstimator(member))
    assert score < brier(member.predict_proba(X), TURNED) - 0.05


def test_the_scores_alone_take_token_ids_padded_to_another_length():
    adapted = AdaptedClassifier(MODEL, features=None).fit(X[:50], SHIFTED[:50])
    assert_array_equal(adapted.predict_proba(np.c_[X, 0 * X]), adapted.predict_proba(X))
