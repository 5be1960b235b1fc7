"""Scores: checking them, and moving between probabilities and logits.

Once reduced, scores have one column for two classes and one column per class otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit, softmax
from sklearn.utils import assert_all_finite

from skunderspec._columns import check_number_columns
from skunderspec._score_columns import read_scores
from skunderspec._validation import quote

# Probabilities stay this far from 0 and 1 on their way to logits.
MARGIN = 1e-15
# Between knots nearer to 0 than this, the slope that numpy.interp computes can overflow.
_SMALLEST_KNOT = 2.0**-960

Summary = TypeVar("Summary")


@dataclass(frozen=True, eq=False)
class CalibrationRows:
    """All that a map is fitted on. Every weight is positive and every environment has rows."""

    scores: np.ndarray  # (n_samples, n_maps)
    score_type: str
    classes: np.ndarray
    labels: np.ndarray  # positions in classes
    weights: np.ndarray
    environments: np.ndarray
    codes: np.ndarray  # positions in environments
    positions: np.ndarray  # in X; a splitter may hold out a row never, or several times
    units: np.ndarray  # shared by the rows of a cluster, and by copies of a row
    # In a fold of a comparison: all the rows, and which of their environments these are.
    whole: CalibrationRows | None = None
    kept: np.ndarray | slice = field(default_factory=lambda: slice(None))
    _summaries: dict[Any, Any] = field(default_factory=dict, init=False)

    @cached_property
    def events(self) -> np.ndarray:
        """Whether each row belongs to the class of each column, (n_samples, n_maps)."""
        return self.labels[:, None] == np.arange(len(self.classes))[-self.scores.shape[1] :]

    @cached_property
    def has_class(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.classes)) > 0

    @cached_property
    def fittable(self) -> np.ndarray:
        """The columns whose class has both events and non-events to learn from."""
        return np.flatnonzero(self.has_class[-self.scores.shape[1] :] & (self.has_class.sum() > 1))

    @cached_property
    def masses(self) -> np.ndarray:
        """Each environment's total weight."""
        return np.bincount(self.codes, self.weights)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each environment's effective number of units, whatever the scale of the weights."""
        of_units = np.bincount(self.units, self.weights)[self.units] / self.masses[self.codes]
        return 1 / np.bincount(self.codes, self.shares * of_units)

    @cached_property
    def class_frequencies(self) -> np.ndarray:
        """With half a row added to each class."""
        counts = np.bincount(self.labels, self.weights, len(self.classes)) / self.masses.sum()
        counts = counts * self.sizes.sum() + 0.5
        return counts / counts.sum()

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of the weight of its environment."""
        return self.weights / self.masses[self.codes]

    def take(self, kept: np.ndarray) -> CalibrationRows:
        """The rows in a boolean mask, without the environments that it empties."""
        if kept.all():
            return self
        present = np.bincount(self.codes[kept], minlength=len(self.environments)) > 0
        return replace(
            self,
            scores=self.scores[kept],
            labels=self.labels[kept],
            weights=self.weights[kept],
            environments=self.environments[present],
            codes=(np.cumsum(present) - 1)[self.codes[kept]],
            positions=self.positions[kept],
            units=self.units[kept],
            whole=None,
            kept=slice(None),
        )

    def fold(self, kept: np.ndarray) -> CalibrationRows:
        """The environments in a boolean mask, which share the summaries of all the rows."""
        return replace(self.take(kept[self.codes]), whole=self, kept=kept)

    def each_environment(self) -> Iterator[CalibrationRows]:
        order = np.argsort(self.codes, kind="stable")
        for code, at in enumerate(np.split(order, np.cumsum(np.bincount(self.codes))[:-1])):
            columns = self.scores[at], self.score_type, self.classes, self.labels[at]
            name = self.environments[code : code + 1]
            identities = self.positions[at], self.units[at]
            yield CalibrationRows(*columns, self.weights[at], name, np.zeros_like(at), *identities)

    def summary(self, compute: Callable[..., Summary], *arguments: Any) -> Summary:
        """``compute(self, *arguments)``, which runs once however many maps ask for it."""
        if (compute, arguments) not in self._summaries:
            self._summaries[compute, arguments] = compute(self, *arguments)
        return self._summaries[compute, arguments]

    def by_environment(self, compute: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
        """A summary with a row per environment that depends on no other: folds can share it."""
        return (self.whole or self).summary(compute, *arguments)[self.kept]


def check_scores(
    scores: ArrayLike, classes: np.ndarray | None = None, name: str = "scores"
) -> np.ndarray:
    """Return finite float64 scores with two dimensions, named columns in the order of classes."""
    checked = read_scores(check_number_columns(scores, name), classes, name)
    assert_all_finite(checked, input_name=name)
    return checked.reshape(len(checked), -1)


def column_order(names: Any, classes: np.ndarray) -> np.ndarray:
    """The column of each class, among columns with these names."""
    return read_scores(pd.DataFrame([range(len(names))], columns=names), classes)[0].astype(int)


def distinct(labels: np.ndarray) -> np.ndarray:
    """As ``np.unique``, but several times faster on many rows of few labels."""
    return np.sort(pd.unique(labels).astype(labels.dtype))


def precomputed_classes(labels: np.ndarray, n_columns: int) -> np.ndarray:
    """The class of each column of precomputed scores."""
    classes, n_classes = distinct(labels), max(n_columns, 2)
    if len(classes) == n_classes:
        return classes
    if set(classes.tolist()) < set(range(n_classes)) and (classes.dtype != bool or n_classes == 2):
        return np.arange(n_classes).astype(classes.dtype)
    raise ValueError(
        f"The precomputed scores are for {n_classes} classes, but y holds {len(classes)}: "
        f"{quote(classes)}. Pass one column of scores per class, in sorted order. If a class "
        "has no rows, name the columns for the classes, or give y as column numbers."
    )


def reduce_columns(scores: np.ndarray, score_type: str, n_classes: int) -> np.ndarray:
    n_columns = scores.shape[1]
    if n_classes == n_columns == 2:
        return scores[:, 1:] if score_type == "probability" else np.diff(scores)
    if n_columns != (1 if n_classes == 2 else n_classes):
        raise ValueError(
            f"The scores have shape {scores.shape}, but there are {n_classes} classes. Pass one "
            "column per class" + (", or the positive class's alone." if n_classes == 2 else ".")
        )
    return scores


def scores_to_probabilities(scores: np.ndarray, score_type: str) -> np.ndarray:
    if score_type == "probability":
        return scores.clip(0, 1)
    return expit(scores) if scores.shape[1] == 1 else softmax(scores, axis=1)


def one_vs_rest_logits(scores: np.ndarray, score_type: str) -> np.ndarray:
    if score_type == "logit" and scores.shape[1] == 1:
        return scores
    return logit(scores_to_probabilities(scores, score_type).clip(MARGIN, 1 - MARGIN))


def centred_logits(scores: np.ndarray, score_type: str) -> np.ndarray:
    """The log-odds of each class against the top one, or for two classes against the first."""
    if scores.shape[1] == 1:
        return one_vs_rest_logits(scores, score_type)
    logits = scores if score_type == "logit" else np.log(scores.clip(MARGIN, 1))
    return logits - logits.max(axis=1, keepdims=True)


def without_tiny(scores: np.ndarray) -> np.ndarray:
    """Scores that are safe as knots."""
    is_tiny = (scores > -_SMALLEST_KNOT) & (scores < _SMALLEST_KNOT)
    return np.where(is_tiny, 0, scores) if scores[is_tiny].any() else scores


def interpolate(scores: np.ndarray, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``np.interp``, with the lower value between two knots so close that it overflows."""
    mapped = np.interp(scores, knots, values)
    overflowed = ~np.isfinite(mapped)
    mapped[overflowed] = values[np.searchsorted(knots, scores[overflowed]) - 1]
    return mapped.clip(0, 1)


def to_distribution(mapped: np.ndarray) -> np.ndarray:
    """Turn the maps' outputs into one probability per class. A row of zeros becomes uniform."""
    if mapped.shape[1] == 1:
        return np.hstack([1 - mapped, mapped])
    totals = mapped.sum(axis=1, keepdims=True)
    return np.divide(
        mapped, totals, out=np.full_like(mapped, 1 / mapped.shape[1]), where=totals > 0
    )
