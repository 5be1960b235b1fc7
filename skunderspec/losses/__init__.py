"""Penalties as torch modules, and a batch sampler, for a training loop of your own."""

from skunderspec.losses._calibration import CLOvELoss, CLOvERegressionLoss, MMCELoss
from skunderspec.losses._diversity import (
    GradientCosineLoss,
    GradientManifoldLoss,
    GradientSupportLoss,
    PredictionIndependenceLoss,
)
from skunderspec.losses._invariance import CORALLoss, GroupDROLoss, IRMv1Loss, VRExLoss
from skunderspec.losses._sampler import EnvironmentBatchSampler

__all__ = [
    "CLOvELoss",
    "CLOvERegressionLoss",
    "CORALLoss",
    "EnvironmentBatchSampler",
    "GradientCosineLoss",
    "GradientManifoldLoss",
    "GradientSupportLoss",
    "GroupDROLoss",
    "IRMv1Loss",
    "MMCELoss",
    "PredictionIndependenceLoss",
    "VRExLoss",
]
