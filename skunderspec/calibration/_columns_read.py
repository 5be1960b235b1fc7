"""Which columns of X a model reads."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import gen_batches

from skunderspec._columns import frame_columns
from skunderspec._rows import take_rows
from skunderspec._table import TableVectorizer, as_table
from skunderspec.calibration._adapter import ModelAdapter
from skunderspec.calibration._libraries import on_host
from skunderspec.calibration._sources import model_scores

# Most models answer to the first trial. A tree may split on a column in few of its rows.
_TRIALS = (1, 8, 64)
_MOST_COLUMNS, _CELLS_PER_CALL = 10_000, 5_000_000


def find_columns_read(model: Any, X: Any, vectorizer: TableVectorizer) -> np.ndarray:
    """The positions of the columns that the model reads, among those with features.

    A learner reads all that it was trained on, also what it found no use for. In a Pipeline, those
    are the columns that reach its last step. Of any other model, only the scores can tell. Images,
    single columns and very wide matrices count as read throughout.
    """
    columns, inner = np.unique(vectorizer.columns), _unwrap(model)
    shape: Any = np.shape(X[:1]) if isinstance(X, list | tuple) else getattr(X, "shape", ())
    if len(shape) != 2 or shape[1] == 1 or not 0 < len(columns) <= _MOST_COLUMNS:
        return columns
    if _count_inputs(inner) == shape[1]:
        return columns
    if isinstance(inner, Pipeline) and _count_inputs(_unwrap(inner[-1])):
        return (
            _probe(inner[:-1].transform, on_host(X), shape[1], vectorizer)
            if len(inner) > 1
            else columns
        )
    return _probe(partial(model_scores, model), X, shape[1], vectorizer)


def _unwrap(model: Any) -> Any:
    if isinstance(model, FrozenEstimator | ModelAdapter):
        return _unwrap(model.model if isinstance(model, ModelAdapter) else model.estimator)
    return _unwrap(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _count_inputs(model: Any) -> int | None:
    """The number of features of a learner. None if it wraps others, which may pick among them."""
    parameters = model.get_params().values() if isinstance(model, BaseEstimator) else ()
    if any(hasattr(value, "fit") or isinstance(value, FunctionType) for value in parameters):
        return None
    for name in ("num_feature", "num_features"):  # the Boosters of LightGBM and XGBoost
        if callable(getattr(model, name, None)):
            return getattr(model, name)()
    return getattr(model, "n_features_in_", None)


def _probe(
    output: Callable[[Any], Any], X: Any, width: int, vectorizer: TableVectorizer
) -> np.ndarray:
    """A trial gives a row two values of one column, from other rows, and compares the outputs."""
    columns, features = np.unique(vectorizer.columns), vectorizer.transform(X)
    n_rows, rng, unread = features.shape[0], np.random.default_rng(0), columns
    extremes = np.array([np.ravel(features.argmin(axis=0)), np.ravel(features.argmax(axis=0))])
    row_cells = X.nnz // n_rows + 1 if sparse.issparse(X) else width
    for n_trials in _TRIALS:
        changed = np.repeat(unread, n_trials)
        rows = rng.integers(n_rows, size=len(changed))
        donors = extremes[:, _some_feature(vectorizer.columns, changed, rng)]
        if n_trials > 1:  # the extremes may happen to score alike
            donors[0, ::2] = rows[::2]
        differs = np.zeros(len(changed), dtype=bool)
        for at in gen_batches(len(changed), max(_CELLS_PER_CALL // row_cells, 1)):
            differs[at] = _differ(
                *(output(_mix(X, rows[at], changed[at], each[at])) for each in donors)
            )
        unread = np.setdiff1d(unread, changed[differs])
        if not len(unread):
            break
    return np.setdiff1d(columns, unread)


def _differ(first: Any, second: Any) -> np.ndarray:
    first, second = as_table(first), as_table(second)
    if isinstance(first, pd.DataFrame):
        hashes = [
            pd.util.hash_pandas_object(each, index=False).to_numpy() for each in (first, second)
        ]
        return hashes[0] != hashes[1]
    if sparse.issparse(first):
        return np.nan_to_num(abs(first - second).sum(axis=1)) > 0
    return ~np.isclose(first, second, rtol=1e-12, atol=0, equal_nan=True).all(axis=1)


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
