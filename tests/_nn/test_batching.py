import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from skunderspec._nn import batching
from skunderspec._nn.batching import Rows
from skunderspec._nn.runtime import make_generator
from skunderspec._nn.scaling import fit_scaling


def mixed_columns(seed, n_rows=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    X[:, :3] *= rng.random((n_rows, 3)) < 0.3
    X[:, 0], X[:, 4], X[:, 5] = np.abs(X[:, 0]), 0.1, 0
    return X, rng.integers(0, 3, n_rows).astype(float)


@given(st.integers(0, 1000))
def test_scaling_matches_its_formula_on_repeated_rows_dense_or_sparse(seed):
    X, weights = mixed_columns(seed)
    repeated = np.repeat(X, weights.astype(int), axis=0)
    active = (repeated > repeated.min(axis=0)).mean(axis=0)
    gain = np.sqrt(active) / np.where(active > 0, repeated.std(axis=0), 1)
    for container in (np.asarray, sparse.csr_array, sparse.csr_matrix):
        scaling = fit_scaling(container(X), weights)
        np.testing.assert_allclose(scaling.mean, repeated.mean(axis=0), atol=1e-12)
        np.testing.assert_allclose(scaling.gain, gain)


def test_scaled_values_do_not_depend_on_units_or_origin():
    X, weights = mixed_columns(0)
    moved = X * np.logspace(-6, 9, 6) + np.logspace(-5, 10, 6)
    np.testing.assert_allclose(
        fit_scaling(moved, weights).apply(moved), fit_scaling(X, weights).apply(X), atol=1e-9
    )


def rows_of(X, weights, **options):
    columns = {"row": np.arange(len(weights)), "site": np.arange(len(weights)) // 25}
    return Rows(X, np.flatnonzero(weights), columns, fit_scaling(X, weights), **options)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_streamed_batches_equal_resident_ones(container, monkeypatch):
    X, weights = mixed_columns(0)
    resident = next(rows_of(X, weights).shuffled(8, make_generator(0)))
    monkeypatch.setattr(batching, "RESIDENT_BYTES", 0)
    streamed = next(rows_of(container(X), weights).shuffled(8, make_generator(0)))
    torch.testing.assert_close(streamed, resident)
    assert weights[streamed["row"]].all()


def test_a_sparse_full_batch_has_the_dense_product_and_gradient():
    X, weights = mixed_columns(1)
    results = []
    for container in (np.asarray, sparse.csr_array):
        weight = torch.linspace(-1, 1, 12).reshape(6, 2).requires_grad_()
        product = rows_of(container(X), weights).whole()["x"] @ weight
        results.append((product, torch.autograd.grad(product.square().sum(), weight)))
    torch.testing.assert_close(*results)


def test_balanced_batches_take_up_to_the_same_number_from_each_site():
    rows = rows_of(mixed_columns(0)[0], np.ones(40))
    batch = next(rows.balanced("site", 20, make_generator(0)))
    assert batch["site"].tolist() == [0] * 20 + [1] * 15
    assert len(set(batch["row"].tolist())) == 35


def test_a_split_holds_out_rows_of_every_stratum():
    rows = rows_of(mixed_columns(0)[0], np.ones(40))
    fitted, held_out = rows.split(0.2, make_generator(0), stratify="site")
    assert sorted([*fitted.index, *held_out.index]) == list(range(40))
    assert np.bincount(held_out.whole()["site"]).tolist() == [5, 3]
    with pytest.raises(ValueError, match="validation_fraction"):
        rows.split(0.001, make_generator(0))


def test_a_split_keeps_each_unit_on_one_side():
    units = np.arange(200) % 40
    rows = Rows(np.zeros((200, 1)), np.arange(200), {"y": units % 2})
    kept, held_out = rows.split(0.25, torch.Generator(), "y", units)
    assert not set(units[kept.index]) & set(units[held_out.index])
    assert np.bincount(units[held_out.index] % 2).tolist() == [25, 25]
