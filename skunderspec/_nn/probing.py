"""What a user's module is like: its size, the type that it takes, and how it ends."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skunderspec._nn.batching import Rows
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.module_inputs import Input, tensors_of
from skunderspec._nn.user_modules import module_dtype, run_module, set_training

_SQUASHING = ("sigmoid", "softmax", "special_expit", "hardsigmoid", "log_sigmoid")


def first_rows(module: nn.Module, rows: Rows) -> Input:
    """A small batch with which to look at a module."""
    few = replace(rows, index=rows.index[:2], columns={}, dtype=module_dtype(module))
    return few.whole()["x"]


def activations_per_row(module: nn.Module, x: Input) -> int:
    """How many numbers the module's layers give for each row of a small batch."""
    sizes = [sum(part.numel() for part in tensors_of(x))]

    def count(_: nn.Module, __: Any, outputs: Any) -> None:
        first = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        sizes.append(first.numel() if isinstance(first, Tensor) else 0)

    with ExitStack() as hooks, torch.no_grad():
        for layer in module.eval().modules():
            if not any(layer.children()) or isinstance(layer, nn.MultiheadAttention):
                hooks.enter_context(layer.register_forward_hook(count))
        run_module(module, x)
    return max(1, sum(sizes) // len(tensors_of(x)[0]))


def widest_input(module: nn.Module) -> int:
    return max((math.prod(weight.shape[1:]) for weight in trainable(module)), default=1)


def trainable(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def takes_ids(module: nn.Module, ids: Tensor) -> bool:
    """Whether integers are ids, and not measurements. The module must be in evaluation mode."""
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())
    # Compiled modules hide their layers, and a module for a table may pick out its own ids and
    # compute with the other columns.
    with suppress(ValueError, RuntimeError), torch.set_grad_enabled(embeds):
        x = ids.to(module_dtype(module)).requires_grad_(embeds)
        total = run_module(module, x).sum()
        if not embeds or torch.autograd.grad(total, x, allow_unused=True)[0] is not None:
            return False
    try:
        with torch.no_grad():
            run_module(module, ids)
    except ValueError as error:
        return embeds and not isinstance(error.__cause__, RuntimeError)  # as for an unknown id
    return True


class _LastSquashing(TorchFunctionMode):
    """Keeps the result of the last sigmoid or softmax, be it a layer or a function."""

    name, result = "", torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "").partition(".")[0].strip("_")) in _SQUASHING:
            self.name, self.result = "sigmoid" if name == "special_expit" else name, result
        return result


def closing_squash(run: Callable[[], np.ndarray]) -> str | None:
    """The sigmoid or softmax, if any, that gives the scores which ``run`` computes."""
    with _LastSquashing() as last:
        scores = run()
    # The weights of an attention layer are far more than the scores.
    if last.result.numel() > 2 * scores.size:
        return None
    if last.name == "log_sigmoid" and last.result.numel() < scores.size:
        return None  # the logarithms of both classes' probabilities are logits
    return last.name if np.isin(scores.flat[-1], to_numpy(last.result)) else None


@torch.no_grad()
def refuse_squashed(module: nn.Module, x: Input, targets: np.ndarray | None = None) -> None:
    """A classifier would squash probabilities twice, and a regressor may not reach its targets."""
    was_training = module.training
    layer = closing_squash(lambda: to_numpy(run_module(module.eval(), x)))
    set_training(module, was_training)
    if layer and targets is None:
        raise ValueError(
            f"module ends in a {layer}, but its outputs are read as logits. Remove the {layer}: "
            "predict_proba applies it for you."
        )
    low, high = (-np.inf, 0) if layer == "log_sigmoid" else (0, 1)
    if (
        layer
        and targets is not None
        and np.mean(abs(targets - targets.clip(low, high)) > 0.01) > 0.1
    ):
        raise ValueError(
            f"module ends in a {layer}, but y runs from {targets.min():.3g} to "
            f"{targets.max():.3g}. Remove the {layer}: the outputs are read in the units of y."
        )
