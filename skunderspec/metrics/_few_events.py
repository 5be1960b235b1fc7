"""Intervals that rest on a handful of rows, where a bootstrap fails.

No resample holds an event if the sample has none, so percentiles would give [0, 0]. These
intervals come from the distribution of the count instead.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, gammaincinv, ndtri

from skunderspec.metrics._decisions import is_treated, odds
from skunderspec.metrics._measures import PROPORTIONS, ratios
from skunderspec.metrics._resampling import Sample
from skunderspec.metrics._site import Site

_FEW_ROWS, _FEW_UNITS = 10, 5


class Count(NamedTuple):
    """How often something happened, among the rows where it could have."""

    rate: float
    size: float  # the number of independent rows of equal weight that would tell as much
    rarer_rows: int  # of those where it happened and those where it did not
    rarer_units: int

    @property
    def is_few(self) -> bool:
        return self.rarer_rows < _FEW_ROWS or self.rarer_units < _FEW_UNITS

    def bounds(self, tail: float) -> np.ndarray:
        """Clopper and Pearson's."""
        hits, misses = self.size * self.rate, self.size * (1 - self.rate)
        low = betaincinv(hits, misses + 1, tail) if hits > 0 else 0
        return np.array([low, betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1])


def count(sample: Sample, happened: np.ndarray, among: np.ndarray | float = 1) -> Count:
    weights = sample.predictions.weights * among
    weights = weights / weights.sum()
    sides = [weights * happened, weights * ~happened]
    return Count(
        sides[0].sum() / (sides[0].sum() + sides[1].sum()),
        1 / np.sum(sample.sum_units(weights) ** 2),
        int(min(map(np.count_nonzero, sides))),
        int(min(np.count_nonzero(sample.sum_units(side)) for side in sides)),
    )


def mend_intervals(site: Site, intervals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The bootstrap's ``intervals``, replaced or widened where they rest on few rows."""
    tail = (1 - site.settings.confidence_level) / 2
    events, mended = count(site.sample, site.forecasts.outcomes), dict(intervals)
    for name, ratio in site.ratios.items():
        if name in PROPORTIONS and ratio.denominator.any():
            hits = count(site.sample, *ratio)
            mended[name] = hits.bounds(tail) if hits.is_few else intervals[name]
    wider = _auc_bounds(site, tail) | _net_benefit_bounds(site, tail)
    if events.is_few:
        mended |= _calibration_bounds(site, events, tail)
        wider |= _loss_bounds(site, events.bounds(tail))
    for name, (low, high) in wider.items():
        mended[name] = np.r_[np.fmin(low, mended[name][0]), np.fmax(high, mended[name][1])]
    # One event cannot show how much events vary.
    if events.rarer_units == 1:
        varying = ["slope", "auc"] if site.sample.predictions.is_binary else ["slope"]
        mended |= dict.fromkeys(varying, np.full(2, np.nan))
    return mended


def _calibration_bounds(site: Site, events: Count, tail: float) -> dict[str, np.ndarray]:
    """The predictions are known, so the rate of events fixes both of these measures."""
    _, p, weights = site.forecasts
    rates, n_events = events.bounds(tail), events.rate * events.size
    bounds = {"intercept": np.array([*map(site.fits["intercept"].intercept_at, rates)])}
    if events.rate < 0.5:  # the Poisson interval, as is usual for an observed count
        low = gammaincinv(n_events, tail) if n_events else 0
        rates = np.minimum(np.array([low, gammaincinv(n_events + 1, 1 - tail)]) / events.size, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return bounds | {"observed_expected": rates / np.average(p, weights=weights)}


def _loss_bounds(site: Site, rates: np.ndarray) -> dict[str, np.ndarray]:
    """The losses if events came at these rates. An outcome that was never seen is imagined."""
    outcomes, p, weights = site.forecasts
    imagined = ratios(site.sample.predictions.with_other_outcomes())

    def mean_loss(name: str, seen: np.ndarray, chances: np.ndarray) -> float:
        if seen.any():
            return site.ratios[name].value(weights * seen)
        return imagined[name].value(weights * chances)

    bounds = {
        name: np.sort(
            rates * mean_loss(name, outcomes, p) + (1 - rates) * mean_loss(name, ~outcomes, 1 - p)
        )
        for name in ("brier", "log_loss")
    }
    return bounds | {
        "ece": np.array([np.nan, np.abs(rates - np.average(p, weights=weights)).max()])
    }


def _auc_bounds(site: Site, tail: float) -> dict[str, np.ndarray]:
    """Newcombe's score interval, where few rows are out of order."""
    auc = site.estimates["auc"]
    if np.isnan(auc):
        return {}
    rarer, commoner = class_sizes(site)
    if rarer * min(auc, 1 - auc) >= _FEW_UNITS:
        return {}

    def lower_bound(estimate: float) -> float:
        def excess(true: float) -> float:
            shape = (1 - true) / (2 - true) + true / (1 + true)
            variance = true * (1 - true) * (1 + ((rarer + commoner) / 2 - 1) * shape)
            return estimate - true + ndtri(tail) * np.sqrt(variance / (rarer * commoner))

        return brentq(excess, 0, min(estimate, 1 - 1e-15)) if estimate > 0 else 0

    return {"auc": np.array([lower_bound(auc), 1 - lower_bound(1 - auc)])}


def class_sizes(site: Site) -> np.ndarray:
    """The effective sizes of two classes whose AUC would be as noisy as this site's."""
    sample, predictions = site.sample, site.sample.predictions
    present = np.unique(predictions.codes)[predictions.is_binary :]
    members = (predictions.codes == code for code in present)
    sizes = np.sort([[count(sample, y, side).size for side in (y, ~y)] for y in members])
    return len(sizes) ** 2 / (1 / sizes).sum(axis=0)


def _net_benefit_bounds(site: Site, tail: float) -> dict[str, np.ndarray]:
    """The errors of the true and of the false positives, added as independent ones are."""
    (outcomes, p, _), threshold = site.forecasts, site.settings.threshold
    if threshold is None:
        return {}
    treated = is_treated(p, threshold)
    counts = [count(site.sample, treated & side) for side in (outcomes, ~outcomes)]
    if not any(each.is_few for each in counts):
        return {}
    gains, costs = (each.bounds(tail) - each.rate for each in counts)
    margins = np.hypot(gains, odds(threshold) * costs[::-1])
    ends = site.estimates["net_benefit"] + margins * [-1, 1]
    return {"net_benefit": ends.clip(-odds(threshold), 1)}
