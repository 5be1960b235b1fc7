import pickle

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score

from skunderspec import DiverseEnsembleClassifier, RobustIsotonicCalibrator
from skunderspec.datasets import make_redundant_cues
from skunderspec.diversity._selection import most_telling_rows

LABELS = np.array(["no", "yes"])


@pytest.fixture(scope="module")
def data():
    return make_redundant_cues(1500, n_cues=3, class_sep=2, n_target=1000, random_state=0)


@pytest.fixture(scope="module")
def fitted(data):
    return DiverseEnsembleClassifier(random_state=0).fit(data.X, LABELS[data.y])


def two_cues_hold(data):
    """Rows in which the third cue, alone, is unrelated to the label."""
    X, third = data.X_val.copy(), data.feature_cues == 2
    X[:, third] = np.random.default_rng(0).permutation(X[:, third])
    return X, LABELS[data.y_val]


def test_select_takes_the_best_member_and_leaves_the_ensemble_alone(data, fitted):
    before, X, y = pickle.dumps(fitted), data.X_target[1], LABELS[data.y_target[1]]
    model, members = fitted.select(X, y), fitted.predict_members(X)
    best = (members == y).mean(axis=1).argmax()
    assert model.members_ == (best,)
    np.testing.assert_array_equal(model.predict(X), members[best])
    np.testing.assert_allclose(model.input_gradients(X), fitted.input_gradients(X)[best])
    assert pickle.dumps(fitted) == before


def test_the_baseline_is_a_candidate(data, fitted):
    X, y = data.X_val, LABELS[data.y_val]
    model = fitted.select(X, y)
    assert model.members_ == ()
    assert model.score(X, y) == fitted.baseline_.score(X, y)


def test_distill_merges_the_two_cues_that_hold(data, fitted):
    before, (X, y) = pickle.dumps(fitted), two_cues_hold(data)
    model = fitted.distill(data.X, LABELS[data.y], X_val=X, y_val=y)
    assert model.score(X, y) > fitted.select(X, y).score(X, y) + 0.02
    used = np.abs(model.input_gradients(X)).sum(axis=0) > 0
    np.testing.assert_array_equal(used, np.isin(data.feature_cues, [0, 1]))
    assert pickle.dumps(fitted) == before


@pytest.mark.parametrize("independence", ["support", "cosine"])
def test_a_fit_with_validation_rows_predicts_with_its_choice_until_the_next_fit(data, independence):
    X, y = two_cues_hold(data)
    model = DiverseEnsembleClassifier(3, independence=independence, max_iter=60, random_state=0)
    model.fit(data.X, LABELS[data.y], X_val=X, y_val=y)
    np.testing.assert_array_equal(model.predict_proba(X), model.best_estimator_.predict_proba(X))
    assert model.score(X, y) >= model.select(X, y).score(X, y) >= model.baseline_.score(X, y)
    assert not hasattr(model.set_params(max_iter=1).fit(data.X, data.y), "best_estimator_")


def test_a_selected_model_can_be_frozen_and_calibrated_but_not_refitted(data, fitted):
    X, y = data.X_target[0], LABELS[data.y_target[0]]
    model = fitted.select(X, y)
    calibrator = RobustIsotonicCalibrator(FrozenEstimator(model))
    assert calibrator.fit(X, y, groups=np.arange(len(y)) % 2).score(X, y) > 0.8
    with pytest.raises(TypeError, match="FrozenEstimator"):
        model.fit(X, y)


def test_suggested_rows_select_better_than_random_ones():
    data = make_redundant_cues(500, n_cues=3, n_target=1000, n_test=300, random_state=0)
    fitted = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    suggested, random = [], []
    for cue, (X, y) in enumerate(zip(data.X_target, data.y_target, strict=True)):
        for pool in np.split(np.arange(len(y)), 5):
            asked = pool[fitted.rows_to_label(X[pool], 4)]
            for scores, rows in (suggested, asked), (random, pool[:4]):
                model = fitted.select(X[rows], y[rows])
                scores.append(model.score(data.X_test[cue], data.y_test[cue]))
    assert np.mean(suggested) > 0.95
    assert np.mean(random) < np.mean(suggested) - 0.05
    with pytest.raises(ValueError, match=r"n_rows .* 1 to 1,000"):
        fitted.rows_to_label(data.X_target[0], 1001)


def test_suggestions_cover_every_pair_before_repeating_one():
    votes = np.array([[0, 1, 1, 1, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 0]])
    assert most_telling_rows(np.eye(2)[votes], 5).tolist() == [1, 4, 2, 3, 0]


