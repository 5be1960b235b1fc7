"""From what each known site shows, and any scores of a new one, to the forecast's table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from skunderspec.metrics._decisions import is_treated
from skunderspec.metrics._implied import Implied, imply, susceptibilities
from skunderspec.metrics._measures import IF_CALIBRATED
from skunderspec.metrics._new_site import CaseMix
from skunderspec.metrics._pooling import Pooled, pool
from skunderspec.metrics._scales import NUMERIC_SCALES, Estimate, Scale, class_scales, likelihood
from skunderspec.metrics._site import NumericSite, Site
from skunderspec.metrics._site_estimates import (
    class_estimates,
    numeric_estimates,
    off_the_edge,
    relative_estimates,
)

_SUREST = 1e-5  # nearer to 0 or 1, log odds tell more of rounding than of the rows
_OTHER_FAULTS = 0.3  # the variance from faults other than the intercept and slope, beside theirs


class Scores(NamedTuple):
    """What a site's scores show without its labels."""

    case_mix: CaseMix
    mean: float
    treated: float  # the share that reaches the threshold
    susceptibilities: dict[str, float]  # to miscalibration, on each measure's scale


class KnownSite(NamedTuple):
    estimates: dict[str, Estimate]
    relative: dict[str, Estimate]  # to the values that the scores imply, if those were asked for
    scores: Scores
    scales: dict[str, Scale]


class NewSite(NamedTuple):
    implied: dict[str, tuple[float, float]]  # each value, and its sampling variance
    scores: Scores
    n_units: int


def describe_known(site: Site | NumericSite, with_implied: bool) -> KnownSite:
    if isinstance(site, NumericSite):
        _, values, weights = site.sample.predictions
        return KnownSite(
            numeric_estimates(site), {}, _numeric_scores(values, weights), NUMERIC_SCALES
        )
    (_, p, weights), threshold = site.sample.predictions, site.settings.threshold
    scales, estimates = class_scales(p.ndim == 1, threshold), class_estimates(site)
    implied = imply(p, weights, threshold) if with_implied else {}
    relative = relative_estimates(site, estimates, implied, scales)
    return KnownSite(estimates, relative, _class_scores(p, weights, threshold, implied), scales)


def describe_new(
    predictions: np.ndarray, units: np.ndarray, threshold: float | None, is_numeric: bool
) -> NewSite:
    weights, n_units = np.ones(len(predictions)), int(units.max()) + 1
    if is_numeric:
        return NewSite({}, _numeric_scores(predictions, weights), n_units)
    implied = imply(predictions, weights, threshold)
    values: dict[str, tuple[float, float]] = {
        name: (value, np.sum(np.bincount(units, influences) ** 2) * n_units / (n_units - 1))
        for name, (value, influences) in implied.items()
    }
    return NewSite(values, _class_scores(predictions, weights, threshold, implied), n_units)


def _numeric_scores(values: np.ndarray, weights: np.ndarray) -> Scores:
    return Scores(case_mix := CaseMix.of(values, weights), case_mix.mean, 0, {})


def _class_scores(
    p: np.ndarray, weights: np.ndarray, threshold: float | None, implied: dict[str, Implied]
) -> Scores:
    risk, scales = p if p.ndim == 1 else p.max(axis=1), class_scales(p.ndim == 1, threshold)
    moves = {
        name: move / scales[name].slope(off_the_edge(implied[name].value, scales[name], len(p)))
        for name, move in (susceptibilities(p, weights, threshold) if implied else {}).items()
    }
    return Scores(
        CaseMix.of(logit(risk.clip(_SUREST, 1 - _SUREST)), weights),
        np.average(risk, weights=weights),
        0 if threshold is None else np.average(is_treated(risk, threshold), weights=weights),
        moves,
    )


def combine_sites(
    sites: Sequence[KnownSite],
    confidence_level: float,
    threshold: float | None = None,
    new: NewSite | None = None,
) -> pd.DataFrame:
    """A row for each measure. With ``new`` it is for a site with those scores."""
    scales = sites[0].scales
    if new is not None and "r2" in scales:
        sites, new = _imply_r2(sites, new)
    table = {
        name: _pool_measure(name, sites, scales[name], confidence_level, new)
        for name in sites[0].estimates
    }
    if "ece" in table:
        mean_score = np.median([site.scores.mean for site in sites])
        table["ece"] = _bound_ece(table, mean_score, confidence_level)
        del table["ece_beyond_noise"]
        if new is not None and new.scores.mean:  # at most every row is an event
            *ends, tau, i2 = table["observed_expected"]
            table["observed_expected"] = Pooled._make(
                [*np.minimum(ends, 1 / new.scores.mean), tau, i2]
            )
    if threshold is not None:
        treated = np.median([site.scores.treated for site in (sites if new is None else [new])])
        table["net_benefit"] = _bound_net_benefit(table, treated, threshold)
    frame = pd.DataFrame(list(table.values()), pd.Index(list(table), name="measure"), dtype=float)
    if new is not None:
        implied = IF_CALIBRATED | {name: value for name, (value, _) in new.implied.items()}
        frame["implied"] = pd.Series(implied)
    return frame


