"""Limits on how far one cell of X can move a network, in training and in prediction alike.

A few cells far from all others would scale their column away. They may be errors, or the very
thing to predict, so no row is dropped and the labels decide whether they are brought closer. A
long tail has no gap, and is left as it is.
"""

from collections.abc import Iterator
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
# This share of the further cells must lie beyond it. In a lognormal tail of sigma 3, 0.7 do.
_FAR_SHARE = 0.75
# Anything but the closest clipping must raise the column's chi-squared with y by this much.
_CLEAR_GAIN = 10
# With fewer far cells than this, one in a rare class could give that by chance.
_MIN_CELLS_FOR_CLASSES = 20
# So few rows often have a small median deviation by chance.
_FEW_ROWS = 50
# The usual codes for a missing value, of either sign. 98 and 97 often go with 99.
_NINES = 10.0 ** np.arange(1, 10) - 1
_ROWS_TO_SCREEN, _ROWS_TO_EXAMINE = 256, 20_000


@stored("bounds")
@dataclass(frozen=True)
class Bounds:
    """Replaces errors and codes, such as 99999 for a missing value, and clips every other cell."""

    lower: np.ndarray  # (n_features,)
    upper: np.ndarray
    # A column, the two ends of a range in it, and the value that replaces the cells there.
    stand_ins: list[tuple[int, float, float, float]]

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Bound a float64 block in place."""
        for column, low, high, stand_in in self.stand_ins:
            block[(low < block[:, column]) & (block[:, column] < high), column] = stand_in
        return np.clip(block, self.lower, self.upper, out=block)

    def apply_sparse(self, X: Matrix) -> Matrix:
        """A bounded copy. Zeros change only in columns that had few of them in training."""
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        for column, low, high, stand_in in self.stand_ins:
            X.data[(X.indices == column) & (low < X.data) & (X.data < high)] = stand_in
        zero = self.apply(np.zeros((1, X.shape[1])))
        X.data = X.data.clip(self.lower[X.indices], self.upper[X.indices]) - zero[0, X.indices]
        return X + sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(zero)

    def where(self, is_kept: np.ndarray, other: Self) -> "Bounds":
        """These bounds in the columns that are kept, and the other's in the rest."""
        return Bounds(
            np.where(is_kept, self.lower, other.lower),
            np.where(is_kept, self.upper, other.upper),
            [c for c in self.stand_ins if is_kept[c[0]]]
            + [c for c in other.stand_ins if not is_kept[c[0]]],
        )


def fit_bounds(
    X: Matrix, rows: np.ndarray, y: np.ndarray, extremes: np.ndarray, spreads: np.ndarray
) -> tuple[Bounds, bool]:
    """The bounds for these rows, and whether they change a cell of them.

    ``extremes`` holds each column's minimum and maximum, and ``spreads`` what it would be divided
    by. Floats in ``y`` are a numeric target, and anything else is classes.
    """
    (lower, upper), stand_ins, has_changed = _widened(*extremes), [], False
    ends_in_nines = np.flatnonzero(np.isin(np.abs(extremes), _NINES).any(axis=0))
    suspects = np.union1d(_suspects(X, rows, extremes, spreads), ends_in_nines)
    rows = rows[sample_rows(len(rows), _ROWS_TO_EXAMINE)]
    for part in chunk_slices(len(suspects), len(rows)):
        block = read_rows(X, np.ix_(rows, suspects[part]))
        for column, values in zip(suspects[part].tolist(), block.T, strict=True):
            found = _examine(values, y[rows], extremes[:, column], spreads[column])
            if found := found or _examine_nines(values, y[rows]):
                lower[column], upper[column] = found.lower, found.upper
                stand_ins += [(column, *rule) for rule in found.stand_ins]
                least, most = extremes[:, column]
                has_changed |= bool(found.stand_ins) or least < found.lower or most > found.upper
    return Bounds(lower, upper, stand_ins), has_changed


