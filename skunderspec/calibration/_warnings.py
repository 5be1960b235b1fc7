"""Warnings about input that gives a valid map, but one that the user should not trust blindly."""

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from skunderspec._score_columns import are_probabilities
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.calibration._scores import CalibrationRows
from skunderspec.exceptions import EnvironmentWarning

_FEW_ROWS = 10


def warn_if_fitted(estimator: Any) -> None:
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError):
        return
    warn(
        f"This {type(estimator).__name__} is already fitted, but copies of it will be trained "
        "from scratch. To calibrate it as it is, pass sklearn.frozen.FrozenEstimator(model).",
    )


def warn_unless_probabilities(scores: np.ndarray) -> None:
    """A few scores past the ends are normal. Most of them there are in other units."""
    if not are_probabilities(scores) and np.mean((scores < 0) | (scores > 1)) > 0.5:
        low, high = scores.min(), scores.max()
        warn(
            f"The map was fitted on probabilities, but these scores run from {low:g} to {high:g}, "
            "so most get its end values. Pass probabilities, not logits or percentages."
        )


def warn_of_missing_classes(rows: CalibrationRows, precomputed: bool) -> None:
    if not rows.has_class.all():
        hint = " If X holds features and not scores, pass the model as estimator." * precomputed
        warn(
            f"No calibration row has class {quote(rows.classes[~rows.has_class])}, so the model's "
            f"probability for it cannot be recalibrated. Add rows of every class.{hint}",
        )


def warn_of_weak_environments(rows: CalibrationRows) -> None:
    names = rows.environments
    largest_label = np.zeros(len(names), dtype=rows.labels.dtype)
    smallest_label = np.full_like(largest_label, len(rows.classes))
    np.maximum.at(largest_label, rows.codes, rows.labels)
    np.minimum.at(smallest_label, rows.codes, rows.labels)
    faults = {
        "is the only one": np.full(len(names), len(names) == 1),
        f"has fewer than {_FEW_ROWS} rows": rows.sizes < _FEW_ROWS,
        "has one class only": largest_label == smallest_label,
    }
    found = [f"Environment {quote(names[at])} {fault}." for fault, at in faults.items() if at.any()]
    if found:
        warn(
            f"{' '.join(found)} The map is valid, but says little about a new site. Add sites or "
            "rows, or merge small sites.",
            EnvironmentWarning,
        )
