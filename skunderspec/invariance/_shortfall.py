"""Whether training fell short: how much better the network would do if its last layer moved."""

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skunderspec._nn.mlp import to_numpy
from skunderspec._warn import warn
from skunderspec.exceptions import CollapseWarning
from skunderspec.invariance._forward import BuiltInNetwork
from skunderspec.invariance._learner import Learner, Loss
from skunderspec.invariance._tasks import Regression

# Gains are shares of a constant's loss. The least that counts as learning, and as a clear step.
_MIN_GAIN, _CLEAR_GAIN = 0.01, 0.05
# With more chance gain than this for each parameter, as from a few events, a batch tells nothing.
_TOO_NOISY = 0.12


def warn_if_unfinished(learner: Learner, loss: Loss, method: str = "clove") -> None:
    """After the last stage, whose loss was ``loss``: did the steps or the penalty hold it back?"""
    weight = learner.penalty_weight
    may_be_short = learner.ran_out_of_steps and not learner.trainer.settings.early_stopping
    may_collapse = weight > 0 and method != "group_dro"  # which gives up the mean loss on purpose
    if not (may_be_short or may_collapse):
        return
    probe = LastLayerProbe(learner)
    if is_short := may_be_short and probe.is_short(loss):
        remedy = "max_iter" if learner.plan.solver == "lbfgs" else "max_iter or learning_rate_init"
        if isinstance(learner.task, Regression) and learner.task != Regression():
            remedy += ", or end the module in a trainable Linear layer, or scale y to about 1"
        warn(
            f"Training stopped short of convergence, after {learner.plan.max_iter} steps: the loss "
            f"on the training rows can still fall clearly. Raise {remedy}.",
            ConvergenceWarning,
        )
    if not may_collapse or (is_short and probe.gain >= _MIN_GAIN):
        return
    # The other methods drop predictive features on purpose, so only a lost scale counts for them.
    if probe.has_collapsed(every_weight=method == "coral"):
        warn(
            f"With penalty_weight={weight:.3g} the model has collapsed: its predictions are much "
            "closer to a constant than the training rows call for. Either no feature predicts y in "
            "the same way in every environment, or the penalty is too strong. Lower "
            "penalty_weight, or set warm_up.",
            CollapseWarning,
        )


class LastLayerProbe:
    """Moves the outputs on one batch as the last layer could, and leaves the network as it is.

    A move is a vector: a change of scale, a shift of each output, and perhaps of each weight.
    """

    @torch.no_grad()
    def __init__(self, learner: Learner) -> None:
        self._learner, self._batch, network = learner, next(learner.batches), learner.network
        self._outputs, features = learner.forward(self._batch["x"], with_features=True)
        self._features = None if torch.equal(features, self._outputs) else features
        self.gain = learner.task.gain(self._outputs, self._batch).item()
        if isinstance(network, BuiltInNetwork):
            self._inputs = network.hidden(self._batch["x"])
            self._weights = network.last_weights().clone()
        else:
            self._inputs = features.T
            self._weights = features.new_zeros(len(features), len(self._outputs))
        is_exact = learner.is_built_in and not self._batch["sampled"]
        self._chance = 0.0 if is_exact else learner.task.chance_gain / learner.n_batch_rows
        # The L2 penalty on a module's last layer is not known, so with one it can only be shifted.
        self._is_free = learner.is_built_in or not learner.plan.alpha

    def has_collapsed(self, *, every_weight: bool = False) -> bool:
        """Whether the gain is next to nothing, or less than half of that without the penalty."""
        if self._chance > _TOO_NOISY:
            return False
        if self.gain < _MIN_GAIN:
            return True
        best = self._gain_after(self._best_move(self._learner.task.loss, every_weight))
        return best > max(2 * self.gain, self.gain + _CLEAR_GAIN)

    def is_short(self, loss: Loss) -> bool:
        """Whether a move lowers ``loss``, and predicts clearly better too."""
        if self._chance > _TOO_NOISY:
            return False
        is_penalised = self._learner.penalty_weight > 0
        # On one minibatch, free weights would fit the penalty's noise.
        moves = [self._best_move(loss, not (is_penalised and self._batch["sampled"]))]
        if is_penalised:  # a penalty can wall in a model that has hardly left the constant
            plain = self._best_move(self._learner.task.loss, every_weight=True)
            if self._loss_after(plain, loss) < self._loss_after(0 * plain, loss):
                moves.append(plain)
        best = max(map(self._gain_after, moves))
        # Without a batch's noise, a smaller step counts if it is a tenth of what can be had.
        clear = _CLEAR_GAIN if self._chance else np.clip(best / 10, 2 * _MIN_GAIN, _CLEAR_GAIN)
        return bool(best > self.gain + clear)

    @torch.enable_grad()
    def _best_move(self, loss: Loss, every_weight: bool) -> Tensor:
        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            move = self._outputs.new_tensor(point, requires_grad=True)
            value = self._loss_after(move, loss)
            return value.item(), to_numpy(torch.autograd.grad(value, move)[0])

        n_weights = self._weights.numel()
        every_weight = every_weight and self._is_free and self._chance * n_weights < _CLEAR_GAIN
        start = np.zeros(1 + len(self._outputs) + every_weight * n_weights)
        options = {"maxiter": 10, "maxfun": 20, "ftol": 1e-4}
        best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        return self._outputs.new_tensor(best.x)

    def _apply(self, move: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last weights after the move."""
        outputs, unit = self._outputs, self._learner.task.scale
        scale, shift, change = (unit * move).tensor_split([1, 1 + len(outputs)])
        centred = outputs - outputs.mean(dim=1, keepdim=True)
        scale = scale * self._is_free / centred.square().mean().sqrt().clamp(min=1e-6 * unit)
        outputs, weights = outputs + scale * centred + shift[:, None], (1 + scale) * self._weights
        if not len(change):
            return outputs, weights
        change = change.view_as(weights)
        network = self._learner.network
        if isinstance(network, BuiltInNetwork) and (unused := network.unused) is not None:
            change = change - unused @ (unused.T @ change)
        return outputs + (self._inputs @ change).T, weights + change

    def _loss_after(self, move: Tensor, loss: Loss) -> Tensor:
        outputs, weights = self._apply(move)
        features = outputs if self._features is None else self._features
        terms = loss(outputs, {**self._batch, "features": features, "held_out": True})
        return sum(terms.values(), self._learner.l2_factor * weights.square().sum())

    def _gain_after(self, move: Tensor) -> float:
        """Less what chance would add."""
        gain = self._learner.task.gain(self._apply(move)[0], self._batch).item()
        return gain - self._chance * len(move)
