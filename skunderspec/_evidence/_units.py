"""Which rows count as one piece of evidence: those of a cluster, and near copies of a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils import gen_batches

from skunderspec._evidence._folds import sample_rows
from skunderspec._evidence._points import Points, as_points
from skunderspec._validation import encode_groups

_N_PROBES, _MAX_COPIES, _BLOCK, _N_TREES = 200, 500, 1024, 4
# As shares of the distance between two random rows: rounding, and the most that a copy can differ.
_RESOLUTION, _MAX_DISTANCE = 0.003, 0.4


def find_units(
    X: Any, clusters: Any = None, *, y: np.ndarray | None = None, sites: np.ndarray | None = None
) -> np.ndarray:
    """A code from 0 up for each row, shared by the rows of a cluster and by near copies.

    Parameters
    ----------
    X : any rows that a model takes
        It is read once, and 32 numbers of each row are held. Mappings and Datasets are not read.
    clusters : array-like of shape (n_samples,), default=None
        The user's own labels, such as patients. Two are joined if their first rows are copies.
    y : ndarray of shape (n_samples,), default=None
        Classes, or floats for a numeric target. They tell copies from rows that are equal only
        because the columns have few values, and from a tight class.
    sites : ndarray of shape (n_samples,), default=None
        Each row's site. Rows that are close only because they share one are no copies.
    """
    points = as_points(X)
    if clusters is None:
        return _near_copies(points, y, sites)
    codes = pd.factorize(encode_groups(clusters, len(points.values), "clusters").codes)[0]
    first = np.unique(codes, return_index=True)[1]
    if len(first) < len(codes):
        # One row stands for a cluster. Its other rows would set a radius at which strangers meet
        # too, and each such link would join two whole clusters.
        points = points._replace(values=points.values[first])
        y, sites = (None if each is None else np.asarray(each)[first] for each in (y, sites))
    return _near_copies(points, y, sites)[codes]


def _near_copies(points: Points, y: np.ndarray | None, sites: np.ndarray | None) -> np.ndarray:
    rows = np.arange(len(points.values))
    max_size = min(len(rows) // 5, _MAX_COPIES)
    radius, size = _reach_of_copies(points.values, max_size) if max_size > 1 else (0, 0)
    if not radius:
        return rows
    units = _link(points.values, radius)
    # In a crowded region the links form long chains, which a shorter radius breaks.
    for shorter in radius * 0.85 ** np.arange(1, 7):
        chained = np.flatnonzero(np.bincount(units)[units] > 2 * size)
        if len(chained):
            units[chained] = units.max() + 1 + _link(points.values[chained], shorter)
    # A large share of the rows, or most of a class or site, is a part of the population.
    sizes = np.bincount(units)[units]
    is_copy = (sizes > 1) & (sizes <= max_size)
    for labels in sites, None if y is None or np.asarray(y).dtype.kind == "f" else y:
        if labels is not None:
            codes = pd.factorize(np.asarray(labels))[0]
            is_copy &= np.bincount(units, 1 / np.bincount(codes)[codes])[units] < 0.75
    if not is_copy.any() or not (points.are_fine or _share_labels(units, is_copy, y)):
        return rows
    return pd.factorize(np.where(is_copy, units, -1 - rows))[0]


def _reach_of_copies(points: np.ndarray, max_size: int) -> tuple[float, float]:
    """The distance within which copies lie, and their usual number. 0 if hardly any row has one.

    If d(j) is the distance to a row's j-th neighbour, then j log(d(j + 1) / d(j)) has the same
    exponential distribution for every j, in independent rows of any dimension. Copies leave a gap
    after the last of them that this cannot explain.
    """
    probes = points[sample_rows(len(points), _N_PROBES)]
    typical = np.sqrt(2 * np.median(np.square(probes - np.median(probes, axis=0)).sum(axis=1)))
    if not typical:
        return 0, 0
    distances = _nearest(probes, points, max_size + 2)[:, 1:] + _RESOLUTION * typical
    ratios = np.log(distances[:, 1:] / distances[:, :-1])
    gaps = ratios * np.arange(1, max_size + 1)
    usual = np.median(gaps[:, :50], axis=1) / np.log(2)
    gaps[(distances[:, :-1] > _MAX_DISTANCE * typical) | (ratios < np.log(1.3))] = 0
    has_copies = gaps.max(axis=1) > np.maximum(10 * usual, 0.5)
    if has_copies.mean() < 0.1:
        return 0, 0
    last = gaps[has_copies].argmax(axis=1)
    return float(np.quantile(distances[has_copies, last], 0.75)), float(np.quantile(last, 0.75) + 2)


def _nearest(probes: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """The sorted distances from each probe to its nearest points, itself included."""
    nearest = np.empty((len(probes), 0), dtype=points.dtype)
    for batch in gen_batches(len(points), 32 * _BLOCK):
        found = np.hstack([nearest, squared_distances(probes, points[batch])])
        nearest = np.partition(found, count - 1, axis=1)[:, :count].copy()
    return np.sqrt(np.sort(nearest, axis=1).clip(0))


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In single precision, which scikit-learn's version gives up at several times the cost."""
    distances = a @ (-2 * b).T
    distances += np.square(a).sum(axis=1)[:, None]
    distances += np.square(b).sum(axis=1)
    return distances


def _link(points: np.ndarray, radius: float) -> np.ndarray:
    """Join rows within ``radius``. Comparing only inside blocks keeps the cost near linear."""
    rng, rows, partitions = np.random.default_rng(0), np.arange(len(points)), []
    for _ in range(_N_TREES if len(points) > _BLOCK else 1):
        codes = np.empty_like(rows)
        for block in _blocks(points, rows, rng):
            close = squared_distances(points[block], points[block]) <= radius**2
            ends = np.divmod(np.flatnonzero(close), len(block))
            codes[block] = block[_components(*ends, len(block))]
        partitions.append(codes)
    return merge_units(partitions)


def _blocks(points: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the rows along random directions, which seldom parts close ones."""
    if len(rows) <= _BLOCK:
        yield rows
        return
    order = np.argsort(points[rows] @ rng.standard_normal(points.shape[1], dtype=np.float32))
    for half in np.array_split(rows[order], 2):
        yield from _blocks(points, half, rng)


def merge_units(partitions: list[np.ndarray]) -> np.ndarray:
    """Rows that any of the partitions puts together get one code."""
    n_rows = len(partitions[0])
    firsts = [np.unique(codes, return_index=True, return_inverse=True) for codes in partitions]
    ends = np.concatenate([first[inverse] for _, first, inverse in firsts])
    return _components(np.tile(np.arange(n_rows), len(partitions)), ends, n_rows)


def _components(starts: np.ndarray, ends: np.ndarray, n_rows: int) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(ends)), (starts, ends)), shape=(n_rows, n_rows))
    return connected_components(graph, directed=False)[1].astype(np.intp)


def _share_labels(units: np.ndarray, is_copy: np.ndarray, y: np.ndarray | None) -> bool:
    """Whether the supposed copies differ in y a tenth as much as random rows do, or less."""
    if y is None:
        return False
    y, units = np.asarray(y)[is_copy], units[is_copy]
    _, first, inverse = np.unique(units, return_index=True, return_inverse=True)
    others = np.flatnonzero(first[inverse] != np.arange(len(y)))
    own, random = y[first[inverse]], np.random.default_rng(0).permutation(y)
    differ = (lambda a, b: np.square(a - b)) if y.dtype.kind == "f" else np.not_equal
    return bool(10 * differ(y, own)[others].mean() < differ(y, random).mean())
