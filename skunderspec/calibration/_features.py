"""The features of a table on one scale, for a correction of a model's logits."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from sklearn.utils import gen_batches

from skunderspec._saving import stored
from skunderspec._table import TableVectorizer, dense

MAX_CELLS = 50_000_000
CELLS_PER_BATCH = 2_000_000
_MOST_DEVIATIONS = 5
_FENCE = 5  # interquartile ranges
_ROWS_TO_JUDGE_SCALE = 10


@stored("standard features")
class StandardFeatures:
    """Each column gets the same share of a total variance of 1, however many words it holds."""

    def __init__(
        self, vectorizer: TableVectorizer, X: Any, weights: np.ndarray, X_unlabeled: Any = None
    ) -> None:
        self.vectorizer, columns = vectorizer, vectorizer.columns
        if len(weights) * len(columns) > MAX_CELLS:
            raise ValueError(
                f"X has {len(weights):,} labelled rows of {len(columns):,} features that vary, "
                f"and the limit is {MAX_CELLS:,} cells. Pass features=TruncatedSVD(256) or "
                "features=None, or train a model on these rows."
            )
        self.centres = self.scales = self.shares = np.empty(0)
        if not len(columns):
            return
        labelled = dense(vectorizer.transform(X)).astype(np.float64)
        low, high = _fences(labelled)
        # Measured from here, the zeros of sparse rows stay zeros.
        origin = np.clip(0, low, high)
        scaler = StandardScaler().fit(labelled.clip(low, high) - origin, sample_weight=weights)
        if X_unlabeled is not None:
            unlabeled = vectorizer.transform(X_unlabeled, "X_unlabeled")
            is_judged = len(labelled) >= _ROWS_TO_JUDGE_SCALE
            _add_unlabeled(scaler, unlabeled, low, high, is_judged)
        self.centres, self.scales = scaler.mean_ + origin, scaler.scale_
        # Whether a number is missing counts as a column of its own.
        is_gap = (vectorizer.kinds == "missing") & (vectorizer.types[columns] != "text")
        _, origins, siblings = np.unique(
            2 * columns + is_gap, return_inverse=True, return_counts=True
        )
        self.shares = 1 / np.sqrt(siblings[origins] * len(siblings))

    def read(self, X: Any, n_rows: int) -> Any:
        """The features in the user's units, for `standardise`."""
        return self.vectorizer.transform(X) if len(self.centres) else np.empty((n_rows, 0))

    def standardise(self, matrix: Any) -> tuple[Any, np.ndarray]:
        """A matrix and a row whose sum is the standard features. Sparse rows so stay sparse."""
        reach, gains = _MOST_DEVIATIONS * self.scales, self.shares / self.scales
        low, high = self.centres - reach, self.centres + reach
        clipped = _clip(matrix, low, high)
        offsets = (np.clip(0, low, high) - self.centres) * gains
        return (
            clipped @ sparse.diags_array(gains) if sparse.issparse(clipped) else clipped * gains
        ), offsets


def _clip(matrix: Any, low: np.ndarray, high: np.ndarray) -> Any:
    """The clipped values less a clipped zero."""
    origin = np.clip(0, low, high)
    if not sparse.issparse(matrix):
        return matrix.clip(low, high) - origin
    at = matrix.indices
    values = matrix.data.clip(low[at], high[at]) - origin[at]
    return sparse.csr_array((values, at, matrix.indptr), matrix.shape)


def _add_unlabeled(
    scaler: StandardScaler, matrix: Any, low: np.ndarray, high: np.ndarray, is_judged: bool
) -> None:
    n_rows, outside = matrix.shape[0], np.zeros(len(low))
    if sparse.issparse(matrix):
        scaler.set_params(with_mean=False).partial_fit(_clip(matrix, low, high))
        return
    for rows in gen_batches(n_rows, max(CELLS_PER_BATCH // len(low), 1)):
        scaler.partial_fit(_clip(matrix[rows], low, high))
        outside += ((matrix[rows] < low) | (matrix[rows] > high)).sum(axis=0)
    if is_judged and np.median(outside) > n_rows / 2:
        raise ValueError(
            "Most columns of X_unlabeled lie far from those of X. Both must come from the new "
            "environment, preprocessed in the same way."
        )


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
