"""Warnings that a penalty has too little to work with, or has left nothing of the model."""

import numpy as np

from skunderspec._nn.batching import Rows
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import CollapseWarning, EnvironmentWarning
from skunderspec.invariance._batches import counted_rows

# With fewer rows, even an environment's event rate is uncertain by more than 10 points.
_MIN_ROWS = 100
# A model has collapsed if it removes less than this share of a constant's loss.
_MIN_GAIN = 0.01


def warn_of_weak_environments(rows: Rows, names: np.ndarray) -> None:
    if len(names) == 1:
        warn(
            f"groups holds only one environment, {quote(names)}, so the penalty cannot tell "
            "invariant features from spurious ones. Pass rows from at least two environments.",
            EnvironmentWarning,
        )
    small = np.bincount(rows.columns["environment"][rows.index], counted_rows(rows)) < _MIN_ROWS
    if small.any():
        warn(
            f"Environment {quote(names[small])} has fewer than {_MIN_ROWS} rows, which is too "
            "small for the penalty to measure much but noise. Merge small environments.",
            EnvironmentWarning,
        )


def warn_of_one_sided(rows: Rows, names: np.ndarray) -> None:
    codes, y = (rows.columns[name][rows.index] for name in ("environment", "y"))
    some_label = np.zeros(len(names), dtype=y.dtype)
    some_label[codes] = y
    one_sided = np.bincount(codes, y != some_label[codes]) == 0
    if one_sided.any():
        warn(
            f"Environment {quote(names[one_sided])} has only one class, so the penalty rewards "
            "recognising the environment instead of the class. Merge it with another, or drop it.",
            EnvironmentWarning,
        )


def warn_if_collapsed(gain: float, penalty_weight: float) -> None:
    """``gain`` is the share of a constant prediction's loss that the model removes."""
    if penalty_weight and gain < _MIN_GAIN:
        warn(
            f"With penalty_weight={penalty_weight:.3g} the model has collapsed: it fits the "
            "training rows hardly better than a constant does. Either no feature predicts y in "
            "the same way in every environment, or the penalty is too strong. Lower "
            "penalty_weight, or set warm_up.",
            CollapseWarning,
        )
