"""Choosing one model by labelled rows of the target, and which rows to label for that."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer, roc_auc_score

from skunderspec._evidence import Check, paired_gain
from skunderspec._nn.inputs import Matrix
from skunderspec._parameters import NONE, Rule
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.diversity._member_classifier import MemberClassifier

SCORING = NONE | Rule(
    "the name of a scikit-learn scorer, or a function (estimator, X, y)",
    lambda value: isinstance(value, str) or callable(value),
)
_MAX_PAIR_CELLS = 2**23


@dataclass(frozen=True)
class Judge:
    """Labelled rows, checked and as they were given, and how to score a model on them."""

    X: Matrix
    y: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    scoring: Any = None
    given: tuple[Any, Any] = (None, None)
    by_auc: bool = False  # in place of accuracy, if there is no scoring

    def score(self, model: MemberClassifier) -> tuple[float, ...]:
        """The score, and what breaks a tie: accuracy, being the baseline, and the Brier score."""
        probabilities = model._probabilities(self.X)
        truth = np.eye(probabilities.shape[1])[self.y]
        score = accuracy = np.average(probabilities.argmax(axis=1) == self.y, weights=self.weights)
        if self.scoring is not None:
            score, accuracy = self._scored(model, probabilities), 0
        elif self.by_auc:
            truth_and_risks = truth[:, self.classes], probabilities[:, self.classes]
            score = roc_auc_score(*truth_and_risks, sample_weight=self.weights)
        brier = np.average(((probabilities - truth) ** 2).sum(axis=1), weights=self.weights)
        return float(score), float(accuracy), not model.members_, -float(brier)

    def _scored(self, model: MemberClassifier, probabilities: np.ndarray) -> float:
        if callable(self.scoring):
            options = {} if np.all(self.weights == 1) else {"sample_weight": self.weights}
            return self.scoring(model, *self.given, **options)
        # A weightless row of each absent class tells the scorer what the columns mean.
        absent = np.setdiff1d(np.arange(len(model.classes_)), self.y)
        rows = np.vstack([probabilities, np.eye(len(model.classes_))[absent]])
        labels, weights = np.append(self.y, absent), np.append(self.weights, 0 * absent)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # `choose` refuses an undefined score
            scorer, given = get_scorer(self.scoring), _GivenProbabilities(len(model.classes_))
            return scorer(given, rows, labels, sample_weight=weights)

    @property
    def classes(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.y, self.weights))

    def hits(self, model: MemberClassifier) -> np.ndarray:
        return 1.0 * (model._probabilities(self.X).argmax(axis=1) == self.y)

    def p_value(self, gains: np.ndarray) -> float:
        """A few rows that all gain have no variance, but a coin would do as well now and then."""
        gain = paired_gain(gains, self.units, self.weights)
        return max(gain.p_value, 0.5**gain.n_units)

    def with_a_fair_score(self, models: list[MemberClassifier]) -> tuple[Self, Check]:
        """Accuracy tells models apart only if one of them is more accurate than a constant."""
        constant = self.y == np.bincount(self.y, self.weights).argmax()
        p_value = min(self.p_value(self.hits(model) - constant) for model in models)
        check = Check.at_most("p-value: more accurate than a constant", p_value, 0.05, "any model")
        return replace(self, by_auc=not check.passed), check


class _GivenProbabilities(ClassifierMixin, BaseEstimator):
    def __init__(self, n_classes: int) -> None:
        self.n_classes, self.classes_ = n_classes, np.arange(n_classes)

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)


def choose(
    judge: Judge,
    baseline: MemberClassifier,
    members: list[MemberClassifier],
    *,
    class_shares: np.ndarray | None = None,
    needs_proof: bool = False,
    distill: Callable[[Judge], MemberClassifier] | None = None,
) -> MemberClassifier:
    """The best model, holding the checks that were made.

    ``class_shares`` are those of the training rows. With ``needs_proof`` and no scoring, a member
    must be more accurate than the baseline by more than luck.
    """
    checks, is_default, classes = [], judge.scoring is None, judge.classes
    label = quote(baseline.classes_[classes])
    if is_default and len(classes) == 1:
        # Rows of one class favour a constant, unless the other classes are about as common.
        share = 0 if class_shares is None else class_shares[classes[0]]
        checks.append(Check.at_most("training share of the only class in y_val", share, 0.75))
        if not checks[-1].passed:
            warn(
                f"y_val holds only the most frequent class, {label}, so it cannot tell the models "
                "apart, and the baseline is kept. Label more rows; rows_to_label names good ones."
            )
            return baseline._chosen_by(checks)
    elif is_default and not needs_proof:
        judge, check = judge.with_a_fair_score([baseline, *members])
        checks.append(check)

    models = [baseline, *members, *([distill(judge)] if distill else [])]
    scores = [judge.score(model) for model in models]
    firsts = np.array(scores)[:, 0]
    if np.isnan(firsts).any() or (not is_default and len(classes) == 1 and np.ptp(firsts) == 0):
        raise ValueError(
            f"scoring={judge.scoring!r} is undefined on these rows, or the same for every model: "
            f"y_val holds the classes {label}. Label more rows, or choose another scoring."
        )
    best = max(range(len(models)), key=scores.__getitem__)
    subject = f"member {quote(models[best].members_, limit=len(members))}" if best else "baseline"
    name = judge.scoring if isinstance(judge.scoring, str) else "score"
    name = ("AUC" if judge.by_auc else "accuracy") if is_default else name
    name += ", against the baseline's"
    checks.append(Check.at_least(name, firsts[best], firsts[0], subject))
    if is_default and needs_proof and best:
        p_value = judge.p_value(judge.hits(models[best]) - judge.hits(baseline))
        name, level = "p-value: more accurate than the baseline", 0.02 / len(members)
        checks.append(Check.at_most(name, p_value, level, subject))
        best = best if checks[-1].passed else 0
    return models[best]._chosen_by(checks)


def choose_without_labels(
    baseline: MemberClassifier, member: MemberClassifier | None, is_shown: bool
) -> MemberClassifier:
    """The ``member`` that does without a shortcut, if there is one."""
    checks = [Check.at_least("the sites or the unlabeled rows show a shortcut", is_shown, 1)]
    name = "a member does without it"
    checks.append(
        Check.at_least(name, member is not None, 1) if is_shown else Check.not_reached(name)
    )
    if member is None:
        reason = (
            "No member does without the shortcut that was found: fit with independence='auto'."
            if is_shown
            else "That takes rows in which a cue fails, and groups or X_unlabeled in fit to show "
            "that it is unstable: see cues_.checks."
        )
        warn(
            f"Nothing singles out a member, so the baseline is kept. {reason} A few labelled rows "
            "of the target can choose, as select(X_val, y_val)."
        )
    return (member or baseline)._chosen_by(checks)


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
