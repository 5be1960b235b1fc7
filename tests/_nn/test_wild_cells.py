"""Codes such as 99999 are found, and long tails, rare words and pixels are left alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits

from skunderspec._nn.wild_cells import without_wild_rows
from skunderspec.exceptions import DataScaleWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
CONTAINERS = pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])


@CONTAINERS
@pytest.mark.parametrize(("value", "n_cells"), [(99999, 1), (-999, 40), (1e30, 2)])
def test_wild_cells_lose_their_rows_and_name_their_column(container, value, n_cells):
    X, weights = np.random.default_rng(0).normal(size=(2000, 3)), np.full(2000, 2.0)
    X[:n_cells, 1] = value
    with pytest.warns(DataScaleWarning, match=f"Column 'dose' .* in {n_cells} of the rows"):
        kept = without_wild_rows(container(X), weights, np.array(["age", "dose", "size"]))
    assert_array_equal(kept, np.where(np.arange(2000) < n_cells, 0, 2))
    assert weights.all()
    assert_array_equal(without_wild_rows(container(X), kept, None), kept)


def test_too_many_rows_are_kept_with_the_warning():
    X = np.random.default_rng(0).normal(size=(200, 50)) + 1e6 * np.eye(200, 50)
    with pytest.warns(DataScaleWarning, match="will distort the fit"):
        assert without_wild_rows(X, np.ones(200), None).all()


@CONTAINERS
@pytest.mark.parametrize(
    "X",
    [
        RNG.lognormal(0, 2, (3000, 20)),
        RNG.standard_t(3, (3000, 20)),
        RNG.poisson(0.01, (3000, 20)),
        RNG.random((3000, 5)) < 0.5,
        load_digits().data,
        load_breast_cancer().data,
    ],
    ids=["log-normal", "t(3)", "counts", "flags", "pixels", "measurements"],
)
def test_ordinary_tables_keep_every_row(container, X):
    assert without_wild_rows(container(X), np.ones(len(X)), None).all()
