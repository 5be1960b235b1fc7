import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from skunderspec import DiverseEnsembleClassifier, ManifoldProjector
from skunderspec.datasets import make_collages, make_redundant_cues, make_region_questions
from skunderspec.exceptions import CollapseWarning, DataScaleWarning

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
OFF_THE_DATA = FrozenEstimator(ManifoldProjector(1).fit(np.outer(range(5), np.eye(20)[-1])))
REASON = "minibatches of weighted rows differ from those of repeated rows"


@parametrize_with_checks(
    [DiverseEnsembleClassifier(max_iter=30, learning_rate_init=0.05)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": REASON,
        "check_sample_weight_equivalence_on_sparse_data": REASON,
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def ensemble(**options):
    return DiverseEnsembleClassifier(**{"random_state": 0, "max_iter": 150, **options})


def best_members(fitted, data, prepare=np.asarray):
    return np.array(
        [
            (fitted.predict_members(prepare(X)) == y).mean(axis=1).max()
            for X, y in zip(data.X_test, data.y_test, strict=True)
        ]
    )


@pytest.fixture(scope="module")
def table():
    return make_redundant_cues(800, n_cues=2, n_unlabeled=800, n_test=500, random_state=0)


def test_members_find_every_tile_that_the_baseline_ignores():
    data = make_collages(n_samples=3000, random_state=0)
    fitted = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    assert (fitted.n_estimators_, fitted.independence_) == (4, "support")
    assert best_members(fitted, data).min() > 0.9
    assert fitted.baseline_.score(data.X_test[3], data.y_test[3]) < 0.7
    assert (
        fitted.score(data.X_val, data.y_val)
        >= fitted.baseline_.score(data.X_val, data.y_val) - 0.01
    )
    stages = {record["stage"]: record for record in fitted.history_}
    assert list(stages) == ["baseline", "screening", "warm-up", "diversity", "fine-tuning"]
    assert {"prediction", "independence", "manifold"} < stages["diversity"].keys()


def test_rotated_tiles_are_unmixed_though_the_unlabeled_rows_include_training_rows():
    data = make_collages(rotate=True, random_state=0)
    unlabeled = np.vstack([data.X_unlabeled, data.X[:5000]])
    fitted = ensemble(max_iter=300).fit(data.X, data.y, X_unlabeled=unlabeled)
    assert fitted.independence_ == "support"
    assert best_members(fitted, data).min() > 0.88
    assert_gradients_match_finite_differences(fitted, data.X_val[:3].astype(float))


def assert_gradients_match_finite_differences(fitted, X):
    step = 1e-6 * np.random.default_rng(0).normal(size=X.shape)
    top = fitted.predict_proba_members(X).argmax(axis=-1)[..., None]

    def score(rows):
        logs = np.log(fitted.predict_proba_members(rows))
        if logs.shape[-1] == 2:
            return logs[..., 1] - logs[..., 0]
        return np.take_along_axis(logs, top, -1)[..., 0] - logs.mean(axis=-1)

    gradients = fitted.input_gradients(X)
    assert gradients.shape == (fitted.n_estimators_, *X.shape)
    change = (gradients * step).reshape(len(gradients), len(X), -1).sum(axis=-1)
    np.testing.assert_allclose(change, score(X + step) - score(X), rtol=1e-3, atol=1e-11)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("hidden", [(), (8, 8)])
def test_input_gradients_are_in_the_units_of_x(n_classes, hidden):
    data = make_redundant_cues(300, n_classes=n_classes, random_state=0)
    X = data.X * np.logspace(-1, 2, data.X.shape[1])
    fitted = ensemble(hidden_layer_sizes=hidden, max_iter=20).fit(X, data.y)
    assert_gradients_match_finite_differences(fitted, X[:10])


@pytest.mark.parametrize("independence", ["support", "cosine", "prediction"])
def test_units_do_not_matter(table, independence):
    def other_units(X):
        return X * np.logspace(-3, 6, X.shape[1]) + 5

    results = [
        ensemble(n_estimators=2, independence=independence, max_iter=30)
        .fit(convert(table.X), table.y, X_unlabeled=convert(table.X_unlabeled))
        .predict_proba_members(convert(table.X_val))
        for convert in (np.asarray, other_units)
    ]
    np.testing.assert_allclose(*results, atol=1e-3)


def test_prediction_independence_finds_gaussian_cues_after_a_rotation(table):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20))).Q
    fitted = ensemble(max_iter="auto")
    fitted.fit(table.X @ rotation, table.y, X_unlabeled=table.X_unlabeled @ rotation)
    assert (fitted.independence_, fitted.n_estimators_) == ("prediction", 2)
    assert best_members(fitted, table, lambda X: X @ rotation).min() > 0.9


