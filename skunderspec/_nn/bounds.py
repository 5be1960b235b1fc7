"""Limits on how far one cell of X can move a network, in training and in prediction alike.

A few cells far from all others would scale their column away. They may be errors, or the very
thing to predict, so no row is dropped and the labels decide whether they are brought closer. A
long tail has no gap, and is left as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from skunderspec._evidence import sample_rows
from skunderspec._nn.inputs import Matrix, chunk_slices, read_rows
from skunderspec._saving import stored

# A new cell may lie this many times the width of the training range outside it.
_HEADROOM = 3
# Beyond a gap, cells are this many times further from the median than all before it. It matters
# where the column's spread is as many times its median deviation; a normal column has 1.5.
_GAP = 3
# Leaving far cells in place must raise the column's chi-squared statistic with y by this much.
_CLEAR_GAIN = 10
# With fewer far cells than this, one in a rare class could give that by chance.
_MIN_CELLS_FOR_CLASSES = 20
_ROWS_TO_SCREEN, _ROWS_TO_EXAMINE = 256, 20_000


@stored("bounds")
@dataclass(frozen=True)
class Bounds:
    """Replaces each code, such as 99999 for a missing value, and clips every other cell."""

    lower: np.ndarray  # (n_features,)
    upper: np.ndarray
    codes: list[tuple[int, float, float]]  # a column, a value in it, and what stands in for that

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Bound a float64 block in place."""
        for column, code, stand_in in self.codes:
            block[np.isclose(block[:, column], code, rtol=1e-6, atol=0), column] = stand_in
        return np.clip(block, self.lower, self.upper, out=block)

    def apply_sparse(self, X: Matrix) -> Matrix:
        """A bounded copy. Zeros change only in columns that had few of them in training."""
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        for column, code, stand_in in self.codes:
            X.data[(X.indices == column) & np.isclose(X.data, code, rtol=1e-6, atol=0)] = stand_in
        zero = self.apply(np.zeros((1, X.shape[1])))
        X.data = X.data.clip(self.lower[X.indices], self.upper[X.indices]) - zero[0, X.indices]
        return X + sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(zero)

    def where(self, is_kept: np.ndarray, other: Self) -> "Bounds":
        """These bounds in the columns that are kept, and the other's in the rest."""
        return Bounds(
            np.where(is_kept, self.lower, other.lower),
            np.where(is_kept, self.upper, other.upper),
            [c for c in self.codes if is_kept[c[0]]]
            + [c for c in other.codes if not is_kept[c[0]]],
        )


def fit_bounds(
    X: Matrix, rows: np.ndarray, y: np.ndarray, extremes: np.ndarray, spreads: np.ndarray
) -> tuple[Bounds, bool]:
    """The bounds for these rows, and whether they change a cell of them.

    ``extremes`` holds each column's minimum and maximum, and ``spreads`` what it would be divided
    by. Floats in ``y`` are a numeric target, and anything else is classes.
    """
    (lower, upper), codes, has_changed = _widened(*extremes), [], False
    suspects = _suspects(X, rows, extremes, spreads)
    rows = rows[sample_rows(len(rows), _ROWS_TO_EXAMINE)]
    for part in chunk_slices(len(suspects), len(rows)):
        block = read_rows(X, np.ix_(rows, suspects[part]))
        for column, values in zip(suspects[part].tolist(), block.T, strict=True):
            if found := _examine(values, y[rows], extremes[:, column], spreads[column]):
                lower[column], upper[column] = found.lower, found.upper
                codes += [(column, *pair) for pair in found.codes.items()]
                least, most = extremes[:, column]
                has_changed |= bool(found.codes) or least < found.lower or most > found.upper
    return Bounds(lower, upper, codes), has_changed


class _Clipping(NamedTuple):
    lower: float
    upper: float
    codes: dict[float, float]
    statistic: float  # chi-squared, for the clipped column's correlation with the targets


def _examine(
    values: np.ndarray, y: np.ndarray, extremes: np.ndarray, spread: float
) -> _Clipping | None:
    """The closest clipping that keeps the column about as telling as any other does."""
    (centre,), (distances,), (is_gap,) = _gaps(np.r_[values, extremes][:, None], np.array([spread]))
    if not is_gap.any():
        return None
    distinct, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    cells = sparse.csr_array((np.ones(len(values)), (positions, np.arange(len(values)))))
    totals, margin = cells @ _standardised(y), np.median(distances[np.isfinite(distances)])
    is_rest = (distinct == 0) & (counts > len(values) / 2)  # or sparse columns would fill up
    options = []
    for reach in (*distances[:-1][is_gap], np.inf):
        is_near = (np.abs(distinct - centre) <= reach) | is_rest
        options.append(_clip(distinct, counts, totals, is_near, margin))
        if y.dtype.kind != "f" and counts[~is_near].sum() < _MIN_CELLS_FOR_CLASSES:
            break
    best = max(option.statistic for option in options)
    return next(option for option in options if option.statistic >= best - _CLEAR_GAIN)


