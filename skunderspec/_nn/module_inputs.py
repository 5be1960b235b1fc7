"""What only a user's module can take: token ids, arrays by name, and Datasets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from skunderspec._rows import count_rows, is_dataset, is_mapping
from skunderspec._tensors import from_tensor

Input = Tensor | dict[str, Tensor]  # a dict holds the keyword arguments of forward


@dataclass(frozen=True)
class ModuleInputs:
    """Rows that are read a batch at a time, and whose integers stay integers."""

    source: Any  # an array, a dict of arrays or a Dataset
    cast: torch.dtype | None = None  # a type for everything instead
    allow_nan: bool = False

    @classmethod
    def of(
        cls, X: Any, cast: torch.dtype | None = None, name: str = "X", allow_nan: bool = False
    ) -> "ModuleInputs":
        if is_mapping(X):
            X = {key: _as_numbers(values, f"{name}[{key!r}]") for key, values in X.items()}
        elif not is_dataset(X):
            X = _as_numbers(X, name)
        if not count_rows(X):
            raise ValueError(f"{name} has no rows.")
        return cls(X, cast, allow_nan)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of values in the first."""
        first = self.read(np.zeros(1, dtype=int), torch.float32)
        return count_rows(self.source), sum(part.numel() for part in tensors_of(first))

    def __getitem__(self, rows: np.ndarray | slice) -> "ModuleInputs":
        positions = np.arange(self.shape[0])[rows]
        if is_dataset(self.source):
            return ModuleInputs(torch.utils.data.Subset(self.source, positions.tolist()), self.cast)
        return ModuleInputs(map_input(lambda values: values[positions], self.source), self.cast)

    def read(self, rows: np.ndarray, float_type: torch.dtype) -> Input:
        if is_dataset(self.source):
            batch = _collate(self.source, rows)
        else:
            batch = map_input(lambda values: torch.from_numpy(values[rows]), self.source)
        return map_input(lambda values: self._typed(values, float_type), batch)

    def toarray(self) -> np.ndarray:
        """For a few rows of a Dataset that was given beside an array."""
        batch = self.read(np.arange(self.shape[0]), torch.float64)
        if isinstance(batch, dict):
            raise ValueError("X was an array, but these rows are a mapping. Pass them like X.")
        return batch.numpy(force=True)

    def _typed(self, values: Tensor, float_type: torch.dtype) -> Tensor:
        if not values.is_floating_point():
            return values.to(self.cast or values.dtype)
        if not (self.allow_nan or values.isfinite().all()):
            raise ValueError("Input X contains NaN or infinity. Fill in or drop those rows.")
        typed = values.detach().to(self.cast or float_type)
        if not typed.is_floating_point() and (typed != values).any():
            raise ValueError(
                f"X holds fractions, but the module takes {self.cast}. Pass whole numbers, or "
                "set input_dtype to a floating type."
            )
        return typed


def regather(X: Any) -> Any:
    """A search cuts a Dataset into lists of its items. Those that are no array become one again."""
    if not (isinstance(X, list) and X):
        return X
    parts = X[0] if isinstance(X[0], tuple) and X[0] else ()
    is_item = is_mapping(parts[0] if parts else X[0])
    shapes = [tuple(getattr(part, "shape", ())) for part in parts]
    if shapes and shapes[0]:  # several parts of one shape are the rows of an array
        is_item = len(set(shapes)) > 1 or (len(parts) == 1 and isinstance(parts[0], Tensor))
    return torch.utils.data.Subset(X, range(len(X))) if is_item else X  # type: ignore[arg-type]


def map_input(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, Mapping):
        return {name: function(values) for name, values in x.items()}
    return function(x)


def tensors_of(x: Input) -> list[Tensor]:
    return list(x.values()) if isinstance(x, dict) else [x]


def _as_numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(from_tensor(values))
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length. Pad them, as a tokenizer does with padding=True."
        ) from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype} values. Pass numbers, or leave it out.")
    return array


def _collate(dataset: Any, rows: np.ndarray) -> Input:
    items = [dataset[row] for row in rows.tolist()]
    # A Dataset made for a DataLoader gives (input, label), but the labels come from y.
    items = [item[0] if isinstance(item, tuple | list) else item for item in items]
    try:
        items = [map_input(torch.as_tensor, item) for item in items]
        return default_collate(items)
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise ValueError(
            f"The Dataset's items cannot be stacked ({error}). Each must be an array or a mapping "
            "of arrays, all of one shape: convert, resize or pad them in the Dataset."
        ) from error
