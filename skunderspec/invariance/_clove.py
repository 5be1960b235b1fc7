"""CLOvE's objective, and the stages that minimise it for a given weight."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._nn.training import Trainer
from skunderspec._parameters import number
from skunderspec._saving import stored
from skunderspec.invariance._learner import Learner, Loss, Problem
from skunderspec.invariance._linear import refit_outside_the_shortcut
from skunderspec.invariance._row_weights import balance_environments
from skunderspec.invariance._shortfall import warn_if_unfinished
from skunderspec.invariance._tasks import Classification, Task
from skunderspec.losses import CLOvELoss, CLOvERegressionLoss
from skunderspec.losses._calibration import KERNEL

CLOVE_RULES = {"kernel": KERNEL, "shared_weight": number(0)}


@stored("remedy")
@dataclass(frozen=True)
class Remedy:
    """What training does against a shortcut. The defaults give the plain model."""

    weight: float | None = 0.0  # of the penalty. None: as much as the batches can bear
    balanced: bool = False  # whether each environment is reweighted to the same prevalence
    unused: np.ndarray | None = None  # directions along which a linear model's weights stay 0
    refit: bool = False  # whether to end with `refit_outside_the_shortcut`

    def applied_to(self, problem: Problem) -> Problem:
        return (
            replace(problem, rows=balance_environments(problem.rows)) if self.balanced else problem
        )


@dataclass(frozen=True)
class CLOvE:
    """``loss + weight * (mean_e ||mu_e - mu||^2 + shared_weight * ||mu||^2)``.

    ``mu_e`` is the kernel embedding of the residuals in environment e, and ``mu`` their mean.
    """

    kernel: str
    shared_weight: float
    warm_up: int

    def objective(self, task: Task, weight: float) -> Loss:
        if not weight:
            return task.loss
        kind = CLOvELoss if isinstance(task, Classification) else CLOvERegressionLoss

        def penalised_loss(outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
            miscalibration = kind(
                kernel=self.kernel, shared_weight=self.shared_weight, unbiased=batch["sampled"]
            )
            penalty = miscalibration(task.standardised(outputs).T, batch["y"], batch["rows"])
            return {**task.loss(outputs, batch), "penalty": weight * penalty}

        return penalised_loss

    def train(
        self, trainer: Trainer, problem: Problem, remedy: Remedy, start: dict[str, Tensor] | None
    ) -> Learner:
        """All the stages. ``start`` holds a trial's weights, from which training goes on."""
        is_warm = problem.start is not None and start is None
        if start is not None:
            problem = replace(problem, start=start, schedule=None)
        with trainer.isolated():
            learner = Learner(trainer, remedy.applied_to(problem), penalised=remedy.weight != 0)
            weight = self.bearable_weight(learner) if remedy.weight is None else remedy.weight
            learner.penalty_weight = weight
            learner.leave_unused(remedy.unused)
            if problem.start is None:
                learner.start(self.warm_up)
            if not is_warm:
                self.agree(learner, weight)
            self.finish(learner, weight)
            learner.match_rare_classes()
            warn_if_unfinished(learner, self.objective(learner.task, weight))
            if remedy.refit:
                refit_outside_the_shortcut(learner)
        return learner

    def bearable_weight(self, learner: Learner) -> float:
        """Sampling noise adds about 1 / n to the penalty, so the weight can grow with n."""
        n_terms = len(learner.batches.counts) if self.kernel == "laplacian" else 1
        return learner.n_batch_rows / 10 / n_terms

    def agree(self, learner: Learner, weight: float) -> None:
        """Ask only that the environments agree, if that is needed, and then mend the scale."""
        if self.needs_agreement(learner.task, weight):
            # L-BFGS's long steps can leap the penalty into the basin of a spurious model, unless
            # it is steep. Much steeper, and the stage ends too underconfident to recover.
            steep = weight * (2 if learner.plan.solver == "lbfgs" else 1)
            learner.run("agreement", replace(self, shared_weight=0).objective(learner.task, steep))
            learner.stretch(self.objective(learner.task, weight))

    def finish(self, learner: Learner, weight: float) -> None:
        """The last stage, which minimises the whole objective."""
        learner.run("calibration" if weight else "plain", self.objective(learner.task, weight))

    def needs_agreement(self, task: Task, weight: float) -> bool:
        """A classifier's path to the invariant model runs through underconfident ones.

        They are equally wrong everywhere, and the whole penalty would block them. A regressor's
        errors are standardised, so for it one huge error everywhere would pass for agreement.
        """
        is_smooth = self.kernel == "gaussian"
        return bool(
            weight and self.shared_weight and is_smooth and isinstance(task, Classification)
        )
