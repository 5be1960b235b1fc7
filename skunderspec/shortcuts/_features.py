"""Whatever the user has, as a matrix of features in its own units and as scaled rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.scaling import fit_scaling
from skunderspec._rows import count_rows, take_rows
from skunderspec._saving import stored
from skunderspec._table import TableVectorizer
from skunderspec._tensors import from_tensor


class Block(NamedTuple):
    raw: Matrix  # in the user's units, for cues that follow a column
    scaled: Matrix  # float32, for linear models


@stored("cue features")
class Features:
    """The features in which cues are sought.

    ``encoder`` holds the fitted first steps of the user's Pipeline, for rows such as file names
    that mean nothing without them.
    """

    def __init__(self, vectorizer: TableVectorizer, encoder: Any = None) -> None:
        self.vectorizer, self.encoder = vectorizer, encoder

    def fit_read(self, X: Any, y: np.ndarray) -> Block:
        raw = self._raw(X, "X")
        self.scaling = fit_scaling(raw, np.ones(len(y)), y)
        return Block(raw, self._scale(raw))

    def read(self, X: Any, name: str = "X") -> Block:
        raw = self._raw(X, name)
        return Block(raw, self._scale(raw))

    def blocks(self, X: Any, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Block]]:
        """Some of these rows at a time, so that memory does not grow with their number."""
        width = 100 if self.vectorizer.is_sparse else len(self.vectorizer.columns)
        for batch in gen_batches(len(rows), max(CHUNK_CELLS // width, 1)) if len(rows) else ():
            yield rows[batch], self.read(select_rows(X, rows[batch]))

    def _raw(self, X: Any, name: str) -> Matrix:
        raw = self.vectorizer.transform(self.encoder.transform(X) if self.encoder else X, name)
        return raw.toarray() if sparse.issparse(raw) and not self.vectorizer.is_sparse else raw

    def _scale(self, raw: Matrix) -> Matrix:
        if sparse.issparse(raw):
            gains = sparse.diags_array(self.scaling.gain)
            return sparse.csr_array(self.scaling.bound(raw) @ gains, dtype=np.float32)
        scaled = np.empty(raw.shape, dtype=np.float32)
        for rows in gen_batches(len(raw), max(2**16 // raw.shape[1], 1)):  # fits the CPU's cache
            scaled[rows] = self.scaling.apply(raw[rows].astype(np.float64))
        return scaled


def as_rows(X: Any) -> Any:
    X = from_tensor(X)
    return X if hasattr(X, "__len__") else np.asarray(X)


def select_rows(X: Any, rows: np.ndarray) -> Any:
    """The rows at these sorted positions, with no copy if that is all of them."""
    return X if len(rows) == count_rows(X) else take_rows(X, rows)