class _Clipping(NamedTuple):
    lower: float
    upper: float
    stand_ins: list[tuple[float, float, float]]
    statistic: float  # chi-squared, for the clipped column's correlation with the targets


def _examine(
    values: np.ndarray, y: np.ndarray, extremes: np.ndarray, spread: float
) -> _Clipping | None:
    """The closest clipping that keeps the column about as telling as any other does."""
    (centre,), (distances,), (margin,) = _distances(np.r_[values, extremes][:, None])
    if spread <= _GAP * margin * (1 + _FEW_ROWS / len(values)):
        return None
    if not len(gaps := _gaps(distances[np.isfinite(distances)], margin)):
        return None
    distinct, counts, totals = _tally(values, y)
    is_rest = (distinct == 0) & (counts > len(values) / 2)  # or sparse columns would fill up
    options: list[_Clipping] = []
    for reach in (*gaps, np.inf):
        is_near = (np.abs(distinct - centre) <= reach) | is_rest
        options += _clippings(distinct, counts, totals, is_near, margin)
        if y.dtype.kind != "f" and counts[~is_near].sum() < _MIN_CELLS_FOR_CLASSES:
            break
    best = max(option.statistic for option in options)
    return next(option for option in options if option.statistic >= best - _CLEAR_GAIN)


def _examine_nines(values: np.ndarray, y: np.ndarray) -> _Clipping | None:
    """A code such as 9 on a scale of 1 to 5 is not far. It goes only if y clearly fits better."""
    is_code, step = _nines(values)
    if is_code.sum() < _MIN_CELLS_FOR_CLASSES or step < max(2, np.ptp(values[~is_code]) / 2):
        return None
    distinct, counts, totals = _tally(values, y)
    as_it_is = next(_clippings(distinct, counts, totals, np.ones(len(distinct), dtype=bool), 0))
    *_, replaced = _clippings(distinct, counts, totals, ~_nines(distinct)[0], step / 2)
    return replaced if replaced.statistic > as_it_is.statistic + _CLEAR_GAIN else None


def refuse_coded_targets(y: np.ndarray) -> None:
    """A target cannot be bounded, and a single 99999 would decide a regression."""
    is_code, step = _nines(y)
    if step and len(np.unique(others := y[~is_code])) > 10 and step > _GAP * np.ptp(others):
        raise ValueError(
            f"y is {y[is_code][0]:.0f} or the like in {is_code.sum():,} rows, and otherwise runs "
            f"from {others.min():.3g} to {others.max():.3g}. That looks like a code for a missing "
            "value. Drop those rows, or give them a sample_weight of 0."
        )