def _pool_measure(
    name: str, sites: Sequence[KnownSite], scale: Scale, level: float, new: NewSite | None
) -> Pooled:
    value, variance = (np.nan, np.nan) if new is None else new.implied.get(name, (np.nan, np.nan))
    if new is None or np.isnan(value) or not all(name in site.relative for site in sites):
        *ends, tau, i2 = pool(likelihood([site.estimates[name] for site in sites], scale), level)
        return Pooled._make([*scale.undo(np.array(ends)), tau, i2])
    inner = off_the_edge(value, scale, new.n_units)
    # Half a row, whose log has a variance of 2, stands in at an edge.
    variance = variance / scale.slope(inner) ** 2 if inner == value else 2
    *ends, tau, i2 = pool(likelihood(_relative_to(new, sites, name), scale), level, variance)
    pooled = Pooled._make([*scale.undo(np.add(ends, scale.apply(inner))), tau, i2])
    outer = [] if inner == value else ["low", "new_low"] if value < inner else ["high", "new_high"]
    return pooled._replace(
        **dict.fromkeys(outer if np.isfinite(pooled.new_low) else [], round(value))
    )


def _relative_to(new: NewSite, sites: Sequence[KnownSite], name: str) -> list[Estimate]:
    """The known sites' distances from their implied values, whose tau is then the new site's."""
    scores = [new.scores, *(site.scores for site in sites)]
    variances = np.nan_to_num([each.susceptibilities.get(name, 0) for each in scores]) ** 2
    variances += _OTHER_FAULTS * variances[1:].mean() or 1
    factors = np.sqrt(variances[1:] / variances[0])
    return [
        site.relative[name]._replace(tau_factor=factor)
        for site, factor in zip(sites, factors, strict=True)
    ]


def _imply_r2(sites: Sequence[KnownSite], new: NewSite) -> tuple[list[KnownSite], NewSite]:
    """Predictions say nothing of their errors, but the more they vary, the more they explain."""
    errors = np.median([site.estimates["rmse"].value ** 2 for site in sites])
    if not errors:
        return list(sites), new

    def implied(scores: Scores) -> float:
        return 1 - errors / (errors + scores.case_mix.deviation**2)

    known = [
        site._replace(
            relative={"r2": site.estimates["r2"]._replace(offset=-np.log1p(-implied(site.scores)))}
        )
        for site in sites
    ]
    r2 = implied(new.scores)
    return known, new._replace(implied={"r2": (r2, 2 * (r2 * (1 - r2)) ** 2 / (new.n_units - 1))})


def _bound_ece(table: dict[str, Pooled], mean_score: float, level: float) -> Pooled:
    """Noise only adds to an ECE, and it is at least the gap between observed and expected.

    That gap has the long tail of rare events, which a normal distribution lacks. Its bound is
    one-sided, since the ECE's lower end errs on the safe side.
    """
    ece, least, ratio = table["ece"], table["ece_beyond_noise"], table["observed_expected"]
    ece = ece._replace(low=min(ece.low, least.low), new_low=min(ece.new_low, least.new_low))
    if not 0 < (rate := mean_score * ratio.estimate) < 1:
        return ece
    reach = np.log(ratio.new_high / ratio.estimate) * ndtri(level) / ndtri((1 + level) / 2)
    highest = expit(logit(rate) + reach / (1 - rate))  # in log odds, the rate stays below 1
    return ece._replace(new_high=max(ece.new_high, highest - mean_score))


def _bound_net_benefit(table: dict[str, Pooled], treated: float, threshold: float) -> Pooled:
    """Given the share that is treated, the PPV fixes the net benefit, and has its long tail."""
    benefit, ppv = table["net_benefit"], table["ppv"]
    low, high = treated * (np.array([ppv.new_low, ppv.new_high]) - threshold) / (1 - threshold)
    return benefit._replace(new_low=min(benefit.new_low, low), new_high=max(benefit.new_high, high))
