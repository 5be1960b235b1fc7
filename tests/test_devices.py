"""Training keeps to its device, and waits for it once a round instead of once a step."""

import warnings

import pytest
import torch
from numpy.testing import assert_allclose
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from skunderspec._nn.training import STEPS_PER_ROUND
from tests import cases
from tests.cases import Case, each, fit, fitted_output, site_data

pytestmark = cases.QUIET
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
X, Y, SITES = site_data()


def variant(case, name, **changes):
    return Case(case.name, case.settings | changes, f"-{name}")


# L-BFGS is left out: its line search must look at every loss.
ADAM_CASES = [
    variant(cases.CLOVE, "adam", solver="adam"),
    variant(cases.CLOVE, "laplacian", solver="adam", kernel="laplacian"),
    variant(cases.CLOVE, "module", solver="adam", module=nn.Linear(6, 1)),
    variant(cases.REGRESSOR, "adam", solver="adam"),
    *(
        variant(cases.IRM, p, solver="adam", penalty=p)
        for p in ("irm", "vrex", "group_dro", "coral")
    ),
    *(variant(cases.ENSEMBLE, k, independence=k) for k in ("support", "cosine", "prediction")),
    variant(cases.ENSEMBLE, "vae", manifold=cases.VAE.make()),
    variant(cases.ENSEMBLE, "hard", hidden_layer_sizes=(), manifold_constraint="hard"),
    variant(cases.ENSEMBLE, "module", module=nn.Linear(6, 1)),
    cases.VAE,
]


def fit_on(device, case, n_steps):
    options = {"X_unlabeled": X[::-1]} if case.name == cases.ENSEMBLE.name else {}
    return fit(case.make(device=device, max_iter=n_steps), X, Y, SITES, **options)


class PretendAccelerator(TorchDispatchMode):
    """Makes torch's meta device, which holds no values, act as a GPU would.

    Mixing it with the CPU is an error, and each read of a value is counted and gives 1. An
    operation whose result's shape depends on values, which would also wait, fails by itself.
    """

    def __init__(self):
        super().__init__()
        self.n_reads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        flat = [x for a in (*args, *kwargs.values()) for x in (a if type(a) is list else [a])]
        tensors = [value for value in flat if isinstance(value, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if operation is aten._local_scalar_dense.default:
                self.n_reads += 1
                return torch.ones((), dtype=args[0].dtype).item()
            if operation is aten.equal.default:
                self.n_reads += 1
                return args[0].shape == args[1].shape
            if operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.n_reads += 1
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
            assert operation is aten.copy_.default or not strays, f"CPU tensor in {operation}"
        return operation(*args, **kwargs)


def test_the_pretence_notices_what_it_should():
    placed = torch.empty(3, device="meta")
    with PretendAccelerator() as accelerator:
        assert [placed.sum().item(), placed.tolist(), bool(placed.any())] == [1, [1, 1, 1], True]
        with pytest.raises(AssertionError, match="CPU tensor"):
            placed @ torch.ones(3)
    assert accelerator.n_reads == 3


@each(ADAM_CASES)
def test_no_stray_tensor_and_no_read_per_step(case):
    reads = []
    for n_steps in (2, 4):
        with PretendAccelerator() as accelerator:
            fit_on(torch.device("meta"), case, n_steps)
        reads.append(accelerator.n_reads)
    assert 0 < reads[0] == reads[1]


@each(cases.NETWORKS)
def test_auto_takes_the_device_that_there_is(case):
    present = "cuda" if torch.cuda.is_available() else "cpu"
    auto, named = (fitted_output(case.make(device=d), X, Y, SITES) for d in ("auto", present))
    assert_allclose(auto, named, atol=1e-4)


@needs_cuda
@each([*ADAM_CASES, cases.CLOVE, cases.REGRESSOR, cases.IRM])
def test_cuda_agrees_with_the_cpu(case):
    on_cpu, on_gpu = (cases.output(fit_on(device, case, 10), X) for device in ("cpu", "cuda"))
    assert_allclose(on_gpu, on_cpu, atol=1e-2)


@needs_cuda
@each(ADAM_CASES)
def test_cuda_never_synchronises_per_step(case):
    waits = []
    for n_steps in (5, STEPS_PER_ROUND["adam"]):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                fit_on("cuda", case, n_steps)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(warning.message) for warning in caught))
    assert waits[1] <= waits[0]
