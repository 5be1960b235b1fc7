"""A site's estimates, with what the forecast must know of their sampling errors.

A variance is the sum of squares of each independent unit's influence on the estimate, which
serves weights and clusters alike and needs no random numbers.
"""

from __future__ import annotations

import numpy as np
from scipy.special import expit, logit

from skunderspec.metrics._decisions import odds
from skunderspec.metrics._few_events import Count, class_sizes, count
from skunderspec.metrics._implied import Implied
from skunderspec.metrics._logistic import LogisticFit, is_certain
from skunderspec.metrics._measures import PROPORTIONS
from skunderspec.metrics._predictions import Forecasts, logits
from skunderspec.metrics._resampling import Sample
from skunderspec.metrics._scales import Estimate, Scale
from skunderspec.metrics._site import NumericSite, Site

_TINY, _LIKELY_SLOPE_ERROR = 1e-12, 0.5


def numeric_estimates(site: NumericSite) -> dict[str, Estimate]:
    sample, size = site.sample, site.sample.effective_size()
    return {
        name: Estimate(site.estimates[name], sampling_variance(sample, each, size), size, size - 1)
        for name, each in site.measures.influences().items()
    }


def class_estimates(site: Site) -> dict[str, Estimate]:
    events, threshold = count(site.sample, site.forecasts.outcomes), site.settings.threshold
    found = dict.fromkeys(site.estimates, Estimate())
    for name in (*site.ratios, "auc"):
        if np.isfinite(value := site.estimates[name]):
            size, n_units, n_telling = _sizes(site, name, events)
            variance = sampling_variance(site.sample, _influences(site, name), n_units)
            found[name] = Estimate(value, variance, size, n_telling)
    if threshold is not None:
        # Half a true and half a false positive, lest a site that treats nobody look exact.
        least = (1 + odds(threshold) ** 2) / 2 / events.size**2
        benefit = found["net_benefit"]
        found["net_benefit"] = benefit._replace(variance=np.maximum(benefit.variance, least))
    found |= {"slope": _slope(site, events), "intercept": _intercept(site, events)}
    return found | _calibration_errors(site, events)


def relative_estimates(
    site: Site,
    estimates: dict[str, Estimate],
    implied: dict[str, Implied],
    scales: dict[str, Scale],
) -> dict[str, Estimate]:
    """The estimates less their implied values, and less the noise that they share with those."""
    found = dict.fromkeys(implied, Estimate())
    for name, (expected, expected_influences) in implied.items():
        own, scale = estimates[name], scales[name]
        if np.isnan(own.value + expected):
            continue
        inner = off_the_edge(expected, scale, site.sample.n_units)
        if inner != expected and abs(own.value - expected) > 1e-6:
            del found[name]  # scores that are certain and wrong are no guide at all
            continue
        influences = _influences(site, name)
        shared = expected_influences * scale.slope(own.value) / scale.slope(inner)
        whole, rest = (
            np.sum(site.sample.sum_units(each) ** 2) for each in (influences, influences - shared)
        )
        found[name] = own._replace(
            variance=own.variance * (rest / whole if whole else 1),
            n_telling=min(own.n_telling, estimates["brier"].n_telling),  # the rarer outcome's
            offset=scale.apply(inner),
        )
    return found


def _influences(site: Site, name: str) -> np.ndarray:
    return (site.auc if name == "auc" else site.ratios[name]).influences(site.forecasts.weights)


def sampling_variance(sample: Sample, influences: np.ndarray, n_units: float) -> float:
    if n_units < 1 + 1e-9:
        return np.nan
    return np.sum(sample.sum_units(influences) ** 2) * n_units / (n_units - 1)


def off_the_edge(value: float, scale: Scale, n_units: float) -> float:
    """An implied share of 0 or 1 has no log odds, so it is moved inward by half a row."""
    if scale.family == "normal" or scale.slope(value) > _TINY:
        return value
    margin = 0.5 / (n_units + 1)
    return np.clip(value, margin, scale.high - margin)


