"""Any classifier, refitted so that it does not lean on shortcuts."""

from skunderspec.reweighting._classifier import ReweightedClassifier

__all__ = ["ReweightedClassifier"]
