"""Whether the penalty is worth its cost, judged on rows that the trial models have not seen.

Where environments differ at all, a penalty can buy some agreement between them, and on natural
data that only costs accuracy. A shortcut is more particular: the plain model leans on it, and
without it the differences are gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skunderspec._nn.batching import Rows
from skunderspec._nn.training import Trainer
from skunderspec.invariance._differences import Differences
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._row_weights import (
    balance_classes,
    merge_repeated_rows,
    prevalence_differs,
    split_in_half,
)
from skunderspec.invariance._shortfall import LastLayerProbe
from skunderspec.invariance._tasks import Classification

EVIDENCE_COLUMNS = ["model", "p_value", "differences", "skill", "collapsed", "passed"]
# Of the test that the plain model's calibration differs between environments.
_LEVEL = 0.01
# The share of those differences that the penalised model may keep, one standard error included.
_MAX_DIFFERENCES = 0.35
# The share of the plain model's skill that it may keep. A model that keeps more has only traded
# one environment's errors against another's, as it can with more features than environments.
_MAX_SKILL = 0.9
_MAX_HELD_OUT_OUTPUTS = 2**19


@dataclass(frozen=True)
class Verdict:
    evidence: list[dict[str, Any]]  # a record for each trial model, by `EVIDENCE_COLUMNS`
    weights: dict[str, Tensor] | None = None  # of the penalised model that passed, if one did
    balanced: bool = False  # whether that one was trained on balanced classes


def look_for_shortcut(
    trainer: Trainer, problem: Problem, train: Callable[[Learner, bool], Any]
) -> Verdict:
    """``train(learner, penalised)`` runs a method. The final fit's random draws are not touched."""
    seed = trainer.generator.initial_seed() + 2**31
    trainer = replace(trainer.trial(), generator=torch.Generator().manual_seed(seed))
    rng, has_classes = np.random.default_rng(seed), isinstance(problem.task, Classification)
    strata = ["environment", "y"] if has_classes else ["environment"]
    seen, unseen = split_in_half(problem.rows, rng, strata)
    if len(np.unique(unseen.columns["environment"][unseen.index])) < 2:
        return Verdict([])
    if _is_too_small_to_validate(trainer, replace(problem, rows=seen)):
        trainer = replace(trainer, settings=replace(trainer.settings, early_stopping=False))
    if (alpha := trainer.settings.alpha) != "auto":  # as strong for each row as in the final fit
        trainer = replace(trainer, settings=replace(trainer.settings, alpha=alpha / 2))
    unseen = merge_repeated_rows(unseen)

    def trial(
        rows: Rows, name: str, *, penalised: bool
    ) -> tuple[Differences, bool, dict[str, Tensor]]:
        with trainer.isolated():
            learner = Learner(trainer, replace(problem, rows=rows), penalised=penalised)
            learner.stage_prefix = f"{name} trial: "
            if not penalised and learner.batches.sampled:  # as many passes, over half of the rows
                learner.plan = replace(learner.plan, max_iter=-(-learner.plan.max_iter // 2))
            train(learner, penalised)
            found = learner.differences(_affordable(unseen, learner, rng))
            collapsed = penalised and LastLayerProbe(learner).has_collapsed()
            return found, collapsed, learner.release().state_dict()

    plain = trial(seen, "plain", penalised=False)[0]
    differs = plain.p_value < _LEVEL and plain.skill > 0
    evidence = [_record("plain", plain.p_value, 1.0, 1.0, False, differs)]
    if not differs:
        return Verdict(evidence)
    # Balancing is right where a prevalence differs by itself, and wrong where X explains it.
    for balanced in [True, False] if has_classes and prevalence_differs(seen) else [False]:
        name = "penalised, balanced" if balanced else "penalised"
        rows = balance_classes(seen) if balanced else seen
        found, collapsed, weights = trial(rows, name, penalised=True)
        left, skill = found.size(standard_errors=1) / plain.size(), found.skill / plain.skill
        passed = left <= _MAX_DIFFERENCES and skill <= _MAX_SKILL and not collapsed
        evidence.append(_record(name, found.p_value, left, skill, collapsed, passed))
        if passed:
            return Verdict(evidence, weights, balanced)
    return Verdict(evidence)


def _record(*values: Any) -> dict[str, Any]:
    return dict(zip(EVIDENCE_COLUMNS, values, strict=True))


def _is_too_small_to_validate(trainer: Trainer, problem: Problem) -> bool:
    largest = np.bincount(problem.rows.columns["environment"][problem.rows.index]).max()
    return problem.validation is None and largest * trainer.settings.validation_fraction < 1


def _affordable(rows: Rows, learner: Learner, rng: np.random.Generator) -> Rows:
    """At most as many rows as training read, and as the test can hold."""
    limit = _MAX_HELD_OUT_OUTPUTS // learner.forward.n_outputs
    if not learner.is_built_in:
        limit = min(limit, learner.plan.max_iter * sum(learner.batches.counts))
    if len(rows) <= limit:
        return rows
    return replace(rows, index=np.sort(rng.choice(rows.index, limit, replace=False)))
