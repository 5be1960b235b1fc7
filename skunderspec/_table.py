"""Any table as numbers, with each feature traceable to the column that it came from."""

import re
from contextlib import suppress
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.utils import murmurhash3_32

from skunderspec._columns import check_number_columns, frame_columns
from skunderspec._rows import is_dataset, is_mapping
from skunderspec._saving import stored
from skunderspec._tensors import from_tensor
from skunderspec._validation import quote

_NUMBERS = ("floating", "integer", "mixed-integer-float", "boolean", "decimal")
_DATES = ("datetime64", "datetime", "date")
_DURATIONS = ("timedelta64", "timedelta")


@stored("table vectorizer")
class TableVectorizer:
    """Turn a frame, an array, a sparse matrix or a list of texts into finite numbers.

    - A number keeps its units, and a date or a duration is counted in days. Their gaps (NaN, None
      or infinity) get the column's mean.
    - Whether a value is missing is a 0/1 feature of its own.
    - Strings and categoricals give a 0/1 feature for each value, and for each word of a value with
      spaces. Those of too few ``units`` (patients; by default rows) give none, so names and
      identifiers are left out.
    - Features that are constant in ``X`` are left out. A mapping or a Dataset has none.

    Values and words are held as hashes, so no text of any row is stored.

    Attributes
    ----------
    column_names : list or None
        The names of the columns of ``X``, if it has any.
    columns : ndarray of shape (n_features,)
        The position in ``X`` of each feature's column.
    kinds : ndarray of shape (n_features,)
        "number", "date", "duration", "missing", "value" or "word". The last three are 0 or 1.
    """

    def __init__(self, X: Any, units: np.ndarray | None = None) -> None:
        table = as_table(X)
        self.column_names = _names(X, table)
        self.types = _column_types(table)
        numeric = np.flatnonzero(~np.isin(self.types, ["text", "other"]))
        varies, n_gaps, means = _summarise(self._numbers(table, numeric))
        n_rows = table.shape[0]
        has_gaps = (n_gaps > 1) & (n_gaps < n_rows)
        features = [
            *zip(numeric[varies], self.types[numeric[varies]], means[varies], strict=True),
            *((column, "missing", 0) for column in numeric[has_gaps]),
        ]
        for column in np.flatnonzero(self.types == "text"):
            tokens = _common_tokens(table.iloc[:, column], units)
            features += [(column, kind, hash_token(token)) for token, kind in tokens.items()]
        self.columns = np.array([column for column, _, _ in features], dtype=np.intp)
        self.kinds = np.array([kind for _, kind, _ in features], dtype="U8")
        # What a number's gaps are filled with, or the hash of a value or a word.
        self.keys = np.array([key for _, _, key in features], dtype=np.float64)
        is_wordy = np.count_nonzero(self.types[self.columns] == "text") > 10 * len(self.types)
        self.is_sparse = bool(sparse.issparse(table) or is_wordy)

    def select(self, kept: np.ndarray) -> Self:
        """A vectorizer of the features in a boolean mask."""
        other = copy(self)
        other.columns, other.kinds, other.keys = (
            part[kept] for part in (self.columns, self.kinds, self.keys)
        )
        return other

    def transform(self, X: Any, name: str = "X") -> Any:
        """The features, which callers must not modify.

        They are a CSR array if ``is_sparse``: when X was sparse, or is mostly words. Where both
        tables have names, columns are found by name, and those without a feature may be absent.
        """
        table = self._aligned(X, name)
        is_text = self.types[self.columns] == "text"
        is_gap = (self.kinds == "missing") & ~is_text
        is_number = ~is_text & ~is_gap
        blocks = [_fill(self._numbers(table, self.columns[is_number], name), self.keys[is_number])]
        if is_gap.any():
            blocks.append(_gaps(self._numbers(table, self.columns[is_gap], name)))
        for column in np.unique(self.columns[is_text]):
            codes, in_texts, tokens = _tokenise(table.iloc[:, column])
            hashes = pd.Index(self.keys[self.columns == column])
            features = hashes.get_indexer(list(map(hash_token, tokens)))
            known = np.flatnonzero(features >= 0)
            cells = np.ones(len(known)), (known, features[known])
            blocks.append(
                (in_texts @ sparse.csr_array(cells, (len(tokens), len(hashes)))).sign()[codes]
            )
        if self.is_sparse:
            return sparse.hstack(list(map(sparse.csr_array, blocks)), "csr")
        return dense(blocks[0]) if len(blocks) == 1 else np.hstack(list(map(dense, blocks)))

    def column_name(self, column: int) -> str:
        """What to call the column at this position of X."""
        if self.column_names is not None:
            return str(self.column_names[column])
        return "the text" if len(self.types) == 1 and self.types[0] == "text" else f"x{column}"

    def describe(self, X: Any) -> list[str]:
        """Each feature in words: "age", "lactate is missing", "ward is 'ICU'", "note has 'pain'".

        The values and words are looked up in ``X``, so pass the rows that this was made from.
        """
        forms = {"missing": "{} is missing", "value": "{} is {!r}", "word": "{} has {!r}"}
        return [
            forms.get(kind, "{}").format(self.column_name(column), token)
            for column, kind, token in zip(self.columns, self.kinds, self.tokens(X), strict=True)
        ]

    def tokens(self, X: Any) -> list[str]:
        """Each feature's value or word as found in ``X``, or "?" if it has none there."""
        table, tokens = self._aligned(X), {}
        for column in np.unique(self.columns[np.isin(self.kinds, ["value", "word"])]):
            found = set().union(*map(_tokens, _distinct_texts(table.iloc[:, column])[1]))
            tokens.update({hash_token(token): token for token in found})
        return [tokens.get(key, "?") for key in self.keys]

    def _aligned(self, X: Any, name: str = "X") -> Any:
        """The table with each needed column at the position that it had at first."""
        table = as_table(X)
        names, fitted = _names(X, table), self.column_names
        if names is not None and fitted is not None and names != fitted:
            if absent := [fitted[at] for at in np.unique(self.columns) if fitted[at] not in names]:
                raise ValueError(
                    f"{name} lacks the columns {quote(absent)}. The feature names should match "
                    "those that were passed to fit."
                )
            return table.reindex(columns=fitted)
        if table.shape[1] != len(self.types):
            raise ValueError(
                f"{name} has {table.shape[1]} features, but {len(self.types)} were passed to fit. "
                "Pass the same columns."
            )
        if isinstance(table, pd.DataFrame) or (self.types == "number").all():
            return table
        return pd.DataFrame(dense(table))

    def _numbers(self, table: Any, columns: np.ndarray, name: str = "X") -> Any:
        """These columns as floats, with their gaps."""
        if not isinstance(table, pd.DataFrame):
            matrix = table if len(columns) == table.shape[1] else table[:, columns]
            is_float = matrix.dtype in (np.float32, np.float64)
            return matrix if is_float else matrix.astype(np.result_type(matrix.dtype, np.float32))
        frame = table.iloc[:, columns]
        for at in np.flatnonzero(self.types[columns] != "number"):
            frame.isetitem(at, _days(frame.iloc[:, at], self.types[columns[at]]))
        frame = check_number_columns(frame, name)
        if any(map(pd.api.types.is_object_dtype, frame.dtypes)):
            frame = frame.where(frame.notna(), np.nan)
        return frame.to_numpy(np.float64, na_value=np.nan)


