"""Pictures of calibration, decisions, searches, shortcuts and ensembles. They need matplotlib."""

from skunderspec.plotting._calibration_map import CalibrationMapDisplay
from skunderspec.plotting._decision_curve import DecisionCurveDisplay
from skunderspec.plotting._disagreement import DisagreementDisplay
from skunderspec.plotting._gradients import MemberGradientDisplay
from skunderspec.plotting._member_examples import MemberExampleDisplay
from skunderspec.plotting._member_scores import MemberScoreDisplay
from skunderspec.plotting._reliability import ReliabilityDisplay
from skunderspec.plotting._report import EnvironmentReportDisplay
from skunderspec.plotting._search import AccuracyCalibrationDisplay
from skunderspec.plotting._shortcuts import ShortcutDisplay

__all__ = [
    "AccuracyCalibrationDisplay",
    "CalibrationMapDisplay",
    "DecisionCurveDisplay",
    "DisagreementDisplay",
    "EnvironmentReportDisplay",
    "MemberExampleDisplay",
    "MemberGradientDisplay",
    "MemberScoreDisplay",
    "ReliabilityDisplay",
    "ShortcutDisplay",
]
