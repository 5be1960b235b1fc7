"""Thresholds that reach a target sensitivity, specificity or predictive value at a new site."""

from skunderspec.thresholds._classifier import RobustThresholdClassifier
from skunderspec.thresholds._robust import RobustThreshold, robust_threshold
from skunderspec.thresholds._sites import highest_confidence

__all__ = [
    "RobustThreshold",
    "RobustThresholdClassifier",
    "highest_confidence",
    "robust_threshold",
]
