"""The stages by which CLOvE reaches a model that is calibrated in every environment."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._nn.training import Trainer
from skunderspec._parameters import number
from skunderspec.invariance._base import ENVIRONMENT_NETWORK_RULES, EnvironmentNetwork
from skunderspec.invariance._gate import EVIDENCE_COLUMNS, look_for_shortcut
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._rare_classes import match_rare_frequencies
from skunderspec.invariance._refit import refit_outside_the_shortcut
from skunderspec.invariance._row_weights import balance_classes
from skunderspec.invariance._tasks import Task
from skunderspec.invariance._warnings import warn_if_unfinished
from skunderspec.losses._calibration import KERNEL

# Sampling noise adds about 1 / n to the penalty, so a weight in proportion to n is as strong as
# the data can bear.
_WEIGHT_PER_ROW = 0.1
# L-BFGS's long steps can leap the penalty into the basin of a spurious model, unless it is steep.
# Much steeper, and the stage ends too underconfident to recover.
_LBFGS_AGREEMENT_BOOST = 2.0


@dataclass(frozen=True)
class _Objective:
    task: Task
    kernel: str
    weight: float
    shared_weight: float

    def __call__(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        terms = self.task.loss(outputs, batch)
        if not self.weight:
            return terms
        penalty = self.task.penalty(
            kernel=self.kernel, shared_weight=self.shared_weight, unbiased=batch["sampled"]
        )
        value = penalty(self.task.standardised(outputs).T, batch["y"], batch["rows"])
        return {**terms, "penalty": self.weight * value}


class CLOvENetwork(EnvironmentNetwork):
    """The method, for the classifier and the regressor."""

    _rules = {**ENVIRONMENT_NETWORK_RULES, "kernel": KERNEL, "shared_weight": number(0)}  # noqa: RUF012

    kernel: str
    shared_weight: float
    warm_up: int
    shortcut_found_: bool | None
    _evidence: list[dict[str, Any]] | None = None
    _balanced = False

    @property
    def evidence_(self) -> pd.DataFrame | None:
        """What ``penalty_weight="auto"`` saw on held-out rows, with a row for each trial model."""
        check_is_fitted(self)
        if self._evidence is None:
            return None
        return pd.DataFrame(self._evidence, columns=EVIDENCE_COLUMNS).set_index("model")

    def _train(self, trainer: Trainer, problem: Problem) -> Learner:
        weight: Any = self.penalty_weight
        start = None
        if weight != "auto":
            self.shortcut_found_, self._evidence, self._balanced = None, None, False
        elif self._is_warm:
            weight = self.penalty_weight_
        else:
            verdict = look_for_shortcut(trainer, problem, self._run_trial)
            start, self._evidence, self._balanced = (
                verdict.weights,
                verdict.evidence,
                verdict.balanced,
            )
            self.shortcut_found_ = start is not None
            weight = "auto" if self.shortcut_found_ else 0.0
        if self._balanced:
            problem = replace(problem, rows=balance_classes(problem.rows))

        with trainer.isolated():
            learner = self._learner(trainer, problem, penalised=weight != 0, start=start)
            loss = self._objective(learner, weight)
            if start is None and not self._is_warm:
                self._run_first_stages(learner, loss)
            learner.run("calibration", loss)
            self.penalty_weight_ = loss.weight
            match_rare_frequencies(learner)
            warn_if_unfinished(learner, loss, "clove", loss.weight)
            if self.shortcut_found_:
                refit_outside_the_shortcut(learner)
        return learner

    def _run_trial(self, learner: Learner, penalised: bool) -> None:
        loss = self._objective(learner, "auto" if penalised else 0.0)
        self._run_first_stages(learner, loss)
        learner.run("calibration", loss)
        if penalised:
            refit_outside_the_shortcut(learner)

    def _run_first_stages(self, learner: Learner, loss: _Objective) -> None:
        learner.restart_if_untrained()
        if self.warm_up:
            learner.run("warm-up", learner.task.loss, steps=self.warm_up)
        is_gaussian = loss.weight and self.kernel == "gaussian"
        if is_gaussian and self.shared_weight and learner.task.agrees_first:
            boost = _LBFGS_AGREEMENT_BOOST if learner.plan.solver == "lbfgs" else 1.0
            learner.run("agreement", replace(loss, weight=boost * loss.weight, shared_weight=0.0))
            learner.stretch(loss)

    def _objective(self, learner: Learner, weight: float | str) -> _Objective:
        if weight == "auto":
            n_terms = len(learner.batches.counts) if self.kernel == "laplacian" else 1
            weight = _WEIGHT_PER_ROW * learner.n_batch_rows / n_terms
        return _Objective(learner.task, self.kernel, float(weight), self.shared_weight)
