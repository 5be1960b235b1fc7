"""The stages by which CLOvE reaches a model that is calibrated in every environment."""

from dataclasses import dataclass, replace

from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._parameters import number, one_of
from skunderspec.invariance._base import ENVIRONMENT_NETWORK_RULES
from skunderspec.invariance._tasks import Task
from skunderspec.invariance._trainer import Trainer, resolve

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


def train_clove(trainer: Trainer, task: Task) -> float:
    """Run every stage, and return the penalty weight of the last one."""
    settings = trainer.settings
    weight = resolve(settings.penalty_weight, _automatic_weight(trainer))
    loss = _Objective(task, settings.kernel, weight, settings.shared_weight)
    trainer.restart_if_untrained(task.gain)
    if settings.warm_up:
        trainer.run("warm-up", task.loss, steps=settings.warm_up)
    if not (weight and settings.kernel == "gaussian" and settings.shared_weight):
        trainer.run("calibration", loss)
    elif task.agrees_first:
        boost = _LBFGS_AGREEMENT_BOOST if trainer.solver == "lbfgs" else 1.0
        agreement = replace(loss, weight=boost * weight, shared_weight=0.0)
        trainer.run("agreement", agreement)
        loss = replace(loss, weight=weight / _excess_over_noise(trainer, agreement))
        trainer.stretch(loss)
        trainer.run("calibration", loss)
    else:
        trainer.run("calibration", loss)
        if (excess := _excess_over_noise(trainer, loss)) > 1:
            loss = replace(loss, weight=weight / excess)
            trainer.run("relaxation", loss)
    return float(loss.weight)


def _automatic_weight(trainer: Trainer) -> float:
    weight = _WEIGHT_PER_ROW * trainer.n_batch_rows
    is_a_sum = trainer.settings.kernel == "laplacian"
    return weight / len(trainer.batches.counts) if is_a_sum else weight


def _excess_over_noise(trainer: Trainer, loss: _Objective) -> float:
    """By what factor the environments still differ beyond chance, or 1 if they do not.

    Differences that no model removes, such as in prevalence, are as good as noise: pressing on
    them at full weight would only cost accuracy. A weight that the user gave is left as it is.
    """
    if trainer.settings.penalty_weight != "auto":
        return 1.0
    measured = trainer.measure(loss.penalty_and_noise)
    penalty, noise = measured["penalty"], measured["noise"]
    return penalty / noise if penalty > _NOISE_MULTIPLE * noise > 0 else 1.0
