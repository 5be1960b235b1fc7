"""Recalibrate an existing model for several environments, or adapt it to a new one."""

from skunderspec.calibration._adapted import AdaptedClassifier
from skunderspec.calibration._adapter import ModelAdapter
from skunderspec.calibration._compare import CalibratorComparison, compare_calibrators
from skunderspec.calibration._custom import CustomCalibrator
from skunderspec.calibration._identity import IdentityCalibrator
from skunderspec.calibration._isotonic import RobustIsotonicCalibrator
from skunderspec.calibration._loading import calibrator_from_json
from skunderspec.calibration._logistic import RobustLogisticCalibrator
from skunderspec.calibration._prevalence import shift_prevalence
from skunderspec.calibration._regression import RobustIsotonicResult, robust_isotonic_regression

__all__ = [
    "AdaptedClassifier",
    "CalibratorComparison",
    "CustomCalibrator",
    "IdentityCalibrator",
    "ModelAdapter",
    "RobustIsotonicCalibrator",
    "RobustIsotonicResult",
    "RobustLogisticCalibrator",
    "calibrator_from_json",
    "compare_calibrators",
    "robust_isotonic_regression",
    "shift_prevalence",
]
