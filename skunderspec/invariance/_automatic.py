"""``penalty_weight="auto"``: whether there is a shortcut, judged on rows that trials have not seen.

Where environments differ at all, a penalty can buy some agreement between them, and on natural
data that only costs accuracy. A shortcut is more particular: the plain model leans on it, its
relation to y differs between environments, and without it the differences are gone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from skunderspec._evidence import Check, checks_table
from skunderspec._nn.training import Trainer
from skunderspec.invariance._clove import CLOvE, Remedy
from skunderspec.invariance._differences import measure_differences
from skunderspec.invariance._learner import Problem
from skunderspec.invariance._row_weights import prevalence_differs, refuse_counts
from skunderspec.invariance._trials import Half, Trial, split_in_halves

EVIDENCE_COLUMNS = ["model", "p_value", "differences", "skill", "collapsed", "passed"]
_DIFFERS, _BEYOND_NOISE = "p-value of equal calibration", "p-value of noise alone"
_DIRECTIONS = "directions in which it differs"
_KEPT, _LEFT = "share of the fit kept", "share of the differences left"


@dataclass(frozen=True)
class Decision:
    remedy: Remedy
    outcome: str | None = None  # None if the weight was given
    evidence: pd.DataFrame | None = None
    checks: pd.DataFrame | None = None
    start: dict[str, Tensor] | None = None  # the weights of the trial that passed

    def record_in(self, estimator: Any) -> None:
        """After the final fit, whose weight a warm start keeps."""
        estimator._remedy = replace(self.remedy, weight=estimator.penalty_weight_)
        estimator.shortcut_found_ = None if self.outcome is None else self.outcome == "removed"
        estimator.outcome_ = self.outcome
        estimator.evidence_, estimator.checks_ = self.evidence, self.checks


def decide(estimator: Any, method: CLOvE, trainer: Trainer, problem: Problem) -> Decision:
    """Take the estimator's ``penalty_weight`` as it is, or find out how to train."""
    if estimator.penalty_weight != 0:
        refuse_counts(problem.rows)
    if estimator.penalty_weight != "auto":
        return Decision(Remedy(float(estimator.penalty_weight)))
    names = getattr(estimator, "feature_names_in_", None)
    if problem.start is None or not estimator.shortcut_found_:
        return _look_for_shortcut(method, trainer, problem, names)
    # A warm start keeps out what was removed, even if its own rows no longer show it.
    earlier = Decision(estimator._remedy, "removed", estimator.evidence_, estimator.checks_)
    if earlier.remedy.weight:
        return earlier
    found = _look_for_shortcut(method, trainer, problem, names)
    return found if found.outcome == "removed" else earlier


def _look_for_shortcut(
    method: CLOvE, trainer: Trainer, problem: Problem, names: np.ndarray | None
) -> Decision:
    evidence: list[list[Any]] = []
    checks: list[Check] = []

    def decision(outcome: str, trial: Trial | None = None) -> Decision:
        table = pd.DataFrame(evidence, columns=EVIDENCE_COLUMNS).set_index("model")
        remedy, start = (Remedy(), None) if trial is None else (trial.remedy, trial.weights)
        return Decision(remedy, outcome, table, checks_table(checks), start)

    if not (halves := split_in_halves(method, trainer, problem)):
        checks.append(Check.not_reached(_DIFFERS, "plain"))
        return decision("no shortcut")

    (first, second), outcome = halves, "no shortcut"
    plain = measure_differences(first().plain)
    differs = Check.at_most(_DIFFERS, plain.p_value if plain.explained > 0 else 1, 0.01, "plain")
    checks.append(differs)
    evidence.append(["plain", plain.p_value, 1.0, 1.0, False, differs.passed])
    checks += _count_directions(first()) if differs.passed else []
    try_penalty = all(check.passed for check in checks)
    if not try_penalty:
        checks += [Check.not_reached(name, "penalised") for name in (_BEYOND_NOISE, _KEPT, _LEFT)]

    best: tuple[Trial, _Verdict] | None = None
    for name, attempt in _attempts(first(), try_penalty, names):
        if (best and name.startswith("penalised")) or (trial := attempt(first())) is None:
            continue
        verdict = _judge(name, judged := trial)
        if not (verdict.passed or verdict.is_hopeless) and (other := attempt(second())):
            verdict = _judge(name, judged := trial.pooled_with(other))
        # Looking for dependent rows takes time, so it waits until it could change the outcome.
        if verdict.passed or (verdict.checks[0].passed and outcome == "no shortcut"):
            draws = judged.plain.draws / first().design_effect(trial)
            verdict = _judge(name, judged._replace(plain=judged.plain._replace(draws=draws)))
        checks += verdict.checks
        is_best = verdict.passed and (best is None or _improves(trial, verdict, *best))
        if is_best or trial.weights is not None:
            evidence.append([name, *verdict.figures, verdict.passed])
        if is_best:
            best = trial, verdict
        outcome = "not removed" if verdict.checks[0].passed else outcome
    return decision("removed", best[0]) if best else decision(outcome)