def _nines(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Which cells at the ends may be codes, and how far the nearest lies from the other values."""
    is_code = np.zeros(len(values), dtype=bool)
    for end in values.min(), values.max():
        if abs(end) in _NINES:
            is_code |= np.isin(values, end - np.sign(end) * np.arange(3))
    codes, others = values[is_code], values[~is_code]
    if not (len(codes) and len(others)):
        return np.zeros_like(is_code), 0.0
    return is_code, np.maximum(codes - others.max(), others.min() - codes).min()


def _tally(values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted distinct values, their counts, and the sums of their standardised targets."""
    distinct, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    cells = sparse.csr_array((np.ones(len(values)), (positions, np.arange(len(values)))))
    return distinct, counts, cells @ _standardised(y)


def _clippings(
    values: np.ndarray, counts: np.ndarray, totals: np.ndarray, is_near: np.ndarray, margin: float
) -> Iterator[_Clipping]:
    """Two ways to bring sorted distinct values to the near ones. ``totals`` sums their targets.

    The first clips them. The second moves those of each side to where the near values' line through
    the targets predicts their rows: to the middle if they tell nothing.
    """

    def statistic(column: np.ndarray) -> float:
        column = column / (np.abs(column).max() or 1.0)  # its square must not overflow
        column -= counts @ column / counts.sum()
        return np.square(column @ totals).sum() / max(counts @ column**2, np.finfo(float).tiny)

    near, n_near = values[is_near], counts[is_near].sum()
    low, high = near[0] - margin, near[-1] + margin
    lower, upper = map(float, _widened(low, high))
    ends = low if values[0] < low else lower, high if values[-1] > high else upper
    yield _Clipping(*ends, [], statistic(values.clip(*ends)))

    mean, moved, stand_ins = counts[is_near] @ near / n_near, values.copy(), []
    if not (products := (near - mean) @ totals[is_near]).any():
        return
    slopes = products / (counts[is_near] @ (near - mean) ** 2)
    for is_far, edge, end in (values < low, low, -np.inf), (values > high, high, np.inf):
        if is_far.any():
            excess = totals[is_far].sum(0) / counts[is_far].sum() - totals[is_near].sum(0) / n_near
            moved[is_far] = stand_in = np.clip(
                mean + excess @ slopes / (slopes @ slopes), low, high
            )
            halfway = (edge + np.clip(edge, *values[is_far][[0, -1]])) / 2
            stand_ins.append((float(min(halfway, end)), float(max(halfway, end)), float(stand_in)))
    yield _Clipping(lower, upper, stand_ins, statistic(moved))


def _suspects(X: Matrix, rows: np.ndarray, extremes: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """The columns that are worth examining, from a quick look at all."""
    if sparse.issparse(X):
        cells = sparse.coo_array(X[rows], dtype=np.float64)
        cells.eliminate_zeros()
        counts = np.bincount(cells.col, minlength=X.shape[1])
        logs = np.bincount(cells.col, np.log(np.abs(cells.data)), X.shape[1])
        typical = np.exp(logs / np.maximum(counts, 1))
        return np.flatnonzero((spreads > _GAP * typical) | (counts > len(rows) / 2))
    rows, deviations = rows[sample_rows(len(rows), _ROWS_TO_SCREEN)], np.zeros(X.shape[1])
    for part in chunk_slices(X.shape[1], 4 * len(rows)):
        deviations[part] = _distances(np.vstack([read_rows(X, (rows, part)), extremes[:, part]]))[2]
    return np.flatnonzero(spreads > _GAP * deviations)


def _distances(block: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column: its median, the sorted distances from it, and their median.

    A repeated value counts once, and its copies are given as infinitely far.
    """
    values = np.sort(np.ascontiguousarray(block.T))
    values[:, 1:][values[:, 1:] == values[:, :-1]] = np.inf
    middle = np.isfinite(values).sum(axis=1, keepdims=True) // 2
    centres = np.take_along_axis(np.sort(values), middle, axis=1)
    distances = np.sort(np.abs(values - centres))
    return centres[:, 0], distances, np.take_along_axis(distances, middle, axis=1)[:, 0]


def _gaps(distances: np.ndarray, deviation: float) -> np.ndarray:
    """The sorted distances that a gap follows. One that a few cells bridge counts too."""
    outer = distances[distances >= deviation]
    n_beyond = np.arange(len(outer))[::-1]
    n_far = len(outer) - np.searchsorted(outer / _GAP, outer, side="right")
    is_gap = (n_far == n_beyond) & (n_far > 0)
    far_share = n_far / (n_beyond + 1)
    is_gap[far_share.argmax()] |= far_share.max() > _FAR_SHARE
    return outer[is_gap]


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return low - _HEADROOM * (high - low), high + _HEADROOM * (high - low)


def _standardised(y: np.ndarray) -> np.ndarray:
    targets = y[:, None] if y.dtype.kind == "f" else y[:, None] == np.unique(y)[1:]
    centred = targets - targets.mean(axis=0)
    return centred / np.maximum(centred.std(axis=0), np.finfo(float).tiny)
