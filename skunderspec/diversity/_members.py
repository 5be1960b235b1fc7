"""Trained members as they are stored, and what can be asked of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor, nn

from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix, row_size
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.runtime import prediction_device
from skunderspec._nn.scaling import Scaling
from skunderspec._nn.user_modules import ACTIVATION_CELLS, deep_copy, module_dtype, scores_in
from skunderspec._saving import stored
from skunderspec.diversity._stacks import ModuleStack, Networks, StackedMLP


@stored("stacked layers")
@dataclass(frozen=True)
class StoredMLP:
    """A `StackedMLP` as NumPy arrays, which load anywhere."""

    weights: list[np.ndarray]
    biases: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.weights[0])

    def subset(self, members: Sequence[int]) -> "StoredMLP":
        kept = list(members)
        return StoredMLP([w[kept] for w in self.weights], [b[kept] for b in self.biases])

    def load(self, device: torch.device, dtype: torch.dtype) -> StackedMLP:
        return StackedMLP(
            [torch.tensor(weight, device=device, dtype=dtype) for weight in self.weights],
            [torch.tensor(bias, device=device, dtype=dtype) for bias in self.biases],
        ).requires_grad_(False)


@stored("modules")
@dataclass(frozen=True)
class StoredModules:
    """A `ModuleStack` as the user's own modules on the CPU, and NumPy arrays."""

    modules: list[nn.Module]
    n_outputs: int
    means: np.ndarray | None
    mask: np.ndarray | None  # (n_members, n_features)
    offsets: np.ndarray | None  # (n_members, n_outputs)

    @classmethod
    def of(cls, stack: ModuleStack) -> Self:
        means = None if stack.means is None else to_numpy(stack.means)
        mask, offsets = (v if v is None else to_numpy(v[:, 0]) for v in (stack.mask, stack.offsets))
        modules = [member.cpu().eval() for member in stack.members]
        return cls(modules, stack.n_outputs, means, mask, offsets)

    def __len__(self) -> int:
        return len(self.modules)

    def subset(self, members: Sequence[int]) -> Self:
        mask, offsets = (v if v is None else v[list(members)] for v in (self.mask, self.offsets))
        return replace(self, modules=[self.modules[m] for m in members], mask=mask, offsets=offsets)

    def load(self, device: torch.device, dtype: torch.dtype) -> ModuleStack:
        """Ready to apply, in the modules' own ``dtype``."""
        placed = [m if device.type == "cpu" else deep_copy(m).to(device) for m in self.modules]
        return self.equip(ModuleStack(placed, self.means, self.n_outputs)).eval()

    def equip(self, stack: ModuleStack) -> ModuleStack:
        """Give a new stack the masks and offsets, on its own device."""
        stack.restrict(self.mask)
        if self.offsets is not None:
            stack.shift(self.offsets)
        return stack

    def standing_alone(self) -> nn.Module:
        """The first module, or a copy with hooks for what the stack does around it."""
        hides = self.mask is not None and not self.mask[0].all()
        module = (
            deep_copy(self.modules[0]) if hides or self.offsets is not None else self.modules[0]
        )
        if hides and self.mask is not None and self.means is not None:
            seen = torch.tensor(self.mask[0].reshape(self.means.shape) > 0)
            module.register_forward_pre_hook(partial(_hide, seen, torch.tensor(self.means)))
        if self.offsets is not None:
            module.register_forward_hook(partial(_shift, torch.tensor(self.offsets[0])))
        return module


def _hide(seen: Tensor, means: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return torch.where(seen.to(inputs[0].device), inputs[0], means.to(inputs[0]))


def _shift(offsets: Tensor, _: nn.Module, __: object, outputs: object) -> Tensor:
    logits = scores_in(outputs)
    if len(offsets) == 1 and logits.shape[1:] == (2,):
        offsets = torch.cat([0 * offsets, offsets])
    return logits + offsets.to(logits)


@stored("members")
@dataclass(frozen=True)
class Members:
    networks: StoredMLP | StoredModules
    scaling: Scaling | None  # from X to the networks' inputs

    @classmethod
    def store(cls, networks: Networks, scaling: Scaling | None) -> "Members":
        """A user's modules are taken over as they are, since some cannot be copied."""
        if isinstance(networks, ModuleStack):
            return cls(StoredModules.of(networks), scaling)
        weights, biases = networks.layers()
        return cls(StoredMLP(list(map(to_numpy, weights)), list(map(to_numpy, biases))), scaling)

    def __len__(self) -> int:
        return len(self.networks)

    @property
    def has_modules(self) -> bool:
        return isinstance(self.networks, StoredModules)

    def subset(self, members: Sequence[int]) -> "Members":
        return replace(self, networks=self.networks.subset(members))

    def restore(self, networks: Networks) -> Networks:
        """Give new networks these weights."""
        earlier = self.networks.load(torch.device("cpu"), torch.float32)
        if isinstance(networks, ModuleStack) and isinstance(self.networks, StoredModules):
            self.networks.equip(networks)
        try:
            networks.load_state_dict(earlier.state_dict())
        except RuntimeError as error:
            raise ValueError(
                "warm_start=True continues the networks of the last fit, but their architecture "
                "has changed. Restore module and hidden_layer_sizes, or set warm_start=False."
            ) from error
        return networks

    def logit_chunks(self, X: Matrix, device: str | torch.device) -> Iterator[np.ndarray]:
        """(n_members, n_rows, n_outputs) for a few rows at a time."""
        for networks, x in self._chunks(X, device, cells_per_member=64):
            with torch.no_grad():
                logits = networks(x)
            yield to_numpy(logits)

    def logits(self, X: Matrix, device: str | torch.device) -> np.ndarray:
        return np.concatenate(list(self.logit_chunks(X, device)), axis=1)

    def probabilities(self, X: Matrix, device: str | torch.device) -> np.ndarray:
        """(n_members, n_rows, n_classes)"""
        return class_probabilities(self.logits(X, device))

    def gradient_chunks(self, X: Matrix, device: str | torch.device) -> Iterator[np.ndarray]:
        """(n_members, n_rows, n_features) in the units of X, for a few rows at a time."""
        for networks, x in self._chunks(X, device, cells_per_member=row_size(X)):
            gradients = to_numpy(networks.with_gradients(x)[1].dense())
            yield gradients if self.scaling is None else self.scaling.pull_back(gradients)

    def gradients(self, X: Matrix, device: str | torch.device) -> np.ndarray:
        """(n_members, *X.shape)"""
        gradients, done = np.empty((len(self), X.shape[0], row_size(X))), 0
        for chunk in self.gradient_chunks(X, device):
            gradients[:, done : done + chunk.shape[1]] = chunk
            done += chunk.shape[1]
        return gradients.reshape(len(self), *X.shape)

    def _chunks(
        self, X: Matrix, device: str | torch.device, cells_per_member: int
    ) -> Iterator[tuple[Networks, Tensor]]:
        target = prediction_device(device)
        networks = self.networks.load(target, torch.float64)
        if self.has_modules:
            cells_per_member = max(cells_per_member, ACTIVATION_CELLS)
        index, dtype = np.arange(X.shape[0]), module_dtype(networks)
        rows = Rows(X, index, {}, self.scaling, target, dtype, single_pass=True)
        for batch in rows.chunks(len(self) * cells_per_member):
            yield networks, networks.read(batch)


def class_probabilities(logits: np.ndarray) -> np.ndarray:
    """One column per class, where a single logit stands for two classes."""
    if logits.shape[-1] == 1:
        return expit(np.concatenate([-logits, logits], axis=-1))
    return softmax(logits, axis=-1)