def _clip(
    values: np.ndarray, counts: np.ndarray, totals: np.ndarray, is_near: np.ndarray, margin: float
) -> _Clipping:
    """Bring sorted distinct values next to the near ones. ``totals`` sums each one's targets.

    A far value that many rows share is a code. It goes where the near values' line through the
    targets predicts its rows: to the middle if it tells nothing, and to an end if it tells much.
    """
    near, n_near = values[is_near], counts[is_near].sum()
    low, high = near[0] - margin, near[-1] + margin
    has_codes = totals.size > 0  # without labels, nothing says where one belongs
    measured = values[is_near | (counts < max(5, counts.sum() / 200)) | (not has_codes)]
    lower, upper = _widened(low, high)
    lower, upper = low if measured[0] < low else lower, high if measured[-1] > high else upper
    clipped, is_code = values.clip(lower, upper), (values < measured[0]) | (values > measured[-1])

    mean = counts[is_near] @ near / n_near
    if is_code.any() and (products := (near - mean) @ totals[is_near]).any():
        slopes = products / (counts[is_near] @ (near - mean) ** 2)
        excess = totals[is_code] / counts[is_code, None] - totals[is_near].sum(axis=0) / n_near
        clipped[is_code] = mean + excess @ slopes / (slopes @ slopes)
    clipped[is_code] = clipped[is_code].clip(low, high)
    codes = dict(zip(values[is_code].tolist(), clipped[is_code].tolist(), strict=True))

    clipped /= np.abs(clipped).max() or 1.0  # its square must not overflow
    clipped -= counts @ clipped / counts.sum()
    variance = max(counts @ clipped**2, np.finfo(float).tiny)
    return _Clipping(lower, upper, codes, np.square(clipped @ totals).sum() / variance)


def _suspects(X: Matrix, rows: np.ndarray, extremes: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """The columns that are worth examining, from a quick look at all."""
    if sparse.issparse(X):
        cells = sparse.coo_array(X[rows], dtype=np.float64)
        cells.eliminate_zeros()
        counts = np.bincount(cells.col, minlength=X.shape[1])
        logs = np.bincount(cells.col, np.log(np.abs(cells.data)), X.shape[1])
        typical = np.exp(logs / np.maximum(counts, 1))
        return np.flatnonzero((spreads > _GAP * typical) | (counts > len(rows) / 2))
    rows, has_gap = rows[sample_rows(len(rows), _ROWS_TO_SCREEN)], np.zeros(X.shape[1], dtype=bool)
    for part in chunk_slices(X.shape[1], 4 * len(rows)):
        block = np.vstack([read_rows(X, (rows, part)), extremes[:, part]])
        has_gap[part] = _gaps(block, spreads[part])[2].any(axis=1)
    return np.flatnonzero(has_gap)


def _gaps(block: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column: its median, the sorted distances from it, and those that a gap follows.

    A repeated value counts once, and its copies are given as infinitely far.
    """
    values = np.sort(np.ascontiguousarray(block.T))
    values[:, 1:][values[:, 1:] == values[:, :-1]] = np.inf
    middle = np.isfinite(values).sum(axis=1, keepdims=True) // 2
    centres = np.take_along_axis(np.sort(values), middle, axis=1)
    distances = np.sort(np.abs(values - centres))
    deviations = np.take_along_axis(distances, middle, axis=1)
    inner, outer = distances[:, :-1], distances[:, 1:]
    is_gap = (inner >= deviations) & (outer / _GAP > inner) & np.isfinite(outer)
    return centres[:, 0], distances, is_gap & (spreads[:, None] > _GAP * deviations)


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return low - _HEADROOM * (high - low), high + _HEADROOM * (high - low)


def _standardised(y: np.ndarray) -> np.ndarray:
    targets = y[:, None] if y.dtype.kind == "f" else y[:, None] == np.unique(y)[1:]
    centred = targets - targets.mean(axis=0)
    return centred / np.maximum(centred.std(axis=0), np.finfo(float).tiny)
