"""The evidence, from held-out rows, that several models explain the labels in different ways.

The searches for cues and the ensemble's diagnosis all judge by it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.stats import norm

from skunderspec._evidence import Check, count_evidence
from skunderspec.metrics import disagreement

_LEVEL = 0.02  # the chance of a false finding, among all members or all pairs


@dataclass(frozen=True)
class Comparison:
    """The members' probabilities on labelled rows of the training domain, and on rows outside it.

    They have the shape (n_members, n_rows, n_classes).
    """

    inside: np.ndarray
    y: np.ndarray
    outside: np.ndarray
    units: np.ndarray
    outside_units: np.ndarray

    @cached_property
    def hits(self) -> np.ndarray:
        return self.inside.argmax(axis=2) == self.y

    @cached_property
    def scores(self) -> np.ndarray:
        return self.hits.mean(axis=1)

    @property
    def majority_rate(self) -> float:
        return float(np.bincount(self.y).max() / len(self.y))

    @cached_property
    def against_chance(self) -> list[Check]:
        """Whether the mean recall over classes is clearly above a guess's, however rare one is."""
        weights, chance = 1 / np.bincount(self.y)[self.y], 1 / len(np.unique(self.y))
        error = np.sqrt(chance * (1 - chance) / count_evidence(self.units, weights))
        bound = chance + norm.isf(_LEVEL / len(self.inside)) * error + 1e-9
        return [
            Check.at_least("balanced accuracy", recall, bound, f"member {member}")
            for member, recall in enumerate(self.hits @ weights * chance)
        ]

    @property
    def beats_chance(self) -> np.ndarray:
        return np.array([check.passed for check in self.against_chance])

    @cached_property
    def disagreements(self) -> tuple[np.ndarray, np.ndarray]:
        return disagreement(self.inside.argmax(axis=2)), disagreement(self.outside.argmax(axis=2))

    @cached_property
    def excess(self) -> np.ndarray:
        """How much more each pair disagrees outside, or 0 if sampling noise could explain it.

        Members also disagree if each one's inputs are merely offset there. So the excess must
        remain when every member's logits are given the mean and spread that they have inside.
        """
        inside, outside = (_logits(probabilities) for probabilities in (self.inside, self.outside))
        stretch = inside.std(axis=1, keepdims=True) / (outside.std(axis=1, keepdims=True) + 1e-9)
        steadied = (outside - outside.mean(1, keepdims=True)) * stretch + inside.mean(1)[:, None]
        return np.minimum(self._excess(outside.argmax(2)), self._excess(steadied.argmax(2)))

    def _excess(self, outside: np.ndarray) -> np.ndarray:
        """Scaled as if the classes were equally frequent: few ever disagree about a rare one."""
        before, after, n_classes = (
            self.disagreements[0],
            disagreement(outside),
            self.inside.shape[2],
        )
        variance = _variance(before, count_evidence(self.units))
        variance += _variance(after, count_evidence(self.outside_units))
        n_pairs = max(1, len(before) * (len(before) - 1) // 2)
        is_clear = after - before > norm.isf(_LEVEL / n_pairs) * np.sqrt(variance)
        rise = after / _by_chance(outside, n_classes)
        rise -= before / _by_chance(self.inside.argmax(axis=2), n_classes)
        return np.where(is_clear, rise * (1 - 1 / n_classes), 0)

    def distinct_members(self, fits: np.ndarray, min_excess: float) -> tuple[int, ...]:
        are_distinct = (self.excess >= min_excess) & (self.excess > 0)
        return largest_distinct_set(fits, are_distinct, self.scores)

    @property
    def excess_among_cues(self) -> np.ndarray:
        """`excess` within the largest set of members that beat chance and clearly differ."""
        members = list(self.distinct_members(self.beats_chance, 0.08))
        return self.excess[members][:, members]


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(probabilities + 1e-300)
    return logs - logs.mean(axis=2, keepdims=True)


def _by_chance(predictions: np.ndarray, n_classes: int) -> np.ndarray:
    """How often each two members would disagree if they were independent."""
    counts = np.stack([np.bincount(row, minlength=n_classes) for row in predictions])
    shares = counts / predictions.shape[1]
    return np.maximum(1 - shares @ shares.T, 1e-12)


def _variance(share: np.ndarray, n_rows: float) -> np.ndarray:
    """Of an observed share. Two added rows keep it from being 0."""
    smoothed = (share * n_rows + 1) / (n_rows + 2)
    return smoothed * (1 - smoothed) / (n_rows + 2)


def strengths(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The correlation of each member's probabilities with the labels, whatever its confidence."""
    truth = np.eye(probabilities.shape[-1])[y]
    predicted, truth = probabilities - probabilities.mean(1, keepdims=True), truth - truth.mean(0)
    scale = np.linalg.norm(predicted, axis=(1, 2)) * np.linalg.norm(truth) + 1e-12
    return np.sum(predicted * truth, axis=(1, 2)) / scale


def largest_distinct_set(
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
