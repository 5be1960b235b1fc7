"""Turning the members into one model: selection, distillation, and which rows to label for them."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm
from sklearn.metrics import check_scoring

from skunderspec._nn.inputs import Matrix
from skunderspec._parameters import NONE, Rule
from skunderspec.diversity._fitting import finish
from skunderspec.diversity._masks import Masks
from skunderspec.diversity._member_classifier import MemberClassifier
from skunderspec.diversity._members import Members
from skunderspec.diversity._task import MemberTask

SCORING = NONE | Rule(
    "the name of a scikit-learn scorer, or a function (estimator, X, y)",
    lambda value: isinstance(value, str) or callable(value),
)
_MAX_PAIR_CELLS, _LEVEL = 2**23, 0.02


class Candidate(NamedTuple):
    model: MemberClassifier
    score: float
    brier: float


class Judge(NamedTuple):
    """Labelled rows of the target domain, checked and as they were given, and how to score."""

    X: Matrix
    y: np.ndarray
    given: tuple[Any, Any]
    weights: np.ndarray | None
    scoring: Any

    def assess(self, model: MemberClassifier) -> Candidate:
        probabilities = model._probabilities(self.X)
        errors = (probabilities - np.eye(probabilities.shape[1])[self.y]) ** 2
        score = np.average(probabilities.argmax(axis=1) == self.y, weights=self.weights)
        if self.scoring is not None:
            options = {} if self.weights is None else {"sample_weight": self.weights}
            score = check_scoring(model, self.scoring)(model, *self.given, **options)
        if np.isnan(score):
            raise ValueError(
                f"scoring={self.scoring!r} is undefined on these rows, as when y_val holds one "
                "class. Label more rows, or choose another scoring."
            )
        brier = np.average(errors.sum(axis=1), weights=self.weights)
        return Candidate(model, float(score), float(brier))

    def beyond_luck(self, pool: list[Candidate], baseline: Candidate) -> list[Candidate]:
        """Those more accurate than the baseline by a sign test, allowing for their number."""
        hits = [c.model._probabilities(self.X).argmax(axis=1) == self.y for c in (baseline, *pool)]
        gains = (np.array(hits[1:], dtype=float) - hits[0]) * (
            1 if self.weights is None else self.weights
        )
        is_clear = gains.sum(axis=1) > norm.isf(_LEVEL / len(pool)) * np.linalg.norm(gains, axis=1)
        return list(compress(pool, is_clear))


def ranked(candidates: list[Candidate]) -> list[Candidate]:
    """The best first. A tie goes to the baseline, then to the lower Brier score."""
    return sorted(candidates, key=lambda c: (-c.score, bool(c.model.members_), c.brier))


def merge_best(
    candidates: list[Candidate],
    masks: Masks,
    task: MemberTask,
    judge: Judge,
    as_model: Callable[[Members, tuple[int, ...]], MemberClassifier],
) -> list[Candidate]:
    """Train a fresh network on the inputs of the two best members, and repeat while it gains."""
    task, pool = task.trial().with_scaling(masks.scaling), ranked(candidates)
    while len(pool) > 1:
        best, second, *others = pool
        team = tuple(sorted(best.model.members_ + second.model.members_))
        network = task.new_networks(1)
        masks.train(task, network, [team], "distillation")
        merged = judge.assess(as_model(finish(task, network), team))
        if merged.score <= best.score:
            break
        pool = [merged, *others]
    return pool


def most_telling_rows(probabilities: np.ndarray, n_rows: int) -> np.ndarray:
    """Pick rows one by one, so that every pair of models is told apart by many of them.

    A row's worth to a pair is how confidently they differ on it, and it shrinks with the evidence
    that the pair already has. ``probabilities`` is (n_models, n_samples, n_classes).
    """
    first, second = np.triu_indices(len(probabilities), k=1)
    contested = probabilities.std(axis=0).sum(axis=1)
    pool = np.argsort(-contested, kind="stable")[: max(n_rows, _MAX_PAIR_CELLS // len(first))]
    pooled = probabilities[:, pool]
    differences = np.stack(
        [np.abs(pooled[a] - pooled[b]).sum(axis=1) / 2 for a, b in zip(first, second, strict=True)],
        axis=1,
    )
    evidence, chosen = np.zeros(len(first)), list[int]()
    for _ in range(n_rows):
        worth = differences @ (1 / (1 + evidence))
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
        evidence += differences[chosen[-1]]
    return pool[chosen]
