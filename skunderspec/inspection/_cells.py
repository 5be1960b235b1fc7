"""The user's columns as integer codes, and rows in which one column takes other rows' values.

A changed cell is always copied from another row of X, so it has a value and a type that the
model already accepts.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from skunderspec._columns import frame_columns
from skunderspec._rows import take_rows

MISSING = -1
MAX_COLUMNS = 2000
_MAX_CATEGORIES = 100
_MOST_CODES = {"category": 50, "ordered": 6}


class Column(NamedTuple):
    """``levels[codes]`` gives back the cells of X, followed by those of the new site."""

    name: Any
    codes: np.ndarray
    levels: np.ndarray
    kind: str  # "ordered" (numbers, dates), "category", or "text" for notes, names and ids


def has_few_codes(column: Column) -> bool:
    """Whether its values may be codes that can be mixed up. A few numbers can be."""
    return 2 <= len(column.levels) <= _MOST_CODES.get(column.kind, 0)


def why_no_columns(X: Any) -> str | None:
    """The reason why X cannot be examined column by column, if there is one."""
    if sparse.issparse(X):
        return (
            "X is a sparse matrix. Pass the raw table or text, with the Pipeline that encodes it."
        )
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if isinstance(X, list | tuple) and all(isinstance(row, str | None) for row in X):
        return None
    if len(shape) not in (1, 2):
        return "X is neither a table nor a list of texts."
    if len(shape) == 2 and shape[1] > MAX_COLUMNS:
        return f"X has {shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}."
    return None


def column_names(X: Any) -> list[Any]:
    if named := frame_columns(X):
        return [name for name, _ in named]
    if _is_matrix(X):
        return list(range(X.shape[1]))
    return [getattr(X, "name", None) or (0 if _cells(X, 0).dtype.kind in "biuf" else "text")]


def read_column(X: Any, X_new: Any, position: int, name: Any) -> Column:
    """A column of X, followed by that of ``X_new``."""
    cells = _cells(X, position)
    is_category = isinstance(cells.dtype, pd.CategoricalDtype)
    if X_new is not None:
        new = _cells(X_new, position)
        if new.dtype != cells.dtype:
            cells, new = cells.astype(object), new.astype(object)
        cells = pd.concat([cells, new], ignore_index=True)
    if cells.dtype == object:
        cells = cells.where(cells.notna(), np.nan).infer_objects()
    if cells.dtype.kind in "iufmM" and not is_category:
        codes, levels = pd.factorize(cells, sort=True)
        return Column(name, codes, np.asarray(levels), "ordered")
    if cells.dtype == object and not cells.map(pd.api.types.is_hashable).all():
        cells = cells.map(repr)
    codes, levels = pd.factorize(cells)
    levels = np.asarray(levels, dtype=object)
    blank = [
        code for code, level in enumerate(levels) if isinstance(level, str) and not level.strip()
    ]
    codes[np.isin(codes, blank)] = MISSING
    return Column(name, codes, levels, "category" if len(levels) <= _MAX_CATEGORIES else "text")


def with_cells(rows: Any, position: int, X: Any, donors: np.ndarray) -> Any:
    """A copy of ``rows`` whose column at ``position`` comes from the donors' rows of X."""
    if isinstance(rows, pd.DataFrame):
        changed = rows.copy(deep=False)
        changed.isetitem(position, X.iloc[donors, position].set_axis(rows.index))
        return changed
    if hasattr(rows, "with_columns"):  # polars
        return rows.with_columns(X.to_series(position).gather(donors))
    if hasattr(rows, "set_column"):  # pyarrow
        return rows.set_column(position, X.field(position), X.column(position).take(donors))
    if sparse.issparse(rows):
        cells = take_rows(X, donors)[:, [position]]
        return sparse.hstack([rows[:, :position], cells, rows[:, position + 1 :]], "csr")
    if not _is_matrix(rows):
        return take_rows(X, donors)
    changed = rows.astype(np.result_type(rows, X))
    changed[:, position] = X[donors, position]
    return changed


def _is_matrix(X: Any) -> bool:
    return len(getattr(X, "shape", ())) == 2


def _cells(X: Any, position: int) -> pd.Series:
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, position]
    if isinstance(X, list | tuple):
        return pd.Series(X, dtype=object)
    if hasattr(X, "columns"):
        return pd.Series(np.asarray(X[column_names(X)[position]]))
    cells = np.asarray(X[:, position] if _is_matrix(X) else X)
    return pd.Series(cells.astype(np.float32) if cells.dtype == np.float16 else cells)
