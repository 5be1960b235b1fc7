"""The maximum likelihood estimate of intrinsic dimension."""

from typing import Any

import numpy as np
from joblib import parallel_config
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array

from skunderspec._columns import check_number_columns
from skunderspec._evidence import sample_rows
from skunderspec._nn.inputs import Matrix, read_rows
from skunderspec._parameters import NONE, RANDOM_STATE, check_parameter, integer
from skunderspec._tensors import from_tensor

N_NEIGHBORS = 20
MAX_SAMPLES = 5_000
_MAX_CENTRES = 2_500  # the mean over this many neighbourhoods is good to about 0.5%
# Rows closer than this, relative to the spread of the data, are copies of one another.
_COPY_TOLERANCE = 1e-5
_N_FINGERPRINTS = 8
# A near copy is closer than a neighbour would be by one of these chances, and than this share of
# the neighbourhood's radius. The small chances find a few copies, and the large one loose copies.
_CHANCES, _MAX_REACH = (0.1, 0.01, 0.001), 0.25


def intrinsic_dimension(
    X: Any,
    *,
    n_neighbors: int = N_NEIGHBORS,
    max_samples: int | None = MAX_SAMPLES,
    random_state: int | np.random.RandomState | None = 0,
) -> float:
    """Estimate the number of directions in which the rows of X vary locally.

    This is Levina and Bickel's estimate from the distances to each row's nearest neighbours,
    with the inverses of up to 2,500 rows' estimates averaged. Copies of a row count once. So do
    near copies, such as repeated measurements, if a row has fewer than ``n_neighbors`` of them.
    Distances are Euclidean, so put the columns on comparable scales first.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The rows.
    n_neighbors : int, default=20
        The size of a neighbourhood. Small ones see noise, and large ones see curvature.
    max_samples : int or None, default=5_000
        Use a random sample of at most this many rows, which bounds the cost. None uses all.
    random_state : int, RandomState or None, default=0
        Seeds that sample.

    Returns
    -------
    dimension : float
        At most ``n_features``, and 0 if all rows are equal. It is too low for dimensions above
        about 10, where no sample fills a neighbourhood.

    Examples
    --------
    >>> from sklearn.datasets import make_swiss_roll
    >>> from skunderspec.manifold import intrinsic_dimension
    >>> X, _ = make_swiss_roll(1000, random_state=0)
    >>> print(f"{intrinsic_dimension(X):.1f}")
    1.9
    """
    check_parameter("n_neighbors", n_neighbors, integer(2))
    check_parameter("max_samples", max_samples, NONE | integer(3))
    check_parameter("random_state", random_state, RANDOM_STATE)
    # Only the sample is searched for NaN, so that a large file is never read whole.
    X = check_number_columns(from_tensor(X))
    X = check_array(X, accept_sparse="csr", ensure_min_samples=3, ensure_all_finite=False)
    rows = sample_rows(X.shape[0], max_samples or X.shape[0], random_state)
    sample = check_array(X[rows], accept_sparse="csr", input_name="X")
    return estimate_dimension(sample, n_neighbors)


def estimate_dimension(
    sample: Matrix, n_neighbors: int = N_NEIGHBORS, gain: np.ndarray | float = 1.0
) -> float:
    """The estimate from every row of ``sample * gain``."""
    points = _without_copies(_scaled(sample, gain))
    while True:
        span = min(points.shape[0] - 1, points.shape[1])
        if points.shape[0] < 3:
            return float(span)
        centres = np.random.default_rng(0).permutation(points.shape[0])[:_MAX_CENTRES]
        distances, _ = _neighbours(points, centres, n_neighbors)
        distances = distances[distances[:, 0] > 0]  # rounding can still make neighbours coincide
        reach = _reach_of_near_copies(distances)
        thinned = _without_near_copies(points, reach, n_neighbors) if reach else points
        if thinned.shape[0] == points.shape[0]:
            mean_inverse = np.log(distances[:, -1:] / distances[:, :-1]).mean()
            return float(1 / max(mean_inverse, 1 / span))
        points = thinned


def _neighbours(points: Matrix, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances from these rows to their nearest neighbours, and which those are."""
    search = NearestNeighbors(n_neighbors=min(count + 1, points.shape[0])).fit(points)
    # On a Dask worker a nested Parallel gives up its thread, and deadlocks a caller with a lock.
    with parallel_config(backend="sequential"):
        distances, found = search.kneighbors(points[rows])
    return distances[:, 1:], found[:, 1:]  # the nearest is the row itself


def _reach_of_near_copies(distances: np.ndarray) -> float:
    """The share of a neighbourhood's radius within which far too many rows lie, or else 0.

    In d dimensions a share s of the radius holds s**d of the neighbours. The outer half of each
    neighbourhood gives a d that near copies hardly affect.
    """
    n_rows, count = distances.shape
    shares = distances / distances[:, -1:]
    inverse = -np.log(shares[:, count // 2 - 1]).mean() / np.log(count / (count // 2))
    for chance in _CHANCES:
        reach = min((chance / count) ** inverse, _MAX_REACH)
        expected = chance * n_rows
        if np.count_nonzero(shares[:, 0] < reach) > 2 * expected + 4 * np.sqrt(expected + 1):
            return reach
    return 0.0


def _without_near_copies(points: Matrix, reach: float, n_neighbors: int) -> Matrix:
    rows = np.arange(points.shape[0])
    distances, found = _neighbours(points, rows, n_neighbors)
    repeats = (distances < reach * distances[:, -1:]) & (found < rows[:, None])
    return points[np.flatnonzero(~repeats.any(axis=1))]


def _scaled(sample: Matrix, gain: np.ndarray | float) -> Matrix:
    if sparse.issparse(sample):
        return sparse.csr_array(sample.astype(np.float64).multiply(gain))
    points = read_rows(sample, slice(None))
    points -= points.mean(axis=0)  # or a large offset would round the distances away
    points *= gain
    return points


def _without_copies(points: Matrix) -> Matrix:
    """Tell rows apart by a few fixed random projections, which suits sparse rows too."""
    prints = points @ np.random.default_rng(0).normal(size=(points.shape[1], _N_FINGERPRINTS))
    # The median ignores an outlier, beside which all other rows would look alike.
    offsets = np.abs(prints - prints[0]).max(axis=1)
    if not offsets.any():
        return points[:1]
    cells = np.round(prints / (_COPY_TOLERANCE * np.median(offsets[offsets > 0])))
    return points[np.sort(np.unique(cells, axis=0, return_index=True)[1])]
