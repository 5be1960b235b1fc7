"""Principal axes of weighted rows that may be sparse or memory-mapped.

scikit-learn's PCA takes no sample weights, and copies a wide X.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from skunderspec._nn.inputs import Matrix, chunk_slices, read_rows
from skunderspec._nn.scaling import Scaling

MAX_EXACT_FEATURES = 2_048  # beyond this, no features × features matrix is formed
_POWER_ITERATIONS = 7
_OVERSAMPLING = 20


@dataclass(frozen=True)
class Covariance:
    """The weighted covariance of the scaled ``X[rows]``, computed in chunks when asked for."""

    X: Matrix
    rows: np.ndarray
    shares: np.ndarray  # (len(rows),), with sum 1
    scaling: Scaling | None

    @cached_property
    def gain(self) -> np.ndarray:
        return self.scaling.gain if self.scaling else np.ones(self.X.shape[1])

    def read(self, rows: np.ndarray) -> Matrix:
        return self.scaling.bound(self.X[rows]) if self.scaling else self.X[rows]

    @cached_property
    def mean(self) -> np.ndarray:
        """In the units of X."""
        return np.sum([shares @ block for block, shares in self._chunks()], axis=0)

    def matrix(self) -> np.ndarray:
        total = np.zeros((len(self.gain), len(self.gain)))
        for block, shares in self._chunks():
            block = (read_rows(block, slice(None)) - self.mean) * np.sqrt(shares)[:, None]
            total += block.T @ block
        return self.gain[:, None] * total * self.gain

    def times(self, vectors: np.ndarray) -> np.ndarray:
        vectors = self.gain[:, None] * vectors
        centre, total = self.mean @ vectors, np.zeros_like(vectors)
        for block, shares in self._chunks():
            scores = shares[:, None] * (block @ vectors - centre)
            total += block.T @ scores - np.outer(self.mean, scores.sum(axis=0))
        return self.gain[:, None] * total

    def _chunks(self) -> Iterator[tuple[Matrix, np.ndarray]]:
        stays_sparse = sparse.issparse(self.X) and self.X.shape[1] > MAX_EXACT_FEATURES
        cells_per_row = self.X.nnz // self.X.shape[0] if stays_sparse else self.X.shape[1]
        for part in chunk_slices(len(self.rows), max(cells_per_row, _OVERSAMPLING)):
            yield self.read(self.rows[part]), self.shares[part]


def principal_axes(
    covariance: Covariance, n_axes: int, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances (n_axes,), and their orthonormal axes (n_axes, n_features)."""
    n_features = len(covariance.gain)
    if n_features <= MAX_EXACT_FEATURES:
        variances, axes = _leading_eigenpairs(covariance.matrix(), n_axes)
    else:
        basis = rng.normal(size=(n_features, min(n_axes + _OVERSAMPLING, n_features)))
        for _ in range(_POWER_ITERATIONS):
            basis = linalg.qr(covariance.times(basis), mode="economic")[0]
        variances, axes = _leading_eigenpairs(basis.T @ covariance.times(basis), n_axes)
        axes = axes @ basis.T
    largest = axes[np.arange(n_axes), np.abs(axes).argmax(axis=1)]
    return np.maximum(variances, 0), np.ascontiguousarray(axes * np.sign(largest)[:, None])


def _leading_eigenpairs(matrix: np.ndarray, n_pairs: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = linalg.eigh(matrix, subset_by_index=(len(matrix) - n_pairs, len(matrix) - 1))
    return values[::-1], vectors.T[::-1]
