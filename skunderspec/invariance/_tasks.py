"""Classification and regression, and the ordinary loss of each.

Every method takes the outputs, (n_outputs, n_rows), and their batch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.losses._penalties import MIN_ERROR_VARIANCE, log_losses

# For a class that the rows of a warm start lack.
_RAREST = 1e-9


@dataclass(frozen=True)
class Classification:
    prior: np.ndarray  # each class's share of the training weight
    scale: float = 1.0  # a change of the outputs that is neither slight nor huge

    @property
    def constant(self) -> np.ndarray:
        """The best outputs that ignore X. Two classes share a single logit."""
        logs = np.log(self.prior.clip(min=_RAREST))
        return np.diff(logs) if len(logs) == 2 else logs - logs.mean()

    @property
    def chance_gain(self) -> float:
        """Over the rows, a bound on the `gain` that chance gives to each parameter fitted."""
        return 2 / max(entr(self.prior).sum(), _RAREST)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"log_loss": log_losses(outputs, batch["y"]) @ batch["rows"].pooled}

    def gain(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The share of a constant prediction's loss that the outputs remove."""
        constant = outputs.new_tensor(self.constant)[:, None].expand_as(outputs)
        return 1 - self.loss(outputs, batch)["log_loss"] / self.loss(constant, batch)["log_loss"]

    def standardised(self, outputs: Tensor) -> Tensor:
        return outputs


@dataclass(frozen=True)
class Regression:
    """The target is standardised. ``(outputs - offset) / scale`` is in the same units."""

    offset: float = 0.0
    scale: float = 1.0
    chance_gain: float = 4.0

    @property
    def constant(self) -> np.ndarray:
        return np.array([self.offset])

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        # The Gaussian log loss at the best variance, shifted so that it stays above 0.
        return {"log_rmse": (self._error_variance(outputs, batch) / MIN_ERROR_VARIANCE).log() / 2}

    def gain(self, outputs: Tensor, batch: Batch) -> Tensor:
        constant = torch.full_like(outputs, self.offset)
        return 1 - self._error_variance(outputs, batch) / self._error_variance(constant, batch)

    def standardised(self, outputs: Tensor) -> Tensor:
        return (outputs - self.offset) / self.scale

    def _error_variance(self, outputs: Tensor, batch: Batch) -> Tensor:
        errors = batch["y"] - self.standardised(outputs)[0]
        return errors.square() @ batch["rows"].pooled + MIN_ERROR_VARIANCE


Task = Classification | Regression
