"""The built-in network: a torch module while it trains, NumPy arrays once it is fitted."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skunderspec._nn.inputs import Matrix, chunk_slices
from skunderspec._nn.scaling import Scaling
from skunderspec._tensors import from_tensor

NEGATIVE_SLOPE = 0.01
_MAX_LAYER_WEIGHTS = 2**29  # 8 GB, with their gradients and Adam's state


def leaky_relu(values: Tensor) -> Tensor:
    return nn.functional.leaky_relu(values, NEGATIVE_SLOPE)


def initial_weights(
    shape: Sequence[int], fan_in: int, generator: torch.Generator, dtype: torch.dtype
) -> Tensor:
    """Torch's default for a linear layer, drawn without touching the global generator."""
    if math.prod(shape) > _MAX_LAYER_WEIGHTS:
        raise ValueError(
            f"A layer of shape {tuple(shape)} has {math.prod(shape):,} weights, and the limit is "
            f"{_MAX_LAYER_WEIGHTS:,}. Lower hidden_layer_sizes, or the number of features."
        )
    return (2 * torch.rand(*shape, generator=generator, dtype=dtype) - 1) / fan_in**0.5


def to_numpy(tensor: Tensor) -> np.ndarray:
    return np.array(from_tensor(tensor), np.float64, order="C")


class MLP(nn.Module):
    """A perceptron with the given layer sizes, inputs and outputs included.

    ``output_gain`` scales the last layer's start: near 0, training begins at a constant.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        generator: torch.Generator,
        *,
        dtype: torch.dtype = torch.float32,
        output_gain: float = 1.0,
        activation: Callable[[Tensor], Tensor] = leaky_relu,
    ) -> None:
        super().__init__()
        shapes = list(pairwise(sizes))
        weights = [initial_weights(shape, shape[0], generator, dtype) for shape in shapes]
        biases = [initial_weights(shape[1:], shape[0], generator, dtype) for shape in shapes]
        weights[-1] *= output_gain
        biases[-1] *= output_gain
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(biases)
        self.activation = activation

    def hidden(self, x: Any) -> Any:
        """The last layer's input: ``x`` itself for a linear model."""
        for layer in range(len(self.weights) - 1):
            x = self.activation(x @ self.weights[layer] + self.biases[layer])
        return x

    def head(self, hidden: Any) -> Tensor:
        return hidden @ self.weights[-1] + self.biases[-1]

    def forward(self, x: Any) -> Tensor:
        return self.head(self.hidden(x))

    def export(self, scaling: Scaling | None = None) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The coefficients and intercepts of each layer, in the units of the unscaled X."""
        coefs, intercepts = list(map(to_numpy, self.weights)), list(map(to_numpy, self.biases))
        if scaling is not None:
            coefs[0], intercepts[0] = scaling.absorb(coefs[0], intercepts[0])
        return coefs, intercepts


def mlp_state(
    coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray], scaling: Scaling
) -> dict[str, Tensor]:
    """The reverse of `MLP.export`: weights to load into a network that takes scaled rows."""
    gain = scaling.gain[:, None]
    first = np.divide(coefs[0], gain, out=np.zeros(coefs[0].shape), where=gain > 0)
    layers = {
        "weights": [first, *coefs[1:]],
        "biases": [intercepts[0] + scaling.mean @ coefs[0], *intercepts[1:]],
    }
    return {f"{kind}.{i}": torch.tensor(a) for kind in layers for i, a in enumerate(layers[kind])}


def mlp_outputs(
    coefs: Sequence[np.ndarray],
    intercepts: Sequence[np.ndarray],
    X: Matrix,
    scaling: Scaling | None = None,
) -> np.ndarray:
    """Apply an exported leaky-ReLU network in chunks: (n_samples, n_outputs), float64.

    The weights have absorbed the ``scaling``, all but its bounds.
    """
    outputs = np.empty((X.shape[0], coefs[-1].shape[1]))
    for rows in chunk_slices(X.shape[0], max(max(coef.shape) for coef in coefs)):
        values = (scaling.bound(X[rows]) if scaling else X[rows]) @ coefs[0] + intercepts[0]
        for coef, intercept in zip(coefs[1:], intercepts[1:], strict=True):
            values = np.maximum(values, NEGATIVE_SLOPE * values) @ coef + intercept
        outputs[rows] = values
    return outputs
