"""Scores as users hold them: which class each column is for, and whether they are probabilities."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from numbers import Real
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm, rankdata
from sklearn.utils import check_array

from skunderspec._tensors import from_tensor
from skunderspec._validation import quote

_RANGE_SLACK = 1e-3  # rounding, or a small constant added to avoid log(0)
_ROWS_TO_RANK = 2500  # of a class, and of the others
_AFFIRMATIVE = ("yes", "true", "positive", "1")


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether the scores lie in [0, 1] but for rounding, which the caller then clips."""
    return bool(scores.min() >= -_RANGE_SLACK and scores.max() <= 1 + _RANGE_SLACK)


def read_scores(scores: Any, classes: np.ndarray | None = None, name: str = "scores") -> np.ndarray:
    """Float64 scores of one or two dimensions, which may hold NaN and must not be modified.

    Columns that are named for the ``classes`` are put in their order. Others keep their own.
    """
    array = check_array(
        from_tensor(scores),
        ensure_2d=False,
        dtype=np.float64,
        ensure_all_finite=False,
        input_name=name,
    )
    if classes is None:
        return array
    if len(classes) == 2 and class_of_single_column(scores, classes) == classes.tolist()[0]:
        raise ValueError(
            f"{name} is named for the class {quote(classes[:1])}, but a single column is read as "
            f"that of {quote(classes[1:])}. Pass a column for each class."
        )
    columns = _find_columns(scores, classes, name)
    return array if columns is None or len(columns) < array.shape[1] else array[:, columns]


def named_classes(scores: Any, labels: np.ndarray, name: str = "scores") -> np.ndarray | None:
    """The sorted classes that the columns are named for, also those that ``labels`` lacks.

    None if there is one column, or the names say nothing about the labels.
    """
    names = column_names(scores)
    if len(names) < 2:
        return None
    found = np.sort(pd.unique(labels).astype(labels.dtype))
    columns = _find_columns(scores, found, name)
    if columns is None:
        return None
    absent = [label for column, label in enumerate(names) if column not in columns]
    if absent and not isinstance(found.tolist()[0], str):
        keys = [_key(label) for label in absent]
        if any(isinstance(key, str) for key in keys):
            return None
        absent = np.array(keys).astype(found.dtype).tolist()
    elif absent:
        # The column "p_high" beside the labels "low" and "medium" stands for "high".
        spellings = (each for each in _spellings(names) if _positions(found, each) == columns)
        absent = [label for column, label in enumerate(next(spellings)) if column not in columns]
    return np.sort(np.array([*found.tolist(), *absent], dtype=None if absent else found.dtype))


def class_of_single_column(scores: Any, classes: np.ndarray) -> str | None:
    """The class that a lone column is named for. A number is no name: pandas gives it unasked."""
    names = column_names(scores)
    is_text = len(names) == 1 and isinstance(names[0], str) and classes.dtype.kind in "OU"
    return names[0] if is_text and (classes == names[0]).any() else None


def refuse_reversed(
    scores: np.ndarray, codes: np.ndarray, classes: np.ndarray, remedy: str
) -> None:
    """Refuse scores that are clearly lower for their own class, as a risk of "disease" is when
    it is read as that of "healthy".

    Call it where nothing but the sorted order of ``classes`` tells which class a column is for.
    ``codes`` are positions in ``classes``, and a single column is the second's. Labels that are
    column numbers, booleans or -1 and 1 say which is which, so they always pass.
    """
    if classes.tolist() in (list(range(len(classes))), [-1, 1]):
        return
    if found := find_reversed(scores, codes, len(classes)):
        code, auc = found
        raise ValueError(
            f"Going by the sorted order of the classes ({quote(classes)}), the scores were "
            f"read as those of {quote(classes[code : code + 1])}, but they are clearly lower "
            f"for that class (AUC {auc:.2f}), so they seem to be another's. {remedy}"
        )


