"""Which columns of X a model reads, found by changing them one at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import gen_batches

from skunderspec._columns import frame_columns
from skunderspec._rows import take_rows
from skunderspec._table import TableVectorizer

# Most models answer to the first trial. A tree may split on a column in few of its rows.
_TRIALS = (1, 8, 64)
_MOST_COLUMNS, _CELLS_PER_CALL = 10_000, 5_000_000


def find_columns_read(
    score: Callable[[Any], np.ndarray], X: Any, vectorizer: TableVectorizer
) -> np.ndarray:
    """The positions of the columns, among those with features, on which ``score`` depends.

    A trial gives a row two values of one column, taken from other rows, and compares the scores.
    Images, single columns and very wide matrices count as read throughout.
    """
    columns, features = np.unique(vectorizer.columns), vectorizer.transform(X)
    shape = np.shape(X[:1]) if isinstance(X, list | tuple) else getattr(X, "shape", ())
    if len(shape) != 2 or shape[1] == 1 or not 0 < len(columns) <= _MOST_COLUMNS:
        return columns
    n_rows, rng, unread = features.shape[0], np.random.default_rng(0), columns
    extremes = np.array([np.ravel(features.argmin(axis=0)), np.ravel(features.argmax(axis=0))])
    row_cells = X.nnz // n_rows + 1 if sparse.issparse(X) else shape[1]
    for n_trials in _TRIALS:
        changed = np.repeat(unread, n_trials)
        rows = rng.integers(n_rows, size=len(changed))
        donors = extremes[:, _some_feature(vectorizer.columns, changed, rng)]
        if n_trials > 1:  # the extremes may happen to score alike
            donors[0, ::2] = rows[::2]
        differs = np.zeros(len(changed), dtype=bool)
        for at in gen_batches(len(changed), max(_CELLS_PER_CALL // row_cells, 1)):
            first, second = (score(_mix(X, rows[at], changed[at], each[at])) for each in donors)
            differs[at] = ~np.isclose(first, second, rtol=1e-12, atol=0).all(axis=1)
        unread = np.setdiff1d(unread, changed[differs])
        if not len(unread):
            break
    return np.setdiff1d(columns, unread)


def _some_feature(origins: np.ndarray, columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random one of the features of each of these columns."""
    order = np.argsort(origins, kind="stable")
    starts, ends = (np.searchsorted(origins[order], columns, side) for side in ("left", "right"))
    return order[rng.integers(starts, ends)]


def _mix(X: Any, rows: np.ndarray, columns: np.ndarray, donors: np.ndarray) -> Any:
    """These rows, each with its donor's value in its column, in the same kind of container."""
    if isinstance(X, list | tuple):
        return _mix(np.array(X, dtype=object), rows, columns, donors).tolist()
    mixed, positions = take_rows(X, rows), np.arange(len(rows))
    if sparse.issparse(X):
        own, given = (np.ravel(X.tocsr()[each, columns]) for each in (rows, donors))
        cells = [sparse.csr_array((v, (positions, columns)), mixed.shape) for v in (own, given)]
        return mixed - cells[0] + cells[1]
    if not (named := frame_columns(X)):
        mixed[positions, columns] = X[donors, columns]
        return mixed
    parts = [
        take_rows(values, np.where(columns == at, donors, rows))
        for at, (_, values) in enumerate(named)
    ]
    if isinstance(X, pd.DataFrame):
        joined = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
        return joined.set_axis(X.columns, axis=1).set_axis(mixed.index)
    return (
        type(X).from_arrays(parts, schema=X.schema)
        if hasattr(X, "column_names")
        else type(X)(parts)
    )
