"""From a batch to a network's outputs, (n_outputs, n_rows), and to the features behind them."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from skunderspec._nn.mlp import MLP
from skunderspec._nn.module_inputs import Input, map_input, tensors_of
from skunderspec._nn.user_modules import call_module
from skunderspec.invariance._last_layer import linear_calls


class BuiltInNetwork(MLP):
    unused: Tensor | None = None  # orthonormal directions along which the last weights are 0

    def last_weights(self) -> Tensor:
        weights = self.weights[-1]
        return weights if self.unused is None else weights - self.unused @ (self.unused.T @ weights)

    def head(self, hidden: Any) -> Tensor:
        # With few outputs, the backward product is up to ten times faster in column-major order.
        return hidden @ self.last_weights().T.contiguous().T + self.biases[-1]


@dataclass(frozen=True)
class Forward:
    network: nn.Module
    n_outputs: int
    binary: bool
    mixed_precision: bool = False
    chunk_size: int | None = None

    def __call__(self, x: Any, *, with_features: bool = False) -> tuple[Tensor, Tensor]:
        """Features are what the last linear layer receives if training moves that, else outputs."""
        if isinstance(self.network, BuiltInNetwork):
            features = self.network.hidden(x)
            outputs = self.network.head(features)
            features = features if len(self.network.weights) > 1 else outputs
        else:
            outputs, features = self._in_chunks(x, with_features)
        return outputs.T.contiguous(), features.T

    def first_chunk(self, x: Input) -> Input:
        return map_input(itemgetter(slice(self.chunk_size)), x)

    def _in_chunks(self, x: Input, with_features: bool) -> tuple[Tensor, Tensor]:
        """The backward pass runs each chunk again, with the same dropout, so it is exact."""
        n_rows, size = len(tensors_of(x)[0]), self.chunk_size
        if size is None or n_rows <= size:
            return self._one_pass(x, with_features)
        for layer in self.network.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()  # or a row's output would depend on the chunk that it fell in
        chunks = (map_input(itemgetter(slice(at, at + size)), x) for at in range(0, n_rows, size))
        outputs, features = zip(
            *(checkpoint(self._one_pass, c, with_features, use_reentrant=False) for c in chunks),
            strict=True,
        )
        return torch.cat(outputs), torch.cat(features)

    def _one_pass(self, x: Input, with_features: bool) -> tuple[Tensor, Tensor]:
        if not with_features:
            return (outputs := self._call(x)), outputs
        # The graph tells whether training moves the features, so it is built for validation too.
        wants_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            outputs, calls = linear_calls(self.network, lambda: self._call(x))
        features = calls[-1][1] if calls and calls[-1][1].requires_grad else outputs
        features = features.reshape(len(outputs), -1).to(outputs.dtype)
        return (outputs, features) if wants_graph else (outputs.detach(), features.detach())

    def _call(self, x: Input) -> Tensor:
        options = {"binary": self.binary, "mixed_precision": self.mixed_precision}
        return call_module(self.network, x, self.n_outputs, **options)
