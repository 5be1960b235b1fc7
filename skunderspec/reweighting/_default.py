"""The model that is used if the user gives none: a logistic regression on prepared inputs."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from skunderspec._columns import frame_columns
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.scaling import fit_scaling
from skunderspec._saving import stored
from skunderspec._table import TableVectorizer, as_table
from skunderspec.shortcuts._trials import PRIOR_VARIANCE

_LARGEST_MEAN_COUNT = 5


@stored("reweighting inputs")
class Inputs:
    """Turns a raw table into numbers, and bounds wild cells."""

    def __init__(self, X: Any, y: np.ndarray, *, is_raw: bool) -> None:
        self.vectorizer = TableVectorizer(X) if is_raw else None
        self.scaling = fit_scaling(self._numbers(X), np.ones(len(y)), y)

    def transform(self, X: Any) -> Matrix:
        return self.scaling.bound(self._numbers(X))

    def _numbers(self, X: Any) -> Matrix:
        return X if self.vectorizer is None else self.vectorizer.transform(X)


def is_raw_table(X: Any) -> bool:
    """Whether X is texts, or a frame with more than numbers in it."""
    if not frame_columns(X):
        is_column = isinstance(X, list | tuple | pd.Series) or getattr(X, "ndim", 0) == 1
        return is_column and not sparse.issparse(X) and isinstance(next(iter(X), None), str)
    table = as_table(X).infer_objects()
    are_numbers = all(map(pd.api.types.is_numeric_dtype, set(table.dtypes)))
    return not are_numbers or bool(table.isna().any(axis=None))


def prepare_default(X: Matrix, weights: np.ndarray | None) -> tuple[Pipeline, Matrix]:
    """The model with its scaler fitted, and the rows that its last step gets."""
    scaler = StandardScaler(with_mean=not sparse.issparse(X)).fit(X, sample_weight=weights)
    linear = LogisticRegression(C=PRIOR_VARIANCE / X.shape[1], max_iter=1000)
    return make_pipeline(scaler, linear), scaler.transform(X)


def as_counts(weights: np.ndarray) -> np.ndarray:
    """The weights on the scale that the default model's prior is meant for, whatever their own.

    The smallest counts as one row, so small whole weights are repeated rows. But the average row
    never counts for more than a few.
    """
    positive = weights[weights > 0]
    return weights / max(positive.min(), positive.mean() / _LARGEST_MEAN_COUNT)
