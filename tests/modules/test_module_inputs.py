"""What reaches a user's module, what it may return, and what it may be made of."""

import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from tests import cases
from tests.cases import each, fit, fitted_output, output, site_data

pytestmark = [
    cases.QUIET,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X, Y, SITES = site_data()
IDS = np.random.RandomState(0).randint(2, 20, size=(len(Y), 5))
IDS[:, 2] = Y  # one token tells the label
TOKENS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
FAMILIES = [cases.CLOVE, cases.REGRESSOR, cases.IRM, cases.ENSEMBLE]
every_family = each(FAMILIES)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.words = nn.Linear(8, 1), nn.Embedding(20, 8)

    def forward(self, input_ids, attention_mask=None):
        assert attention_mask is None or attention_mask.dtype == torch.int64
        return self.head(self.words(input_ids).mean(dim=1))


class Items(Dataset):
    def __init__(self, item):
        self.item, self.n_reads = item, 0

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        self.n_reads += 1
        return self.item(row)


def linear(*before):
    return nn.Sequential(*before, nn.Linear(6, 1))


def on_tokens(case, tokens, **settings):
    unlabeled = {"X_unlabeled": tokens} if case is cases.ENSEMBLE else {}
    return fit(case.make(**{"module": Text, **settings}), tokens, Y, SITES, **unlabeled)


@every_family
def test_token_ids_give_one_model_in_any_container(case):
    expected = output(on_tokens(case, IDS), IDS)
    for tokens in (
        IDS.astype(np.uint8),
        torch.tensor(IDS),
        TOKENS,
        {name: values.tolist() for name, values in TOKENS.items()},
        TensorDataset(torch.tensor(IDS), torch.tensor(1 - Y)),
        Items(lambda row: {name: values[row].tolist() for name, values in TOKENS.items()}),
    ):
        assert_allclose(output(on_tokens(case, tokens), tokens), expected, atol=1e-5)


def test_a_model_of_token_ids_learns_and_takes_another_length():
    model = on_tokens(cases.CLOVE, IDS, max_iter=100)
    assert model.score(IDS[:, 1:], Y) > 0.95


def test_a_transformer_is_fine_tuned_on_its_tokenizers_output():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    tokens = transformers.BatchEncoding(TOKENS, tensor_type="pt")
    model = on_tokens(
        cases.CLOVE,
        tokens,
        module=lambda: transformers.BertForSequenceClassification(config),
        max_iter=40,
    )
    assert model.score(tokens, Y) > 0.95


@each([cases.CLOVE, cases.ENSEMBLE])
def test_scikit_learn_can_split_a_dataset(case):
    def scores(tokens):
        params = {"X_unlabeled": (tokens,)} if case is cases.ENSEMBLE else {"groups": SITES}
        model, options = case.make(module=Text), {"cv": 2, "scoring": "neg_log_loss"}
        return cross_val_score(model, tokens, Y, params=params, error_score="raise", **options)

    expected = scores(IDS)
    for tokens in (
        TensorDataset(torch.tensor(IDS), torch.tensor(Y)),
        Items(lambda row: (IDS[row], Y[row])),
        Items(lambda row: {name: values[row] for name, values in TOKENS.items()}),
    ):
        assert_allclose(scores(tokens), expected, atol=1e-5)


def test_tuples_of_tensors_of_one_shape_stay_the_rows_of_an_array():
    stacked, model = X.reshape(-1, 2, 3), cases.CLOVE.make(module=lambda: linear(nn.Flatten()))
    rows = [tuple(row) for row in torch.tensor(stacked)]
    assert_allclose(fit(model, rows, Y, SITES).predict_proba(rows), model.predict_proba(stacked))


def test_the_unlabeled_rows_may_be_a_dataset_beside_an_array():
    expected, found = (
        cases.ENSEMBLE.make(module=linear).fit(X, Y, X_unlabeled=rows).predict_proba(X)
        for rows in (2 * X, TensorDataset(torch.tensor(2 * X)))
    )
    assert_allclose(found, expected, atol=1e-5)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.numbers = nn.Embedding(20, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.codes(x[:, 0].long()) + self.numbers(x[:, 1:].float())


@every_family
def test_a_module_that_picks_out_its_own_ids_gets_floats(case):
    from_integers, from_floats = (
        fit(case.make(module=Table), rows, Y, SITES) for rows in (IDS, IDS.astype(float))
    )
    assert_allclose(output(from_integers, IDS + 0.5), output(from_floats, IDS + 0.5), atol=1e-5)


class Lookup(nn.Module):
    """Indexes a table without an embedding layer, so that only trying it shows what it needs."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(20))

    def forward(self, ids):
        return self.table[ids].sum(dim=1)


@every_family
def test_ids_are_found_by_trying_and_as_floats_need_input_dtype(case):
    with pytest.raises(ValueError, match="input_dtype"):
        on_tokens(case, IDS.astype(float), module=Lookup)
    model = on_tokens(case, IDS.astype(float), module=Lookup, input_dtype="int64")
    assert_array_equal(output(model, IDS), output(on_tokens(case, IDS, module=Lookup), IDS))
    with pytest.raises(ValueError, match="fractions"):
        output(model, IDS + 0.5)


class CodesAndCounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.counts = nn.Embedding(20, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.codes(x[:, 0].long()) + self.counts(x[:, 1:])


@every_family
@pytest.mark.parametrize("module", [lambda: nn.Linear(5, 1), CodesAndCounts])
def test_integers_for_a_linear_layer_are_still_cast(case, module):
    whole, floats = (fitted_output(case.make(module=module), x, Y, SITES) for x in (IDS, 1.0 * IDS))
    assert_array_equal(whole, floats)


def test_a_dataset_is_read_a_batch_at_a_time():
    items, model = Items(X.__getitem__), cases.CLOVE.make(module=linear, penalty_weight=0)
    found = fit(model.set_params(batch_size=6, max_iter=3), items, Y, SITES).predict_proba(X)
    assert items.n_reads < len(Y) / 4
    assert_allclose(found, fitted_output(model, X, Y, SITES), atol=1e-6)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[1, 2], [1]] * 120}, "padding=True"),
        ({**TOKENS, "attention_mask": IDS[:5]}, "lengths"),
        ({**TOKENS, "text": ["a"] * len(Y)}, "'text'.*Pass numbers"),
        ({**TOKENS, "extra": IDS}, "extra"),
        ({"input_ids": IDS + 30}, "index out of range"),
        (Items(lambda row: IDS[row, : 1 + row % 3]), "all of one shape"),
        (Items(lambda row: np.full(5, np.nan)), "NaN"),
        (Stream(), "IterableDataset"),
    ],
)
def test_bad_inputs_are_explained(inputs, message):
    with pytest.raises(ValueError, match=message):
        on_tokens(cases.CLOVE, inputs)


@every_family
def test_a_built_in_network_refuses_a_mapping(case):
    with pytest.raises(ValueError, match="Pass module="):
        fit(case.make(), TOKENS, Y, SITES)


class Wrapped(nn.Sequential):
    def __init__(self, wrap):
        super().__init__(nn.Linear(6, 1))
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x))


@every_family
def test_outputs_may_be_a_tuple_or_a_mapping(case):
    def found(wrap):
        return fitted_output(case.make(module=lambda: Wrapped(wrap)), X, Y, SITES)

    expected = found(lambda logits: logits)
    assert_array_equal(found(lambda logits: (logits, None)), expected)
    assert_array_equal(found(lambda logits: {"hidden": -logits, "logits": logits}), expected)
    with pytest.raises(ValueError, match=r"'logits'.*\['scores'\]"):
        found(lambda logits: {"scores": logits})


@each([case for case in FAMILIES if case is not cases.REGRESSOR])
@pytest.mark.parametrize(
    ("module", "layer"),
    [
        (nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), "Sigmoid"),
        (nn.Sequential(nn.Linear(6, 2), nn.Softmax(dim=1)), "Softmax"),
        (Wrapped(lambda logits: logits.sigmoid().squeeze(1)), "Sigmoid"),
        (nn.Sequential(nn.Linear(6, 1), nn.LogSigmoid()), "Log_sigmoid"),
    ],
)
def test_a_module_that_gives_probabilities_is_refused(case, module, layer):
    with pytest.raises(ValueError, match=f"Remove the {layer.lower()}"):
        fit(case.make(module=module), X, Y, SITES)


def test_a_regressor_may_end_in_a_sigmoid_only_if_that_reaches_its_targets():
    model = cases.REGRESSOR.make(module=nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()))
    shares = 1 / (1 + np.exp(-X[:, 0]))
    fit(model, X, shares, SITES)
    with pytest.raises(ValueError, match="Remove the sigmoid"):
        fit(model, X, 100 * shares, SITES)


@every_family
def test_a_first_layer_may_work_in_place(case):
    in_place, ordinary = (
        fitted_output(case.make(module=lambda f=flag: linear(nn.LeakyReLU(0.5, f))), X, Y, SITES)
        for flag in (True, False)
    )
    assert_array_equal(in_place, ordinary)


def locked():
    module = linear()
    module.lock = threading.Lock()
    return module


@every_family
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_modules_that_deepcopy_refuses(case):
    expected = fitted_output(case.make(module=linear), X, Y, SITES)
    assert_allclose(fitted_output(case.make(module=locked), X, Y, SITES), expected, atol=1e-6)
    normed = case.make(module=lambda: nn.utils.weight_norm(nn.Linear(6, 1)))
    assert np.isfinite(fitted_output(normed, X, Y, SITES)).all()
    with pytest.raises(ValueError, match="builds a new one"):
        fit(case.make(module=locked()), X, Y, SITES)


@every_family
def test_low_precision_modules_tensors_and_autocast(case):
    rounded = linear().bfloat16()
    found = fitted_output(case.make(module=rounded), torch.tensor(X).bfloat16(), Y, SITES)
    expected = fitted_output(case.make(module=rounded.float()), X, Y, SITES)
    assert_array_equal(found, expected)
    with torch.autocast("cpu", torch.bfloat16):
        model = fit(case.make(module=rounded), X, Y, SITES)
    assert_array_equal(output(model, X), expected)


@every_family
def test_mixed_precision_runs_the_module_in_bfloat16(case):
    seen = set()

    def module():
        return Wrapped(lambda logits: seen.add(logits.dtype) or logits)

    exact = fitted_output(case.make(module=module), X, Y, SITES)
    assert seen == {torch.float32}
    mixed = fitted_output(case.make(module=module, mixed_precision=True), X, Y, SITES)
    assert torch.bfloat16 in seen
    assert_allclose(mixed, exact, atol=0.1)
