"""Rows in which a text takes some words from other rows' texts, and keeps the rest of its own."""

import re
from typing import Any

import numpy as np
import pandas as pd

from skunderspec._rows import take_rows
from skunderspec._table import as_table


def with_words(rows: Any, position: int, X: Any, donors: np.ndarray, words: list[str]) -> Any:
    """A copy of ``rows`` whose texts at ``position`` have those ``words`` that the donors' have."""
    own, given = (as_table(each).iloc[:, position] for each in (rows, take_rows(X, donors)))
    texts = [_exchange(text, donor, set(words)) for text, donor in zip(own, given, strict=True)]
    if isinstance(rows, pd.DataFrame):
        changed = rows.copy(deep=False)
        changed.isetitem(position, np.array(texts, dtype=object))
        return changed
    if isinstance(rows, pd.Series):
        return pd.Series(texts, rows.index, name=rows.name)
    if hasattr(rows, "with_columns"):  # polars
        column = rows.to_series(position)
        return rows.with_columns(type(column)(column.name, _without_nan(texts)))
    if hasattr(rows, "set_column"):  # pyarrow
        return rows.set_column(position, rows.column_names[position], [_without_nan(texts)])
    if not isinstance(rows, np.ndarray):
        return texts
    changed = rows.astype(object).reshape(len(rows), -1)
    changed[:, position] = texts
    return changed.reshape(rows.shape)


def _exchange(text: Any, donor: Any, words: set[str]) -> Any:
    """A word that both have stays in its place, and a new one keeps the donor's spelling."""
    own, given = (_spellings(each, words) for each in (text, donor))
    if own.keys() == given.keys():
        return text
    dropped = own.keys() - given.keys()
    text = text if isinstance(text, str) else ""
    kept = re.sub(r"\w+", lambda word: "" if word[0].casefold() in dropped else word[0], text)
    return " ".join([kept, *(given[word] for word in given if word not in own)])


def _spellings(text: Any, words: set[str]) -> dict[str, str]:
    found = re.findall(r"\w+", text) if isinstance(text, str) else []
    return {word.casefold(): word for word in found if word.casefold() in words}


def _without_nan(texts: list[Any]) -> list[str | None]:
    return [text if isinstance(text, str) else None for text in texts]
