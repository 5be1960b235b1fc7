"""Classification and regression: the loss of each, and what calibration means for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.invariance._differences import (
    Differences,
    Outcomes,
    class_differences,
    value_differences,
)
from skunderspec.losses import CLOvELoss, CLOvERegressionLoss
from skunderspec.losses._penalties import MIN_ERROR_VARIANCE, log_losses

# For a class that the rows of a warm start lack.
_RAREST = 1e-9


class Task(Protocol):
    """Every method takes the outputs, (n_outputs, n_rows), and their batch."""

    # Whether training first asks only that the environments agree.
    agrees_first: ClassVar[bool]
    # Measures the miscalibration of what `standardised` returns.
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]]

    @property
    def constant(self) -> np.ndarray:
        """The best outputs that ignore X, (n_outputs,)."""

    @property
    def unit(self) -> float:
        """A change of the outputs that is neither slight nor huge."""

    @property
    def chance_gain(self) -> float:
        """Over the rows, a bound on the `gain` that chance gives to each parameter fitted."""

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The ordinary training loss, by name."""

    def gain(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The share of a constant prediction's loss that the outputs remove."""

    def standardised(self, outputs: Tensor) -> Tensor:
        """The outputs in the units of the batch's target."""

    def differences(self, environments: Sequence[Outcomes]) -> Differences:
        """How the calibration of standardised outputs differs between the environments."""


@dataclass(frozen=True)
class Classification:
    # The path from a constant to the invariant model runs through underconfident ones, which are
    # equally wrong everywhere. The full penalty would block it.
    agrees_first: ClassVar[bool] = True
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]] = CLOvELoss

    prior: np.ndarray  # each class's share of the training weight

    @property
    def constant(self) -> np.ndarray:
        logs = np.log(self.prior.clip(min=_RAREST))
        return np.diff(logs) if len(logs) == 2 else logs - logs.mean()

    @property
    def unit(self) -> float:
        return 1.0

    @property
    def chance_gain(self) -> float:
        return 2 / max(entr(self.prior).sum(), _RAREST)

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"log_loss": log_losses(outputs, batch["y"]) @ batch["rows"].pooled}

    def gain(self, outputs: Tensor, batch: Batch) -> Tensor:
        constant = outputs.new_tensor(self.constant)[:, None].expand_as(outputs)
        return 1 - self.loss(outputs, batch)["log_loss"] / self.loss(constant, batch)["log_loss"]

    def standardised(self, outputs: Tensor) -> Tensor:
        return outputs

    def differences(self, environments: Sequence[Outcomes]) -> Differences:
        return class_differences(environments)


@dataclass(frozen=True)
class Regression:
    """The target is standardised. ``(outputs - offset) / scale`` is in the same units."""

    # Errors are standardised, so one huge error everywhere would pass for agreement.
    agrees_first: ClassVar[bool] = False
    penalty: ClassVar[type[CLOvELoss | CLOvERegressionLoss]] = CLOvERegressionLoss

    offset: float = 0.0
    scale: float = 1.0

    @property
    def constant(self) -> np.ndarray:
        return np.array([self.offset])

    @property
    def unit(self) -> float:
        return self.scale

    @property
    def chance_gain(self) -> float:
        return 4.0

    def loss(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        # The Gaussian log loss at the best variance, shifted so that it stays above 0.
        return {"log_rmse": (self._error_variance(outputs, batch) / MIN_ERROR_VARIANCE).log() / 2}

    def gain(self, outputs: Tensor, batch: Batch) -> Tensor:
        constant = torch.full_like(outputs, self.offset)
        return 1 - self._error_variance(outputs, batch) / self._error_variance(constant, batch)

    def standardised(self, outputs: Tensor) -> Tensor:
        return (outputs - self.offset) / self.scale

    def differences(self, environments: Sequence[Outcomes]) -> Differences:
        return value_differences(environments)

    def _error_variance(self, outputs: Tensor, batch: Batch) -> Tensor:
        errors = batch["y"] - self.standardised(outputs)[0]
        return errors.square() @ batch["rows"].pooled + MIN_ERROR_VARIANCE
