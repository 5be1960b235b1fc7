"""Copying and calling a torch module that the user supplies."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.module_inputs import Input, map_input, tensors_of
from skunderspec._nn.runtime import prediction_device, users_default_device
from skunderspec._parameters import NONE, Rule

MODULE = NONE | Rule("a torch.nn.Module, or a class or function that returns one", callable)
# A module's activations are unknown and may be far larger than its input: at most 512 rows.
ACTIVATION_CELLS = 4096
_HALF_TYPES = (torch.float16, torch.bfloat16)


def copy_module(module: nn.Module | Callable[..., nn.Module], **arguments: Any) -> nn.Module:
    """A module of our own to train. Call this inside `borrowed_global_generator`."""
    built = _build(module, arguments)
    if isinstance(built, torch.jit.ScriptModule):
        raise ValueError("module is a TorchScript module. Pass the one that it was compiled from.")
    try:
        own = deep_copy(built)  # a function, too, may hand out layers that the user still holds
    except (TypeError, RuntimeError, copy.Error) as error:
        own = built
        if set(own.parameters()) & set(_build(module, arguments).parameters()):
            raise ValueError(
                f"module cannot be copied ({error}), and it is never trained in place. Pass a "
                "function that builds a new one at each call."
            ) from error
    # Small steps would vanish in half precision.
    return own.float() if any(p.dtype in _HALF_TYPES for p in own.parameters()) else own


def _build(module: Any, arguments: dict[str, Any]) -> nn.Module:
    if isinstance(module, nn.Module) and not arguments:
        return module
    try:
        built = (type(module) if isinstance(module, nn.Module) else module)(**arguments)
    except TypeError as error:
        raise ValueError(
            f"module cannot be built from the arguments {sorted(arguments)}: {error}. Give each "
            "of its arguments with set_params(module__name=value)."
        ) from error
    if not isinstance(built, nn.Module):
        raise ValueError(f"module() must return a torch.nn.Module; got {type(built).__name__}.")
    return built


def deep_copy(module: nn.Module) -> Any:
    """Torch refuses to copy a computed tensor, such as the one that ``weight_norm`` keeps."""
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            "warm_start=True continues from the last fit, but the network's layers have changed "
            "since. Undo the change, or set warm_start=False."
        ) from error


def module_dtype(module: nn.Module) -> torch.dtype:
    return first_weight(module).dtype


def first_weight(module: nn.Module) -> Tensor:
    """A tensor with the floating type and the device that the module computes in."""
    floats = (t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
    return next(floats, torch.empty(0, dtype=torch.float32, device="cpu"))


@torch.no_grad()
def rescale_layer(layer: nn.Linear, factor: Tensor | float, shift: Tensor | float) -> None:
    """Make the outputs ``factor * outputs + shift``."""
    layer.weight.mul_(factor)
    layer.bias.mul_(factor).add_(shift)


def set_training(module: nn.Module, training: bool) -> None:
    """Frozen parts stay in evaluation, or dropout and batch statistics would change them."""
    module.train(training)
    for part in _frozen_parts(module) if training else ():
        part.eval()


def _frozen_parts(module: nn.Module) -> list[nn.Module]:
    """The largest submodules that have parameters, and train none of them."""
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if trains and not any(trains):
        return [module]
    return [part for child in module.children() for part in _frozen_parts(child)]


def run_module(module: nn.Module, x: Input, *, mixed_precision: bool = False) -> Tensor:
    """The module's scores, in at least single precision, however it wraps them."""
    x = map_input(Tensor.clone, x)  # a first layer may work in place
    device = tensors_of(x)[0].device
    try:
        with (
            torch.autocast(device.type, torch.bfloat16) if mixed_precision else nullcontext(),
            users_default_device(device),
            _recurrent_layers_differentiable(module),
        ):
            outputs = module(**x) if isinstance(x, dict) else module(x)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, IndexError) as error:
        described = map_input(lambda part: f"shape {tuple(part.shape)} and type {part.dtype}", x)
        raise ValueError(
            f"module failed on a batch of {described}: {error}. It receives the rows of X in "
            "their own shape, and a mapping as keyword arguments. Reshape X, change the module's "
            "first layer, or choose the type with input_dtype, such as 'int64' for token ids."
        ) from error
    scores = scores_in(outputs)
    return scores.float() if scores.dtype in _HALF_TYPES else scores


@contextmanager
def _recurrent_layers_differentiable(module: nn.Module) -> Iterator[None]:
    """cuDNN has no backward pass in evaluation mode. Training without dropout computes the same."""
    layers = module.modules() if torch.is_grad_enabled() else ()
    dropouts = {r: r.dropout for r in layers if isinstance(r, nn.RNNBase) and not r.training}
    for layer in dropouts:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, dropout in dropouts.items():
            layer.training, layer.dropout = False, dropout


def scores_in(outputs: Any) -> Tensor:
    if isinstance(outputs, Mapping):
        scores = outputs.get("logits")
    elif hasattr(outputs, "logits"):
        scores = outputs.logits
    else:
        scores = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    if not isinstance(scores, Tensor):
        keys = f" with the keys {list(outputs)}" if isinstance(outputs, Mapping) else ""
        raise ValueError(
            "module must return one tensor, a tuple that starts with one, or a mapping with "
            f"'logits'; got {type(outputs).__name__}{keys}."
        )
    return scores


def call_module(
    module: nn.Module,
    x: Input,
    n_outputs: int,
    *,
    binary: bool = False,
    mixed_precision: bool = False,
) -> Tensor:
    """The outputs as (n_rows, n_outputs). Two logits of a ``binary`` task become one."""
    outputs, n_rows = run_module(module, x, mixed_precision=mixed_precision), len(tensors_of(x)[0])
    if binary and outputs.shape == (n_rows, 2):
        return outputs[:, 1:] - outputs[:, :1]
    if outputs.numel() != n_rows * n_outputs:
        raise ValueError(
            f"module returned shape {tuple(outputs.shape)} for {n_rows} rows. Give its last layer "
            f"{'1 or 2' if binary else n_outputs} outputs, with no softmax or sigmoid."
        )
    return outputs.reshape(n_rows, n_outputs)


def module_outputs(
    module: nn.Module,
    X: Matrix,
    n_outputs: int,
    *,
    binary: bool = False,
    device: str | torch.device = "cpu",
    cells_per_row: int = ACTIVATION_CELLS,
) -> np.ndarray:
    """Apply a trained module in chunks: (n_samples, n_outputs), float64. It stays on the CPU."""
    target = prediction_device(device)
    placed = module if target.type == "cpu" else deep_copy(module).to(target)
    index = np.arange(X.shape[0])
    rows = Rows(X, index, device=target, dtype=module_dtype(module), single_pass=True)
    with torch.no_grad():
        return np.concatenate(
            [
                to_numpy(call_module(placed, batch["x"], n_outputs, binary=binary))
                for batch in rows.chunks(cells_per_row)
            ]
        )
