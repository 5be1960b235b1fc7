"""Cells far outside the rest of their column, such as 99999 for a missing value.

One of them is enough to scale a column away. Scaling by the other cells would not do, since its
row would then outweigh all others in the loss. So the row is left out.
"""

import numpy as np
from scipy import sparse

from skunderspec._nn.inputs import Matrix, chunk_slices, read_rows
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import DataScaleWarning

# A wild cell is this many times further from the median than any tame one. A long tail has no
# such gap.
_GAP = 20.0
# The cells off the median that it takes to tell: at least this many, of which few may be wild.
_MIN_TAME_CELLS, _MAX_WILD_SHARE = 30, 0.05
_SAMPLE_ROWS = 1000


def without_wild_rows(X: Matrix, weights: np.ndarray, names: np.ndarray | None) -> np.ndarray:
    """The weights, with 0 and a warning for the rows of a table that hold a wild cell."""
    used = np.flatnonzero(weights)
    is_wild, columns = np.zeros(len(used), dtype=bool), []
    suspects = _sparse_suspects(X[used]) if sparse.issparse(X) else _dense_suspects(X, used)
    for part in chunk_slices(len(suspects), len(used) // 16):
        block = X[:, suspects[part]][used]
        for position, column in enumerate(suspects[part]):
            found = _wild(read_rows(block[:, [position]], slice(None))[:, 0])
            is_wild |= found
            columns += [column] * bool(found.any())
    if not columns:
        return weights
    can_leave_out = is_wild.mean() <= _MAX_WILD_SHARE
    warn(
        f"Column {quote(columns if names is None else names[columns])} of X has values over "
        f"{_GAP:.0f} times as far from its median as all its others, in {is_wild.sum():,} of the "
        f"rows, which {'are left out of training' if can_leave_out else 'will distort the fit'}. "
        "If they stand for missing values, impute them. If they are real, transform the column, "
        "for example by its logarithm.",
        DataScaleWarning,
    )
    weights = weights.copy()
    weights[used[is_wild & can_leave_out]] = 0
    return weights


def _wild(values: np.ndarray) -> np.ndarray:
    distances = np.abs(values - np.median(values))
    ordered = np.sort(distances[distances > 0])
    first = max(_MIN_TAME_CELLS, int((1 - _MAX_WILD_SHARE) * len(ordered)))
    gaps = np.flatnonzero(ordered[first:] / _GAP > ordered[first - 1 : -1])
    return distances >= (ordered[first + gaps[0]] if len(gaps) else np.inf)


def _dense_suspects(X: Matrix, used: np.ndarray) -> np.ndarray:
    """Columns that reach far beyond the geometric mean of their distances, which is robust."""
    step, n_columns = -(-len(used) // _SAMPLE_ROWS), X.shape[1]
    medians, typical = np.zeros((2, n_columns))
    for part in chunk_slices(n_columns, _SAMPLE_ROWS):
        sample = X[used[::step], part].astype(np.float64)
        medians[part] = np.median(sample, axis=0)
        distances = np.abs(sample - medians[part])
        logs = np.log(distances, out=np.zeros_like(distances), where=distances > 0)
        typical[part] = np.exp(logs.sum(axis=0) / np.maximum((distances > 0).sum(axis=0), 1))
    reach = np.maximum(X.max(axis=0) - medians, medians - X.min(axis=0))
    return np.flatnonzero(reach / _GAP > typical)


def _sparse_suspects(X: Matrix) -> np.ndarray:
    cells = sparse.coo_array(X, dtype=np.float64)
    columns, logs = cells.col[cells.data != 0], np.log(np.abs(cells.data[cells.data != 0]))
    counts = np.bincount(columns, minlength=X.shape[1])
    typical = np.bincount(columns, logs, X.shape[1]) / np.maximum(counts, 1)
    is_far = (logs - typical[columns] > np.log(_GAP)) & (counts[columns] > _MIN_TAME_CELLS)
    return np.unique(columns[is_far])
