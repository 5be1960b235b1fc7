"""Numeric targets: how they are told from classes, and their measures at one site."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_consistent_length

from skunderspec._parameters import check_parameter, one_of
from skunderspec._score_columns import are_probabilities
from skunderspec._tensors import from_tensor
from skunderspec._validation import check_sample_weight
from skunderspec.metrics._measures import Ratio

_TASKS = one_of("auto", "classification", "regression")
_MAX_CLASSES = 100


class NumericPredictions(NamedTuple):
    targets: np.ndarray  # (n_samples,)
    values: np.ndarray  # (n_samples,)
    weights: np.ndarray  # (n_samples,)

    def take(self, rows: np.ndarray) -> NumericPredictions:
        return NumericPredictions(*(column[rows] for column in self))

    def scores(self) -> np.ndarray:
        return self.values


def is_regression(task: str, y_true: ArrayLike, y_pred: ArrayLike, *class_options: Any) -> bool:
    """``class_options`` are the arguments that only classes have, such as ``pos_label``."""
    check_parameter("task", task, _TASKS)
    names_classes = any(option is not None for option in class_options)
    if task == "regression" and names_classes:
        raise ValueError("A numeric target has no labels or pos_label. Leave them out.")
    if task == "auto":
        return not names_classes and is_numeric_target(y_true, y_pred)
    return task == "regression"


def is_numeric_target(y_true: ArrayLike, y_pred: ArrayLike) -> bool:
    """Whether the two can only be a numeric target and its predictions.

    Whole numbers beside probabilities, or beside predictions that are all whole, may be classes.
    """
    if isinstance(getattr(y_true, "dtype", None), pd.CategoricalDtype):
        return False
    targets, values = (_as_numbers(each) for each in (y_true, y_pred))
    if targets is None or values is None or np.isin(values, (0, 1)).all():
        return False
    if (targets % 1).any():
        return True
    n_values = len(pd.unique(targets))
    may_be_classes = are_probabilities(values) or not (values % 1).any()
    return n_values > (_MAX_CLASSES if may_be_classes else 2)


def _as_numbers(column: ArrayLike) -> np.ndarray | None:
    """The finite values of a single column of numbers."""
    values = np.asarray(from_tensor(column))
    if not values.size or values.shape not in ((values.size,), (values.size, 1)):
        return None
    if values.dtype == object:
        kind = pd.api.types.infer_dtype(values.ravel())
        if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
            values = values[pd.notna(values)].astype(float)
    return values[np.isfinite(values)] if values.dtype.kind in "iuf" else None


def check_numeric(
    y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None = None
) -> NumericPredictions:
    targets, values = check_column(y_true, "y_true"), check_column(y_pred, "y_prob")
    check_consistent_length(targets, values)
    return NumericPredictions(targets, values, check_sample_weight(sample_weight, len(targets)))


def check_column(column: ArrayLike, name: str) -> np.ndarray:
    values = check_array(
        from_tensor(column), ensure_2d=False, dtype=np.float64, ensure_all_finite=False
    )
    if values.size != len(values):
        raise ValueError(
            f"{name} has {values.shape[1]} columns, but a numeric target takes one. Pass one "
            "target at a time."
        )
    if n_missing := np.count_nonzero(~np.isfinite(values)):
        raise ValueError(f"{name} is NaN or infinite in {n_missing:,} rows. Drop those rows.")
    return values.ravel()


class NumericMeasures:
    """RMSE, MAE, bias, slope and R², under the rows' own weights and under others."""

    def __init__(self, predictions: NumericPredictions) -> None:
        targets, values, self._weights = predictions
        self._errors = errors = values - targets
        # Centred, so that the sums of squares keep their digits.
        self._y, self._x = y, x = [_centred(each, self._weights) for each in (targets, values)]
        self._terms = np.stack([errors**2, np.abs(errors), errors, x, y, x * x, x * y, y * y])
        self.estimates = {name: value.item() for name, value in self(self._weights[None]).items()}

    def __call__(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """From weights of shape (n_sets, n_samples) to each measure's (n_sets,)."""
        mse, mae, bias, x, y, xx, xy, yy = self._terms @ weights.T / weights.sum(axis=1)
        of_x, of_y = (
            np.where(square - mean**2 > 1e-12 * square, square - mean**2, np.nan)
            for mean, square in ((x, xx), (y, yy))
        )
        fit = {"slope": (xy - x * y) / of_x, "r2": 1 - mse / of_y}
        return {"rmse": np.sqrt(mse), "mae": mae, "bias": bias, **fit}

    def influences(self) -> dict[str, np.ndarray]:
        """Each row's part in the sampling error of each estimate."""
        errors, x, y, every = self._errors, self._x, self._y, np.ones(len(self._errors))
        ratios = {
            "rmse": Ratio(errors**2 / (2 * self.estimates["rmse"] or 1), every),
            "mae": Ratio(np.abs(errors), every),
            "bias": Ratio(errors, every),
            "slope": Ratio(x * y, x * x),
            "r2": Ratio(-(errors**2), y * y),
        }
        with np.errstate(divide="ignore", invalid="ignore"):
            return {name: ratio.influences(self._weights) for name, ratio in ratios.items()}


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    values = values - values[weights.argmax()]  # a constant becomes exactly 0
    return values - np.average(values, weights=weights)


def numeric_measure(
    name: str, y_true: ArrayLike, y_pred: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    return NumericMeasures(check_numeric(y_true, y_pred, sample_weight)).estimates[name]
