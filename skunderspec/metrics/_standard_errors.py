"""A site's estimates on the scales where they are pooled, with their sampling variances.

A variance is the sum of squares of each independent unit's influence on the estimate, which
serves weights and clusters alike and needs no random numbers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from skunderspec.metrics._decisions import odds
from skunderspec.metrics._few_events import Count, class_sizes, count
from skunderspec.metrics._measures import PROPORTIONS
from skunderspec.metrics._site import Site

_TINY = 1e-12


class Scale(NamedTuple):
    """The range of a measure, and the function that makes its errors nearly normal."""

    link: str  # "identity", "log" or "logit"
    low: float = -np.inf
    high: float = np.inf

    def apply(self, value: float, variance: float) -> tuple[float, float]:
        if self.link == "identity":
            return value, variance
        if self.link == "log":
            value = np.maximum(value, _TINY)
            return np.log(value), variance / value**2
        share = np.clip(value / self.high, _TINY, 1 - _TINY)
        return logit(share), variance / (self.high * share * (1 - share)) ** 2

    def undo(self, values: Any) -> np.ndarray:
        if self.link == "identity":
            return np.clip(values, self.low, self.high)
        with np.errstate(over="ignore"):
            return np.exp(values) if self.link == "log" else self.high * expit(values)


def scales(is_binary: bool, threshold: float | None) -> dict[str, Scale]:
    return {
        **dict.fromkeys(["observed_expected", "log_loss"], Scale("log")),
        **dict.fromkeys(["slope", "intercept"], Scale("identity")),
        **dict.fromkeys(["auc", *PROPORTIONS], Scale("logit", 0, 1)),
        **dict.fromkeys(["ece", "ece_beyond_noise"], Scale("identity", 0, 1)),
        "brier": Scale("logit", 0, 1 if is_binary else 2),
        "net_benefit": Scale("identity", -odds(threshold or 0), 1),
    }


def scaled_estimates(site: Site) -> dict[str, tuple[float, float]]:
    """Each measure's value and variance on its scale, or NaN where the site cannot tell."""
    sample, n_units = site.sample, site.sample.n_units
    correction = n_units / (n_units - 1) if n_units > 1 else np.nan
    found = dict.fromkeys(site.estimates, (np.nan, np.nan))
    for name, influences in _influences(site).items():
        found[name] = site.estimates[name], np.sum(sample.sum_units(influences) ** 2)
    if np.isfinite(slope := site.estimates["slope"]):
        # Near separation the residuals vanish just as the slope runs away.
        found["slope"] = slope, max(found["slope"][1], site.fits["slope"].model_variance())
    found["ece_beyond_noise"] = _ece_beyond_noise(site), found["ece"][1]
    found |= _at_the_edge(site)
    scale = scales(sample.predictions.is_binary, site.settings.threshold)
    return {
        name: scale[name].apply(value, variance * correction)
        for name, (value, variance) in found.items()
    }


def _influences(site: Site) -> dict[str, np.ndarray]:
    """Each row's part in the error of each estimate that exists."""
    (outcomes, p, weights), estimates = site.forecasts, site.estimates
    residuals = site.forecasts.residuals()
    signs = np.sign(np.bincount(site.bins, residuals))[site.bins]
    signs[signs == 0] = 1
    found = {"ece": weights * (signs * (outcomes - p) - estimates["ece"]) / weights.sum()}
    for name in (name for name, estimate in estimates.items() if np.isfinite(estimate)):
        if name in site.ratios:
            above, below = site.ratios[name]
            found[name] = weights * (above - estimates[name] * below) / (weights @ below)
        elif name in site.fits:
            found[name] = site.fits[name].influences()
        elif name == "auc":
            found[name] = site.auc.influences(weights)
    return found


def _ece_beyond_noise(site: Site) -> float:
    """An ECE that errs low, because each residual takes its sign from the other units alone."""
    residuals, clusters = site.forecasts.residuals(), site.sample.clusters
    units = np.arange(len(residuals)) if clusters is None else clusters
    _, firsts, cells = np.unique(
        site.bins * len(units) + units, return_index=True, return_inverse=True
    )
    in_bin = _z_of_the_others(np.bincount(cells, residuals), site.bins[firsts])[cells]
    sums = np.bincount(units, residuals)
    in_site = _z_of_the_others(sums, np.zeros(len(sums), dtype=int))[units]
    return residuals @ np.tanh(2 * in_bin + in_site)


def _z_of_the_others(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each value, the z-score of the sum of the others in its set."""
    others, squares = (np.bincount(sets, each)[sets] - each for each in (values, values**2))
    return others / np.sqrt(np.maximum(squares, _TINY**2))


def _at_the_edge(site: Site) -> dict[str, tuple[float, float]]:
    """A share of 0 or 1 has no log odds and seems exact, so it gets half a row of each kind."""
    (outcomes, p, weights), estimates = site.forecasts, site.estimates
    found: dict[str, tuple[float, float]] = {}
    for name, ratio in site.ratios.items():
        if name in PROPORTIONS and ratio.denominator.any():
            hits = count(site.sample, *ratio)
            found |= {} if hits.rarer_rows else {name: _with_half_rows(hits)}
    if min(estimates["auc"], 1 - estimates["auc"]) < _TINY:
        found["auc"] = _with_half_rows(Count(estimates["auc"], class_sizes(site)[0], 0, 0))
    events = count(site.sample, outcomes)
    if not events.rarer_rows and p.any():
        rate, variance = _with_half_rows(events)
        expected = np.average(p, weights=weights)
        found["observed_expected"] = rate / expected, variance / expected**2
        intercept = site.fits["intercept"].intercept_at(rate)
        found["intercept"] = intercept, variance / (rate * (1 - rate)) ** 2
    return found


def _with_half_rows(hits: Count) -> tuple[float, float]:
    rate = (hits.rate * hits.size + 0.5) / (hits.size + 1)
    return rate, rate * (1 - rate) / (hits.size + 1)
