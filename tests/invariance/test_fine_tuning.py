"""Training a user's module: from scratch, from pretrained weights, and as a head."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from skorch.callbacks import Freezer, TrainEndCheckpoint
from torch import nn
from torch.testing import assert_close

from skunderspec import CLOvEClassifier, CLOvERegressor, MultiEnvironmentClassifier

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QUICK = {"learning_rate_init": 0.03, "max_iter": 100, "random_state": 0}


def network(n_outputs=1):
    return nn.Sequential(nn.Flatten(), nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, n_outputs))


def fit(data, X=None, **settings):
    model = CLOvEClassifier(**{**QUICK, **settings})
    return model.fit(data.X if X is None else X, data.y, groups=data.groups)


@pytest.fixture(scope="module")
def pretrained(two_bit):
    model = fit(two_bit, module=network, penalty_weight=0)
    assert model.score(two_bit.X_test, two_bit.y_test) < 0.2
    return model


def test_a_module_with_two_logits_learns_from_rows_of_any_shape(two_bit):
    model = fit(two_bit, two_bit.X.reshape(-1, 1, 2, 1), module=lambda: network(2))
    proba = model.predict_proba(two_bit.patterns.reshape(-1, 1, 2, 1))
    assert_allclose(proba[:, 1], two_bit.invariant_proba, atol=0.06)


def test_training_starts_from_the_pretrained_weights(two_bit, pretrained):
    model = fit(two_bit, module=pretrained.module_, learning_rate_init=1e-9, max_iter=1)
    assert_close(model.module_.state_dict(), pretrained.module_.state_dict())


def test_a_pretrained_module_unlearns_its_shortcut(two_bit, pretrained, invariant_error):
    assert invariant_error(fit(two_bit, module=pretrained.module_), two_bit) < 0.06
    assert pretrained.score(two_bit.X_test, two_bit.y_test) < 0.2


def test_a_head_of_three_layers_on_frozen_features(two_bit, pretrained):
    with torch.no_grad():
        features, patterns = (
            pretrained.module_[:-1](torch.tensor(X, dtype=torch.float32)).numpy()
            for X in (two_bit.X, two_bit.patterns)
        )
    head = fit(two_bit, features, hidden_layer_sizes=(16, 16))
    assert len(head.coefs_) == 3
    assert_allclose(head.predict_proba(patterns)[:, 1], two_bit.invariant_proba, atol=0.06)


def test_a_frozen_body_keeps_its_weights_and_its_batch_statistics(two_bit, invariant_error):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        body = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.9))
        module = nn.Sequential(body.requires_grad_(False), nn.Linear(8, 1))
    model = fit(two_bit, module=module, solver="lbfgs")
    assert_close(model.module_[0].state_dict(), body.state_dict(), rtol=0, atol=0)
    assert invariant_error(model, two_bit) < 0.06


@pytest.mark.parametrize(("kind", "layer"), [(CLOvEClassifier, 1), (MultiEnvironmentClassifier, 3)])
def test_a_layer_frozen_by_a_callback_moves_neither_in_trials_nor_at_the_start(
    kind, layer, two_bit
):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = network()
    model = kind(module=module, callbacks=[Freezer(f"{layer}.*")], **QUICK)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(two_bit.X, two_bit.y, groups=two_bit.groups)
    assert model.penalty_weight_ > 0
    assert_close(model.module_[layer].state_dict(), module[layer].state_dict(), rtol=0, atol=0)


def test_a_module_with_the_wrong_outputs_is_refused(two_bit):
    with pytest.raises(ValueError, match="1 or 2 outputs"):
        fit(two_bit, module=lambda: network(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_is_refused(two_bit):
    with pytest.raises(ValueError, match="TorchScript"):
        fit(two_bit, module=torch.jit.script(network()))


@pytest.fixture(scope="module")
def easy():
    """Rows without a shortcut, on which a linear model reaches an R² and an accuracy of 0.93."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 2))
    return X, X @ [1, -1] + 0.3 * rng.normal(size=900), np.arange(900) % 3


@pytest.mark.parametrize("kind", [CLOvEClassifier, MultiEnvironmentClassifier])
def test_an_untrained_module_learns_with_the_defaults(kind, easy):
    X, y, sites = easy
    assert kind(module=network, random_state=0).fit(X, y > 0, groups=sites).score(X, y > 0) > 0.9


@pytest.mark.parametrize(("scale", "offset"), [(1, 100), (1000, 0), (1e-4, 0)])
def test_a_module_learns_a_target_in_any_units_and_continues_in_them(scale, offset, easy):
    X, y, sites = easy
    y = scale * y + offset
    model = CLOvERegressor(module=network, random_state=0).fit(X, y, groups=sites)
    assert model.score(X, y) > 0.9
    resumed = CLOvERegressor(module=model.module_, learning_rate_init=1e-9, max_iter=1)
    assert_allclose(resumed.fit(X, y, groups=sites).predict(X), model.predict(X), atol=scale / 1000)


def test_a_checkpoint_of_the_regressor_is_in_the_units_of_y(easy, tmp_path):
    X, y, sites = easy
    model = CLOvERegressor(
        module=network, callbacks=[TrainEndCheckpoint(dirname=tmp_path)], **QUICK
    )
    model.fit(X, 30 * y + 130, groups=sites)
    loaded = network()
    loaded.load_state_dict(torch.load(tmp_path / "train_end_params.pt"))
    assert_allclose(loaded(torch.tensor(X).float()).detach()[:, 0], model.predict(X), atol=1e-3)
