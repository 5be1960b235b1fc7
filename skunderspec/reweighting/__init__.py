"""Any classifier, refitted so that it does not lean on a shortcut that environments expose."""

from skunderspec.reweighting._classifier import ReweightedClassifier

__all__ = ["ReweightedClassifier"]
