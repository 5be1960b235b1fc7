import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

from skunderspec.manifold import intrinsic_dimension


def subspace(n_rows, dimension, n_features=50, seed=0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(n_features, dimension)))[0]
    return rng.normal(size=(n_rows, dimension)) @ basis.T


def test_matches_the_formula_of_levina_and_bickel():
    X, k = subspace(200, 4), 12
    distances = np.sort(cdist(X, X), axis=1)[:, 1 : k + 1]
    inverses = [sum(np.log(row[-1] / row[j]) for j in range(k - 1)) / (k - 1) for row in distances]
    assert_allclose(intrinsic_dimension(X, n_neighbors=k), 1 / np.mean(inverses))


@pytest.mark.parametrize("dimension", [1, 2, 5, 8])
def test_recovers_the_dimension_of_a_subspace(dimension):
    assert_allclose(intrinsic_dimension(subspace(1000, dimension)), dimension, rtol=0.1)


@pytest.mark.parametrize("jitter", [0, 1e-9])
def test_copies_count_once(jitter):
    X = subspace(1000, 5)
    copies = X[:200] + jitter * np.random.default_rng(1).normal(size=(200, 50))
    estimate = intrinsic_dimension(np.vstack([X, copies]))
    assert 4 < estimate < 6
    assert_allclose(estimate, intrinsic_dimension(X), rtol=0.01)


@pytest.mark.parametrize(
    ("dimension", "n_repeated", "n_copies", "noise"),
    [(3, 600, 1, 1e-3), (3, 600, 1, 1e-2), (3, 60, 1, 1e-4), (2, 600, 4, 1e-4), (6, 600, 9, 1e-2)],
)
def test_near_copies_count_once(dimension, n_repeated, n_copies, noise):
    X = subspace(600, dimension, 20)
    copies = np.tile(X[:n_repeated], (n_copies, 1))
    copies += noise * np.random.default_rng(1).normal(size=copies.shape)
    estimate = intrinsic_dimension(np.vstack([X, copies]))
    assert_allclose(estimate, intrinsic_dimension(X), rtol=0.08)


@pytest.mark.parametrize(
    "change",
    [
        lambda X: X * 1e-12,
        lambda X: X + 1e8,
        lambda X: X.astype(np.float32),
        lambda X: X.tolist(),
        lambda X: np.vstack([X, np.full(50, 1e5)]),
        sparse.csc_array,
    ],
    ids=["tiny", "offset", "float32", "list", "outlier", "sparse"],
)
def test_units_and_containers_do_not_matter(change):
    X = subspace(300, 3)
    assert_allclose(intrinsic_dimension(change(X)), intrinsic_dimension(X), rtol=0.01)


def test_degenerate_data():
    assert intrinsic_dimension(np.ones((30, 4))) == 0
    assert intrinsic_dimension([[0, 0], [1, 1], [1, 1]]) == 1
    assert_allclose(intrinsic_dimension(np.eye(10)), 9)  # all distances are equal


def test_the_sample_is_seeded_and_close_to_the_whole():
    X = subspace(2000, 4)
    first, again, other = (
        intrinsic_dimension(X, max_samples=500, random_state=s) for s in (0, 0, 1)
    )
    assert first == again != other
    assert_allclose(first, intrinsic_dimension(X, max_samples=None), rtol=0.1)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.eye(5), {"n_neighbors": 1}, "n_neighbors must be an integer of at least 2; got 1"),
        (np.eye(5), {"max_samples": 0.5}, "max_samples must be"),
        (np.eye(2), {}, "2 sample"),
        (np.diag([1, 2, np.nan]), {}, "NaN"),
    ],
)
def test_bad_input(X, options, message):
    with pytest.raises(ValueError, match=message):
        intrinsic_dimension(X, **options)