@pytest.mark.parametrize("kind", ["like the training rows", "drifted"])
def test_unlabeled_rows_that_do_not_recombine_cues_leave_the_cosine(table, kind):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20))).Q
    unlabeled = table.X_unlabeled + 2 if kind == "drifted" else table.X_val
    fitted = ensemble(max_iter=5).fit(table.X @ rotation, table.y, X_unlabeled=unlabeled @ rotation)
    assert fitted.independence_ == "cosine"


def test_constant_columns_offer_no_way_around_the_cosine_penalty(table):
    X = np.hstack([table.X, np.ones((len(table.X), 20))])
    fitted = ensemble(n_estimators=2, independence="cosine", fine_tune=False).fit(X, table.y)
    assert fitted.diagnose(X, table.y, X_unlabeled=X).gradient_overlap[0, 1] < 0.01


def test_the_cosine_penalty_makes_gradients_orthogonal(table):
    overlaps = [
        ensemble(n_estimators=2, independence="cosine", independence_weight=weight, fine_tune=False)
        .fit(table.X, table.y)
        .diagnose(table.X_val, table.y_val, X_unlabeled=table.X_unlabeled)
        .gradient_overlap[0, 1]
        for weight in (0, "auto")
    ]
    assert overlaps[0] > 0.5
    assert overlaps[1] < 0.01


@pytest.mark.parametrize("method", ["pca", "vae"])
def test_the_soft_constraint_holds_gradients_to_a_frozen_manifold(table, method):
    X = table.X * 100 + 7
    projector = ManifoldProjector(3, method=method, max_iter=50, random_state=0).fit(X)
    strays = []
    for weight in (0, 10):
        fitted = ensemble(n_estimators=2, independence="cosine", fine_tune=False)
        fitted.set_params(
            manifold=FrozenEstimator(projector), manifold_weight=weight, independence_weight=10
        )
        gradients = fitted.fit(X, table.y).input_gradients(X)[0]
        strays.append(
            np.sum((projector.project(X, gradients) - gradients) ** 2) / np.sum(gradients**2)
        )
    assert strays[1] < 0.1 < strays[0]


@pytest.mark.parametrize("method", ["pca", "vae"])
def test_the_hard_constraint_separates_linear_members_on_the_manifold(table, method):
    projector = ManifoldProjector(2, method=method, max_iter=50, random_state=0).fit(
        table.X_unlabeled
    )
    fitted = ensemble(n_estimators=2, independence="cosine", fine_tune=False, max_iter=300)
    fitted.set_params(
        hidden_layer_sizes=(), manifold=FrozenEstimator(projector), manifold_constraint="hard"
    )
    v, w = (
        projector.project(table.X, g) for g in fitted.fit(table.X, table.y).input_gradients(table.X)
    )
    assert (
        np.mean(np.sum(v * w, axis=1) ** 2 / np.sum(v * v, axis=1) / np.sum(w * w, axis=1)) < 0.05
    )
    assert fitted.manifold_weight_ == 0


@pytest.mark.parametrize("n_members", [1, 3, 30])
def test_any_number_of_members_can_be_asked_for(table, n_members):
    fitted = ensemble(n_estimators=n_members).fit(table.X, table.y)
    assert fitted.predict_members(table.X_val).shape == (n_members, len(table.y_val))
    assert fitted.score(table.X_val, table.y_val) > 0.98


@pytest.mark.parametrize("per_row_masks", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_fine_tuning_on_masks_takes_members_to_one_cue_each(table, per_row_masks, grouped):
    groups = table.feature_cues if grouped else None
    fitted = ensemble(n_estimators=2, per_row_masks=per_row_masks, feature_groups=groups)
    assert best_members(fitted.fit(table.X, table.y), table).min() > 0.93
    model = fitted.distill(table.X, table.y, X_val=table.X_target[0], y_val=table.y_target[0])
    assert model.score(table.X_test[0], table.y_test[0]) > 0.93


def test_predict_keeps_the_baselines_accuracy_where_no_member_alone_can():
    X, y = make_classification(3000, 12, n_informative=6, n_classes=3, random_state=0)
    fitted = ensemble(n_estimators=4, max_iter=300).fit(X[:1500], y[:1500])
    assert (fitted.predict_members(X[1500:]) == y[1500:]).mean(axis=1).max() < 0.75
    assert fitted.score(X[1500:], y[1500:]) >= fitted.baseline_.score(X[1500:], y[1500:]) - 0.01


def test_labels_of_rows_without_weight_change_nothing(table):
    weights = np.arange(len(table.y)) % 3
    results = [
        ensemble(max_iter=20).fit(table.X, y, weights).predict_proba(table.X_val)
        for y in (table.y, np.where(weights == 0, 1 - table.y, table.y))
    ]
    np.testing.assert_array_equal(*results)


def test_weights_shift_the_probabilities():
    X, y = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) % 2
    fitted = ensemble(n_estimators=2).fit(X, y, 1 + 8 * y)
    assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.9, abs=0.03)


