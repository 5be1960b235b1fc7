"""Counting and taking the rows of whatever container scikit-learn can split."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse


def count_rows(data: Any) -> int:
    if isinstance(data, Mapping):
        return count_rows(next(iter(data.values())))
    return data.shape[0] if hasattr(data, "shape") else len(data)


def take_rows(data: Any, rows: np.ndarray) -> Any:
    """The rows at these integer positions, in the same kind of container."""
    if isinstance(data, Mapping):
        return {key: take_rows(part, rows) for key, part in data.items()}
    if isinstance(data, list | tuple):
        return [data[row] for row in rows]
    if sparse.issparse(data):
        return data.tocsr()[rows]
    if hasattr(data, "iloc") or type(data).__module__.startswith("pyarrow"):
        return data.take(rows)
    return data[rows] if hasattr(data, "__getitem__") else np.asarray(data)[rows]
