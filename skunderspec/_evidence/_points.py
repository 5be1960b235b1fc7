"""Any rows as points in a few dimensions, between which distances mean something."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import gen_batches

from skunderspec._columns import frame_columns
from skunderspec._evidence._folds import sample_rows
from skunderspec._rows import count_rows, is_dataset, is_mapping
from skunderspec._tensors import from_tensor

_N_DIMENSIONS, _SAMPLE, _BATCH_CELLS = 32, 1000, 2**21


class Points(NamedTuple):
    values: np.ndarray  # (n_rows, at most 32)
    are_fine: bool  # whether the columns take so many values that rows do not meet by chance


def as_points(X: Any) -> Points:
    """Scale the columns and project them at random. Rows that cannot be read all coincide."""
    n_rows = count_rows(X)
    matrix = None if is_mapping(X) or is_dataset(X) else _as_matrix(from_tensor(X), n_rows)
    if matrix is None or not n_rows or not matrix.shape[1]:
        return Points(np.zeros((n_rows, 1), dtype=np.float32), False)
    n_columns, sample = matrix.shape[1], matrix[sample_rows(n_rows, _SAMPLE)]
    if sparse.issparse(matrix):
        # Counts and TF-IDF share a scale already, and centring would make them dense.
        centres, gains, are_fine = None, np.ones(n_columns), sample.nnz >= 3 * sample.shape[0]
    else:
        centres, gains, are_fine = _column_statistics(sample)
    if n_columns > _N_DIMENSIONS:
        directions = np.random.default_rng(0).standard_normal((n_columns, _N_DIMENSIONS), "f")
    else:
        directions = np.eye(n_columns, dtype=np.float32)
    directions *= gains[:, None]
    if centres is None:
        return Points(_finite(matrix @ directions), are_fine)
    centres = centres.astype(np.result_type(matrix.dtype, np.float32))
    values = np.empty((n_rows, directions.shape[1]), dtype=np.float32)
    for batch in gen_batches(n_rows, max(_BATCH_CELLS // n_columns, 1)):
        values[batch] = _finite(_finite(matrix[batch] - centres) @ directions)
    return Points(values, are_fine)


def _as_matrix(X: Any, n_rows: int) -> Any:
    if sparse.issparse(X):
        return sparse.csr_array(X)
    columns = frame_columns(X)
    if not columns:
        try:
            is_text = isinstance(X, list | tuple) and n_rows and isinstance(X[0], str)
            array = np.asarray(X, dtype=object if is_text else None).reshape(n_rows, -1)
        except ValueError:  # rows of several lengths
            return None
        if array.dtype.kind in "biuf":
            return array
        columns = list(enumerate(array.T))
    return np.column_stack([_as_numbers(np.asarray(column)) for _, column in columns])


def _as_numbers(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.astype(float)
    values = pd.Series(column)
    try:
        return pd.to_numeric(values).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        return pd.factorize(values.astype(str), sort=True)[0].astype(float)


def _column_statistics(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    sample = np.sort(np.where(np.isfinite(sample), sample.astype(float), np.nan), axis=0)
    is_known = ~np.isnan(sample)
    centres = np.nansum(sample, axis=0) / np.maximum(is_known.sum(axis=0), 1)
    deviations = np.where(is_known, np.abs(sample - centres), 0)
    # Unlike the standard deviation, this scale gives a rare flag no more say than a common one.
    gains = deviations.sum(axis=0) / np.maximum(np.square(deviations).sum(axis=0), 1e-300)
    n_values = 1 + (np.diff(sample, axis=0) > 0).sum(axis=0)
    # A row number differs between copies, and so would hide them.
    gains[(n_values == 1) | (n_values == len(sample)) & (sample == sample.round()).all(axis=0)] = 0
    # A site in far other units sets the scale, and the values of all the rest then coincide.
    middles = sample[is_known.sum(axis=0) // 2, np.arange(sample.shape[1])]
    offsets = gains * np.abs(sample - middles)
    is_squeezed = ((offsets > 0) & (offsets < 0.05)).sum(axis=0) > is_known.sum(axis=0) / 2
    is_fine = (n_values >= 20) & (gains > 0) & ~is_squeezed
    return centres, gains, bool(np.count_nonzero(is_fine) >= 3)


def _finite(values: np.ndarray) -> np.ndarray:
    """Gaps become 0, and wild values small enough to square."""
    values = np.clip(values, -1e15, 1e15).astype(np.float32, copy=False)
    values[np.isnan(values)] = 0
    return values
