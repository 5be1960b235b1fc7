"""The search for cues."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge as ReferenceRidge
from sklearn.metrics import adjusted_rand_score
from torch import nn

from benchmarks._data import DATA, load_environments
from benchmarks._shortcut_tasks import load_task
from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_collages, make_confounded, make_redundant_cues
from skunderspec.diversity._cues import _span
from skunderspec.diversity._cues._search import Finding, _best
from skunderspec.shortcuts import _ridge
from skunderspec.shortcuts._recombination import RecombinationModel, recombine
from skunderspec.shortcuts._ridge import Ridge

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs the data folder")
MIXING = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40))).Q


def embed(rng, *cues, sizes=(1.2, 4)):
    """A weak cue and a strong one, blended into every column with correlated noise."""
    X = rng.normal(size=(len(cues[0]), 40)) * np.r_[np.ones(10), np.geomspace(0.3, 3, 30)]
    for column, (cue, size) in enumerate(zip(cues, sizes, strict=False)):
        X[:, column] += size * (2 * cue - 1)
    return X @ MIXING


def shortcut(seed=0, share_of_shortcut=0.5):
    rng = np.random.default_rng(seed)
    y, label = rng.integers(2, size=(2, 1000))
    attribute = rng.random(1000) < share_of_shortcut
    return embed(rng, y, y), y, embed(rng, label, attribute), label, attribute


def ensemble(**options):
    return DiverseEnsembleClassifier(**{"random_state": 0, "max_iter": 100, **options})


def best(fitted, X, y):
    return (fitted.predict_members(X) == y).mean(axis=1).max()


@pytest.mark.parametrize("share_of_shortcut", [0.5, 0.85])
def test_a_weak_cue_is_found_behind_a_shortcut(share_of_shortcut):
    X, y, unlabeled, *_ = shortcut(0, share_of_shortcut)
    X_val, y_val, X_test, label, attribute = shortcut(1)
    fitted = ensemble().fit(X, y, X_unlabeled=unlabeled)
    assert (fitted.cues_.source, fitted.independence_, fitted.n_estimators_) == (
        "recombination",
        "prediction",
        2,
    )
    assert fitted.member(0).score(X_test, attribute) > 0.97
    assert fitted.member(1).score(X_test, label) > 0.85  # the best possible is 0.885
    assert fitted.cues_.table["separation"].idxmax() == "recombination"
    assert "2 cues that come apart in the unlabeled rows" in str(fitted.cues_)

    with pytest.warns(UserWarning, match="Nothing singles out a member"):
        assert fitted.select().members_ == ()  # either cue could be the label's own

    report = fitted.diagnose(X_val, y_val, X_unlabeled=X_test)
    assert (report.degree, report.table["gap"][1]) == (2, pytest.approx(0.115, abs=0.04))
    assert fitted.diagnose(X_val, y_val, X_unlabeled=X_test, tolerance=0.05).degree == 1
    rows = report.top_rows(8)
    assert (
        attribute[rows[0]].mean(axis=1).tolist() == label[rows[1]].mean(axis=1).tolist() == [0, 1]
    )
    assert_allclose(label[rows[0]].mean(axis=1), 0.5, atol=0.13)  # the other cue varies
    assert_allclose(attribute[rows[1]].mean(axis=1), 0.5)


@pytest.mark.parametrize("kind", ["module", "sparse", "wide"])
def test_the_cues_reach_any_members_in_any_units(kind, monkeypatch):
    X, y, unlabeled, label, _ = shortcut()
    X, unlabeled = X / 2 + 1, unlabeled / 2 + 1
    if kind != "module":
        X, unlabeled = sparse.csr_array(X), sparse.csr_array(unlabeled)
    if kind == "wide":
        monkeypatch.setattr(_ridge, "_MAX_FEATURES", 30)
    module = nn.Linear(40, 1) if kind == "module" else None
    fitted = ensemble(module=module, independence="prediction", learning_rate_init=0.03)
    assert best(fitted.fit(X, y, X_unlabeled=unlabeled), unlabeled, label) > 0.84


def test_a_shortcut_that_is_reversed_in_every_unlabeled_row_is_read_as_well():
    rng = np.random.default_rng(0)
    y, label = rng.integers(2, size=(2, 1000))
    X, unlabeled = (
        embed(rng, y, y, sizes=(1.5, 2.5)),
        embed(rng, label, 1 - label, sizes=(1.5, 2.5)),
    )
    found = recombine(X, y, np.arange(1000), unlabeled[200:], unlabeled[:200], seed=0)
    first, second = rng.integers(2, size=(2, 2000))
    shown = found.reader.probabilities(embed(rng, first, second, sizes=(1.5, 2.5))).argmax(axis=2)
    assert (shown == [second, first]).mean(axis=1).min() > 0.91  # the best possible is 0.933


def test_unlabeled_rows_like_the_training_rows_show_no_cues():
    (X, y, *_), (unlabeled, *_) = shortcut(0), shortcut(1)
    cues = ensemble(max_iter=5).fit(X, y, X_unlabeled=unlabeled).cues_
    assert cues.table.loc["recombination", ["cues", "separation"]].tolist() == [0, 0]


def test_a_third_cue_is_counted():
    rng = np.random.default_rng(0)
    y, *cues = rng.integers(2, size=(4, 1000))
    X, unlabeled = embed(rng, y, y, y, sizes=[3] * 3), embed(rng, *cues, sizes=[3] * 3)
    fitted = ensemble(independence="prediction").fit(X, y, X_unlabeled=unlabeled)
    assert fitted.n_estimators_ == 3
    assert min(best(fitted, unlabeled, cue) for cue in cues) > 0.95


def test_groups_of_columns_are_reported_and_win_a_tie():
    data = make_redundant_cues(600, n_cues=2, n_unlabeled=600, random_state=0)
    cues = ensemble(max_iter=60).fit(data.X, data.y, X_unlabeled=data.X_unlabeled).cues_
    assert cues.table[["cues", "rivals"]].to_numpy().tolist() == [[2, 2], [2, 2]]
    assert cues.table["chosen"].idxmax() == cues.source == "columns"
    assert adjusted_rand_score(cues.feature_groups, data.feature_cues) == 1


def test_the_ridge_leaves_each_row_out():
    rng = np.random.default_rng(0)
    X, targets = rng.normal(size=(30, 8)), rng.normal(size=(30, 2))
    X, targets = X - X.mean(axis=0), targets - targets.mean(axis=0)
    model = ReferenceRidge(_ridge._RIDGE * np.sum(X**2) / 30, fit_intercept=False)
    naive = [
        model.fit(np.delete(X, i, 0), np.delete(targets, i, 0)).predict(X[[i]])[0]
        for i in range(30)
    ]
    assert_allclose(Ridge(X.astype(np.float32), 0).fit(targets)[1], naive, atol=1e-5)


def test_restarts_are_aligned_before_they_are_averaged():
    model = RecombinationModel(None, np.arange(2), n_classes=2, n_cues=3)
    posterior = np.random.default_rng(0).dirichlet(np.full(8, 0.1), 50)
    rotated = posterior.reshape(-1, 2, 2, 2).transpose(0, 2, 3, 1).reshape(-1, 8)
    assert_allclose(model._aligned(rotated, posterior), posterior)


@needs_data
@pytest.mark.parametrize(("name", "least"), [("dog-horse", 0.84), ("four-animals", 0.68)])
def test_real_cues_neither_drift_nor_split(name, least):
    data = make_confounded(*load_task(name), random_state=0)
    fitted = ensemble(independence="prediction", max_iter=150)
    assert fitted.fit(data.X, data.y, X_unlabeled=data.X_unlabeled).n_estimators_ == 2
    assert best(fitted, data.X_test, data.y_test) > least


@needs_data
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_small_batch_of_drifted_sensors_is_no_recombination():
    X, y, batches, _ = load_environments("gas_sensor_drift")
    new = batches == "batch01"
    assert ensemble(max_iter=5).fit(X[~new], y[~new], X_unlabeled=X[new]).independence_ == "cosine"


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("independence", ["support", "cosine"])
def test_wide_rows_train_in_their_span(container, independence, monkeypatch):
    monkeypatch.setattr(_span, "_MIN_FEATURES", 100)
    data = make_redundant_cues(100, n_cues=2, n_noise_features=600, n_test=200, random_state=0)
    fitted = ensemble(n_estimators=2, independence=independence).fit(container(data.X), data.y)
    assert fitted._members.scaling.basis.shape[1] <= 110
    assert fitted.input_gradients(data.X[:3]).shape == (2, 3, 610)
    assert fitted.score(data.X_val, data.y_val) > 0.8
    if independence == "support":
        assert min(map(best, [fitted] * 2, data.X_test, data.y_test)) > 0.9


def test_a_manifold_weight_stands_on_independent_components():
    data = make_collages(n_samples=2500, rotate=True, random_state=0)
    fitted = ensemble(max_iter=30, manifold_weight=0.5).fit(data.X, data.y)
    assert (fitted.cues_.source, fitted.manifold_weight_) == ("components", 0.5)
    assert any("manifold" in record for record in fitted.history_)


@pytest.mark.parametrize(
    ("n_rivals", "separation", "winner"),
    [
        (2, 0.35, "components"),
        (2, 0.2, "recombination"),
        (4, 0.45, "recombination"),
        (4, 0.9, "components"),
    ],
)
def test_groups_win_a_tie_only_if_they_count_the_same_rivals(n_rivals, separation, winner):
    groups = Finding("components", np.ones(n_rivals), n_rivals, separation)
    recombined = Finding("recombination", np.ones(2), 2, 0.4, reader=object())
    assert _best([recombined, groups]).source == winner