def _count_directions(half: Half) -> list[Check]:
    """Where many features differ, as on natural data, the penalty can cancel one's differences
    against another's. That passes every later check, and holds at no new environment.
    """
    if half.linear is None or half.linear.n_unstable_errors is None:
        return []
    most = max(half.linear.weights.shape[1] - 1, 1)
    return [Check.at_most(_DIRECTIONS, half.linear.n_unstable_errors, most, "plain")]


def _attempts(
    half: Half, try_penalty: bool, names: np.ndarray | None
) -> Iterator[tuple[str, Callable[[Half], Trial | None]]]:
    """The ways to remove a shortcut, in order. Only the penalty needs any more training."""
    # With enough environments to show every direction, this is more exact than the penalty.
    yield "without unstable directions", Half.without_directions
    if try_penalty:
        # Balancing is right where a prevalence differs by itself, and wrong where X explains it.
        for balanced in [True, False] if prevalence_differs(half.problem.rows) else [False]:
            name = "penalised, balanced" if balanced else "penalised"
            remedy = Remedy(None, balanced, refit=True)
            yield name, partial(Half.penalised, name=name, remedy=remedy, is_hopeless=_is_hopeless)
    for column in half.linear.main_columns() if half.linear else ():
        label = column if names is None else names[column]
        yield f"without column {label}", partial(Half.without_column, column=column)


class _Verdict(NamedTuple):
    checks: list[Check]
    figures: list[Any]  # for `EVIDENCE_COLUMNS`
    is_hopeless: bool  # whether the other half of the rows would be spent in vain

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def _improves(trial: Trial, verdict: _Verdict, earlier: Trial, earlier_verdict: _Verdict) -> bool:
    """For a column. If dropping it does the job, any other model has bent sound weights, or still
    has some of the shortcut.
    """
    first, second = (each.outputs - each.outputs.mean(axis=0) for each in (trial, earlier))
    is_another = np.corrcoef(first.ravel(), second.ravel())[0, 1] < 0.97
    return bool(is_another and verdict.figures[1] < earlier_verdict.figures[1] + 0.02)


def _is_hopeless(trial: Trial) -> bool:
    return _judge("", trial).is_hopeless


def _judge(name: str, trial: Trial) -> _Verdict:
    """Compare a model with its best blend with the plain one, which still has the shortcut."""
    both = measure_differences(trial.plain, trial.outputs)
    beyond_noise = both.beyond_noise or both
    own = measure_differences(trial.plain._replace(outputs=trial.outputs))
    # A blend of two trained models gains by averaging, which is no sign of anything removed.
    whole = both if trial.weights is None else measure_differences(trial.plain)
    kept = own.explained / max(whole.explained, 1e-12)
    left, left_at_most = (own.size(errors) / max(both.size(), 1e-12) for errors in (0, 1))
    # With a numeric target, natural differences are too plain to see for most to lie in a column.
    # What marks a shortcut then is that it helps far more in some environments than in others.
    is_numeric, is_column = trial.plain.y.dtype.kind == "f", trial.weights is None
    by_spread = is_numeric and is_column and len(np.unique(trial.plain.environments)) >= 5
    max_left = 0.9 if by_spread else 0.35
    checks = [
        Check.at_most(_BEYOND_NOISE, beyond_noise.p_value, 0.002, name),
        # A model that keeps more has only traded one environment's errors against another's, as
        # it can with more features than environments.
        Check.at_most(_KEPT, kept, 0.9, name),
        Check.at_most(_LEFT, left_at_most, max_left, name),
    ]
    if trial.weights is not None:
        checks.append(Check.at_most("collapsed", trial.collapsed, 0, name))
    if trial.spare_contrasts is not None:
        checks.append(Check.at_least("contrasts to spare", trial.spare_contrasts, 1, name))
    if is_numeric:
        unstable = both.excess / max(both.explained - own.explained, 1e-12)
        least = 0.03 if by_spread else min(left_at_most, 0.08)
        checks.append(Check.at_least("share of its gain that varies", unstable, least, name))
    if by_spread:
        checks.append(Check.at_least("spread of its gain", both.gain_spread, 0.27, name))
    is_far = beyond_noise.p_value > 0.2 or kept > 0.9 or left > max_left
    is_hopeless = is_far or trial.collapsed or trial.spare_contrasts == 0
    return _Verdict(checks, [own.p_value, left_at_most, kept, trial.collapsed], is_hopeless)
