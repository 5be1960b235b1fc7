import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from skunderspec.calibration import (
    AdaptedClassifier,
    ModelAdapter,
    RobustLogisticCalibrator,
    compare_calibrators,
)

RNG = np.random.default_rng(0)
X, IDS = RNG.normal(size=(101, 6)).astype(np.float32), RNG.integers(9, size=(101, 3))
Y, SITES = (X[:, 0] > 0).astype(int), np.arange(101) % 2


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Then(nn.Module):
    def __init__(self, inner, finish):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, x):
        return self.finish(self.inner(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 2)

    def forward(self, input_ids, attention_mask):
        return {"logits": (self.words(input_ids) * attention_mask[..., None]).sum(dim=1)}


def expected_from(module, rows=X):
    logits = module(torch.tensor(rows)).detach().double()
    return (
        logits.softmax(dim=1) if logits.shape[1] > 1 else torch.hstack([-logits, logits]).sigmoid()
    )


def probabilities(module, rows=X, n_classes=2, **settings):
    return ModelAdapter(module, classes=range(n_classes), batch_size=50, **settings).predict_proba(
        rows
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("n_outputs", "finish"),
    [
        (1, nn.Sigmoid()),
        (1, lambda z: torch.sigmoid(z).squeeze()),
        (2, lambda z: z.softmax(dim=1)[:, 1]),
        (3, nn.Softmax(dim=1)),
        (3, nn.LogSoftmax(dim=1)),
        (3, torch.squeeze),
        (3, lambda z: (z, None)),
        (3, lambda z: {"loss": None, "logits": z}),
    ],
)
def test_however_a_module_ends(n_outputs, finish):
    layer = nn.Linear(6, n_outputs)
    found = probabilities(Then(layer, finish), n_classes=max(n_outputs, 2))
    assert_allclose(found, expected_from(layer), atol=1e-6)


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    module = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid(), nn.Linear(1, 1))
    nn.init.constant_(module[2].weight, 0.5), nn.init.constant_(module[2].bias, 0.2)
    assert_allclose(probabilities(module), expected_from(module), atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_hides_its_sigmoid_so_the_user_must_say():
    layer = nn.Linear(6, 1)
    scripted = torch.jit.script(nn.Sequential(layer, nn.Sigmoid()))
    with pytest.raises(ValueError, match=r'sigmoid.*output="probability"'):
        probabilities(scripted)
    assert_allclose(probabilities(scripted, output="probability"), expected_from(layer), atol=1e-6)


@pytest.mark.parametrize("container", [np.array, torch.tensor])
def test_a_first_layer_that_works_in_place_leaves_the_rows_alone(container):
    module, rows = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 1)), container(X)
    assert_allclose(probabilities(module, rows), expected_from(module), atol=1e-6)
    assert_array_equal(rows, X)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_module_takes_any_number_of_rows(dynamic):
    module = nn.Sequential(nn.EmbeddingBag(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    if dynamic:
        module[0] = Then(nn.Embedding(9, 4), lambda vectors: vectors.mean(dim=1))
    shapes = ({0: torch.export.Dim("rows")},) if dynamic else None
    program = torch.export.export(module, (torch.tensor(IDS[:8]),), dynamic_shapes=shapes)
    for model in (program, program.module()):
        assert_allclose(probabilities(model, IDS), expected_from(module, IDS), atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_low_precision():
    module = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
    expected = expected_from(module)
    quantised = torch.ao.quantization.quantize_dynamic(module, {nn.Linear})
    assert_allclose(probabilities(quantised), expected, atol=0.02)
    rows = torch.tensor(X, requires_grad=True).bfloat16()
    assert_allclose(probabilities(module, rows), expected, atol=0.02)
    assert_allclose(probabilities(module.bfloat16()), expected, atol=0.02)
    assert_allclose(probabilities(Then(module, torch.sigmoid)), expected, atol=0.02)


def test_integers_are_cast_for_a_linear_layer_and_nan_is_the_modules_affair():
    layer = nn.Linear(3, 1)
    assert_allclose(probabilities(layer, IDS), expected_from(layer, np.float32(IDS)), atol=1e-6)
    filling, gaps = nn.Sequential(Then(nn.Identity(), torch.nan_to_num), layer), X[:, :3].copy()
    gaps[0, 0] = np.nan
    assert_allclose(probabilities(filling, gaps), expected_from(filling, gaps), atol=1e-6)


def test_input_dtype_says_what_the_module_takes():
    bag = nn.EmbeddingBag(9, 2)
    with pytest.raises(ValueError, match="input_dtype"):
        probabilities(bag, IDS.astype(float))
    found = probabilities(bag, IDS.astype(float), input_dtype="int64")
    assert_allclose(found, expected_from(bag, IDS), atol=1e-6)
    with pytest.raises(ValueError, match="The input_dtype parameter"):
        probabilities(bag, IDS, input_dtype="ids")


class Reviews(Dataset):
    def __len__(self):
        return len(IDS)

    def __getitem__(self, row):
        return {"input_ids": IDS[row], "attention_mask": np.ones(3, dtype=int)}, "ignored"


@pytest.mark.filterwarnings("ignore:The scores are read as")
@pytest.mark.parametrize(
    "rows", [{"input_ids": IDS.tolist(), "attention_mask": torch.ones(101, 3).long()}, Reviews()]
)
def test_everything_takes_a_tokenizers_output_or_a_dataset(rows):
    module = Encoder()
    model, logits = ModelAdapter(module), module.words(torch.tensor(IDS)).sum(dim=1).detach()
    weights = np.arange(101) % 3
    for fit in (
        lambda source, X: RobustLogisticCalibrator(source).fit(X, Y, groups=SITES),
        lambda source, X: (
            compare_calibrators(
                source, X, Y, groups=SITES, candidates=["sigmoid_pooled"], evidence=0
            ).best_estimator
        ),
        lambda source, X: AdaptedClassifier(source, features=None).fit(X, Y, weights),
    ):
        expected = fit("precomputed", logits).predict_proba(logits)
        assert_allclose(fit(model, rows).predict_proba(rows), expected, atol=1e-5)
    adapted = AdaptedClassifier(model).fit(rows, Y, weights, X_unlabeled=rows)
    assert_allclose(adapted.predict_proba(rows), expected, atol=1e-5)


def test_a_dataset_is_read_a_batch_at_a_time():
    events = []

    class Logged(TensorDataset):
        def __getitem__(self, row):
            events.append("read")
            return super().__getitem__(row)

    layer = nn.Linear(6, 1)
    expected = expected_from(layer)
    layer.register_forward_hook(lambda *_: events.append("run"))
    assert_allclose(probabilities(layer, Logged(torch.tensor(X), torch.tensor(Y))), expected, 1e-5)
    assert events == 2 * [*["read"] * 50, "run"] + ["read", "run"]


def test_a_thread_that_finishes_first_does_not_switch_the_others_back_to_training():
    module = nn.Sequential(nn.Identity(), nn.BatchNorm1d(6), nn.Linear(6, 1))
    expected = expected_from(module.eval())
    adapter = ModelAdapter(module.train())
    all_inside, first_done = threading.Barrier(4, timeout=60), threading.Event()

    def wait(*_):
        if all_inside.wait():
            first_done.wait(60)

    def predict(_):
        found = adapter.predict_proba(X)
        first_done.set()
        return found

    module[0].register_forward_hook(wait)
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(predict, range(4))), [expected] * 4, atol=1e-6)
    assert all(layer.training for layer in module.modules())
    assert module[1].num_batches_tracked == 0
