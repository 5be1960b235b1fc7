"""The evidence, from held-out rows, that several models explain the labels in different ways.

The search for cues and the diagnosis both judge by it. Predictions are classes from 0, of shape
(n_members, n_rows), or probabilities with a last axis for the classes.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.stats import norm

from skunderspec.metrics import disagreement

_LEVEL = 0.02  # the chance of a false finding, among all members or all pairs


@dataclass(frozen=True)
class Comparison:
    """The members' predictions on labelled rows of the training domain, and on rows outside it."""

    inside: np.ndarray
    y: np.ndarray
    outside: np.ndarray
    n_classes: int

    @cached_property
    def scores(self) -> np.ndarray:
        return (self.inside == self.y).mean(axis=1)

    @cached_property
    def beats_chance(self) -> np.ndarray:
        """Whether the mean recall over classes is clearly above a guess's, however rare one is."""
        classes, counts = np.unique(self.y, return_counts=True)
        hits = np.stack([(self.inside[:, self.y == k] == k).sum(axis=1) for k in classes], axis=1)
        error = np.sqrt(_variance(hits / counts, counts).sum(axis=1))
        return (hits / counts).sum(axis=1) - 1 > norm.isf(_LEVEL / len(hits)) * error

    @cached_property
    def disagreements(self) -> tuple[np.ndarray, np.ndarray]:
        return disagreement(self.inside), disagreement(self.outside)

    @cached_property
    def excess(self) -> np.ndarray:
        """How much more each pair disagrees outside, or 0 if sampling noise could explain it.

        Each disagreement is scaled as if the classes were equally frequent, since even unrelated
        members seldom disagree about a rare one.
        """
        before, after = self.disagreements
        noise = np.sqrt(_variance(before, len(self.y)) + _variance(after, self.outside.shape[1]))
        n_pairs = max(1, len(before) * (len(before) - 1) // 2)
        rise = after / self._by_chance(self.outside) - before / self._by_chance(self.inside)
        is_clear = after - before > norm.isf(_LEVEL / n_pairs) * noise
        return np.where(is_clear, rise * (1 - 1 / self.n_classes), 0)

    def rivals(self, fits: np.ndarray, min_excess: float) -> tuple[int, ...]:
        return largest_rival_set(fits, (self.excess >= min_excess) & (self.excess > 0), self.scores)

    def _by_chance(self, predictions: np.ndarray) -> np.ndarray:
        counts = np.stack([np.bincount(row, minlength=self.n_classes) for row in predictions])
        shares = counts / predictions.shape[1]
        return np.maximum(1 - shares @ shares.T, 1e-12)


def _variance(share: np.ndarray, n_rows: np.ndarray | int) -> np.ndarray:
    """Of an observed share. Two added rows keep it from being 0."""
    smoothed = (share * n_rows + 1) / (n_rows + 2)
    return smoothed * (1 - smoothed) / (n_rows + 2)


def strengths(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The correlation of each member's probabilities with the labels, whatever its confidence."""
    truth = np.eye(probabilities.shape[-1])[y]
    predicted, truth = probabilities - probabilities.mean(1, keepdims=True), truth - truth.mean(0)
    scale = np.linalg.norm(predicted, axis=(1, 2)) * np.linalg.norm(truth) + 1e-12
    return np.sum(predicted * truth, axis=(1, 2)) / scale


def largest_rival_set(
    fits: np.ndarray, distinct: np.ndarray, scores: np.ndarray | None = None
) -> tuple[int, ...]:
    """The most members among those that fit, of which every pair is distinct: a maximum clique.

    Higher scores break a tie.
    """
    members = np.flatnonzero(fits)
    alike = [
        pair for pair in combinations(range(len(members)), 2) if not distinct[*members[[*pair]]]
    ]
    if alike:
        pairs = np.repeat(np.arange(len(alike)), 2)
        one_of_each = sparse.csr_array(
            (np.ones(len(pairs)), (pairs, np.ravel(alike))), shape=(len(alike), len(members))
        )
        chosen = milp(
            -np.ones(len(members)) - (0 if scores is None else scores[members] / len(members)),
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(one_of_each, ub=1),
        ).x
        members = members[chosen > 0.5]
    return tuple(members.tolist())
