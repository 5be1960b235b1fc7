"""Metrics by name, and what a scorer must know to call any metric."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn import metrics

from skunderspec._parameters import BOOLEAN, NONE, Rule, check_parameter, one_of
from skunderspec._score_columns import read_scores
from skunderspec._tensors import from_tensor
from skunderspec.metrics._binned import expected_calibration_error
from skunderspec.metrics._decisions import THRESHOLD, net_benefit
from skunderspec.metrics._kernel import maximum_mean_calibration_error, smooth_calibration_error
from skunderspec.metrics._logistic import calibration_intercept, calibration_slope
from skunderspec.metrics._measures import at_threshold, observed_expected
from skunderspec.metrics._scores import auc, brier, log_loss


class Metric(NamedTuple):
    function: Callable[..., Any]
    greater_is_better: bool | None  # None: unknown
    response_method: str
    distance: Callable[[Any], Any] | None = None  # from the ideal, if that is neither end

    def takes(self, parameter: str) -> bool:
        shared = parameter in ("labels", "pos_label") and _unwrap(self.function) in _OWN
        return shared or parameter in signature(self.function).parameters

    def pos_label(self, params: dict[str, Any]) -> Any:
        """The class that the function takes a single column to be for, if it says."""
        given = getattr(self.function, "keywords", {}) | params
        declared = signature(self.function).parameters.get("pos_label")
        return given.get("pos_label", declared and declared.default)

    def check_threshold(self, params: dict[str, Any]) -> None:
        if self.needs_threshold and params.get("threshold") is None:
            raise ValueError(
                "Sensitivity, specificity, ppv, npv and net benefit need the probability from "
                "which a row is treated. Pass it as threshold=."
            )
        if self.needs_threshold:
            check_parameter("threshold", params["threshold"], THRESHOLD)

    @property
    def needs_threshold(self) -> bool:
        is_set = "threshold" in getattr(self.function, "keywords", {})
        return _unwrap(self.function) in (at_threshold, net_benefit) and not is_set

    def sign(self) -> int:
        if self.greater_is_better is None:
            raise ValueError(
                f"Cannot tell whether a higher value of {self.function!r} is better. "
                "Pass greater_is_better=True or False."
            )
        return 1 if self.greater_is_better else -1


def _distance_of_ratio(ratio: Any) -> Any:
    """With no events every model is infinitely far off, so the ratio cannot rank them."""
    return np.abs(np.log(np.where(ratio == 0, np.nan, ratio)))


_OWN = (auc, brier, log_loss, observed_expected, at_threshold)  # these take **arguments
_NAMED = {
    "observed_expected": Metric(observed_expected, False, "predict_proba", _distance_of_ratio),
    "slope": Metric(calibration_slope, False, "predict_proba", lambda slope: abs(slope - 1)),
    "intercept": Metric(calibration_intercept, False, "predict_proba", abs),
    "ece": Metric(expected_calibration_error, False, "predict_proba"),
    "smooth_ece": Metric(smooth_calibration_error, False, "predict_proba"),
    "mmce": Metric(maximum_mean_calibration_error, False, "predict_proba"),
    "brier": Metric(brier, False, "predict_proba"),
    "log_loss": Metric(log_loss, False, "predict_proba"),
    "auc": Metric(auc, True, "predict_proba"),
    **{
        name: Metric(partial(at_threshold, name), True, "predict_proba")
        for name in ("sensitivity", "specificity", "ppv", "npv")
    },
    "net_benefit": Metric(net_benefit, True, "predict_proba"),
    "accuracy": Metric(metrics.accuracy_score, True, "predict"),
    "balanced_accuracy": Metric(metrics.balanced_accuracy_score, True, "predict"),
    "mse": Metric(metrics.mean_squared_error, False, "predict"),
    "mae": Metric(metrics.mean_absolute_error, False, "predict"),
    "r2": Metric(metrics.r2_score, True, "predict"),
}
NAMES = tuple(_NAMED)
OF_LABELS = ("accuracy", "balanced_accuracy")
_RESPONSE_METHODS = one_of(None, "predict", "predict_proba", "decision_function")


def resolve_metric(
    metric: str | Callable[..., float],
    greater_is_better: bool | None = None,
    response_method: str | None = None,
) -> Metric:
    check_parameter("metric", metric, one_of(*_NAMED) | Rule("a function", callable))
    check_parameter("greater_is_better", greater_is_better, NONE | BOOLEAN)
    check_parameter("response_method", response_method, _RESPONSE_METHODS)
    known = _NAMED[metric] if isinstance(metric, str) else _by_convention(metric)
    if greater_is_better is not None:
        known = known._replace(greater_is_better=greater_is_better, distance=None)
    return known._replace(response_method=response_method or known.response_method)


def _unwrap(function: Callable[..., float]) -> Callable[..., float]:
    return function.func if isinstance(function, partial) else function


def _by_convention(function: Callable[..., float]) -> Metric:
    """scikit-learn's names say which way is better, and what the second argument holds."""
    unwrapped = _unwrap(function)
    for known in _NAMED.values():
        if known.function is unwrapped:
            return known._replace(function=function)
    ending = getattr(unwrapped, "__name__", "").rpartition("_")[2]
    greater_is_better = {"score": True, "loss": False, "error": False}.get(ending)
    # Older releases of scikit-learn call log_loss's probabilities y_pred.
    takes_hard_labels = (
        "y_pred" in list(signature(function).parameters)[:2] and unwrapped is not metrics.log_loss
    )
    return Metric(function, greater_is_better, "predict" if takes_hard_labels else "predict_proba")


def prepare_output(
    metric: Metric, estimator: Any, output: ArrayLike, y_true: np.ndarray, params: dict[str, Any]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The estimator's output as the metric takes it, and ``params`` with the classes added."""
    if metric.response_method == "predict" or not hasattr(estimator, "classes_"):
        return np.asarray(from_tensor(output)), params
    classes, positive = np.asarray(estimator.classes_), metric.pos_label(params)
    output = read_scores(output, classes, f"the output of {metric.response_method}")
    if metric.response_method == "decision_function":
        return -output if len(classes) == 2 and positive == classes.item(0) else output, params
    # A class that only the held-out rows have was given probability 0.
    unseen = sorted(set(np.unique(y_true).tolist()) - set(classes.tolist()))
    if unseen:
        classes = np.concatenate([classes, unseen])
        order = np.argsort(classes)
        classes, output = classes[order], np.pad(output, [(0, 0), (0, len(unseen))])[:, order]
    if len(classes) == 2:
        output = output[:, 0 if positive == classes.item(0) else 1]
    return output, {"labels": classes, **params} if metric.takes("labels") else params
