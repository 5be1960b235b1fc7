"""From labels and probabilities as users hold them to the arrays that the metrics work on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.multiclass import unique_labels

from skunderspec._parameters import check_parameter, one_of
from skunderspec._score_columns import (
    are_probabilities,
    class_of_single_column,
    has_names,
    named_classes,
    read_scores,
    refuse_reversed,
    refuse_unlikely,
)
from skunderspec._tensors import from_tensor
from skunderspec._validation import (
    check_labels,
    check_sample_weight,
    encode_labels,
    quote,
)

_KINDS = one_of("auto", "positive_class", "top_label", "class_wise")
_SUM_SLACK = 0.02  # rounding in float16, or to two decimals
_EPSILON = np.finfo(np.float64).eps
ROUNDING = 1e-7  # a risk of 0.7 in float32 still reaches a threshold, or a bin, at 0.7
_HALF_PRECISION_BITS = {"float16": 11, "halffloat": 11, "bfloat16": 8}
NAME_THE_CLASS = (
    "Name the class of a single column with pos_label, or that of each column with labels."
)


class Forecasts(NamedTuple):
    """The probability of one yes-or-no event per row, and whether it happened."""

    outcomes: np.ndarray  # (n_samples,), bool
    probabilities: np.ndarray  # (n_samples,)
    weights: np.ndarray  # (n_samples,)

    def residuals(self) -> np.ndarray:
        """Outcome minus probability, times the row's share of the weight."""
        residuals = self.outcomes - self.probabilities
        residuals *= self.weights
        residuals /= self.weights.sum()
        return residuals


class Predictions(NamedTuple):
    """Checked predictions. Two classes are held as the probability of the positive one."""

    codes: np.ndarray  # (n_samples,): whether the label is positive, or its column
    probabilities: np.ndarray  # (n_samples,) or (n_samples, n_classes)
    weights: np.ndarray  # (n_samples,)

    @property
    def is_binary(self) -> bool:
        return self.probabilities.ndim == 1

    def take(self, rows: np.ndarray) -> "Predictions":
        return Predictions(*(column[rows] for column in self))

    def scores(self) -> np.ndarray:
        return self.probabilities if self.is_binary else self.probabilities.max(axis=1)

    def forecasts(self) -> Forecasts:
        """The positive class if there are two classes, else the top label."""
        return Forecasts(*self) if self.is_binary else self.top_label()

    def top_label(self) -> Forecasts:
        codes, p, weights = self
        if self.is_binary:
            return Forecasts(codes == (p > 0.5), np.maximum(p, 1 - p), weights)
        top = p.argmax(axis=1)
        return Forecasts(codes == top, p[np.arange(len(p)), top], weights)

    def with_other_outcomes(self) -> "Predictions":
        """Events become non-events, and the reverse. A wrong top label is the runner-up's."""
        if self.is_binary:
            return self._replace(codes=~self.codes)
        top, runner_up = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :2].T
        return self._replace(codes=np.where(self.codes == top, runner_up, top))

    def class_wise(self) -> list[Forecasts]:
        codes, p, weights = self
        columns = [1 - p, p] if self.is_binary else p.T
        return [Forecasts(codes == code, column, weights) for code, column in enumerate(columns)]

    def of_kind(self, kind: str) -> list[Forecasts]:
        """The forecasts over which a metric of this ``kind`` is averaged."""
        check_parameter("kind", kind, _KINDS)
        if kind == "positive_class" and not self.is_binary:
            raise ValueError(
                f"kind='positive_class' is ambiguous with {self.probabilities.shape[1]} classes. "
                "Name the class with pos_label, or use kind='top_label' or 'class_wise'."
            )
        if kind == "class_wise":
            return self.class_wise()
        return [self.top_label() if kind == "top_label" else self.forecasts()]


