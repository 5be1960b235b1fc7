"""Trial models, each trained on half of the rows and applied to the other half."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skunderspec._evidence import sample_rows, shared_error, split_folds
from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import row_size
from skunderspec._nn.module_inputs import ModuleInputs
from skunderspec._nn.training import Trainer
from skunderspec.invariance._clove import CLOvE, Remedy
from skunderspec.invariance._differences import Outcomes
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._linear import LinearModel
from skunderspec.invariance._row_weights import cluster_near_copies, columns_of, merge_repeated_rows
from skunderspec.invariance._shortfall import LastLayerProbe

_MAX_HELD_OUT_OUTPUTS, _MAX_CELLS_TO_SEARCH = 2**19, 2**24


class Trial(NamedTuple):
    """A model that may be rid of the shortcut, and the plain one, on the same held-out rows."""

    remedy: Remedy
    outputs: np.ndarray
    plain: Outcomes
    collapsed: bool = False
    weights: dict[str, Tensor] | None = None  # if it was trained, and not derived
    spare_contrasts: int | None = None  # see `Directions`

    def pooled_with(self, other: "Trial") -> "Trial":
        return self._replace(
            outputs=np.concatenate([self.outputs, other.outputs]),
            plain=Outcomes(*map(np.concatenate, zip(self.plain, other.plain, strict=True))),
            collapsed=self.collapsed or other.collapsed,
        )


class Half:
    """Trains the plain model on the problem's rows at once, and other models on request."""

    def __init__(self, method: CLOvE, trainer: Trainer, problem: Problem, unseen: Rows) -> None:
        self.method, self.trainer, self.problem = method, trainer, problem
        with trainer.isolated():
            learner = Learner(trainer, problem, penalised=False, name="plain trial")
            if learner.batches.sampled:  # as many passes, over half of the rows
                learner.halve_steps()
            learner.start(method.warm_up)
            method.finish(learner, 0)
            self.unseen = _affordable(merge_repeated_rows(unseen), learner)
            self.plain = learner.outcomes(self.unseen)
            self.linear = LinearModel.of(learner)

    def design_effect(self, trial: Trial) -> float:
        """The factor by which rows that err together overstate the evidence of both halves."""
        rows, (outputs, y, _, draws, sites) = self.unseen, self.plain
        if isinstance(rows.X, ModuleInputs) or len(rows) * row_size(rows.X) > _MAX_CELLS_TO_SEARCH:
            return 1.0
        models, units = np.hstack([outputs, trial.outputs[: len(y)]]), columns_of(rows, "cluster")
        # The other half holds as many again, and each site's own model hides about a third.
        return 1 + 3 * shared_error(rows.X[rows.index], y, models, sites, units[0], draws)

    def penalised(self, name: str, remedy: Remedy, is_hopeless: Callable[[Trial], bool]) -> Trial:
        """The checks ignore the outputs' scale, so most trials can be given up after one stage."""

        def trial() -> Trial:
            outputs, probe = learner.outputs(self.unseen), LastLayerProbe(learner)
            return Trial(remedy, outputs, self.plain, probe.has_collapsed(), weights={})

        with self.trainer.isolated():
            learner = Learner(self.trainer, remedy.applied_to(self.problem), name=f"{name} trial")
            if learner.plan.solver == "lbfgs" and self.trainer.settings.max_iter == "auto":
                learner.halve_steps()
            weight = self.method.bearable_weight(learner)
            learner.start(self.method.warm_up)
            self.method.agree(learner, weight)
            if self.method.needs_agreement(learner.task, weight) and is_hopeless(early := trial()):
                return early
            self.method.finish(learner, weight)
            return trial()._replace(weights=learner.release().state_dict())

    def without_directions(self) -> Trial | None:
        if self.linear is None or (found := self.linear.unstable) is None:
            return None
        outputs = self.linear.outputs_without(found.basis, self.unseen)
        remedy = Remedy(unused=found.basis, refit=True)
        return Trial(remedy, outputs, self.plain, spare_contrasts=found.spare_contrasts)

    def without_column(self, column: int) -> Trial | None:
        if self.linear is None:
            return None
        axis = np.eye(len(self.linear.weights))[:, [column]]
        return Trial(
            Remedy(unused=axis), self.linear.outputs_without(axis, self.unseen), self.plain
        )


def split_in_halves(method: CLOvE, trainer: Trainer, problem: Problem) -> list[Callable[[], Half]]:
    """Each half is trained when it is first called. There are none without two environments."""
    if not problem.rows.columns["environment"].any():
        return []
    seed = trainer.generator.initial_seed() + 2**31  # the final fit's random draws are not touched
    trainer = replace(trainer.trial(), generator=torch.Generator().manual_seed(seed))
    rows = cluster_near_copies(problem.rows)
    codes, y, units = columns_of(rows, "environment", "y", "cluster")
    strata = codes if y.dtype.kind == "f" else np.column_stack([codes, y])
    folds = split_folds(units, 2, strata=strata, random_state=seed)
    if not folds or min(len(np.unique(codes[seen])) for seen, _ in folds) < 2:
        return []

    settings, codes_of_units = trainer.settings, codes[np.unique(units, return_index=True)[1]]
    most_units = np.bincount(codes_of_units).max() // 2 - 1  # that a half has in one environment
    if problem.validation is None and most_units * settings.validation_fraction < 1:
        settings = replace(settings, early_stopping=False)
    if settings.alpha != "auto":  # as strong for each row as in the final fit
        settings = replace(settings, alpha=settings.alpha / 2)

    def half(seen: np.ndarray, unseen: np.ndarray) -> Half:
        own = replace(problem, rows=_subset(rows, seen), start=None, schedule=None)
        return Half(method, replace(trainer, settings=settings), own, _subset(rows, unseen))

    return [cache(partial(half, *fold)) for fold in folds]


def _subset(rows: Rows, positions: np.ndarray) -> Rows:
    return replace(rows, index=rows.index[positions])


def _affordable(rows: Rows, learner: Learner) -> Rows:
    """At most as many rows as training read, and as the test can hold."""
    limit = _MAX_HELD_OUT_OUTPUTS // learner.forward.n_outputs
    if not learner.is_built_in:
        limit = min(limit, learner.plan.max_iter * sum(learner.batches.counts))
    return _subset(rows, sample_rows(len(rows), limit))