def test_sparse_rows_give_the_same_cues(table):
    fitted = ensemble().fit(sparse.csr_array(table.X), table.y, X_unlabeled=table.X_unlabeled)
    assert best_members(fitted, table, sparse.csr_matrix).min() > 0.95


def test_early_stopping_ends_stages_early(table):
    fitted = ensemble(max_iter=2000, early_stopping=True, n_iter_no_change=1, tol=0.05)
    fitted.fit(table.X, table.y)
    assert fitted.n_iter_ == 25 * len(fitted.history_) < 2000
    assert all("validation_loss" in record for record in fitted.history_)


def small_cnn():
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3),
        torch.nn.Tanh(),
        torch.nn.Dropout(0.1),
        torch.nn.Flatten(),
        torch.nn.Linear(2 * 14 * 14, 2),
    ).double()


def test_a_cnn_finds_the_tiles_of_images():
    data, module = make_collages(n_samples=1500, n_test=300, random_state=0), small_cnn()
    before = [parameter.clone() for parameter in module.parameters()]

    def images(X):
        return X.reshape(-1, 1, 16, 16).astype(float)

    fitted = ensemble(module=module, batch_size=32, learning_rate_init=0.02)
    fitted.fit(images(data.X), data.y)
    assert best_members(fitted, data, images).min() > 0.78
    assert_gradients_match_finite_differences(fitted, images(data.X_val[:3]))
    torch.testing.assert_close(list(module.parameters()), before)
    with pytest.raises(ValueError, match="shape"):
        fitted.predict(data.X.reshape(-1, 1, 8, 32))


@pytest.mark.parametrize("module", [small_cnn, small_cnn()], ids=["function", "instance"])
def test_a_module_is_seeded_without_touching_the_global_generator(module):
    data, state = make_collages(n_samples=40, random_state=0), torch.get_rng_state()
    X = data.X.reshape(-1, 1, 16, 16)
    first = ensemble(n_estimators=2, module=module, independence="cosine", max_iter=3).fit(
        X, data.y
    )
    members = first.predict_proba_members(X)
    np.testing.assert_array_equal(members, clone(first).fit(X, data.y).predict_proba_members(X))
    assert not np.allclose(*members)
    assert torch.equal(state, torch.get_rng_state())


def test_each_member_answers_questions_from_one_relevant_region():
    data = make_region_questions(3000, n_regions=5, n_relevant=2, n_test=500, random_state=0)
    fitted = ensemble(feature_groups=data.feature_groups, max_iter=300).fit(data.X, data.y)
    per_region = fitted.attributions(data.X_val)
    assert per_region.shape == (2, len(data.y_val), 5)
    assert sorted(per_region.mean(axis=1).argmax(axis=1)) == list(data.relevant_regions)
    assert best_members(fitted, data).min() > 0.95
    assert np.abs(fitted.input_gradients(data.X_val)[..., -2:]).mean(axis=(1, 2)).min() > 0


def test_shared_features_escape_the_cosine_penalty(table):
    shared = table.feature_cues == 0
    groups = np.where(shared, -1, np.arange(len(shared)))
    fitted = ensemble(n_estimators=3, independence="cosine", feature_groups=groups)
    fitted.fit(table.X, table.y)
    assert (fitted.predict_members(table.X_test[0]) == table.y_test[0]).mean(axis=1).min() > 0.6


def test_side_rows_reach_every_fold_whole_through_a_pipeline(table, routing):
    pipeline = Pipeline(
        [("scale", StandardScaler()), ("ensemble", ensemble(max_iter=50))],
        transform_input=["X_unlabeled", "X_val"],
    )
    search = GridSearchCV(pipeline, {"ensemble__alpha": [1e-3]}, cv=2, error_score="raise")
    search.fit(
        table.X,
        table.y,
        X_unlabeled=(table.X_unlabeled,),
        X_val=(table.X_target[1],),
        y_val=(table.y_target[1],),
    )
    assert search.score(table.X_test[1], table.y_test[1]) > 0.9


def test_unlabeled_rows_that_missed_the_scaler_draw_a_warning(table):
    with pytest.warns(DataScaleWarning, match=r"transform_input=\['X_unlabeled'\]"):
        ensemble(max_iter=1).fit(table.X, table.y, X_unlabeled=table.X_unlabeled * 50)


