"""Finding a network's last linear layer, and rescaling the network's outputs through it."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from skunderspec._nn.mlp import MLP
from skunderspec._nn.module_inputs import Input
from skunderspec._nn.user_modules import run_module

_FACTORS = [1.1**power for power in range(16)]


@torch.no_grad()
def stretch_last_layer(network: nn.Module, x: Input, objective: Callable[[], Tensor]) -> None:
    """Spread the last layer's outputs about their mean, as far as lowers ``objective`` most.

    An invariant model is calibrated once it is rescaled, but gradient descent may not get there:
    the nearer way to lower an underconfident model's miscalibration is towards a constant.
    """
    layer = _last_layer(network, x)
    if layer is None:
        return
    weight, bias, mean = layer
    original_weight, original_bias = weight.clone(), bias.clone()

    def stretched(factor: float) -> Tensor:
        weight.copy_(factor * original_weight)
        bias.copy_(factor * original_bias + (1 - factor) * mean)
        return objective()

    stretched(_FACTORS[int(torch.stack([stretched(factor) for factor in _FACTORS]).argmin())])


@torch.no_grad()
def output_layer(module: nn.Module, x: Input) -> tuple[nn.Linear, Tensor] | None:
    """The trainable linear layer that gives the module's outputs, if any, and those outputs."""
    if (call := _last_trainable_call(module, x)) is None:
        return None
    layer, inputs, outputs = call
    own = _apply(layer, inputs).reshape(-1, layer.out_features)
    is_last = own.numel() == outputs.numel() and (own.flatten() == outputs.flatten()).all()
    return (layer, own) if is_last else None


def guess_bias(module: nn.Module, n_outputs: int) -> Tensor | None:
    """The last trainable bias that has an entry for each output."""
    shapes = {(n_outputs,), (max(2, n_outputs),)}
    for name, parameter in reversed(list(module.named_parameters())):
        if name.endswith("bias") and parameter.requires_grad and parameter.shape in shapes:
            return parameter
    return None


def _apply(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Not through ``forward``, in which a subclass may do anything."""
    return nn.functional.linear(inputs.to(layer.weight.dtype), layer.weight, layer.bias)


def _last_trainable_call(module: nn.Module, x: Input) -> tuple[nn.Linear, Tensor, Tensor] | None:
    """The last linear layer that ran, if training moves it, its input and the module's outputs."""
    outputs, calls = linear_calls(module, lambda: run_module(module, x))
    if not calls:
        return None
    layer, inputs = calls[-1]
    if not (isinstance(inputs, Tensor) and inputs.shape[-1:] == (layer.in_features,)):
        return None
    if layer.bias is None or not (layer.weight.requires_grad and layer.bias.requires_grad):
        return None
    return layer, inputs, outputs


def _last_layer(network: nn.Module, x: Input) -> tuple[Tensor, Tensor, Tensor] | None:
    """The weight, bias and mean output of the last linear layer that ran, if training moves it."""
    if isinstance(network, MLP):
        return network.weights[-1], network.biases[-1], network(x).mean(dim=0)
    if (call := _last_trainable_call(network, x)) is None:
        return None
    layer, inputs, _ = call
    return layer.weight, layer.bias, _apply(layer, inputs).reshape(-1, layer.out_features).mean(0)


def linear_calls(
    module: nn.Module, forward: Callable[[], Tensor]
) -> tuple[Tensor, list[tuple[nn.Linear, Tensor]]]:
    """The result of ``forward()``, and each linear layer that it ran, with its input."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                hook = layer.register_forward_pre_hook(
                    lambda called, args: calls.extend((called, value) for value in args)
                )
                hooks.enter_context(hook)
        return forward(), calls