def test_scoring_and_weights_decide_the_choice(data, fitted):
    X, y = np.vstack(data.X_target[:2]), LABELS[np.concatenate(data.y_target[:2])]
    models = [fitted.member(m) for m in range(3)] + [fitted.baseline_]
    chosen = set()
    for weights in np.repeat([[1, 0.01], [0.01, 1]], 1000, axis=1):
        aucs = [roc_auc_score(y, m.predict_proba(X)[:, 1], sample_weight=weights) for m in models]
        for scoring in None, "roc_auc":
            model = fitted.select(X, y, scoring=scoring, sample_weight_val=weights)
            assert model.members_ == models[np.argmax(aucs)].members_
            chosen.add(model.members_)
    assert len(chosen) == 2

    def error_rate(model, X, y):
        return 1 - model.score(X, y)

    worst = fitted.distill(data.X, LABELS[data.y], X_val=X, y_val=y, scoring=error_rate)
    assert worst.score(X, y) <= min(model.score(X, y) for model in models)
    with pytest.raises(ValueError, match="undefined on these rows"):
        fitted.select(X, y, scoring=lambda *_: np.nan)


def test_any_member_is_a_classifier(data, fitted):
    expected = fitted.predict_proba_members(data.X_val)[2]
    np.testing.assert_allclose(fitted.member(-1).predict_proba(data.X_val), expected)
    assert fitted.member(-1).members_ == (2,)
    assert not hasattr(fitted.member(0), "module_")
    with pytest.raises(ValueError, match="index must be an integer from -3 to 2"):
        fitted.member(3)


def test_with_no_shift_a_member_must_beat_the_baseline_by_more_than_luck(data):
    fitted = DiverseEnsembleClassifier(max_iter=100, random_state=0)
    fitted.fit(data.X[:700], data.y[:700], X_unlabeled=data.X[700:])
    assert fitted.cues_.shows_no_shift
    X, y = data.X_target[0], data.y_target[0]
    few = np.flatnonzero(fitted.baseline_.predict(X) != y)[:3]
    assert fitted.select(X[few], y[few], scoring="accuracy").members_
    assert not fitted.select(X[few], y[few]).members_
    assert fitted.select(X, y).members_
    assert fitted.select(X, y, sample_weight_val=np.full(len(y), 1e-3)).members_
    one_patient = fitted.select(X, y, clusters=np.zeros(len(y)))
    assert (one_patient.members_, one_patient.checks_["outcome"].iloc[-1]) == ((), "failed")


@pytest.fixture(scope="module")
def rare():
    """Two weak cues of a class of 4%. At the target the second holds, and the first does not."""
    rng = np.random.default_rng(0)

    def rows(*cues):
        shared = np.stack(cues, axis=1) * [2.5, 2] + rng.normal(size=(len(cues[0]), 2))
        return np.repeat(shared, 3, axis=1) + rng.normal(size=(len(shared), 6)) / 4

    y, label, other = rng.random((3, 4000)) < 0.04
    fitted = DiverseEnsembleClassifier(random_state=0).fit(rows(y, y), y)
    return fitted, rows(other, label), label


def test_a_constant_cannot_win_where_a_class_is_rare(rare):
    fitted, X, y = rare
    models = [fitted.select(X[rows], y[rows]) for rows in np.split(np.arange(4000), 20)]
    aucs = [roc_auc_score(y, model.predict_proba(X)[:, 1]) for model in models]
    assert np.mean(aucs) > 0.88
    assert models[0].checks_["outcome"].tolist() == ["failed", "passed"]
    assert models[0].checks_["check"][1].startswith("AUC")


def test_rows_without_the_rare_class(rare):
    fitted, X, y = rare
    X, y = X[~y][:200], y[~y][:200]
    with pytest.warns(UserWarning, match="only the most frequent class, False"):
        assert fitted.select(X, y).members_ == ()
    for scoring in "f1", "roc_auc":
        with pytest.raises(ValueError, match="undefined on these rows"):
            fitted.select(X, y, scoring=scoring)
    models = [fitted.baseline_, fitted.member(0), fitted.member(1)]
    losses = [-np.log(model.predict_proba(X)[:, 0]).mean() for model in models]
    chosen = fitted.select(X, y, scoring="neg_log_loss")
    assert chosen.members_ == models[np.argmin(losses)].members_
    assert chosen.checks_["value"].item() == pytest.approx(-min(losses))