def test_a_few_unscaled_columns_draw_a_warning_in_selection_too(table):
    fitted, raw = ensemble(max_iter=1).fit(table.X, table.y), table.X_val.copy()
    raw[:, :4] = 130 + 20 * raw[:, :4]
    with pytest.warns(DataScaleWarning, match=r"X_val .* pipeline\[:-1\]"):
        fitted.select(raw, table.y_val)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"independence": "prediction"}, {}, "Pass X_unlabeled"),
        ({}, {"X_unlabeled": np.ones((5, 3))}, "X_unlabeled must hold rows like"),
        ({}, {"X_val": np.ones((5, 20))}, "Pass both"),
        ({}, {"X_val": np.ones((2, 20)), "y_val": [0, 7]}, "y_val holds labels .* 7"),
        ({"n_estimators": 257}, {}, "n_estimators .* 1 to 256"),
        ({"feature_groups": [0, 1]}, {}, "one group for each feature"),
        ({"feature_groups": [0] * 20}, {}, "at least 2"),
        ({"module": torch.nn.Linear(20, 5)}, {}, "1 or 2 outputs"),
        ({"module": torch.nn.Linear(3, 1)}, {}, "Reshape X"),
        ({"manifold": FrozenEstimator(ManifoldProjector(1).fit(np.eye(3)))}, {}, "fitted on 3"),
    ],
)
def test_bad_input_names_its_cause(table, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        ensemble(max_iter=1, **options).fit(table.X, table.y, **arguments)


def test_unlabeled_rows_count_the_cues_that_single_columns_would_fragment():
    rng, n_classes = np.random.default_rng(0), 3
    means, mixing = 2.5 * np.eye(n_classes)[:, np.arange(9) % n_classes], rng.normal(size=(18, 18))

    def rows(first, second):
        X = np.hstack([means[first], means[second]]) + rng.normal(size=(1500, 18))
        return X @ np.linalg.qr(mixing).Q

    y, first, second = rng.integers(n_classes, size=(3, 1500))
    fitted = ensemble(max_iter="auto").fit(rows(y, y), y, X_unlabeled=rows(first, second))
    assert (fitted.independence_, fitted.n_estimators_) == ("prediction", 2)
    predictions = fitted.predict_members(rows(first, second))
    assert min((predictions == cue).mean(axis=1).max() for cue in (first, second)) > 0.95


def test_members_may_use_attention():
    X = np.random.default_rng(0).normal(size=(100, 3, 4))
    attention = torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    module = torch.nn.Sequential(attention, torch.nn.Flatten(), torch.nn.Linear(12, 1))
    fitted = ensemble(n_estimators=2, module=module, max_iter=3).fit(X, X[:, 0, 0] > 0)
    assert np.isfinite(fitted.input_gradients(X)).all()


@pytest.mark.parametrize("module", [None, torch.nn.Linear(6, 1)])
def test_rare_events_are_predicted_at_their_rate(module):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 6))
    y = 1.5 * X[:, 0] - X[:, 1] - 8 + rng.logistic(size=len(X)) > 0
    fitted = ensemble(n_estimators=2, module=module, independence="cosine", manifold=None).fit(X, y)
    risks = np.vstack([fitted.predict_proba_members(X), [fitted.predict_proba(X)]])[..., 1]
    np.testing.assert_allclose(risks.mean(axis=1), y.mean(), rtol=0.2)


@pytest.mark.parametrize(
    ("options", "category"),
    [
        ({"learning_rate_init": 1e-6}, ConvergenceWarning),
        ({"manifold_weight": 1e9, "manifold": OFF_THE_DATA, "fine_tune": False}, CollapseWarning),
    ],
)
def test_a_failure_to_train_draws_a_warning(table, options, category):
    with pytest.warns(category):
        ensemble(n_estimators=2, independence="cosine", **options).fit(table.X, table.y)


def test_a_wild_cell_neither_hides_a_cue_nor_costs_a_row(table):
    X = table.X.copy()
    X[0, table.feature_cues == 0] = 99999
    assert best_members(ensemble().fit(X, table.y), table).min() > 0.95


def test_too_many_features_for_support_are_refused_before_any_training():
    X, unusable = sparse.eye_array(4, 50_001, format="csr"), torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="at most 50,000 features, and X has 50,001"):
        ensemble(independence="support", module=unusable).fit(X, [0, 1, 0, 1])


def test_labels_that_alternate_are_sampled_fairly(recwarn):
    y = np.arange(12_000) % 2
    X = np.random.default_rng(0).normal(size=(12_000, 2)) + y[:, None]
    fitted = ensemble(n_estimators=2, independence="cosine", manifold=None).fit(X, y)
    assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.02)
    assert not recwarn
