"""What a user's module is like: its size, the type that it takes, and how it ends."""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from skunderspec._nn.batching import Rows
from skunderspec._nn.module_inputs import Input, tensors_of
from skunderspec._nn.user_modules import module_dtype, run_module, set_training
from skunderspec._warn import warn

# Activations of one batch, and of one pass through the module, which take 4 bytes each and are
# kept for the backward pass.
_BATCH_CELLS, _PASS_CELLS = 2**25, 2**27
MIN_BATCH_SIZE = 32
# Fine-tuning is known to work near 1e-4 for 20 million weights, and near 2e-5 for 110 million.
_RATE_TIMES_WEIGHTS, _MIN_RATE = 2e3, 2e-5
_SQUASHING = {"SigmoidBackward0": "Sigmoid", "SoftmaxBackward0": "Softmax"}
_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "UnsafeView", "ToCopy")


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


def rows_per_batch(activations: int) -> int:
    return max(MIN_BATCH_SIZE, _BATCH_CELLS // activations)


def rows_per_pass(activations: int) -> int:
    return max(1, _PASS_CELLS // activations)


def rate_for(module: nn.Module, small_rate: float) -> float:
    """``small_rate``, lowered for a module with millions of weights to train."""
    n_weights = sum(weight.numel() for weight in trainable(module))
    return min(small_rate, max(_MIN_RATE, _RATE_TIMES_WEIGHTS / max(1, n_weights)))


def widest_input(module: nn.Module) -> int:
    return max((math.prod(weight.shape[1:]) for weight in trainable(module)), default=1)


def trainable(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def takes_ids(module: nn.Module, ids: Tensor) -> bool:
    """Whether integers go to an embedding. If other layers need floats of them, they do not."""
    if not any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules()):
        return False
    # A module for a table may pick out its own ids, and compute with the other columns.
    with suppress(ValueError, RuntimeError), torch.enable_grad():
        x = ids.to(module_dtype(module)).requires_grad_()
        if torch.autograd.grad(run_module(module, x).sum(), x, allow_unused=True)[0] is not None:
            return False
    try:
        with torch.no_grad():
            run_module(module, ids)
    except ValueError as error:
        return not isinstance(error.__cause__, RuntimeError)  # an unknown id is an IndexError
    return True


def warn_if_squashed(module: nn.Module, x: Input) -> None:
    """Read the last operation from the graph, so that a function counts as well as a layer."""
    was_training = module.training
    with torch.enable_grad():
        node = run_module(module.eval(), x).grad_fn
    set_training(module, was_training)
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    if node is not None and (layer := _SQUASHING.get(node.name())):
        warn(
            f"module ends in a {layer}, but its outputs are read as logits, so they are squashed "
            f"twice and it will learn badly. Remove the {layer}."
        )
