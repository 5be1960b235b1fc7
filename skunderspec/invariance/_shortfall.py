"""How much better a trained network would predict if only its last layer were moved a little."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from skunderspec._nn.mlp import to_numpy
from skunderspec.invariance._forward import BuiltInNetwork
from skunderspec.invariance._learner import Learner, Loss

_OPTIONS = {"maxiter": 10, "maxfun": 20, "ftol": 1e-4}
# Each weight is freed only while chance would add less than this to the gain.
_MAX_CHANCE_GAIN = 0.05
# With more than this for each parameter, as from a few rare events, a batch tells nothing.
_TOO_NOISY = 0.12
# Gains are shares of a constant's loss. The least that counts as learning, and as a clear step.
MIN_GAIN, CLEAR_GAIN = 0.01, 0.05


class LastLayerProbe:
    """Moves the outputs on one batch as the last layer could, and leaves the network as it is."""

    @torch.no_grad()
    def __init__(self, learner: Learner) -> None:
        self._learner, self._batch, network = learner, next(learner.batches), learner.network
        self._outputs, features = learner.forward(self._batch["x"], with_features=True)
        self._features = None if torch.equal(features, self._outputs) else features
        self.gain = learner.task.gain(self._outputs, self._batch).item()
        if isinstance(network, BuiltInNetwork):
            self._inputs = network.hidden(self._batch["x"])
            self._weights = network.weights[-1].clone()
        else:
            self._inputs = features.T
            self._weights = features.new_zeros(len(features), len(self._outputs))

    def has_collapsed(self, *, every_weight: bool = False) -> bool:
        """Whether the gain is next to nothing, or less than half of that without the penalty."""
        if self.gain < MIN_GAIN:
            return True
        best = self.best_gain(self._learner.task.loss, every_weight=every_weight)
        return best > max(2 * self.gain, self.gain + CLEAR_GAIN)

    @torch.enable_grad()
    def best_gain(self, loss: Loss, *, every_weight: bool) -> float:
        """The gain where ``loss`` is lowest, less what chance would add to it.

        The outputs are rescaled and shifted, and ``every_weight`` frees the layer's weights too.
        """
        learner, outputs, weights = self._learner, self._outputs, self._weights
        is_exact = learner.is_built_in and not self._batch["sampled"]
        chance = 0.0 if is_exact else learner.task.chance_gain / learner.n_batch_rows
        if chance > _TOO_NOISY:
            return self.gain
        # The L2 penalty on a module's last layer is not known, so with one it can only be shifted.
        is_free = learner.is_built_in or not learner.plan.alpha
        every_weight = every_weight and is_free and chance * weights.numel() < _MAX_CHANCE_GAIN
        sizes = [1, len(outputs), weights.numel() if every_weight else 0]
        centred = outputs - outputs.mean(dim=1, keepdim=True)
        unit = learner.task.unit
        per_scale = is_free * unit / centred.square().mean().sqrt().clamp(min=1e-6 * unit)

        def move(values: Tensor) -> tuple[Tensor, Tensor]:
            scale, shift, change = values.split(sizes)
            moved = outputs + scale * per_scale * centred + unit * shift[:, None]
            if not every_weight:
                return moved, (1 + scale * per_scale) * weights
            change = unit * change.view_as(weights)
            return moved + (self._inputs @ change).T, (1 + scale * per_scale) * weights + change

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            values = outputs.new_tensor(point, requires_grad=True)
            moved, layer = move(values)
            features = moved if self._features is None else self._features
            terms = loss(moved, {**self._batch, "features": features, "held_out": True})
            total = sum(terms.values(), learner.l2_factor * layer.square().sum())
            return total.item(), to_numpy(torch.autograd.grad(total, values)[0])

        start = np.zeros(sum(sizes))
        best = minimize(objective, start, jac=True, method="L-BFGS-B", options=_OPTIONS).x
        gain = learner.task.gain(move(outputs.new_tensor(best))[0], self._batch).item()
        return gain - chance * len(best)
