"""Calibration errors, scores over environments, and the disagreement between models."""

from skunderspec.metrics._binned import expected_calibration_error
from skunderspec.metrics._calibration_test import CalibrationTestResult, calibration_test
from skunderspec.metrics._decisions import net_benefit
from skunderspec.metrics._environments import clove_error, environment_score
from skunderspec.metrics._forecast import environment_forecast
from skunderspec.metrics._invariance_test import InvarianceTestResult, invariance_test
from skunderspec.metrics._kernel import maximum_mean_calibration_error, smooth_calibration_error
from skunderspec.metrics._logistic import calibration_intercept, calibration_slope
from skunderspec.metrics._multiplicity import ambiguity, disagreement, discrepancy
from skunderspec.metrics._report import environment_report
from skunderspec.metrics._scorer import EnvironmentScorer, make_environment_scorer
from skunderspec.metrics._scores import BrierDecomposition, brier_decomposition
from skunderspec.metrics._summary import EnvironmentSummary, environment_summary

__all__ = [
    "BrierDecomposition",
    "CalibrationTestResult",
    "EnvironmentScorer",
    "EnvironmentSummary",
    "InvarianceTestResult",
    "ambiguity",
    "brier_decomposition",
    "calibration_intercept",
    "calibration_slope",
    "calibration_test",
    "clove_error",
    "disagreement",
    "discrepancy",
    "environment_forecast",
    "environment_report",
    "environment_score",
    "environment_summary",
    "expected_calibration_error",
    "invariance_test",
    "make_environment_scorer",
    "maximum_mean_calibration_error",
    "net_benefit",
    "smooth_calibration_error",
]