def _sizes(site: Site, name: str, events: Count) -> tuple[float, float, float]:
    """The estimate's size, the units that it averages over, and those that make it vary."""
    if name in PROPORTIONS:
        hits = count(site.sample, *site.ratios[name])
        return hits.size, hits.size, hits.rarer_units
    if name == "auc":
        sizes = class_sizes(site)
        disorder = 1 - abs(2 * site.estimates["auc"] - 1)
        return 1 / np.sum(1 / sizes), sizes[0], events.rarer_units * max(disorder, 0)
    exposure = site.mean_score if name == "observed_expected" else 1
    return events.size * exposure, events.size, events.rarer_units


def _slope(site: Site, events: Count) -> Estimate:
    """The slope as a share, whose likelihood has the right shape with few or separated events.

    Given the number of events, the slope depends only on the sum of their log odds. The share is
    where that sum lies between its least and its greatest. It is taken as binomial, with the mean
    and the variance that the sum has at a slope near the estimate.
    """
    fit = site.fits["slope"]
    if np.isnan(fit.estimate):
        return Estimate()
    outcomes, p, weights = site.forecasts
    weights = np.where(is_certain(p), 0, weights * events.size / weights.sum())
    x, anchor = logits(p), 1.0
    if np.isfinite(fit.estimate):  # a wild estimate would be a poor place to match
        anchor += (fit.estimate - 1) / (1 + fit.model_variance() / _LIKELY_SLOPE_ERROR**2)
    tilted = Forecasts(outcomes, expit(anchor * x), weights)
    fitted = expit(logits(tilted.probabilities) + LogisticFit(tilted, free_slope=False).estimate)
    curvatures = weights * fitted * (1 - fitted)
    x = x - np.average(x, weights=curvatures)

    totals, sums = (np.r_[0, np.cumsum(each)] for each in (weights, weights * x))  # rows are sorted
    n_events = weights @ outcomes
    least, rest = np.interp([n_events, totals[-1] - n_events], totals, sums)
    span = sums[-1] - rest - least
    if not span > 0:
        return Estimate()
    share, expected = np.clip((weights * x @ np.c_[outcomes, fitted] - least) / span, 0, 1)
    expected = np.clip(expected, _TINY, 1 - _TINY)
    size = span**2 * expected * (1 - expected) / (curvatures @ x**2)
    return Estimate(
        value=share if np.isfinite(fit.estimate) else float(fit.estimate > 0),
        variance=sampling_variance(
            site.sample, weights * (outcomes - fitted) * x / span, events.size
        ),
        size=size,
        n_telling=events.rarer_units,
        offset=logit(expected) - anchor * span / size,
        loading=span / size,
        spread=expected * (1 - expected),
    )


def _intercept(site: Site, events: Count) -> Estimate:
    """The share of events, whose log odds are the intercept plus an offset that the scores fix."""
    fit, rate = site.fits["intercept"], events.rate
    if np.isnan(fit.estimate):
        return Estimate()
    if not events.rarer_rows:
        nearby = (rate * events.size + 0.5) / (events.size + 1)
        return Estimate(rate, np.nan, events.size, 0, logit(nearby) - fit.intercept_at(nearby))
    variance = sampling_variance(site.sample, fit.influences() * rate * (1 - rate), events.size)
    return Estimate(rate, variance, events.size, events.rarer_units, logit(rate) - fit.estimate)


def _calibration_errors(site: Site, events: Count) -> dict[str, Estimate]:
    (outcomes, p, weights), ece = site.forecasts, site.estimates["ece"]
    signs = np.sign(np.bincount(site.bins, site.forecasts.residuals()))[site.bins]
    signs[signs == 0] = 1
    influences = weights * (signs * (outcomes - p) - ece) / weights.sum()
    variance = sampling_variance(site.sample, influences, events.size)
    return {
        name: Estimate(value, variance, events.size, events.rarer_units)
        for name, value in (("ece", ece), ("ece_beyond_noise", _ece_beyond_noise(site)))
    }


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
