"""Several networks of one architecture that train as a single torch module.

Inputs are flat: (B, D) if the members share them, else (M, B, D). Logits are (M, B, C), where C
is 1 for two classes. A member's *score* is its logit for two classes. For more it is one class's
logit minus the mean logit, since adding the same function to all logits changes no prediction.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from skunderspec._nn.batching import Batch
from skunderspec._nn.mlp import NEGATIVE_SLOPE, initial_weights, leaky_relu
from skunderspec._nn.probing import trainable
from skunderspec._nn.user_modules import call_module, module_dtype
from skunderspec.losses._member_penalties import DenseGradients, FactoredGradients

NO_GRADIENTS = (
    "Token ids, mappings and Datasets have no input gradients. To see what a member relies on, "
    "use diagnose(...).top_rows()."
)


class StackedMLP(nn.Module):
    """Perceptrons with weights (M, n_out, n_in) and biases (M, n_out, 1)."""

    mask: Tensor | None

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)
        self.register_buffer("mask", None)

    @classmethod
    def random(cls, n_members: int, sizes: Sequence[int], generator: torch.Generator) -> Self:
        def draw(n_out: int, n_in: int, fan_in: int) -> Tensor:
            return initial_weights((n_members, n_out, n_in), fan_in, generator, torch.float32)

        return cls(
            [draw(n_out, n_in, n_in) for n_in, n_out in pairwise(sizes)],
            [draw(n_out, 1, n_in) for n_in, n_out in pairwise(sizes)],
        )

    def __len__(self) -> int:
        return len(self.weights[0])

    def restrict(self, mask: np.ndarray | None) -> None:
        """Let member m see only the features in ``mask[m]``, or with None all of them again."""
        first = self.weights[0]
        if self.mask is not None:
            first.data *= self.mask
        self.mask = None if mask is None else torch.tensor(mask[:, None]).to(first)

    def shift(self, offsets: np.ndarray) -> None:
        """Add (M, C) to the logits."""
        self.biases[-1].data += torch.tensor(offsets[..., None]).to(self.biases[-1])

    def read(self, batch: Batch) -> Tensor:
        return batch["x"]

    def layers(self) -> tuple[list[Tensor], list[Tensor]]:
        first, *later = self.weights.parameters()
        seen = first if self.mask is None else first * self.mask
        return [seen, *later], list(self.biases.parameters())

    def forward(self, x: Tensor) -> Tensor:
        return _layer_outputs(x, *self.layers())[-1].mT

    def with_gradients(
        self, x: Tensor, classes: Tensor | None = None
    ) -> tuple[Tensor, FactoredGradients]:
        """The logits, and the score's input gradient in closed form: no double backward."""
        weights, biases = self.layers()
        *hidden, logits = _layer_outputs(x, weights, biases)
        if len(hidden) == logits.shape[1] == 1:
            # With the last layer folded into the first, the factor per row needs no backward pass.
            return logits.mT, FactoredGradients(
                _slopes_of(hidden[0]).mT, weights[1].mT * weights[0]
            )
        sensitivity = _score_weights(logits.mT, classes).mT
        for weight, output in zip(weights[:0:-1], hidden[::-1], strict=True):
            # With one output the product is a broadcast, and much quicker as one.
            carried = weight.mT * sensitivity if weight.shape[1] == 1 else weight.mT @ sensitivity
            sensitivity = carried * _slopes_of(output)
        return logits.mT, FactoredGradients(sensitivity.expand(-1, -1, len(x)).mT, weights[0])


