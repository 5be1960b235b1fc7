"""What is particular to an ensemble of the user's modules, and to continuing one."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from skorch.callbacks import Callback, EpochScoring
from torch import nn

from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_redundant_cues

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TABLE = make_redundant_cues(400, n_cues=2, n_unlabeled=400, n_test=10, random_state=0)


def ensemble(**options):
    return DiverseEnsembleClassifier(**{"random_state": 0, "max_iter": 25, **options})


class Words(nn.Sequential):
    def __init__(self):
        super().__init__(nn.EmbeddingBag(14, 4), nn.Linear(4, 2))


def sentences(rng, first, second):
    return np.column_stack([first, 2 + second, rng.integers(4, 14, size=len(first))])


def test_members_divide_two_words_among_them():
    rng = np.random.default_rng(0)
    y, first, second = rng.integers(2, size=(3, 400))
    X, unlabeled = sentences(rng, y, y), sentences(rng, first, second)
    fitted = ensemble(module=Words, max_iter=150, learning_rate_init=0.05)
    predictions = fitted.fit(X, y, X_unlabeled=unlabeled).predict_members(unlabeled)
    assert min((predictions == cue).mean(axis=1).max() for cue in (first, second)) > 0.95
    report = fitted.diagnose(X, y, X_unlabeled=unlabeled)
    assert str(report).startswith("Degree of underspecification 2")
    assert fitted.distill(X, y, X_val=unlabeled, y_val=second).score(unlabeled, second) > 0.95
    for method in fitted.input_gradients, fitted.attributions:
        with pytest.raises(ValueError, match="no input gradients"):
            method(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass X_unlabeled"),
        ({"independence": "cosine"}, "independence='cosine' needs gradients"),
        ({"manifold_weight": 1}, "manifold_weight needs gradients"),
    ],
)
def test_token_ids_refuse_what_needs_gradients(options, message):
    with pytest.raises(ValueError, match=message):
        ensemble(module=Words, **options).fit(np.eye(4, dtype=int), [0, 1, 0, 1])


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_a_members_module_predicts_like_the_member(n_outputs):
    weights = np.where(TABLE.y, 0.01, 1)  # a rare class, which gets a shift
    fitted = ensemble(module=nn.Linear(20, n_outputs), feature_groups=TABLE.feature_cues + 1)
    member = fitted.set_params(independence="support").fit(TABLE.X, TABLE.y, weights).member(-1)
    logits = member.module_(torch.tensor(TABLE.X_val).float()).detach()
    found = logits[:, 0].sigmoid() if n_outputs == 1 else logits.softmax(dim=1)[:, 1]
    assert type(member.module_) is nn.Linear
    assert_allclose(found, fitted.predict_proba_members(TABLE.X_val)[-1, :, 1], atol=1e-5)


def test_frozen_batch_normalisation_stays_as_it_is():
    frozen = nn.BatchNorm1d(20).requires_grad_(False)
    fitted = ensemble(module=nn.Sequential(frozen, nn.Linear(20, 1)), per_row_masks=True)
    fitted.fit(TABLE.X + 1, TABLE.y)
    for model in fitted.baseline_, fitted.member(1):
        torch.testing.assert_close(model.module_[0].state_dict(), frozen.state_dict())


def test_callbacks_see_every_stage_but_the_trials():
    class Counter(Callback):
        n_steps = 0

        def on_batch_end(self, net, training, **_):
            self.n_steps += training

    counter, rows = Counter(), (TABLE.X_val, TABLE.y_val)
    fitted = ensemble(callbacks=[counter, EpochScoring("accuracy")], max_iter=24)
    fitted.fit(TABLE.X, TABLE.y, X_val=rows[0], y_val=rows[1], validation_data=rows)
    steps = {record["stage"]: record["step"] for record in fitted.history_}
    assert fitted.n_iter_ == sum(steps.values())
    assert counter.n_steps == fitted.n_iter_ - steps["screening"] - steps["distillation"]
    assert fitted.history_[0]["accuracy"] == fitted.baseline_.score(*rows)


def test_a_warm_start_keeps_the_cues_and_the_rows_that_were_held_back():
    fitted, rows = ensemble(independence="prediction", warm_start=True), TABLE.X_unlabeled

    def judged():
        fitted.fit(TABLE.X, TABLE.y, X_unlabeled=rows)
        return fitted.diagnose(TABLE.X_val, TABLE.y_val, X_unlabeled=rows).judged

    first, cues, loss = judged(), fitted.cues_, fitted.history_[-1]["loss"]
    assert_array_equal(judged(), first)
    assert fitted.cues_ is cues
    assert fitted.history_[-1]["loss"] < loss
    with pytest.raises(ValueError, match="n_estimators=2; got 3"):
        fitted.set_params(n_estimators=3).fit(TABLE.X, TABLE.y, X_unlabeled=rows)


def test_a_warm_start_refuses_a_column_that_has_begun_to_vary_or_has_other_units():
    X = np.where(np.arange(20) == 3, 0, TABLE.X)
    fitted = ensemble(warm_start=True, max_iter=2).fit(X, TABLE.y).fit(X[::-1], TABLE.y[::-1])
    with pytest.raises(ValueError, match="Column 3 was constant"):
        fitted.fit(TABLE.X, TABLE.y)
    for changed in 1000 * X, X / 1000, X + 100:
        with pytest.raises(ValueError, match="Column 5 has far larger or smaller values"):
            fitted.fit(np.where(np.arange(20) == 5, changed, X), TABLE.y)
