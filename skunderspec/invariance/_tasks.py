"""Classification and regression: the loss of each, and what calibration means for it."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.losses import CLOvELoss, CLOvERegressionLoss
from skunderspec.losses._penalties import MIN_ERROR_VARIANCE, log_losses


class Task(Protocol):
    """Every method takes the outputs, (n_outputs, n_rows), and their batch."""

    # Whether training first asks only that the environments agree.
    agrees_first: ClassVar[bool]
    # Measures the miscalibration of what `standardised` returns.
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]]

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The ordinary training loss, by name."""

    def gain(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The share of a constant prediction's loss that the outputs remove."""

    def standardised(self, outputs: Tensor) -> Tensor:
        """The outputs in the units of the batch's target."""


class Classification:
    # The path from a constant to the invariant model runs through underconfident ones, which are
    # equally wrong everywhere. The full penalty would block it.
    agrees_first: ClassVar[bool] = True
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]] = CLOvELoss

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"log_loss": log_losses(outputs, batch["y"]) @ batch["rows"].pooled}

    def gain(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        prior = outputs.new_zeros(max(2, len(outputs)))
        entropy = torch.special.entr(prior.scatter_add(0, batch["y"], batch["rows"].pooled)).sum()
        return {"gain": 1 - self.loss(outputs, batch)["log_loss"] / entropy}

    def standardised(self, outputs: Tensor) -> Tensor:
        return outputs


@dataclass(frozen=True)
class Regression:
    """The target is standardised. ``(outputs - offset) / scale`` is in the same units."""

    # Errors are standardised, so one huge error everywhere would pass for agreement.
    agrees_first: ClassVar[bool] = False
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]] = CLOvERegressionLoss

    offset: float = 0.0
    scale: float = 1.0

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        # The Gaussian log loss at the best variance, shifted so that it stays above 0.
        return {"log_rmse": (self._error_variance(outputs, batch) / MIN_ERROR_VARIANCE).log() / 2}

    def gain(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"gain": 1 - self._error_variance(outputs, batch)}

    def standardised(self, outputs: Tensor) -> Tensor:
        return (outputs - self.offset) / self.scale

    def _error_variance(self, outputs: Tensor, batch: Batch) -> Tensor:
        errors = batch["y"] - self.standardised(outputs)[0]
        return errors.square() @ batch["rows"].pooled + MIN_ERROR_VARIANCE
