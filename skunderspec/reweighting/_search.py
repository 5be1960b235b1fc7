"""The search for a shortcut: do the environments differ, on which rows, and does a refit help?"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from skunderspec.reweighting._difficulty import compare_environments, find_hard_rows
from skunderspec.reweighting._refitter import Refitter
from skunderspec.reweighting._weights import balance_classes, subsample, upweight

_N_FOLDS = 4
_LEVEL = 0.01
_MIN_MARKED = 10
# Where environments merely drift apart, a model of them all gets most marked rows right.
_MAX_ACCURACY = 0.7
# A refit that merely tilts the boundary gains a little, and stays far below a guess on marked rows.
_MIN_GAIN, _SHARE_OF_GUESSING = 0.1, 0.7
_STANDARD_ERRORS = 1.28  # one-sided, 10%

Reweigh = Callable[[np.ndarray], np.ndarray]


class Check(NamedTuple):
    value: float = np.nan
    limit: float = np.nan
    passed: bool = False


@dataclass
class Finding:
    """The search stops at the first check that fails, and what follows keeps its default."""

    weights: np.ndarray
    marked: np.ndarray
    source: np.ndarray  # the codes of the environments whose model marked the rows
    method: str | None = None
    checks: dict[str, Check] = field(
        default_factory=lambda: dict.fromkeys(
            ["p_value", "n_marked", "plain_accuracy", "gain", "loss"], Check()
        )
    )


def find_shortcut(
    refitter: Refitter, environments: np.ndarray, weights: np.ndarray, rng: np.random.RandomState
) -> Finding:
    y = refitter.y
    finding = Finding(weights, marked=np.zeros(len(y), dtype=bool), source=np.array([], dtype=int))
    if environments.max() == 0:
        return finding
    lots = rng.permutation(len(y))
    folds = _stratified_folds(y + len(refitter.classes) * environments, lots)
    balanced = balance_classes(y, environments, weights)

    plain = refitter.answer_held_out(balanced, folds)
    difficulty = compare_environments(find_hard_rows(plain, y), y, environments, weights, rng)
    finding.checks["p_value"] = Check(difficulty.p_value, _LEVEL, difficulty.p_value <= _LEVEL)
    if not finding.checks["p_value"].passed:
        return finding

    finding.source, marked = difficulty.easy, finding.marked
    in_source = np.isin(environments, difficulty.easy)
    tried = ~in_source & np.isin(y, y[in_source])
    if tried.any():
        marked[tried] = ~refitter.answer(balanced, in_source, tried).right
    unmarked = tried & ~marked
    enough = min(marked.sum(), unmarked.sum()) >= _MIN_MARKED
    finding.checks["n_marked"] = Check(marked.sum(), _MIN_MARKED, enough)
    if not enough:
        return finding

    accuracy = _mean(plain.right[marked], balanced[marked]).value
    finding.checks["plain_accuracy"] = Check(accuracy, _MAX_ACCURACY, accuracy <= _MAX_ACCURACY)
    if accuracy > _MAX_ACCURACY:
        return finding

    # Independent of the folds, which follow the first lots.
    second_lots = rng.permutation(len(y))
    methods: dict[str, Reweigh] = {
        "upweight": lambda weights: upweight(y, marked, weights),
        "subsample": lambda weights: subsample(y, marked, weights, second_lots),
    }
    needed = max(_MIN_GAIN, _SHARE_OF_GUESSING / len(refitter.classes) - accuracy)
    trials = {}
    for name, reweigh in methods.items():
        change = 1.0 * refitter.answer_held_out(reweigh(balanced), folds).right - plain.right
        gain = _mean(change[marked], balanced[marked])
        loss = _mean(-change[unmarked], balanced[unmarked])
        trials[name] = {
            "gain": Check(gain.value, needed, gain.value >= needed),
            "loss": _check_loss(gain, loss, price=1 + difficulty.ratio),
        }
    best = max(trials, key=lambda name: _merit(**trials[name]))
    finding.checks |= trials[best]
    if all(check.passed for check in finding.checks.values()):
        finding.method, finding.weights = best, methods[best](weights)
    return finding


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
