"""A new site's unlabeled scores: reading them, and comparing them with the known sites'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from skunderspec._score_columns import class_of_single_column, has_names, read_scores
from skunderspec._validation import check_labels, quote
from skunderspec.metrics._predictions import (
    check_probabilities,
    column_classes,
    follow_names,
)

_MOST_DEVIATIONS = 3.5


def read_new_probabilities(
    y_prob_new: Any, y_true: ArrayLike, y_prob: Any, labels: ArrayLike | None, pos_label: Any
) -> np.ndarray:
    """``y_prob_new`` in the form that ``check_predictions`` gives to ``y_prob``."""
    known, labels, pos_label = follow_names(y_true, y_prob, labels, pos_label)
    y_true, n_classes = check_labels(y_true, len(known), "y_true"), max(known[0].size, 2)
    classes = column_classes(y_true, n_classes, labels, pos_label)
    if pos_label is None and n_classes == 2:
        pos_label = classes.tolist()[1]
    scores = read_scores(y_prob_new, name="y_prob_new")
    if scores[0].size == 1 and pos_label is not None:
        if (named := class_of_single_column(y_prob_new, classes)) not in (None, pos_label):
            raise ValueError(
                f"y_prob_new is named for the class {named!r}, but the events are those of "
                f"{pos_label!r}. Pass the probability of that class."
            )
        return check_probabilities(scores, "y_prob_new")
    if scores[0].size != n_classes:
        raise ValueError(
            f"y_prob_new has the shape {scores.shape}, but y_prob is for {n_classes} classes. Pass "
            "the same model's probabilities, with a column for each class."
        )
    if not has_names(y_prob_new) and not np.array_equal(known, read_scores(y_prob)):
        raise ValueError(
            f"The columns of y_prob are named for the classes, in another order than "
            f"{quote(classes, 20)}, and those of y_prob_new have no names. Name them too."
        )
    scores = check_probabilities(read_scores(y_prob_new, classes, "y_prob_new"), "y_prob_new")
    return scores if pos_label is None else scores[:, classes.tolist().index(pos_label)]


def refuse_decisions(new: np.ndarray, known: np.ndarray) -> None:
    """The output of ``predict`` would promise a site where the model is never wrong."""
    if np.isin(new, (0, 1)).all() and np.isin(known, (0, 1)).mean() < 0.2:
        raise ValueError(
            "y_prob_new holds only 0 and 1, unlike y_prob. Pass the output of predict_proba, not "
            "of predict."
        )


class CaseMix(NamedTuple):
    """Where a site's scores lie: its predictions, or the log odds of its probabilities."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray) -> CaseMix:
        mean = np.average(scores, weights=weights)
        return cls(mean, np.sqrt(np.average((scores - mean) ** 2, weights=weights)))


def how_unlike(new: CaseMix, n_units: int, known: Sequence[CaseMix]) -> str:
    """How the new scores lie outside the known sites' range, in words, or "" if they do not.

    One site in a few lies outside the others' range by chance, so it must also be further from
    their middle than one site in twenty is.
    """
    table, n_sites = np.array(known), len(known)
    noise = max(new.deviation, np.median(table[:, 1])) / np.sqrt(n_units) + 1e-9 * abs(new.mean)
    spread = table.std(axis=0, ddof=1) * np.sqrt(1 + 1 / n_sites)
    reach = min(stdtrit(n_sites - 1, 1 - 0.05 / 4), _MOST_DEVIATIONS) * np.hypot(spread, noise)
    below = np.array(new) < np.minimum(table.min(axis=0), table.mean(axis=0) - reach)
    above = np.array(new) > np.maximum(table.max(axis=0), table.mean(axis=0) + reach)
    words = np.array(["lower", "less spread", "higher", "more spread"])
    return " and ".join(words[np.r_[below, above]])
