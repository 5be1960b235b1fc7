"""One environment's estimates, under its own weights and under those of resamples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skunderspec._parameters import NONE, check_parameter, number
from skunderspec._validation import check_groups
from skunderspec.metrics._binned import assign_bins, bin_edges, check_bins
from skunderspec.metrics._decisions import THRESHOLD
from skunderspec.metrics._environments import split_by_code
from skunderspec.metrics._logistic import LogisticFit, warn_of_certain
from skunderspec.metrics._measures import TITLES, ratios
from skunderspec.metrics._numeric import (
    NumericMeasures,
    NumericPredictions,
    check_numeric,
    is_regression,
)
from skunderspec.metrics._predictions import Predictions, check_predictions, refuse_assumed_event
from skunderspec.metrics._resampling import Sample, run_starts, sort_sample
from skunderspec.metrics._scores import AreaUnderCurve


class ReportSettings(NamedTuple):
    threshold: float | None
    confidence_level: float
    n_bins: int
    strategy: str

    def check(self) -> ReportSettings:
        check_parameter("threshold", self.threshold, NONE | THRESHOLD)
        check_parameter("confidence_level", self.confidence_level, number(0, 1, strict=True))
        check_bins(self.n_bins, self.strategy)
        return self

    def edges(self) -> np.ndarray:
        """What the scores are compared with."""
        thresholds = [] if self.threshold is None else [self.threshold]
        return np.r_[bin_edges(self.n_bins, self.strategy), thresholds]


def read_sample(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    groups: ArrayLike,
    clusters: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    pos_label: Any = None,
    task: str = "auto",
    settings: ReportSettings | None = None,
) -> tuple[Sample, np.ndarray, np.ndarray]:
    """The checked and sorted rows, the environments' names, and each row's position among them."""
    predictions: Any
    if is_regression(task, y_true, y_prob, labels, pos_label):
        predictions = check_numeric(y_true, y_prob, sample_weight)
    else:
        edges = () if settings is None else settings.edges()
        predictions = check_predictions(y_true, y_prob, sample_weight, labels, pos_label, edges)
        if settings is not None and settings.threshold is not None:
            refuse_assumed_event(y_true, y_prob, labels, pos_label)
        warn_of_certain(predictions.forecasts())
    names, codes = check_groups(groups, predictions.weights)
    sample, order = sort_sample(predictions, clusters)
    return sample, names, codes[order]


def each_site(
    sample: Sample, codes: np.ndarray, settings: ReportSettings
) -> Iterator[Site | NumericSite]:
    kind = NumericSite if isinstance(sample.predictions, NumericPredictions) else Site
    return (kind(sample.take(rows), settings) for rows in split_by_code(codes))


class NumericSite:
    """One environment of a numeric target."""

    def __init__(self, sample: Sample[NumericPredictions], settings: ReportSettings) -> None:
        if settings.threshold is not None:
            raise ValueError(
                f"threshold={settings.threshold!r} is for probabilities, but the target is "
                "numeric. Leave it out."
            )
        self.sample, self.settings = sample, settings
        self.measures = NumericMeasures(sample.predictions)
        self.estimates = self.measures.estimates

    def resample(self, counts: np.ndarray) -> np.ndarray:
        """The measures, in the shape (n_measures, n_resamples)."""
        return np.array(list(self.measures(counts * self.sample.predictions.weights).values()))


class Site:
    """One environment, prepared so that a resample is just another set of weights."""

    def __init__(self, sample: Sample[Predictions], settings: ReportSettings) -> None:
        self.sample, self.settings = sample, settings
        self.forecasts = outcomes, p, weights = forecasts = sample.predictions.forecasts()
        self.bins = assign_bins(forecasts, settings.n_bins, settings.strategy)
        self.ratios = ratios(sample.predictions, settings.threshold)
        self.auc = AreaUnderCurve(sample.predictions)
        self.fits = {
            "slope": LogisticFit(forecasts, free_slope=True),
            "intercept": LogisticFit(forecasts, free_slope=False),
        }
        self.mean_score = np.average(p, weights=weights)
        self._residuals, self._bin_starts = outcomes - p, run_starts(self.bins)

        measures, (self._gaps,) = self._measure(weights[None])
        values = {name: value.item() for name, value in measures.items()}
        values |= {name: fit.estimate for name, fit in self.fits.items()}
        self.estimates = {
            name: values[name] if np.isfinite(values[name]) else np.nan
            for name in TITLES
            if name in values
        }

    def _measure(self, weights: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """For each set of weights, the measures that need no fit, and each bin's signed gap."""
        gaps = self.sum_bins(weights * self._residuals) / weights.sum(axis=1, keepdims=True)
        measures = {name: ratio.value(weights) for name, ratio in self.ratios.items()}
        return measures | {"auc": self.auc(weights), "ece": total_gap(gaps)}, gaps

    def sum_bins(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._bin_starts, axis=1)

    def resample(self, counts: np.ndarray) -> np.ndarray:
        """The measures, then how far the bins' gaps moved: (n_measures + 1, n_resamples)."""
        weights = counts * self.forecasts.weights
        measures, gaps = self._measure(weights)
        for name, fit in self.fits.items():
            measures[name] = fit(weights) if np.isfinite(fit.estimate) else gaps[:, 0] * np.nan
        return np.array([*map(measures.get, self.estimates), total_gap(gaps - self._gaps)])


def total_gap(gaps: np.ndarray) -> np.ndarray:
    return np.abs(gaps).sum(axis=1)