def check_predictions(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    edges: ArrayLike = (),
) -> Predictions:
    """Check the arguments that all metrics share. ``pos_label`` sets one class against the rest.

    ``edges`` are the thresholds, and the edges of bins, that the scores will be compared with.
    """
    y_true = from_tensor(y_true)
    scores, labels, pos_label = follow_names(y_true, y_prob, labels, pos_label)
    probabilities = lift_to_edges(check_probabilities(scores), y_prob, edges)
    n_samples = len(probabilities)
    n_classes = 2 if probabilities.ndim == 1 else probabilities.shape[1]
    weights = (
        np.broadcast_to(1.0, n_samples)
        if sample_weight is None
        else check_sample_weight(sample_weight, n_samples)
    )
    plain = n_classes == 2 and labels is None and pos_label is None
    codes, position = _zero_one_outcomes(y_true, n_samples) if plain else None, 1
    if codes is None:
        y_true = check_labels(y_true, n_samples, "y_true")
        classes = column_classes(y_true, n_classes, labels, pos_label)
        codes = encode_labels(y_true, classes, n_samples, "y_true")
        if labels is None and pos_label is None:
            refuse_reversed(probabilities, codes, classes, NAME_THE_CLASS)
        if n_classes > 2 and pos_label is None:
            return Predictions(codes, probabilities, weights)
        position = 1 if pos_label is None else _position_of(pos_label, classes)
        codes = codes == position
    if probabilities.ndim == 2:
        probabilities = probabilities[:, position]
    return Predictions(codes, probabilities, weights)


def refuse_assumed_event(y_true: ArrayLike, y_prob: Any, labels: Any, pos_label: Any) -> None:
    """For measures at a threshold. Unlike a single column, two do not show which is the event."""
    if labels is None and pos_label is None and np.shape(from_tensor(y_prob))[1:] == (2,):
        y_true = check_labels(from_tensor(y_true), len(y_prob), "y_true")
        classes = column_classes(y_true, 2)
        refuse_unlikely(classes, y_true == classes[1])


def follow_names(
    y_true: ArrayLike, y_prob: Any, labels: ArrayLike | None, pos_label: Any
) -> tuple[np.ndarray, Any, Any]:
    """``y_prob`` as an array, and the ``labels`` and ``pos_label`` that its names imply."""
    scores = read_scores(y_prob, name="y_prob")
    if not has_names(y_prob):
        return scores, labels, pos_label
    found = check_labels(y_true, len(scores), "y_true") if labels is None else np.asarray(labels)
    if scores[0].size > 1:
        labels = named_classes(y_prob, found, "y_prob") if labels is None else found
        return read_scores(y_prob, labels, "y_prob"), labels, pos_label
    named = class_of_single_column(y_prob, found)
    if named is not None and pos_label not in (None, named):
        raise ValueError(
            f"y_prob is named for the class {named!r}, but pos_label is {pos_label!r}. Pass the "
            "probability of that class."
        )
    return scores, labels, pos_label if named is None else named


def lift_to_edges(scores: np.ndarray, given: Any, edges: ArrayLike) -> np.ndarray:
    """In half precision 0.1 is 0.09998, and must still reach a threshold or a bin at 0.1.

    ``scores`` are the float64 copy of ``given``, whose type tells the precision.
    """
    kinds = given.dtypes if hasattr(type(given), "dtypes") and np.ndim(given) == 2 else []
    kind = next(iter(kinds), getattr(given, "dtype", getattr(given, "type", None)))
    bits = _HALF_PRECISION_BITS.get(str(kind).lower().removeprefix("torch."))
    if bits is None or not np.size(edges):
        return scores
    reach = scores + np.ldexp(0.5, np.frexp(scores)[1] - bits) * (scores > 0)
    edges = np.r_[-np.inf, np.sort(edges, axis=None)]
    return np.maximum(scores, edges[np.searchsorted(edges, reach, side="right") - 1])


def positive_class(y_true: ArrayLike, y_prob: Any, labels: ArrayLike | None, pos_label: Any) -> Any:
    """The class that :func:`check_predictions` counts as events, or None for the top label."""
    scores, labels, pos_label = follow_names(y_true, y_prob, labels, pos_label)
    if pos_label is not None or scores[0].size > 2:
        return pos_label
    return column_classes(check_labels(y_true, len(scores)), 2, labels).item(1)


