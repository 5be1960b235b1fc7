"""Any X that a model takes, as standardised numbers for a correction of its logits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import StandardScaler
from sklearn.utils import gen_batches

from skunderspec._columns import check_number_columns, frame_columns
from skunderspec._rows import is_dataset, is_mapping
from skunderspec._saving import stored
from skunderspec._tensors import from_tensor
from skunderspec._warn import warn
from skunderspec.exceptions import DataScaleWarning

MAX_CELLS = 50_000_000
_CELLS_PER_BATCH = 2_000_000
_MOST_DEVIATIONS = 5
_FENCE = 5  # interquartile ranges
_ROWS_TO_JUDGE_SCALE = 10


@stored("adaptation features")
class FeatureEncoder:
    """Numbers are standardised, with gaps at the mean. Text becomes its values and words.

    Every column of X gets the same share of the variance, however many words it holds. Dates and
    other objects are left out, as is whatever is the same in all labelled rows.
    """

    def __init__(self, X: Any, weights: np.ndarray, X_unlabeled: Any = None) -> None:
        table = _as_table(X)
        self.n_columns = table.shape[1]
        self.numbers, self.vocabularies = _read_kinds(table, weights)
        matrix = self._encode(table)
        self.kept = _varying_columns(matrix)
        if len(weights) * len(self.kept) > MAX_CELLS:
            raise ValueError(
                f"X has {len(weights):,} labelled rows of {len(self.kept):,} features that vary, "
                f"and the limit is {MAX_CELLS:,} cells. Pass features=TruncatedSVD(256) or "
                "features=None, or train a model on these rows."
            )
        self.centres = self.scales = self.shares = np.empty(0)
        if len(self.kept):
            self._standardise(_dense(matrix[:, self.kept]), weights, X_unlabeled)

    def batches(self, X: Any, n_rows: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The features of some rows at a time, since centring makes a sparse X dense."""
        matrix = self._kept(X) if len(self.kept) else np.empty((n_rows, 0))
        for rows in gen_batches(n_rows, max(_CELLS_PER_BATCH // (len(self.kept) + 100), 1)):
            standard = np.nan_to_num((_dense(matrix[rows]) - self.centres) / self.scales)
            yield rows, standard.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS) * self.shares

    def _standardise(self, labelled: np.ndarray, weights: np.ndarray, X_unlabeled: Any) -> None:
        low, high = _fences(labelled)
        scaler = StandardScaler().fit(labelled.clip(low, high), sample_weight=weights)
        if X_unlabeled is not None:
            unlabeled, outside = self._kept(X_unlabeled, "X_unlabeled"), np.zeros(len(low))
            for rows in gen_batches(unlabeled.shape[0], max(_CELLS_PER_BATCH // len(low), 1)):
                batch = _dense(unlabeled[rows])
                scaler.partial_fit(batch.clip(low, high))
                outside += ((batch < low) | (batch > high)).sum(axis=0)
            if (
                len(labelled) >= _ROWS_TO_JUDGE_SCALE
                and np.median(outside) > unlabeled.shape[0] / 2
            ):
                warn(
                    "The columns of X_unlabeled lie far from those of X. Both must come from the "
                    "new environment, preprocessed in the same way.",
                    DataScaleWarning,
                )
        self.centres, self.scales = scaler.mean_, scaler.scale_
        widths = [1] * len(self.numbers) + [len(words) for _, words in self.vocabularies]
        origins = np.repeat(np.arange(len(widths)), widths)[self.kept]
        siblings = np.bincount(origins)
        self.shares = 1 / np.sqrt(siblings[origins] * np.count_nonzero(siblings))

    def _kept(self, X: Any, name: str = "X") -> Any:
        table = _as_table(X)
        if table.shape[1] != self.n_columns:
            raise ValueError(
                f"{name} has {table.shape[1]} features, but AdaptedClassifier is expecting "
                f"{self.n_columns} features as input. Pass the columns of the labelled rows."
            )
        return self._encode(table, name)[:, self.kept]

    def _encode(self, table: Any, name: str = "X") -> Any:
        if not isinstance(table, pd.DataFrame):
            if len(self.numbers) == self.n_columns:
                return table
            table = pd.DataFrame(_dense(table))
        numbers = check_number_columns(table.iloc[:, self.numbers], name)
        matrix = numbers.where(numbers.notna(), np.nan).to_numpy(float, na_value=np.nan)
        words = [
            CountVectorizer(analyzer=_words, vocabulary=vocabulary).transform(
                _texts(table.iloc[:, column])
            )
            for column, vocabulary in self.vocabularies
        ]
        return sparse.hstack([sparse.csr_array(matrix), *words], "csr") if words else matrix


def stack_rows(first: Any, second: Any) -> Any:
    if sparse.issparse(first):
        return sparse.vstack([first, second], "csr")
    if isinstance(first, pd.DataFrame | pd.Series):
        return pd.concat([first, second], ignore_index=True)
    if isinstance(first, list | tuple):
        return [*first, *second]
    if frame_columns(first):
        pairs = zip(frame_columns(first), frame_columns(second), strict=True)
        return pd.DataFrame({name: np.concatenate([a, b]) for (name, a), (_, b) in pairs})
    return np.concatenate([from_tensor(first), from_tensor(second)])


def _as_table(X: Any) -> Any:
    """A matrix of numbers, or a pandas frame. It has no columns if X is no kind of table."""
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, pd.DataFrame):
        return X
    if columns := frame_columns(X):
        return pd.DataFrame({name: np.asarray(column) for name, column in columns})
    if not (is_mapping(X) or is_dataset(X)):
        with suppress(ValueError):  # rows of different lengths
            # Through object, or NumPy would turn the numbers beside text into text.
            has_text = isinstance(X, list | tuple) and np.asarray(X[:1], object).ndim < 3
            array = np.asarray(from_tensor(X), dtype=object if has_text else None)
            if array.ndim:
                array = array.reshape(len(array), -1)
                return array if array.dtype.kind in "biuf" else pd.DataFrame(array)
    return np.empty((0, 0))


def _read_kinds(table: Any, weights: np.ndarray) -> tuple[np.ndarray, list[tuple[int, list[str]]]]:
    """The positions of the columns of numbers, and those of text with their repeated words."""
    if not isinstance(table, pd.DataFrame):
        return np.arange(table.shape[1]), []
    numbers, vocabularies = [], []
    for position, (_, column) in enumerate(table.items()):
        values = column.dropna().to_numpy()
        kind = pd.api.types.infer_dtype(values)
        if kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal"):
            numbers += [position] if len(values) else []
        elif any(isinstance(value, str) for value in values):
            counter = CountVectorizer(analyzer=_words)
            is_repeated = weights @ counter.fit_transform(_texts(column)) > 1
            if is_repeated.any():
                words = counter.get_feature_names_out()[is_repeated].tolist()
                vocabularies.append((position, words))
    return np.array(numbers, dtype=np.intp), vocabularies


def _fences(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds that keep one wild cell from scaling its column away.

    The quartiles are of the distinct values, so a column that is mostly 0 keeps the others.
    """
    ordered = np.sort(matrix, axis=0)
    ordered[1:][ordered[1:] == ordered[:-1]] = np.nan
    ordered.sort(axis=0)
    last = np.count_nonzero(~np.isnan(ordered), axis=0) - 1
    lower, upper = np.take_along_axis(ordered, np.array([last // 4, last - last // 4]), axis=0)
    return lower - _FENCE * (upper - lower), upper + _FENCE * (upper - lower)


def _texts(column: pd.Series) -> list[str]:
    return ["" if gap else str(value) for value, gap in zip(column, column.isna(), strict=True)]


def _words(text: str) -> set[str]:
    """A category is its whole value, and a text also the words in it."""
    return {text, *re.findall(r"\w+", text.casefold())} if " " in text else {text}


def _varying_columns(matrix: Any) -> np.ndarray:
    if not matrix.shape[1]:
        return np.empty(0, dtype=np.intp)
    if sparse.issparse(matrix):
        matrix = matrix.astype(float)
        matrix.data[np.isinf(matrix.data)] = np.nan
        low, high = (_dense(end(axis=0)).ravel() for end in (matrix.nanmin, matrix.nanmax))
    else:
        low, high = (end.reduce(_dense(matrix), axis=0) for end in (np.fmin, np.fmax))
    return np.flatnonzero(high > low)


def _dense(matrix: Any) -> np.ndarray:
    """Float64, with infinities as gaps."""
    array = np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float64)
    return np.where(np.isinf(array), np.nan, array)
