"""The stages by which CLOvE reaches a model that is calibrated in every environment."""

from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._nn.settings import resolve
from skunderspec._parameters import number, one_of
from skunderspec.invariance._base import ENVIRONMENT_NETWORK_RULES
from skunderspec.invariance._learner import Learner
from skunderspec.invariance._tasks import Task

CLOVE_RULES = {
    **ENVIRONMENT_NETWORK_RULES,
    "kernel": one_of("gaussian", "laplacian"),
    "shared_weight": number(0),
}
# Sampling noise adds about 1 / n to the penalty, so a weight in proportion to n is as strong as
# the data can bear.
_WEIGHT_PER_ROW = 0.1
# Up to this multiple of its sampling noise, a penalty counts as brought to zero.
_NOISE_MULTIPLE = 2.0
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
        if self.weight:
            terms["penalty"] = self.weight * self._penalty(outputs, batch, batch["sampled"])
        return terms

    def penalty_and_noise(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        penalty = self._penalty(outputs, batch, unbiased=False)
        return {"penalty": penalty, "noise": penalty - self._penalty(outputs, batch, unbiased=True)}

    def _penalty(self, outputs: Tensor, batch: Batch, unbiased: bool) -> Tensor:
        penalty = self.task.penalty(
            kernel=self.kernel, shared_weight=self.shared_weight, unbiased=unbiased
        )
        return penalty(self.task.standardised(outputs).T, batch["y"], batch["rows"])


@dataclass(frozen=True)
class CLOvE:
    """The estimator's parameters that belong to the method."""

    penalty_weight: float | str
    kernel: str
    shared_weight: float
    warm_up: int


def run_clove(estimator: Any, learner: Learner, task: Task) -> float:
    method = CLOvE(*(getattr(estimator, entry.name) for entry in fields(CLOvE)))
    if estimator._is_warm:
        return _continue_clove(learner, task, method, estimator.penalty_weight_)
    return train_clove(learner, task, method)


def _continue_clove(learner: Learner, task: Task, method: CLOvE, weight: float) -> float:
    """Run only the last stage, with the ``weight`` of the fit before unless the user gave one."""
    weight = resolve(method.penalty_weight, weight)
    learner.run("calibration", _Objective(task, method.kernel, weight, method.shared_weight))
    return float(weight)


def train_clove(learner: Learner, task: Task, method: CLOvE) -> float:
    """Run every stage, and return the penalty weight of the last one."""
    weight = resolve(method.penalty_weight, _automatic_weight(learner, method))
    loss = _Objective(task, method.kernel, weight, method.shared_weight)
    learner.restart_if_untrained(task.gain)
    if method.warm_up:
        learner.run("warm-up", task.loss, steps=method.warm_up)
    if not (weight and method.kernel == "gaussian" and method.shared_weight):
        learner.run("calibration", loss)
    elif task.agrees_first:
        boost = _LBFGS_AGREEMENT_BOOST if learner.plan.solver == "lbfgs" else 1.0
        agreement = replace(loss, weight=boost * weight, shared_weight=0.0)
        learner.run("agreement", agreement)
        loss = replace(loss, weight=weight / _excess_over_noise(learner, method, agreement))
        learner.stretch(loss)
        learner.run("calibration", loss)
    else:
        learner.run("calibration", loss)
        if (excess := _excess_over_noise(learner, method, loss)) > 1:
            loss = replace(loss, weight=weight / excess)
            learner.run("relaxation", loss)
    return float(loss.weight)


def _automatic_weight(learner: Learner, method: CLOvE) -> float:
    weight = _WEIGHT_PER_ROW * learner.n_batch_rows
    is_a_sum = method.kernel == "laplacian"
    return weight / len(learner.batches.counts) if is_a_sum else weight


def _excess_over_noise(learner: Learner, method: CLOvE, loss: _Objective) -> float:
    """By what factor the environments still differ beyond chance, or 1 if they do not.

    Differences that no model removes, such as in prevalence, are as good as noise: pressing on
    them at full weight would only cost accuracy. A weight that the user gave is left as it is.
    """
    if method.penalty_weight != "auto":
        return 1.0
    measured = learner.measure(loss.penalty_and_noise)
    penalty, noise = measured["penalty"], measured["noise"]
    return penalty / noise if penalty > _NOISE_MULTIPLE * noise > 0 else 1.0
