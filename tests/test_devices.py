"""A GPU gives what the CPU gives, and training waits for it once a round instead of once a step.

Without CUDA, one test runs the others on a stand-in, in a process of their own.
"""

import os
import pickle
import subprocess
import sys
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset

from skunderspec import metrics
from skunderspec._nn.runtime import training_device
from skunderspec.calibration import ModelAdapter
from tests import cases, second_device
from tests.cases import Case, each, fit, fitted_output, output, site_data

pytestmark = [
    cases.QUIET,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
HAS_CUDA, STAND_IN = torch.cuda.is_available(), "SKUNDERSPEC_STAND_IN_GPU"
X, Y, SITES = site_data()
RARE = Y * (np.arange(len(Y)) < 18)


@pytest.fixture
def gpu():
    if STAND_IN in os.environ:
        with second_device.second_device() as device:
            yield device
    elif HAS_CUDA:
        yield torch.device("cuda")
    else:
        pytest.skip("runs on CUDA, or in the stand-in's own process")


@pytest.mark.skipif(HAS_CUDA or STAND_IN in os.environ, reason="the tests have a device")
@pytest.mark.skipif(not second_device.IS_AVAILABLE, reason="this torch cannot host the stand-in")
def test_on_a_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {STAND_IN: "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 1 skipped" in done.stdout


class Recurrent(nn.Module):
    """A frozen recurrent layer, with dropout, through which the gradient must pass."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(1, 3), nn.Linear(3, 1)
        self.rnn = nn.RNN(3, 3, 2, batch_first=True, dropout=0.5).requires_grad_(False)

    def forward(self, x):
        return self.last(self.rnn(self.first(x[:, :2, None]))[0][:, -1])


def variant(case, name, **changes):
    return Case(case.name, case.settings | {"max_iter": 2} | changes, f"-{name}")


def perceptron():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))


ADAM_CASES = [
    variant(cases.CLOVE, "adam", solver="adam"),
    variant(cases.CLOVE, "laplacian", solver="adam", kernel="laplacian"),
    variant(cases.CLOVE, "chunks", module=perceptron, chunk_size=128),
    variant(cases.CLOVE, "recurrent", module=Recurrent),
    variant(cases.REGRESSOR, "module", module=perceptron),
    *(
        variant(cases.IRM, p, solver="adam", penalty=p)
        for p in ("irm", "vrex", "group_dro", "coral")
    ),
    *(variant(cases.ENSEMBLE, k, independence=k) for k in ("support", "cosine", "prediction")),
    variant(cases.ENSEMBLE, "vae", manifold=cases.VAE.make()),
    variant(cases.ENSEMBLE, "hard", hidden_layer_sizes=(), manifold_constraint="hard"),
    variant(cases.ENSEMBLE, "module", module=perceptron),
    variant(cases.VAE, "vae"),
]
# Its line search must look at every loss.
LBFGS_CASES = [
    variant(cases.CLOVE, "auto", penalty_weight="auto"),
    variant(cases.REGRESSOR, "lbfgs"),
    variant(cases.IRM, "lbfgs"),
]


def fit_on(device, case, rows=X, y=Y):
    """Two fits, of which the second continues the first wherever it can."""
    model = case.make(device=device)
    options = {"X_unlabeled": X[::-1]} if case.name == cases.ENSEMBLE.name else {}
    if not hasattr(model, "warm_start"):
        return model.fit(rows)
    fit(model.set_params(warm_start=True), rows, y, SITES, **options)
    return fit(model, rows, y, SITES, **options)


@second_device.suspended()
def on_the_cpu(case, rows=X, y=Y):
    return output(fit_on("cpu", case, rows, y), X)


@contextmanager
def waits_between_steps(device):
    """Gives a list, with the host's waits between each two steps of one optimiser."""
    waits, last = [], {}

    def record(optimizer, *_):
        count = second_device.state.n_waits + sum("synchronizing" in str(w) for w in caught)
        waits.extend([count - last[optimizer]] if optimizer in last else [])
        last[optimizer] = count

    with warnings.catch_warnings(record=True) as caught, register_optimizer_step_post_hook(record):
        warnings.simplefilter("always")
        set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else str
        set_mode("warn")
        try:
            yield waits
        finally:
            set_mode("default")


def test_waits_are_counted_and_devices_do_not_mix(gpu):
    weight = torch.ones(3, device=gpu, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    with waits_between_steps(gpu) as waits:
        for reads in (False, False, True):
            assert not reads or weight.sum().item() == 3
            optimizer.step()
    assert waits == [0, 1]
    with pytest.raises(RuntimeError, match="same device"):
        weight + torch.ones(3)


@each([*ADAM_CASES, *LBFGS_CASES])
def test_fit_warm_start_predict_and_saving_agree_with_the_cpu(gpu, case):
    with waits_between_steps(gpu) as waits:
        model = fit_on(gpu, case)
    assert case in LBFGS_CASES or set(waits) == {0}
    expected, saved = on_the_cpu(case), pickle.dumps(model)
    assert_allclose(output(model, X), expected, atol=2e-3)
    assert b"cuda:0" not in saved
    assert_allclose(
        output(pickle.loads(saved).set_params(device="cpu"), X), output(model, X), atol=1e-4
    )


@each([variant(case, "module", module=perceptron) for case in (cases.IRM, cases.ENSEMBLE)])
def test_a_module_with_a_rare_class(gpu, case):
    assert_allclose(output(fit_on(gpu, case, y=RARE), X), on_the_cpu(case, y=RARE), atol=2e-3)


def test_a_dataset_of_gpu_tensors_reaches_the_cpu_whole(gpu):
    rows, few = TensorDataset(torch.tensor(X[:30], device=gpu)), slice(30)
    model = cases.IRM.make(module=perceptron, max_iter=1)
    expected = fitted_output(model, X[few], Y[few], SITES[few])
    assert_allclose(fitted_output(model, rows, Y[few], SITES[few]), expected, atol=1e-6)


def test_sparse_rows(gpu):
    rows, case = sparse.csr_array(X), LBFGS_CASES[-1]
    assert_allclose(output(fit_on(gpu, case, rows), rows), on_the_cpu(case, rows), atol=2e-3)


class MakesTensors(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.zeros(6))


@each(
    [cases.CLOVE, cases.ENSEMBLE, cases.VAE, variant(cases.IRM, "own", module=MakesTensors(6, 1))]
)
def test_torchs_default_device_changes_nothing(gpu, case):
    with second_device.suspended():
        expected = fitted_output(case.make(max_iter=1), X, Y, SITES)
    torch.set_default_device(gpu)
    try:
        model = fit(case.make(max_iter=1, device=gpu if case.variant else "cpu"), X, Y, SITES)
        assert_allclose(output(model, X), expected, atol=2e-3)
        if case is cases.ENSEMBLE:
            assert model.member(0).predict(X).shape == model.attributions(X)[0, :, 0].shape
    finally:
        torch.set_default_device(None)


@each([case for case in cases.EVERY if case not in cases.NETWORKS])
def test_estimators_without_a_network_take_gpu_tensors(gpu, case):
    if case is cases.ADAPTED:
        case = Case(case.name, {"estimator": case.settings["estimator"].fit(X, Y)})
    placed = [torch.tensor(values, device=gpu) for values in (X, Y, SITES)]
    found = fitted_output(case.make(), *placed, sample_weight=torch.ones(len(Y), device=gpu))
    assert_allclose(found, fitted_output(case.make(), X, Y, SITES, sample_weight=np.ones(len(Y))))


def test_metrics_and_the_adapter_take_a_module_on_the_gpu(gpu):
    module = perceptron()
    expected = ModelAdapter(module, classes=[0, 1]).predict_proba(X)
    found = ModelAdapter(module.to(gpu), classes=[0, 1]).predict_proba(X)
    assert_allclose(found, expected, atol=1e-5)
    placed = torch.tensor(Y, device=gpu), torch.tensor(found, device=gpu)
    error = metrics.expected_calibration_error
    assert error(*placed) == error(Y, found)


def test_auto_takes_the_device_that_there_is(gpu):
    assert training_device("auto").type == ("cuda" if HAS_CUDA else "cpu")


def test_a_device_without_double_precision_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(second_device.state, "has_doubles", False)
    device = torch.device("mps") if gpu.type == "cuda" else gpu
    with pytest.raises(ValueError, match=r"double precision. Use device='cpu'"):
        fit(cases.CLOVE.make(device=device), X, Y, SITES)
