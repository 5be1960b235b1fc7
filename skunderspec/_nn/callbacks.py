"""The user's skorch callbacks, and those that are part of every stage of training."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from types import SimpleNamespace
from typing import Any

from skorch.callbacks import Callback, Checkpoint, LRScheduler, ParamMapper, TrainEndCheckpoint
from skorch.history import History
from skorch.utils import freeze_parameter, params_for, unfreeze_parameter
from torch import Tensor, nn
from tqdm import tqdm

from skunderspec._nn.net import StageNet, StopTraining
from skunderspec.exceptions import TrainingDivergedError


def build_callbacks(given: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Instances with their ``params``, such as ``{"stop__patience": 3}``, named as in skorch."""
    kinds = [item if isinstance(item, type) else type(item) for item in given]
    unused, built = {name.partition("__")[0] for name in params}, []
    for position, (item, kind) in enumerate(zip(given, kinds, strict=True)):
        number = f"_{kinds[: position + 1].count(kind)}" if kinds.count(kind) > 1 else ""
        name, callback = item if isinstance(item, tuple) else (kind.__name__ + number, item)
        callback, own = params.get(name, callback), params_for(name, params)
        unused.discard(name)
        if isinstance(callback, type):
            built.append(callback(**own))
        elif callback is not None:
            # Any other stays the user's own object, from which they may read what it recorded.
            is_changed = own or isinstance(callback, ParamMapper | LRScheduler)
            built.append(copy.copy(callback) if is_changed else callback)
            built[-1].set_params(**own)
    if unused:
        raise ValueError(
            f"callbacks__{min(unused)} is set, but no callback has that name. Pass it in callbacks "
            f"as the pair ({min(unused)!r}, callback)."
        )
    return built


def freeze_from_the_start(
    module: nn.Module, callbacks: Sequence[Any], param_groups: Sequence[tuple[str, dict]]
) -> None:
    """Freeze what skorch would hold still in the first epoch, since weights also move before it."""
    net = SimpleNamespace(history=History([{"batches": []}]))
    for mapper in (c.initialize() for c in callbacks if isinstance(c, ParamMapper)):
        with suppress(AttributeError, LookupError):  # a schedule that looks at the training so far
            if (change := mapper.schedule(net)) in (freeze_parameter, unfreeze_parameter):
                for _, weight in mapper.filter_parameters(
                    mapper.patterns, module.named_parameters()
                ):
                    change(weight)
    for name, weight in module.named_parameters():
        groups = (group for pattern, group in param_groups if fnmatch(name, pattern))
        if next(groups, {}).get("lr") == 0:
            freeze_parameter(weight)


def sets_the_rate(callback: Any) -> bool:
    return isinstance(callback, LRScheduler)


def saves_weights(callback: Any) -> bool:
    return isinstance(callback, Checkpoint | TrainEndCheckpoint) and callback.f_params is not None


def saves_at_the_end(callback: Any) -> bool:
    return isinstance(callback, TrainEndCheckpoint)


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
        if not broken and not math.isfinite(
            sum(p.detach().sum() for p in net.module_.parameters())
        ):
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
