"""The column scaling that built-in networks apply to X, so that its units do not matter."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from skunderspec._nn.inputs import Matrix, chunk_slices, read_rows
from skunderspec._saving import stored

# A column that varies less than this, relative to its mean, holds only rounding noise.
_CONSTANT_TOLERANCE = 1e-12


@stored("scaling")
@dataclass(frozen=True)
class Scaling:
    """``(X - mean) * gain``. A constant column has gain 0, since nothing was learnt about it."""

    mean: np.ndarray  # (n_features,)
    gain: np.ndarray  # (n_features,)
    total_variance: float  # of the scaled columns

    def apply(self, block: np.ndarray) -> np.ndarray:
        """Scale a float64 block in place."""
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


def fit_scaling(X: Matrix, weights: np.ndarray) -> Scaling:
    """Standardise each column, but do not inflate those that mostly rest at their minimum.

    Dividing a rare word or a border pixel by its tiny standard deviation would make it dwarf
    every other input. Such a column is scaled so that its active values are near 1 instead.
    """
    moments = _sparse_moments if sparse.issparse(X) else _dense_moments
    mean, variance, active_share = moments(X, weights / weights.sum())
    deviation = np.sqrt(variance)
    varies = deviation > _CONSTANT_TOLERANCE * np.abs(mean)
    gain = np.divide(np.sqrt(active_share), deviation, out=np.zeros_like(mean), where=varies)
    return Scaling(mean, gain, float(active_share[varies].sum()))


def _dense_moments(X: Matrix, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    kept = np.flatnonzero(shares)
    chunks = [kept[part] for part in chunk_slices(len(kept), X.shape[1])]
    mean, variance, active_share = np.zeros((3, X.shape[1]))
    minimum = np.full(X.shape[1], np.inf)
    for rows in chunks:
        block = read_rows(X, rows)
        mean += shares[rows] @ block
        minimum = np.minimum(minimum, block.min(axis=0))
    for rows in chunks:
        block = read_rows(X, rows)
        active_share += shares[rows] @ (block > minimum)
        block -= mean
        variance += shares[rows] @ np.square(block, out=block)
    return mean, variance, active_share


def _sparse_moments(X: Matrix, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    kept = np.flatnonzero(shares)
    cells = sparse.coo_array(X[kept], dtype=np.float64)
    cells.sum_duplicates()
    cell_shares = shares[kept][cells.row]

    def column_sums(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(cells.col, cell_shares * values, minlength=X.shape[1])

    has_zeros = np.bincount(cells.col, minlength=X.shape[1]) < len(kept)
    zero_share = np.where(has_zeros, np.maximum(1 - column_sums(1.0), 0), 0)
    minimum = cells.min(axis=0).toarray().ravel()
    mean = column_sums(cells.data)
    variance = column_sums((cells.data - mean[cells.col]) ** 2) + zero_share * mean**2
    active_share = column_sums(cells.data > minimum[cells.col]) + zero_share * (minimum < 0)
    return mean, variance, active_share