def _layer_outputs(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    """Each layer's output before its activation, as (M, n_out, B)."""
    if x.ndim == 2:
        flat = torch.addmm(biases[0].flatten(0, 1), weights[0].flatten(0, 1), x.T)
        outputs = [flat.view(len(weights[0]), -1, len(x))]
    else:
        outputs = [torch.baddbmm(biases[0], weights[0], x.mT)]
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        outputs.append(torch.baddbmm(bias, weight, leaky_relu(outputs[-1])))
    return outputs


def _slopes_of(outputs: Tensor) -> Tensor:
    """The activation's derivative, which is piecewise constant."""
    return outputs.detach().sign().clamp_(min=NEGATIVE_SLOPE)


def _score_weights(logits: Tensor, classes: Tensor | None) -> Tensor:
    """The score's derivative with respect to the logits. None means each member's top class."""
    n_members, _, n_outputs = logits.shape
    if n_outputs == 1:
        return logits.new_ones(n_members, 1, 1)
    chosen = logits.argmax(dim=-1) if classes is None else classes.expand(n_members, -1)
    is_chosen = chosen.unsqueeze(-1) == torch.arange(n_outputs, device=logits.device)
    return is_chosen.to(logits.dtype) - 1 / n_outputs


class ModuleStack(nn.Module):
    """Copies of a user's module. A feature that a member may not see is replaced by its mean."""

    means: Tensor | None  # shaped like one row; None for inputs that only the module can read
    mask: Tensor | None
    offsets: Tensor | None  # added to the logits

    def __init__(
        self,
        members: Sequence[nn.Module],
        means: np.ndarray | None,
        n_outputs: int,
        mixed_precision: bool = False,
    ) -> None:
        super().__init__()
        self.members, self.n_outputs = nn.ModuleList(members), n_outputs
        self.mixed_precision = mixed_precision
        self.register_buffer("means", None if means is None else self._place(means))
        self.register_buffer("mask", None)
        self.register_buffer("offsets", None)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def user_modules(self) -> list[nn.Module]:
        """Callbacks and ``param_groups`` name the weights of each of these."""
        return list(self.members)

    def restrict(self, mask: np.ndarray | None) -> None:
        self.mask = None if mask is None else self._place(mask[:, None]).bool()

    def shift(self, offsets: np.ndarray) -> None:
        added = self._place(offsets[:, None])
        self.offsets = added if self.offsets is None else added + self.offsets.to(added)

    def read(self, batch: Batch) -> Any:
        return batch["x"] if self.means is None else batch["x"].flatten(1)

    def forward(self, x: Any) -> Tensor:
        inputs: Any = [x] * len(self)
        if self.means is not None:
            x = x if self.mask is None else torch.where(self.mask, x, self.means.flatten())
            inputs = x.expand(len(self), -1, -1).unflatten(-1, self.means.shape)
        options = {"binary": self.n_outputs == 1, "mixed_precision": self.mixed_precision}
        logits = torch.stack(
            [
                call_module(member, rows, self.n_outputs, **options)
                for member, rows in zip(self.members, inputs, strict=True)
            ]
        )
        return logits if self.offsets is None else logits + self.offsets

    def with_gradients(
        self, x: Tensor, classes: Tensor | None = None
    ) -> tuple[Tensor, DenseGradients]:
        if self.means is None:
            raise ValueError(NO_GRADIENTS)
        # cuDNN's recurrent layers have no double backward, and no backward at all in evaluation.
        recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.modules())
        with (
            torch.enable_grad(),
            torch.backends.cudnn.flags(False) if recurrent else nullcontext(),
            sdpa_kernel(SDPBackend.MATH),  # nor has fused attention a double backward
        ):
            inputs = x.expand(len(self), -1, -1).clone().requires_grad_()
            logits = self(inputs)
            score = (logits * _score_weights(logits, classes)).sum()
            (gradients,) = torch.autograd.grad(score, inputs, create_graph=self.training)
        return logits, DenseGradients(gradients)

    def _place(self, values: np.ndarray) -> Tensor:
        device = next(self.parameters()).device
        return torch.tensor(values, dtype=module_dtype(self), device=device)


def set_apart(module: nn.Module) -> None:
    """Flip signs in the last layer, which leaves a pretrained module's earlier ones as they are."""
    weights = trainable(module)
    for last in ([weight for weight in weights if weight.ndim > 1] or weights)[-1:]:
        last.data *= 2 * torch.randint_like(last, 2) - 1


Networks = StackedMLP | ModuleStack
