"""scikit-learn estimators for models that must work in environments they have never seen."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skunderspec._legacy import serve_old_modules

if TYPE_CHECKING:
    from skunderspec.calibration import (
        AdaptedClassifier,
        RobustIsotonicCalibrator,
        RobustLogisticCalibrator,
    )
    from skunderspec.diversity import DiverseEnsembleClassifier
    from skunderspec.invariance import (
        CLOvEClassifier,
        CLOvERegressor,
        MultiEnvironmentClassifier,
    )
    from skunderspec.manifold import ManifoldProjector
    from skunderspec.reweighting import ReweightedClassifier
    from skunderspec.thresholds import RobustThresholdClassifier

__version__ = "0.3.0"

__all__ = [
    "AdaptedClassifier",
    "CLOvEClassifier",
    "CLOvERegressor",
    "DiverseEnsembleClassifier",
    "ManifoldProjector",
    "MultiEnvironmentClassifier",
    "ReweightedClassifier",
    "RobustIsotonicCalibrator",
    "RobustLogisticCalibrator",
    "RobustThresholdClassifier",
]

# Everything loads on first use, so that people who only calibrate never wait for torch.
_ESTIMATOR_HOMES = {
    "AdaptedClassifier": "calibration",
    "CLOvEClassifier": "invariance",
    "CLOvERegressor": "invariance",
    "DiverseEnsembleClassifier": "diversity",
    "ManifoldProjector": "manifold",
    "MultiEnvironmentClassifier": "invariance",
    "ReweightedClassifier": "reweighting",
    "RobustIsotonicCalibrator": "calibration",
    "RobustLogisticCalibrator": "calibration",
    "RobustThresholdClassifier": "thresholds",
}
_SUBPACKAGES = {
    *_ESTIMATOR_HOMES.values(),
    *("datasets", "exceptions", "inspection", "losses", "metrics", "model_selection"),
    *("plotting", "shortcuts"),
}

serve_old_modules()


def __getattr__(name: str) -> Any:
    if name in _ESTIMATOR_HOMES:
        return getattr(import_module(f"{__name__}.{_ESTIMATOR_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
