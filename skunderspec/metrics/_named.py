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
from skunderspec._score_columns import read_scores, refuse_unlikely
from skunderspec._tensors import from_tensor
from skunderspec.metrics._binned import bin_edges, check_bins, expected_calibration_error
from skunderspec.metrics._decisions import THRESHOLD, net_benefit
from skunderspec.metrics._kernel import maximum_mean_calibration_error, smooth_calibration_error
from skunderspec.metrics._logistic import (
    bounded_intercept,
    calibration_intercept,
    calibration_slope,
)
from skunderspec.metrics._measures import (
    at_threshold,
    bounded_observed_expected,
    observed_expected,
    predictive_value,
)
from skunderspec.metrics._numeric import numeric_measure
from skunderspec.metrics._predictions import lift_to_edges
from skunderspec.metrics._scores import auc, brier, log_loss


class Metric(NamedTuple):
    function: Callable[..., Any]
    greater_is_better: bool | None  # None: unknown
    response_method: str
    distance: Callable[[Any], Any] | None = None  # from the ideal, if that is neither end
    bounded: Callable[..., float] | None = None  # see for_ranking

    def for_numbers(self) -> Metric:
        """The metric of the same name for a numeric target."""
        return _NUMERIC_SLOPE if _unwrap(self.function) is calibration_slope else self

    def for_ranking(self) -> Metric:
        """With a value where a model is so far off that the measure has none."""
        return self._replace(function=self.bounded or self.function)

    def takes(self, parameter: str) -> bool:
        shared = parameter in ("labels", "pos_label") and _unwrap(self.function) in _OWN
        return shared or parameter in signature(self.function).parameters

    def pos_label(self, params: dict[str, Any]) -> Any:
        """The class that the function takes a single column to be for, if it says."""
        given = getattr(self.function, "keywords", {}) | params
        declared = signature(self.function).parameters.get("pos_label")
        return given.get("pos_label", declared and declared.default)

    def edges(self, params: dict[str, Any]) -> ArrayLike:
        """What the function compares probabilities with."""
        given = getattr(self.function, "keywords", {}) | params
        if _unwrap(self.function) is expected_calibration_error:
            settings = given.get("n_bins", 15), given.get("strategy", "uniform")
            check_bins(*settings)
            return bin_edges(*settings)
        return given.get("threshold", ())

    def check_threshold(self, params: dict[str, Any]) -> None:
        if self.needs_threshold and params.get("threshold") is None:
            raise ValueError(
                "Sensitivity, specificity, ppv, npv and net benefit need the probability from "
                "which a row is treated. Pass it as threshold=."
            )
        if self.needs_threshold:
            check_parameter("threshold", params["threshold"], THRESHOLD)

    def check_event(self, classes: ArrayLike, y_true: np.ndarray, params: dict[str, Any]) -> None:
        classes = np.asarray(classes)
        if self.is_at_threshold and len(classes) == 2 and self.pos_label(params) is None:
            refuse_unlikely(classes, y_true == classes[1])

    @property
    def is_at_threshold(self) -> bool:
        return _unwrap(self.function) in (at_threshold, net_benefit)

    @property
    def needs_threshold(self) -> bool:
        return self.is_at_threshold and "threshold" not in getattr(self.function, "keywords", {})

    def sign(self) -> int:
        if self.greater_is_better is None:
            raise ValueError(
                f"Cannot tell whether a higher value of {self.function!r} is better. "
                "Pass greater_is_better=True or False."
            )
        return 1 if self.greater_is_better else -1


_OWN = (auc, brier, log_loss, observed_expected, at_threshold)  # these take **arguments
_NAMED = {
    "observed_expected": Metric(
        observed_expected,
        False,
        "predict_proba",
        lambda ratio: abs(np.log(ratio)),
        bounded_observed_expected,
    ),
    "slope": Metric(calibration_slope, False, "predict_proba", lambda slope: abs(slope - 1)),
    "intercept": Metric(calibration_intercept, False, "predict_proba", abs, bounded_intercept),
    "ece": Metric(expected_calibration_error, False, "predict_proba"),
    "smooth_ece": Metric(smooth_calibration_error, False, "predict_proba"),
    "mmce": Metric(maximum_mean_calibration_error, False, "predict_proba"),
    "brier": Metric(brier, False, "predict_proba"),
    "log_loss": Metric(log_loss, False, "predict_proba"),
    "auc": Metric(auc, True, "predict_proba"),
    **{
        name: Metric(partial(at_threshold, name), True, "predict_proba")
        for name in ("sensitivity", "specificity")
    },
    **{
        name: Metric(
            partial(at_threshold, name),
            True,
            "predict_proba",
            None,
            partial(predictive_value, name),
        )
        for name in ("ppv", "npv")
    },
    "net_benefit": Metric(net_benefit, True, "predict_proba"),
    "accuracy": Metric(metrics.accuracy_score, True, "predict"),
    "balanced_accuracy": Metric(metrics.balanced_accuracy_score, True, "predict"),
    "mse": Metric(metrics.mean_squared_error, False, "predict"),
    "rmse": Metric(metrics.root_mean_squared_error, False, "predict"),
    "bias": Metric(partial(numeric_measure, "bias"), False, "predict", abs),
    "mae": Metric(metrics.mean_absolute_error, False, "predict"),
    "r2": Metric(metrics.r2_score, True, "predict"),
}
NAMES = tuple(_NAMED)
_NUMERIC_SLOPE = _NAMED["slope"]._replace(
    function=partial(numeric_measure, "slope"), response_method="predict"
)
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
    scores = read_scores(output, classes, f"the output of {metric.response_method}")
    output = lift_to_edges(scores, output, metric.edges(params))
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
