"""Find the different ways in which the same data can be explained."""

from skunderspec.diversity._cues import Cues
from skunderspec.diversity._diagnosis import Diagnosis
from skunderspec.diversity._ensemble import DiverseEnsembleClassifier
from skunderspec.diversity._member_classifier import MemberClassifier

__all__ = ["Cues", "Diagnosis", "DiverseEnsembleClassifier", "MemberClassifier"]
