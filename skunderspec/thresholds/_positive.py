"""Which of the two classes a threshold flags, and that class's scores."""

from typing import Any

import numpy as np

from skunderspec._columns import check_number_columns
from skunderspec._score_columns import class_of_single_column, read_scores
from skunderspec._validation import quote
from skunderspec.calibration import _scores, _sources


def position_of(pos_label: Any, classes: np.ndarray) -> int:
    if len(classes) != 2:
        raise ValueError(
            f"Only binary classification is supported, and there are {len(classes)} classes: "
            f"{quote(classes)}. Set one against the rest, with y == that_class as the labels."
        )
    if pos_label is not None and pos_label not in classes.tolist():
        raise ValueError(
            f"pos_label must be one of the classes {quote(classes)}; got {pos_label!r}."
        )
    return 1 if pos_label is None else classes.tolist().index(pos_label)


def of_class(reduced: np.ndarray, position: int, score_type: str) -> np.ndarray:
    """The scores of the class at this position, from those of the second class."""
    if score_type == "logit":
        return reduced[:, 0] if position else -reduced[:, 0]
    probabilities = reduced[:, 0].clip(0, 1)
    return probabilities if position else 1 - probabilities


def is_one_column(scores: Any) -> bool:
    return read_scores(check_number_columns(scores), name="X")[0].size == 1


def positive_label(column: Any, classes: np.ndarray, pos_label: Any) -> Any:
    """The class of a single column, which ``pos_label`` or the column may name. Else None."""
    named = class_of_single_column(column, classes)
    if named is not None and pos_label not in (None, named):
        raise ValueError(
            f"The scores are named for the class {named!r}, but pos_label is {pos_label!r}. Pass "
            "the scores of that class."
        )
    return pos_label if named is None else named


def binary_labels(y: Any, scores: Any, pos_label: Any) -> tuple[Any, Any]:
    """``y`` and ``pos_label``, recoded if need be so that a single column is the second class's."""
    if not is_one_column(scores):
        return y, pos_label
    labels, _ = _sources.check_targets(y, None)
    classes = _scores.distinct(labels)
    pos_label = positive_label(scores, classes, pos_label)
    if pos_label is None or len(classes) == 1:
        return y, None
    position_of(pos_label, classes)
    return labels == pos_label, None
