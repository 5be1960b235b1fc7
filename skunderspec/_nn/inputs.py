"""Checking X, and reading it in chunks without ever copying it whole."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skunderspec._columns import check_number_columns
from skunderspec._tensors import from_tensor

Matrix = Any  # a NumPy array, perhaps memory-mapped, a CSR matrix, or for a module ModuleInputs
CHUNK_CELLS = 2**21


def check_inputs(
    estimator: BaseEstimator, X: Any, *, reset: bool, any_shape: bool = False, min_rows: int = 1
) -> Matrix:
    """Return X as finite numbers in its own dtype, and record or check its shape and names."""
    X = validate_data(
        estimator,
        check_number_columns(from_tensor(X)),
        reset=reset,
        accept_sparse="csr",
        allow_nd=any_shape,
        ensure_min_samples=min_rows,
    )
    if reset:
        estimator._row_shape = X.shape[1:]
    elif X.shape[1:] != estimator._row_shape:
        raise ValueError(
            f"Each row of X has shape {X.shape[1:]}, but {type(estimator).__name__} was fitted "
            f"on rows of shape {estimator._row_shape}. Reshape X to match."
        )
    return X


def chunk_slices(n_rows: int, cells_per_row: int) -> Iterator[slice]:
    """Cut the rows so that each piece of work holds about ``CHUNK_CELLS`` numbers."""
    size = max(1, CHUNK_CELLS // max(1, cells_per_row))
    return (slice(start, start + size) for start in range(0, n_rows, size))


def cached_slices(n_rows: int, cells_per_row: int) -> Iterator[slice]:
    """Pieces that stay in the processor's cache, for work that passes over each several times."""
    return chunk_slices(n_rows, 32 * cells_per_row)


def row_size(X: Matrix) -> int:
    return math.prod(X.shape[1:])


def read_rows(X: Matrix, rows: Any) -> np.ndarray:
    """A dense float64 copy of a few rows."""
    block = X[rows]
    block = block.toarray() if hasattr(block, "toarray") else block
    return np.require(block, np.float64, ["C_CONTIGUOUS", "OWNDATA", "ENSUREARRAY"])