def as_table(X: Any) -> Any:
    """A matrix of numbers, or a pandas frame. It has no columns if X is no kind of table."""
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return pd.DataFrame(X)
    if columns := frame_columns(X):
        is_arrow = hasattr(X, "column_names")  # NumPy would lose which are categoricals
        return pd.DataFrame({k: v.to_pandas() if is_arrow else np.asarray(v) for k, v in columns})
    if not (is_mapping(X) or is_dataset(X)):
        with suppress(ValueError):  # rows of different lengths
            # Through object, or NumPy would turn the numbers beside text into text.
            has_text = isinstance(X, list | tuple) and np.asarray(X[:1], object).ndim < 3
            array = np.asarray(from_tensor(X), dtype=object if has_text else None)
            if array.ndim:
                array = array.reshape(len(array), -1)
                return array if array.dtype.kind in "biuf" else pd.DataFrame(array)
    return np.empty((0, 0))


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def hash_token(token: str) -> float:
    return float(murmurhash3_32(token.encode(errors="replace")))


def _names(X: Any, table: Any) -> list[Any] | None:
    if not frame_columns(X) and getattr(X, "name", None) is None:
        return None
    names = table.columns.tolist()
    return None if names == list(range(len(names))) else names  # pandas numbers them unasked


def _column_types(table: Any) -> np.ndarray:
    if not isinstance(table, pd.DataFrame):
        return np.full(table.shape[1], "number", dtype="U8")
    return np.array([_column_type(column) for _, column in table.items()], dtype="U8")


