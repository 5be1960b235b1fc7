"""Trained members as they are stored, and what can be asked of them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor

from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix, row_size
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.runtime import prediction_device
from skunderspec._nn.scaling import Scaling
from skunderspec._nn.user_modules import ACTIVATION_CELLS, module_dtype
from skunderspec._saving import stored
from skunderspec.diversity._networks import ModuleStack, Networks, StackedMLP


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


@stored("members")
@dataclass(frozen=True)
class Members:
    networks: StoredMLP | ModuleStack
    scaling: Scaling | None  # from X to the networks' inputs

    @classmethod
    def store(cls, networks: Networks, scaling: Scaling | None) -> "Members":
        if isinstance(networks, ModuleStack):
            return cls(copy.deepcopy(networks).cpu().eval(), scaling)
        weights, biases = networks.layers()
        return cls(StoredMLP(list(map(to_numpy, weights)), list(map(to_numpy, biases))), scaling)

    def __len__(self) -> int:
        return len(self.networks)

    def subset(self, members: Sequence[int]) -> "Members":
        return replace(self, networks=self.networks.subset(members))

    def load(self, device: torch.device, dtype: torch.dtype = torch.float64) -> Networks:
        """The networks, ready to apply. A user's module keeps its own ``dtype``."""
        stored = self.networks
        if isinstance(stored, ModuleStack):
            return stored if device.type == "cpu" else copy.deepcopy(stored).to(device)
        return StackedMLP(
            [torch.tensor(weight, device=device, dtype=dtype) for weight in stored.weights],
            [torch.tensor(bias, device=device, dtype=dtype) for bias in stored.biases],
        ).requires_grad_(False)

    def logit_chunks(self, X: Matrix, device: str | torch.device) -> Iterator[np.ndarray]:
        """(n_members, n_rows, n_outputs) for a few rows at a time."""
        for networks, x in self._chunks(X, device, cells_per_member=64):
            with torch.no_grad():
                logits = networks(x)
            yield to_numpy(logits)

    def logits(self, X: Matrix, device: str | torch.device) -> np.ndarray:
        return np.concatenate(list(self.logit_chunks(X, device)), axis=1)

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
        networks = self.load(target)
        if isinstance(networks, ModuleStack):
            cells_per_member = max(cells_per_member, ACTIVATION_CELLS)
        index, dtype = np.arange(X.shape[0]), module_dtype(networks)
        rows = Rows(X, index, {}, self.scaling, target, dtype, single_pass=True)
        for batch in rows.chunks(len(self) * cells_per_member):
            yield networks, batch["x"].flatten(1)


def to_probabilities(logits: np.ndarray) -> np.ndarray:
    """One column per class, where a single logit stands for two classes."""
    if logits.shape[-1] == 1:
        return expit(np.concatenate([-logits, logits], axis=-1))
    return softmax(logits, axis=-1)
