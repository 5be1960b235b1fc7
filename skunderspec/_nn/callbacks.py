"""The skorch callbacks that are part of every stage of training."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from skorch.callbacks import Callback, LRScheduler
from torch import Tensor
from tqdm import tqdm

from skunderspec._nn.net import StageNet, StopTraining
from skunderspec._nn.settings import unnamed
from skunderspec.exceptions import TrainingDivergedError


def schedulers(callbacks: Sequence[Any] | None) -> list[Any]:
    return [c for c in unnamed(callbacks) if isinstance(c, LRScheduler) or c is LRScheduler]


class Progress(Callback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_epoch_end(self, net: StageNet, **_: Any) -> None:
        terms = {name: f"{value:.3g}" for name, value in net.mean_terms.items()}
        self.bar.set_postfix(terms, refresh=False)
        self.bar.update(net.steps_done - self.bar.n)


class RefuseDivergence(Callback):
    def __init__(self, stage: str) -> None:
        self.stage = stage

    def on_epoch_end(self, net: StageNet, **_: Any) -> None:
        broken = [name for name, value in net.mean_terms.items() if not math.isfinite(value)]
        if not broken and not all(p.isfinite().all() for p in net.module_.parameters()):
            broken = ["the weights"]
        if broken:
            raise TrainingDivergedError(
                f"The loss stopped being finite by step {net.steps_done} of {self.stage} (NaN or "
                f"infinity in: {', '.join(broken)}). Lower learning_rate_init or the penalty "
                "weights; with your own module, scale X too."
            )


class Anneal(Callback):
    """Lower each rate to zero over the second half, unless another callback has set it."""

    def on_train_begin(self, net: StageNet, **_: Any) -> None:
        self.initial_ = self.latest_ = [group["lr"] for group in net.optimizer_.param_groups]

    def on_epoch_begin(self, net: StageNet, **_: Any) -> None:
        groups = net.optimizer_.param_groups
        if [group["lr"] for group in groups] == self.latest_:
            factor = min(1, 2 * (1 - net.steps_done / net.max_steps))
            self.latest_ = [factor * rate for rate in self.initial_]
            for group, rate in zip(groups, self.latest_, strict=True):
                group["lr"] = rate


class StopWhenConverged(Callback):
    def __init__(self, tol: float) -> None:
        self.tol = tol

    def on_epoch_end(self, net: StageNet, **_: Any) -> None:
        if len(net.history) > 1:
            before, after = net.history[-2:, "loss"]
            if abs(before - after) <= self.tol * abs(before):
                raise StopTraining


class KeepBest(Callback):
    """Stop after ``patience`` rounds that gain less than ``tol``, and keep the best weights."""

    def __init__(self, patience: int, tol: float) -> None:
        self.patience, self.tol = patience, tol
        self.best_loss_, self.idle_rounds_ = math.inf, 0
        self.best_weights_: dict[str, Tensor] | None = None

    def on_epoch_end(self, net: StageNet, **_: Any) -> None:
        loss = net.history[-1, "validation_loss"]
        self.idle_rounds_ = 0 if loss < self.best_loss_ - self.tol else self.idle_rounds_ + 1
        if loss < self.best_loss_:
            self.best_loss_, self.best_weights_ = loss, copy.deepcopy(net.module_.state_dict())
        if self.idle_rounds_ >= self.patience:
            raise StopTraining

    def on_train_end(self, net: StageNet, **_: Any) -> None:
        if self.best_weights_ is not None:
            net.module_.load_state_dict(self.best_weights_)