def _column_type(column: pd.Series) -> str:
    kind = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    if kind in _NUMBERS:
        return "number"
    if kind in _DATES + _DURATIONS:
        return "date" if kind in _DATES else "duration"
    is_text = kind in ("string", "categorical") or any(isinstance(each, str) for each in column)
    return "text" if is_text else "other"


def _days(column: pd.Series, kind: str) -> pd.Series:
    if kind == "date":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    return pd.to_timedelta(column) / pd.Timedelta(days=1)


def _gaps(matrix: Any) -> Any:
    if not sparse.issparse(matrix):
        return (~np.isfinite(matrix)).astype(matrix.dtype)
    gaps = sparse.csr_array(
        (_gaps(matrix.data), matrix.indices, matrix.indptr), matrix.shape, copy=True
    )
    gaps.eliminate_zeros()
    return gaps


def _fill(matrix: Any, fills: np.ndarray) -> Any:
    values = matrix.data if sparse.issparse(matrix) else matrix
    is_known = np.isfinite(values)
    if is_known.all():
        return matrix
    if not sparse.issparse(matrix):
        return np.where(is_known, values, fills)
    filled = np.where(is_known, values, fills[matrix.indices])
    return sparse.csr_array((filled, matrix.indices, matrix.indptr), matrix.shape)


def _summarise(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column: whether it varies, how many gaps it has, and the mean of the rest."""
    n_rows, n_columns = matrix.shape
    if not n_rows or not n_columns:
        return np.zeros(n_columns, dtype=bool), np.zeros(n_columns), np.zeros(n_columns)
    known = _fill(matrix, np.zeros(n_columns))
    n_gaps = np.zeros(n_columns) if known is matrix else _gaps(matrix).sum(axis=0, dtype=float)
    means = known.sum(axis=0, dtype=np.float64) / np.maximum(n_rows - n_gaps, 1)
    lows = dense(_fill(matrix, np.full(n_columns, np.inf)).min(axis=0)).ravel()
    highs = dense(_fill(matrix, np.full(n_columns, -np.inf)).max(axis=0)).ravel()
    return highs > lows, n_gaps, np.nan_to_num(means)


def _distinct_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the column's values, as text. A gap is the last, and empty."""
    codes, values = pd.factorize(column)
    # One gap turns a column of integers into floats, which must not change their names.
    texts = [
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in values.tolist()
    ]
    return codes % (len(texts) + 1), [*texts, ""]


def _tokens(text: str) -> set[str]:
    """A category is its whole value, and a text also the words in it."""
    return {text, *re.findall(r"\w+", text.casefold())} if " " in text else {text}


def _tokenise(column: pd.Series) -> tuple[np.ndarray, Any, np.ndarray]:
    """Each row's position among the distinct texts, the tokens in each of those, and all tokens."""
    codes, texts = _distinct_texts(column)
    counter = CountVectorizer(analyzer=_tokens)
    return codes, sparse.csr_array(counter.fit_transform(texts)), counter.get_feature_names_out()


def _common_tokens(column: pd.Series, units: np.ndarray | None) -> dict[str, str]:
    """The kind of each value or word that is shared widely enough to describe no one patient."""
    codes, in_texts, tokens = _tokenise(column)
    texts = _distinct_texts(column)[1]
    units = np.arange(len(codes)) if units is None else pd.factorize(units)[0]
    in_units = sparse.csr_array(
        (np.ones(len(codes)), (units, codes)), (units.max() + 1, len(texts))
    )
    n_units, n_texts = ((in_units @ in_texts) > 0).sum(axis=0), in_texts.sum(axis=0)
    # A patient's name recurs with their visits, so a lone value needs more rows than a word that
    # several different texts share.
    fewest = np.where(n_texts >= 3, 3, np.clip(in_units.shape[0] / 20, 3, 10))
    kept = (n_units >= fewest) & (np.bincount(codes, minlength=len(texts)) @ in_texts < len(codes))
    values = set(texts)
    is_value = np.array([token in values for token in tokens]) & (n_texts == 1)
    # The words of "Intensive care" add nothing to that value, unless another has them too.
    kept &= is_value | (n_texts > 1)
    kinds = np.where(tokens == "", "missing", np.where(is_value, "value", "word"))
    distinct = {
        hash_token(token): at for at, token in zip(np.flatnonzero(kept), tokens[kept], strict=True)
    }
    return {tokens[at]: kinds[at] for at in distinct.values()}