def refuse_unlikely(classes: np.ndarray, is_second: np.ndarray) -> None:
    """By sorted order, a threshold would flag "healthy" rather than "disease"."""
    other, assumed = classes.tolist()
    is_name = isinstance(assumed, str) and assumed.casefold() not in _AFFIRMATIVE
    if is_name and is_second.mean() > 0.6:
        raise ValueError(
            f"By their order, the class to flag would be {assumed!r}, which is the more common. "
            f"Say which it is, with pos_label={other!r} or pos_label={assumed!r}."
        )


def find_reversed(
    scores: np.ndarray, codes: np.ndarray, n_classes: int
) -> tuple[int, float] | None:
    """The first class whose scores are clearly lower in its own rows, and their AUC."""
    columns, rng = scores.reshape(len(scores), -1).T, np.random.default_rng(0)
    for code, column in zip(range(n_classes)[-len(columns) :], columns, strict=True):
        own, others = (
            rng.choice(part, min(len(part), _ROWS_TO_RANK), replace=False)
            for part in (column[codes == code], column[codes != code])
        )
        if not (len(own) and len(others)):
            continue
        auc = (rankdata(np.r_[own, others])[: len(own)].mean() - (len(own) + 1) / 2) / len(others)
        error = np.sqrt((1 / len(own) + 1 / len(others)) / 12)
        # A useless model is refused less than once in a thousand times.
        if 0.5 - auc > max(norm.isf(0.001 / len(columns)) * error, 0.05):
            return code, auc
    return None


def has_names(scores: Any) -> bool:
    return any(name is not None for name in column_names(scores))


def column_names(scores: Any) -> list[Any]:
    # pyarrow's `columns` holds the data.
    for attribute in ("column_names", "columns"):
        if hasattr(type(scores), attribute):
            return list(getattr(scores, attribute))
    return [scores.name] if hasattr(type(scores), "name") else []


def _find_columns(scores: Any, classes: np.ndarray, name: str) -> list[int] | None:
    """The column of each class, if the names tell."""
    names = column_names(scores)
    if len(names) < 2:
        return None
    spellings = list(_spellings(names))
    if any([*map(_key, spelling)] == [*range(len(names))] for spelling in spellings):
        return None  # mere numbering, such as pandas' 0, 1 or polars' column_0, column_1
    # With a class absent, "p1" and "p2" may as well count columns as name the labels 1 and 2.
    trimmable = len(classes) == len(names) or isinstance(classes.tolist()[0], str)
    for spelling in spellings if trimmable else spellings[:1]:
        if (columns := _positions(classes, spelling)) is not None:
            return columns
    if {*map(_key, names)} & {*map(_key, classes.tolist())}:
        raise ValueError(
            f"The columns of {name} are named {quote(names, 20)}, but the classes are "
            f"{quote(classes, 20)}. Name one column for each class, or pass an array with the "
            "columns in the order of the sorted classes."
        )
    return None


def _spellings(names: list[Any]) -> Iterator[list[Any]]:
    """The names as they are, then without more and more of what they all begin and end with."""
    yield names
    if all(isinstance(name, str) for name in names):
        start, end = map(commonprefix, (names, [name[::-1] for name in names]))
        for skipped, dropped in product(range(len(start) + 1), range(len(end) + 1)):
            yield [name[skipped : len(name) - dropped] for name in names]


def _positions(classes: np.ndarray, names: list[Any]) -> list[int] | None:
    for key in (str, _key):  # labels may differ in nothing but case
        position = {key(name): column for column, name in enumerate(names)}
        columns = [position.get(key(label), -1) for label in classes.tolist()]
        if len(position) == len(names) and len({*columns} - {-1}) == len(classes):
            return columns
    return None


def _key(label: Any) -> float | str:
    """What a label has in common with its spelling in the header of a file."""
    if isinstance(label, Real):
        return float(label)
    text = str(label).strip().casefold()
    with suppress(ValueError):
        return float({"false": "0", "true": "1"}.get(text, text))
    return text
