"""The columns of any library's data frame, and errors that name those that are not numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd


def frame_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The name and values of each column of a pandas, polars or pyarrow table. Else empty."""
    if isinstance(frame, pd.DataFrame):
        return list(frame.items())
    if len(getattr(frame, "shape", ())) != 2 or not hasattr(frame, "columns"):
        return []
    return [(name, frame[name]) for name in getattr(frame, "column_names", frame.columns)]


def check_number_columns(X: Any, name: str = "X") -> Any:
    """Refuse a table with text or dates. Call it before ``check_array``, and pass on the result.

    That function leaves a categorical of strings as objects, even if they spell numbers.
    """
    if isinstance(X, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, set(X.dtypes))):
        return X
    if found := _first_non_numbers(X):
        raise ValueError(
            f"{name} has text or dates where numbers are needed: {_listed(found)}. Convert them to "
            "numbers, or encode them in an earlier step of a Pipeline."
        )
    if isinstance(X, pd.DataFrame) and any(dtype == "category" for dtype in X.dtypes):
        return X.astype(float)
    return X


@contextmanager
def naming_text_columns(X: Any, name: str = "X") -> Iterator[None]:
    """Around a call to the user's model, which may well take text: name it only if that fails."""
    try:
        yield
    except (TypeError, ValueError) as error:
        found = _first_non_numbers(X)
        if not found:
            raise
        quoted = {column: text for column, text in found.items() if repr(text) in str(error)}
        hint = (
            f"{name} has text or dates: {_listed(quoted or found)}. If the model needs numbers "
            "there, convert them, or encode them in an earlier step of a Pipeline."
        )
        if isinstance(error, TypeError):
            raise ValueError(f"{error}\n{hint}") from error
        error.add_note(hint)  # a subclass, such as NotFittedError, must stay what it is
        raise


def _first_non_numbers(X: Any) -> dict[Any, str]:
    """For each column with text or dates, the first such value."""
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OU":
        X = pd.DataFrame(X)
    found = {}
    for name, column in frame_columns(X):
        values = np.asarray(column)
        if values.dtype.kind in "OU":
            present = values[pd.notna(values)].tolist()
            odd = next(filter(_is_text_or_date, present), None)
        else:
            odd = values[0] if values.dtype.kind == "M" and len(values) else None
        if odd is not None:
            found[name] = str(odd)
    return found


def _is_text_or_date(value: Any) -> bool:
    if not isinstance(value, str):
        return hasattr(value, "year")
    try:
        float(value)
    except ValueError:
        return True
    return False


def _listed(found: dict[Any, str]) -> str:
    shown = [f"column {column!r} holds {value[:40]!r}" for column, value in found.items()]
    rest = f", and there are {len(shown) - 5} more such columns" if len(shown) > 5 else ""
    return ", ".join(shown[:5]) + rest
