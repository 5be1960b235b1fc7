"""Settings that follow a module's size, and large batches that go through it in chunks."""

import pytest
import torch
from skorch.callbacks import Callback
from torch import nn

from skunderspec._nn import schedule
from skunderspec._nn.batching import Rows
from skunderspec._nn.settings import Settings
from skunderspec.invariance._forward import Forward
from tests import cases
from tests.cases import Case, each, fit, site_data

pytestmark = [
    cases.QUIET,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X, Y, SITES = site_data()


class Gradients(Callback):
    def on_grad_computed(self, net, named_parameters, **_):
        self.last_ = [weight.grad.clone() for _, weight in named_parameters]


def network(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double()


@each(
    [
        cases.CLOVE,
        cases.REGRESSOR,
        *(Case(cases.IRM.name, cases.IRM.settings | {"penalty": p}, p) for p in ("irm", "coral")),
    ]
)
def test_the_chunked_gradient_equals_the_unchunked_one(case):
    whole, chunked = Gradients(), Gradients()
    settings = {"module": network, "penalty_weight": 20, "max_iter": 3, "warm_start": True}
    for watcher, chunk_size in [(whole, "auto"), (chunked, 7)]:
        model = fit(case.make(**settings), X, Y, SITES)
        fit(model.set_params(callbacks=[watcher], chunk_size=chunk_size), X, Y, SITES)
    torch.testing.assert_close(chunked.last_, whole.last_, rtol=1e-9, atol=1e-12)


def test_chunks_repeat_their_dropout_and_keep_no_activations():
    module, x, saved = network(nn.Dropout()), torch.tensor(X), []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = torch.cat([module(chunk) for chunk in x.split(50)]).square().mean()
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            outputs, _ = Forward(module, 1, True, chunk_size=50)(x)
    assert all(tensor.shape[-1:] != (8,) for tensor in saved)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, module.parameters()) for v in (outputs.square().mean(), expected))
    )


def test_batch_normalisation_does_not_depend_on_the_chunks():
    module, x = network(nn.BatchNorm1d(8)), torch.tensor(X)
    torch.testing.assert_close(*(Forward(module, 1, True, chunk_size=n)(x) for n in (7, 50)))


@pytest.mark.parametrize(("weight", "n_rows"), [(0, 30), (1, 96)])
def test_a_costly_module_gets_small_batches_and_one_pass(weight, n_rows, monkeypatch):
    monkeypatch.setattr(schedule, "_BATCH_CELLS", 100)
    monkeypatch.setattr(schedule, "_PASS_CELLS", 400)
    passes = []

    class Sizes(Callback):
        def on_batch_begin(self, net, batch, **_):
            self.seen_ = len(batch[1])

    module, sizes = network(), Sizes()
    module.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    settings = {"module": module, "penalty_weight": weight, "max_iter": "auto"}
    model = fit(cases.IRM.make(callbacks=[sizes], **settings), X, Y, SITES)
    model.predict(X)
    assert (sizes.seen_, model.n_iter_) == (n_rows, 100)
    assert max(passes) <= 32


@pytest.mark.parametrize(("alpha", "kept"), [("auto", True), (1e-3, False)])
def test_an_ensemble_keeps_the_weights_of_a_costly_module_that_no_row_uses(
    alpha, kept, monkeypatch
):
    monkeypatch.setattr(schedule, "_BATCH_CELLS", 100)
    module = nn.Sequential(nn.Embedding(3, 4), nn.Flatten(), nn.Linear(24, 1))
    tokens = (X > 0).astype(int)
    settings = {"module": module, "alpha": alpha, "independence": "auto"}
    ensemble = cases.ENSEMBLE.make(**settings).fit(tokens, Y, X_unlabeled=tokens[::-1])
    assert torch.equal(ensemble.baseline_.module_[0].weight[2], module[0].weight[2]) == kept


@pytest.mark.parametrize(
    ("n_weights", "frozen", "rate"),
    [(10**6, False, 1e-3), (2 * 10**7, False, 1e-4), (10**9, False, 2e-5), (10**9, True, 1e-3)],
)
def test_the_rate_follows_the_number_of_trainable_weights(n_weights, frozen, rate):
    module = network().float()
    module.unused = nn.Parameter(torch.empty(n_weights, device="meta"), requires_grad=not frozen)
    usual = schedule.Schedule(batch_size=64, max_iter=1, learning_rate_init=1e-3, alpha=0)
    limited = usual.limited_by(module, Rows(X, Y.nonzero()[0]), Settings())
    assert limited.learning_rate_init == pytest.approx(rate, rel=1e-3)
