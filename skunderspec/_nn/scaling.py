"""The column scaling that built-in networks apply to X, so that its units do not matter."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from skunderspec._nn.bounds import Bounds, fit_bounds
from skunderspec._nn.inputs import Matrix, cached_slices, read_rows
from skunderspec._saving import stored

# A column that varies less than this, relative to its mean, holds only rounding noise.
_CONSTANT_TOLERANCE = 1e-12
# The root mean square of a scaled column, beyond which a warm start scales it anew.
_OUTGROWN = 3
# A column whose values grow or shrink by this factor is taken to be in other units.
_OTHER_UNITS = 10


@stored("scaling")
@dataclass(frozen=True)
class Scaling:
    """``(bound(X) - mean) * gain``. A constant column has gain 0: nothing was learnt about it."""

    mean: np.ndarray  # (n_features,)
    gain: np.ndarray  # (n_features,)
    total_variance: float  # of the scaled columns
    bounds: Bounds | None = field(default=None, kw_only=True)

    def bound(self, X: Matrix) -> Matrix:
        """Sparse rows, or a few dense ones, within the bounds and still in the units of X."""
        if self.bounds is None:
            return X
        if sparse.issparse(X):
            return self.bounds.apply_sparse(X)
        return self.bounds.apply(read_rows(X, slice(None)))

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Scale a float64 block in place."""
        if self.bounds is not None:
            self.bounds.apply(block)
        block -= self.mean
        block *= self.gain
        return block

    def pull_back(self, gradients: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to the scaled inputs into the units of X."""
        return gradients * self.gain

    def absorb(self, coef: np.ndarray, intercept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewrite a layer (..., n_features, n_out), (..., n_out) to take unscaled inputs."""
        coef = coef * self.gain[:, None]
        return coef, intercept - self.mean @ coef


def fit_scaling(
    X: Matrix, weights: np.ndarray, y: np.ndarray | None = None, earlier: Scaling | None = None
) -> Scaling:
    """Standardise each column, but do not inflate those that mostly rest at their minimum.

    Dividing a rare word or a border pixel by its tiny standard deviation would make it dwarf
    every other input. Such a column is scaled so that its active values are near 1 instead.

    With ``y``, class codes or floats, cells are bounded first. A warm start passes the ``earlier``
    scaling. It is kept for every column that varied then, and still suits it.
    """
    rows, shares, bounds = np.flatnonzero(weights), weights / weights.sum(), None
    moments = _sparse_moments if sparse.issparse(X) else _dense_moments
    is_kept = np.zeros(X.shape[1], dtype=bool) if earlier is None else earlier.gain > 0
    if earlier is not None and y is not None:
        is_kept &= ~has_other_units(X, weights, earlier, _OUTGROWN)
    if earlier is not None and is_kept.all():
        return earlier
    with np.errstate(over="ignore"):
        mean, spread, active_share, extremes = moments(X, rows, shares, None)
    if y is not None:
        bounds, has_changed = fit_bounds(X, rows, y, extremes, spread)
        if has_changed:
            mean, spread, active_share, _ = moments(X, rows, shares, bounds)
    varies = spread > _CONSTANT_TOLERANCE * np.abs(mean)
    gain = np.divide(1, spread, out=np.zeros_like(mean), where=varies)
    if earlier is None:
        return Scaling(mean, gain, float(active_share[varies].sum()), bounds=bounds)
    is_kept |= ~varies
    return Scaling(
        np.where(is_kept, earlier.mean, mean),
        np.where(is_kept, earlier.gain, gain),
        earlier.total_variance + float(active_share[varies & (earlier.gain == 0)].sum()),
        bounds=earlier.bounds and bounds and earlier.bounds.where(is_kept, bounds),
    )


def has_other_units(
    X: Matrix, weights: np.ndarray, earlier: Scaling, growth: float = _OTHER_UNITS
) -> np.ndarray:
    """Whether each column has moved or grown far beyond an earlier scaling, or shrunk towards 0.

    A narrow spread alone is no sign, since the rows of one ward may all be of one age.
    """
    moments = _sparse_moments if sparse.issparse(X) else _dense_moments
    mean, spread, *_ = moments(X, np.flatnonzero(weights), weights / weights.sum(), earlier.bounds)
    has_grown = np.hypot(mean - earlier.mean, spread) * earlier.gain >= growth
    size, earlier_size = (
        earlier.gain * np.hypot(mean, spread),
        np.hypot(earlier.gain * earlier.mean, 1),
    )
    return has_grown | ((spread > 0) & (size > 0) & (_OTHER_UNITS * size < earlier_size))


# For each column: its mean, its spread, the share of the rows above its minimum, and its extremes.
_Moments = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _dense_moments(
    X: Matrix, rows: np.ndarray, shares: np.ndarray, bounds: Bounds | None
) -> _Moments:
    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in cached_slices(len(rows), X.shape[1]):
            block = read_rows(X, rows[part])
            yield shares[rows[part]], block if bounds is None else bounds.apply(block)

    mean, variance, active_share = np.zeros((3, X.shape[1]))
    minimum, maximum = np.full(X.shape[1], np.inf), np.full(X.shape[1], -np.inf)
    for weights, block in blocks():
        mean += weights @ block
        minimum, maximum = np.minimum(minimum, block.min(0)), np.maximum(maximum, block.max(0))
    for weights, block in blocks():
        active_share += weights @ (block > minimum)
        block -= mean
        variance += weights @ np.square(block, out=block)
    return mean, _spread(variance, active_share), active_share, np.array([minimum, maximum])


def _sparse_moments(
    X: Matrix, rows: np.ndarray, shares: np.ndarray, bounds: Bounds | None
) -> _Moments:
    cells = sparse.coo_array(bounds.apply_sparse(X[rows]) if bounds else X[rows], dtype=np.float64)
    cells.sum_duplicates()
    cell_shares = shares[rows][cells.row]

    def column_sums(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(cells.col, cell_shares * values, minlength=X.shape[1])

    has_zeros = np.bincount(cells.col, minlength=X.shape[1]) < len(rows)
    zero_share = np.where(has_zeros, np.maximum(1 - column_sums(1.0), 0), 0)
    minimum, maximum = (end(axis=0).toarray().ravel() for end in (cells.min, cells.max))
    mean = column_sums(cells.data)
    variance = column_sums((cells.data - mean[cells.col]) ** 2)
    variance += (np.sqrt(zero_share) * mean) ** 2
    active_share = column_sums(cells.data > minimum[cells.col]) + zero_share * (minimum < 0)
    return mean, _spread(variance, active_share), active_share, np.array([minimum, maximum])


def _spread(variance: np.ndarray, active_share: np.ndarray) -> np.ndarray:
    return np.sqrt(variance / np.where(active_share > 0, active_share, np.inf))