def column_classes(
    y_true: np.ndarray, n_classes: int, labels: ArrayLike | None = None, pos_label: Any = None
) -> np.ndarray:
    """The class that each column of probabilities stands for."""
    if labels is not None:
        classes = np.asarray(labels)
        if classes.shape != (n_classes,) or len(set(classes.tolist())) != n_classes:
            raise ValueError(
                f"labels must name each of the {n_classes} classes of y_prob once, in the order "
                f"of its columns, as estimator.classes_ does; got {labels!r}."
            )
        return classes
    found = unique_labels(y_true)
    if n_classes == 2 and len(found) == 1:
        return _complete_pair(found.item(), pos_label)
    if len(found) == n_classes:
        return found
    if found.dtype.kind in "iuf" and np.isin(found, np.arange(n_classes)).all():
        if found[0] != 0:
            raise ValueError(
                f"y_true holds only {quote(found)}, so the {n_classes} columns of y_prob may "
                "count from 0 or from 1. Pass labels=estimator.classes_."
            )
        return np.arange(n_classes)
    may_be_numeric = n_classes == 2 and found.dtype.kind in "iuf"
    raise ValueError(
        f"y_true holds {len(found)} classes ({quote(found)}), but y_prob is for {n_classes}. Pass "
        "one column per class, and labels=estimator.classes_ if some class is absent from y_true."
        + (" To report on a numeric target, pass task='regression'." if may_be_numeric else "")
    )


def logits(probabilities: np.ndarray) -> np.ndarray:
    """Log odds, which stay finite at 0 and 1."""
    return np.log(off_zero(probabilities) / off_zero(1 - probabilities))


def off_zero(probabilities: np.ndarray) -> np.ndarray:
    return np.maximum(probabilities, _EPSILON)


def _zero_one_outcomes(y_true: ArrayLike, n_samples: int) -> np.ndarray | None:
    """The commonest labels need no search for the classes, which would cost more than ECE."""
    y = np.asarray(y_true)
    if y.shape != (n_samples,) or y.dtype.kind not in "biuf":
        return None
    outcomes = y == 1
    return outcomes if np.count_nonzero(outcomes) == np.count_nonzero(y) else None


def _complete_pair(only: Any, pos_label: Any) -> np.ndarray:
    """Both classes, when ``y_true`` holds one."""
    if only in (-1, 0, 1) and pos_label in (None, -1, 0, 1):
        return np.array([-1 if -1 in (only, pos_label) else 0, 1])
    if pos_label is None:
        raise ValueError(
            f"y_true holds only {quote([only])}, which may be either class. Pass pos_label, or "
            "labels=estimator.classes_."
        )
    # With nothing to tell the order of two columns from, the positive class is the second.
    return np.array([None if only == pos_label else only, pos_label], dtype=object)


def _position_of(pos_label: Any, classes: np.ndarray) -> int:
    if pos_label not in classes.tolist():
        raise ValueError(
            f"pos_label must be one of the classes {quote(classes, 20)}; got {pos_label!r}."
        )
    return classes.tolist().index(pos_label)


def check_probabilities(p: np.ndarray, name: str = "y_prob") -> np.ndarray:
    low, high = p.min(), p.max()
    if np.isnan(low):
        raise ValueError(
            f"{name} is NaN in {np.count_nonzero(np.isnan(p))} of its entries. Drop those rows."
        )
    if not are_probabilities(np.array([low, high])):
        raise ValueError(
            f"{name} must lie between 0 and 1, but runs from {low:g} to {high:g}. Pass the output "
            "of predict_proba, not logits or percentages."
        )
    if low < 0 or high > 1:
        p = p.clip(0, 1)
    if p.ndim == 1 or p.shape[1] == 1:
        return p.ravel()
    sums = p @ np.ones(p.shape[1])
    worst = np.abs(sums - 1).argmax()
    if abs(sums[worst] - 1) > _SUM_SLACK:
        raise ValueError(
            f"Each row of {name} must sum to 1, but row {worst} sums to {sums[worst]:g}. Pass one "
            "column per class, and divide each row by its sum."
        )
    return p
