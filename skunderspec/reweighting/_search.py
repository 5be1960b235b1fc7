"""The search for a shortcut: do the environments differ, on which rows, and does a refit help?"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from skunderspec.reweighting._difficulty import compare_difficulty, find_hard_rows
from skunderspec.reweighting._refitter import Answers, Refitter
from skunderspec.reweighting._weights import balance_classes, subsample, upweight

_CHECKS = ("p_value", "n_marked", "plain_accuracy", "gain", "loss")
_N_FOLDS = 4
_LEVEL = 0.01
_MIN_MARKED = 10
# Where environments merely drift apart, a model of them all gets most marked rows right.
_MAX_ACCURACY = 0.65
# A refit that merely tilts the boundary gains a little, and stays far below a guess on marked rows.
_MIN_GAIN, _SHARE_OF_GUESSING = 0.1, 0.7
_STANDARD_ERRORS = 1.28  # one-sided, 10%
_SAME_PREVALENCE = 0.05

Reweigh = Callable[[np.ndarray], np.ndarray]


class Check(NamedTuple):
    value: float = np.nan
    limit: float = np.nan
    passed: bool = False


@dataclass
class ShortcutSearch:
    """The search stops at the first check that fails, and what follows keeps its default."""

    weights: np.ndarray
    marked: np.ndarray
    source: np.ndarray  # the codes of the environments whose model marked the rows
    method: str | None = None
    checks: dict[str, Check] = field(default_factory=lambda: dict.fromkeys(_CHECKS, Check()))

    def passes(self, **checks: Check) -> bool:
        self.checks |= checks
        return all(check.passed for check in checks.values())


@dataclass(frozen=True)
class _Trial:
    """Cross-validated refits, each compared with the plain model on the same folds."""

    refitter: Refitter
    folds: np.ndarray
    marked: np.ndarray
    unmarked: np.ndarray  # the other rows of the same environments
    price: float

    def best(
        self, methods: dict[str, Reweigh], weights: np.ndarray, plain: Answers
    ) -> tuple[str, dict[str, Check]]:
        """The method that does best from these weights, and its checks."""
        accuracy = _mean(plain.right, weights * self.marked).value
        leans = {"plain_accuracy": Check(accuracy, _MAX_ACCURACY, accuracy <= _MAX_ACCURACY)}
        if accuracy > _MAX_ACCURACY:
            return "", leans | {"gain": Check(), "loss": Check()}
        needed = max(_MIN_GAIN, _SHARE_OF_GUESSING / len(self.refitter.classes) - accuracy)
        results = {}
        for name, reweigh in methods.items():
            refit = self.refitter.answer_held_out(reweigh(weights), self.folds)
            change = refit.right.astype(float) - plain.right
            gain, loss = (
                _mean(change, weights * self.marked),
                _mean(-change, weights * self.unmarked),
            )
            results[name] = {
                "gain": Check(gain.value, needed, gain.value >= needed),
                "loss": _check_loss(gain, loss, self.price),
            }
        name = max(results, key=lambda name: _merit(**results[name]))
        return name, leans | results[name]


def find_shortcut(
    refitter: Refitter, environments: np.ndarray, weights: np.ndarray, rng: np.random.RandomState
) -> ShortcutSearch:
    y = refitter.y
    finding = ShortcutSearch(
        weights, marked=np.zeros(len(y), dtype=bool), source=np.array([], dtype=int)
    )
    if environments.max() == 0:
        return finding
    folds = _stratified_folds(y + len(refitter.classes) * environments, rng.permutation(len(y)))
    levelled = balance_classes(y, environments, weights)

    plain = refitter.answer_held_out(levelled, folds)
    p_value, easy, ratio = compare_difficulty(
        find_hard_rows(plain, y), y, environments, weights, rng
    )
    if not finding.passes(p_value=Check(p_value, _LEVEL, p_value <= _LEVEL)):
        return finding

    marked, unmarked = _mark_rows(refitter, levelled, np.isin(environments, easy))
    finding.source, finding.marked = easy, marked
    enough = min(marked.sum(), unmarked.sum()) >= _MIN_MARKED
    if not finding.passes(n_marked=Check(marked.sum(), _MIN_MARKED, enough)):
        return finding

    lots = rng.permutation(len(y))
    methods: dict[str, Reweigh] = {
        "upweight": lambda weights: upweight(y, marked, weights),
        "subsample": lambda weights: subsample(y, marked, weights, lots),
    }
    trial = _Trial(refitter, folds, marked, unmarked, price=1 + ratio)
    method, checks = trial.best(methods, levelled, plain)
    if not finding.passes(**checks):
        return finding

    # Levelling makes a model forget the environments' prevalences, and so can reweighting. To be
    # sure that neither explains the gain, it must show with the prevalences as they are too.
    balanced = balance_classes(y, np.zeros_like(y), weights)
    if not np.allclose(balanced, levelled, rtol=_SAME_PREVALENCE, atol=0):
        plain = refitter.answer_held_out(balanced, folds)
        if not finding.passes(**trial.best({method: methods[method]}, balanced, plain)[1]):
            return finding
    finding.method, finding.weights = method, methods[method](weights)
    return finding


def _mark_rows(
    refitter: Refitter, weights: np.ndarray, source: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the other rows that a model of the source rows gets wrong, and right."""
    tried = ~source & np.isin(refitter.y, refitter.y[source])
    right = np.zeros_like(tried)
    if tried.any():
        right[tried] = refitter.answer(weights, source, tried).right
    return tried & ~right, right


def _stratified_folds(cells: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Spread every cell over the folds, however small it is and whatever its code."""
    shuffled = np.argsort(lots)
    by_cell = shuffled[np.argsort(pd.factorize(cells[shuffled])[0], kind="stable")]
    return np.argsort(by_cell) % _N_FOLDS


class _Mean(NamedTuple):
    value: float
    error: float


def _mean(values: np.ndarray, weights: np.ndarray) -> _Mean:
    shares = weights / weights.sum()
    mean = shares @ values
    return _Mean(mean, float(np.linalg.norm(shares * (values - mean))))


def _check_loss(gain: _Mean, loss: _Mean, price: float) -> Check:
    """Whether the gain on marked rows is clearly over ``price`` times the loss on the others.

    Marks that are label noise can only be learned by guessing, which loses about what it gains.
    The price rises from 1 to 2 with the share of the errors that the easy environments have too,
    since that share is no sign of a shortcut.
    """
    noise = _STANDARD_ERRORS * np.hypot(gain.error, price * loss.error)
    affordable = (gain.value - noise) / price
    return Check(loss.value, affordable, loss.value < affordable)


def _merit(gain: Check, loss: Check) -> tuple[bool, float]:
    return gain.passed and loss.passed, gain.value - loss.value
