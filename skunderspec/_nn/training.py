"""The one training core, on which every method runs its stages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import nn
from tqdm import tqdm

from skunderspec._nn.batching import Batch
from skunderspec._nn.callbacks import (
    Anneal,
    KeepBest,
    Progress,
    RefuseDivergence,
    StopWhenConverged,
    saves_at_the_end,
    saves_weights,
    sets_the_rate,
)
from skunderspec._nn.net import History, Objective, StageNet
from skunderspec._nn.runtime import CPU, borrowed_global_generator
from skunderspec._nn.settings import Settings

__all__ = ["STEPS_PER_ROUND", "History", "Objective", "Trainer"]

# A round is what skorch's callbacks know as an epoch.
STEPS_PER_ROUND = {"adam": 25, "lbfgs": 10}


@dataclass(frozen=True)
class Trainer:
    """Trains any module on any batches, and keeps the history of one fit.

    Copies made by `trial` or `dataclasses.replace` add to the same history.
    """

    settings: Settings
    generator: torch.Generator
    device: torch.device = CPU
    n_classes: int = 0  # for scoring callbacks; 0 for a numeric target
    history: History = field(default_factory=list)
    _steps: list[int] = field(default_factory=list)
    _last_watched: list[StageNet] = field(default_factory=list)

    @property
    def n_steps(self) -> int:
        return sum(self._steps)

    def trial(self) -> Self:
        """A trainer for work that is not the final fit, and that callbacks therefore never see."""
        return replace(self, settings=replace(self.settings, callbacks=()))

    def finish(self, module: nn.Module) -> None:
        """Let a ``TrainEndCheckpoint`` hold the fitted module, as it is after its last stage."""
        for net in self._last_watched:
            net.module_, net.output_units = module, None
            for callback in filter(saves_at_the_end, self.settings.callbacks):
                callback.on_train_end(net)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Build and train inside this, so that a user's module is seeded and leaves no trace."""
        with ExitStack() as stack:
            # A caller's autocast would blur the penalties, and its cache keep the first weights.
            if torch.amp.is_autocast_available(kind := self.device.type):
                stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
            if self.settings.module is not None:
                stack.enter_context(borrowed_global_generator(self.generator, self.device))
            yield

    def run(
        self,
        module: nn.Module,
        objective: Objective,
        batches: Iterator[Batch],
        *,
        stage: str,
        steps: int,
        learning_rate: float = 1e-3,
        solver: Literal["adam", "lbfgs"] = "adam",
        weight_decay: float = 0.0,
        validation: Callable[[], Iterable[Batch]] | None = None,
        output_units: tuple[nn.Linear, float, float] | None = None,
    ) -> None:
        """Train ``module`` in place with a fresh optimiser, and leave it in evaluation mode.

        "adam" stands for the user's optimiser too. Its rate falls to zero over the second half,
        unless a callback schedules it. L-BFGS wants the same full batch each time, and stops once
        a round lowers the loss by less than the fraction ``tol``.

        If a user's module trains on a standardised target, ``output_units`` is its last layer, and
        the factor and shift that lead back. Checkpoints are in those units.
        """
        settings = self.settings
        if hasattr(module, "user_modules") and any(map(saves_weights, settings.callbacks)):
            raise ValueError(
                "An ensemble trains many copies of module, so a checkpoint would load into none. "
                "Remove it from callbacks. Save the fitted ensemble with joblib, or a "
                "member(i).module_, and keep the best weights with early_stopping=True."
            )
        own: list[Any] = [RefuseDivergence(stage)]
        last: list[Any] = []
        if solver == "lbfgs":
            last.append(StopWhenConverged(settings.tol))
        elif not any(map(sets_the_rate, settings.callbacks)):
            own.append(Anneal())
        if settings.early_stopping and validation is not None:
            last.append(KeepBest(settings.n_iter_no_change, settings.tol))

        optimizer, options = self._optimizer(solver, learning_rate, weight_decay)
        with tqdm(total=steps, desc=stage, unit="step", disable=not settings.verbose) as bar:
            net = StageNet(
                module,
                criterion=nn.Identity,
                callbacks=[Progress(bar), *own, *settings.callbacks, *last],
                device=self.device,
                optimizer=optimizer,
                **{
                    f"optimizer__{k}": v
                    for k, v in {**options, **settings.optimizer_params}.items()
                },
            )
            net.is_watched, net.n_classes = bool(settings.callbacks), self.n_classes
            net.is_full_batch, net.output_units = solver == "lbfgs", output_units
            net.added_decay = weight_decay if settings.optimizer is not None else 0.0
            net.run(objective, batches, validation, steps, STEPS_PER_ROUND[solver])
        module.eval().zero_grad()
        self.history.extend({"stage": stage, **record} for record in net.records())
        self._steps.append(net.steps_done)
        if net.is_watched:
            self._last_watched[:] = [net]

    def _optimizer(self, solver: str, rate: float, decay: float) -> tuple[Any, dict[str, Any]]:
        if solver == "lbfgs":
            return torch.optim.LBFGS, {
                "lr": 1.0,
                "line_search_fn": "strong_wolfe",
                "history_size": 20,
                "max_eval": 5 * STEPS_PER_ROUND[solver],
                "tolerance_change": 1e-12,
            }
        if self.settings.optimizer is not None:
            return self.settings.optimizer, {"lr": rate}
        is_chosen = {"foreach", "differentiable"} & self.settings.optimizer_params.keys()
        is_fused = self.device.type in ("cpu", "cuda") and not is_chosen
        return torch.optim.Adam, {"lr": rate, "weight_decay": decay, "fused": is_fused or None}
