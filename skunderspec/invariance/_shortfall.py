"""How much better a trained network would predict if only its last layer were moved a little."""

import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.invariance._forward import BuiltInNetwork
from skunderspec.invariance._learner import Learner, Loss

_STEPS = 12


class LastLayerProbe:
    """Rescales and shifts the outputs on one batch, and leaves the network as it is."""

    def __init__(self, learner: Learner, *, with_features: bool = False) -> None:
        self._learner, self._batch = learner, next(learner.batches)
        with torch.no_grad():
            self._outputs, features = learner.forward(self._batch["x"], with_features=with_features)
        self._features = None if torch.equal(features, self._outputs) else features
        self.gain = learner.task.gain(self._outputs, self._batch).item()

    def best_gain(self, loss: Loss, *, every_weight: bool = False) -> float:
        """The gain where ``loss`` is lowest, less what chance would add to it.

        ``every_weight`` frees each weight of a built-in network's last layer too.
        """
        learner, outputs, batch = self._learner, self._outputs, self._batch
        network, mean = learner.network, outputs.mean(dim=1, keepdim=True)
        centred, weights, inputs = outputs - mean, outputs.new_zeros(0), None
        if isinstance(network, BuiltInNetwork):
            with torch.no_grad():
                weights = network.weights[-1].clone()
                inputs = network.hidden(batch["x"]) if every_weight else None
        # The L2 penalty of a module's last layer is unknown, so only one without any is rescaled.
        may_rescale = learner.is_built_in or not learner.plan.alpha
        direction = may_rescale / centred.square().mean().sqrt().clamp(min=1e-6)
        unit = getattr(learner.task, "scale", 1.0)  # a step of 1 is large in any units of y
        scale, shift, change = (
            torch.zeros_like(like, requires_grad=True) for like in (mean[0], mean, weights)
        )

        def moved() -> Tensor:
            result = outputs + unit * (scale * direction * centred + shift)
            return result if inputs is None else result + (inputs @ change).T

        def objective() -> Tensor:
            optimizer.zero_grad()
            squares = ((1 + scale * direction) * weights + every_weight * change).square().sum()
            value = sum(loss(*self._with_features(moved())).values(), learner.l2_factor * squares)
            value.backward()
            return value

        optimizer = torch.optim.LBFGS(
            [scale, shift, change],
            max_iter=_STEPS,
            tolerance_change=1e-4,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        n_free = 1 + len(outputs) + (0 if inputs is None else weights.numel())
        is_noisy = batch["sampled"] or not learner.is_built_in
        with torch.no_grad():
            gain = learner.task.gain(moved(), batch).item()
        return gain - is_noisy * learner.task.chance_gain * n_free / learner.n_batch_rows

    def _with_features(self, outputs: Tensor) -> tuple[Tensor, Batch]:
        features = outputs if self._features is None else self._features
        return outputs, {**self._batch, "features": features, "held_out": True}
