"""Counting and taking the rows of any X that a model may accept, without loading torch."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse


def is_mapping(X: Any) -> bool:
    """Whether X is arrays by name, as a tokenizer gives. Some sparse matrices are dicts too."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def is_dataset(X: Any) -> bool:
    """Whether X is a torch Dataset. Whoever has one has imported torch."""
    return "torch" in sys.modules and isinstance(X, sys.modules["torch"].utils.data.Dataset)


def count_rows(X: Any) -> int:
    if is_mapping(X):
        lengths = {name: _length(values, f"X[{name!r}]") for name, values in X.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"The entries of X have the lengths {lengths}. Pass arrays with one row for each "
                "sample, all of one length."
            )
        return next(iter(lengths.values()))
    if is_dataset(X) and isinstance(X, sys.modules["torch"].utils.data.IterableDataset):
        raise ValueError(
            "X is an IterableDataset, whose rows cannot be matched with y. Pass a Dataset with "
            "__getitem__ and __len__."
        )
    return _length(X, "X")


def _length(values: Any, name: str) -> int:
    if shape := getattr(values, "shape", ()):
        return shape[0]
    try:
        return len(values)
    except TypeError:
        raise ValueError(
            f"{name} is a {type(values).__name__}, which has no length. Pass a row per sample."
        ) from None


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """The rows at these integer positions, in the same kind of container. A Dataset is not read."""
    if is_mapping(X):
        return {name: take_rows(values, rows) for name, values in X.items()}
    if is_dataset(X):
        return sys.modules["torch"].utils.data.Subset(X, np.asarray(rows).tolist())
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if sparse.issparse(X):
        return X.tocsr()[rows]
    if hasattr(X, "iloc") or type(X).__module__.startswith("pyarrow"):
        return X.take(rows)
    return X[rows] if hasattr(X, "__getitem__") else np.asarray(X)[rows]
