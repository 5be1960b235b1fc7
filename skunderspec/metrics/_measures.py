"""The measures of the report: what each is called, and how most of them are computed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, one_of
from skunderspec._validation import quote
from skunderspec.metrics._decisions import THRESHOLD, is_treated, odds
from skunderspec.metrics._predictions import Predictions, check_predictions
from skunderspec.metrics._scores import log_losses, squared_errors

TITLES = {
    "observed_expected": "Observed / expected",
    "slope": "Calibration slope",
    "intercept": "Calibration intercept",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "ece": "ECE",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "net_benefit": "Net benefit",
    "rmse": "RMSE",
    "mae": "MAE",
    "bias": "Bias",
    "r2": "R²",
}
NUMERIC = ("rmse", "mae", "bias", "slope", "r2")
AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv", "net_benefit")
IF_CALIBRATED = {"observed_expected": 1.0, "slope": 1.0, "intercept": 0.0, "ece": 0.0, "bias": 0.0}
PROPORTIONS = ("accuracy", "sensitivity", "specificity", "ppv", "npv")


class Ratio(NamedTuple):
    """A measure that is one weighted sum over the rows, divided by another."""

    numerator: np.ndarray
    denominator: np.ndarray

    def value(self, weights: np.ndarray) -> Any:
        """From weights of shape (..., n_samples) to (...)."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return weights @ self.numerator / (weights @ self.denominator)

    def influences(self, weights: np.ndarray) -> np.ndarray:
        """Each row's part in the sampling error of the value."""
        residuals = self.numerator - self.value(weights) * self.denominator
        return weights * residuals / (weights @ self.denominator)


def ratios(predictions: Predictions, threshold: float | None = None) -> dict[str, Ratio]:
    outcomes, p, _ = predictions.forecasts()
    every = np.ones(len(p))
    found = {
        "observed_expected": Ratio(outcomes, p),
        "brier": Ratio(squared_errors(predictions), every),
        "log_loss": Ratio(log_losses(predictions), every),
        "accuracy": Ratio(predictions.top_label().outcomes, every),
    }
    if threshold is None:
        return found
    treated = is_treated(p, threshold)
    true_positive, true_negative = treated & outcomes, ~treated & ~outcomes
    return found | {
        "sensitivity": Ratio(true_positive, outcomes),
        "specificity": Ratio(true_negative, ~outcomes),
        "ppv": Ratio(true_positive, treated),
        "npv": Ratio(true_negative, ~treated),
        "net_benefit": Ratio(treated * np.where(outcomes, 1, -odds(threshold)), every),
    }


def observed_expected(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    outcomes, p, weights = check_predictions(y_true, y_prob, **arguments).forecasts()
    return float(Ratio(outcomes, p).value(weights))


def bounded_observed_expected(y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    """To rank by. With no events, half of one is counted, unless fewer were expected."""
    outcomes, p, weights = check_predictions(y_true, y_prob, **arguments).forecasts()
    if weights @ outcomes:
        return float(Ratio(outcomes, p).value(weights))
    return 0.5 / max(np.average(p, weights=weights) * np.count_nonzero(weights), 0.5)


def predictive_value(measure: str, y_true: ArrayLike, y_prob: ArrayLike, **arguments: Any) -> float:
    """To rank by. It is 0 with no row on that side, or treating nobody would hide a bad site."""
    return float(np.nan_to_num(at_threshold(measure, y_true, y_prob, **arguments)))


def at_threshold(
    measure: str, y_true: ArrayLike, y_prob: ArrayLike, *, threshold: float, **arguments: Any
) -> float:
    check_parameter("threshold", threshold, THRESHOLD)
    predictions = check_predictions(y_true, y_prob, edges=threshold, **arguments)
    return float(ratios(predictions, threshold)[measure].value(predictions.weights))


def check_measures(
    measures: str | Iterable[str], name: str, report_columns: Iterable[str] = TITLES
) -> list[str]:
    listed = [measures] if isinstance(measures, str) else list(measures)
    for measure in listed or [""]:
        check_parameter(f"Each of {name}", measure, one_of(*TITLES))
        if measure in report_columns:
            continue
        if "rmse" in report_columns or measure in NUMERIC:
            kind = "classes" if measure in NUMERIC else "a numeric target"
            raise ValueError(
                f"The report has no {measure}, because it is of {kind}. Choose among "
                f"{quote((each for each in TITLES if each in report_columns), len(TITLES))}."
            )
        if measure in AT_THRESHOLD:
            raise ValueError(f"The report has no {measure}. Make it with a threshold.")
    return listed
