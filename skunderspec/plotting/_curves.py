"""The numbers behind one environment's reliability curve and decision curve."""

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import rankdata

from skunderspec.metrics._binned import assign_bins
from skunderspec.metrics._decisions import odds, treated_weights
from skunderspec.metrics._predictions import Forecasts

_HISTOGRAM_BINS, _N_POINTS = 25, 100


def band_multipliers(
    sites: list[Forecasts], row_sets: list[np.ndarray], clusters: np.ndarray | None, level: float
) -> list[float]:
    """The standard errors that each site's band spans, more where a cluster's rows are alike."""
    z = ndtri((1 + level) / 2)
    if clusters is None:
        return [z] * len(sites)
    pairs = zip(sites, row_sets, strict=True)
    return [z * np.sqrt(_design_effect(site, clusters[rows])) for site, rows in pairs]


def _design_effect(site: Forecasts, clusters: np.ndarray) -> float:
    """The larger of the residuals' and the outcomes', so that a band errs on the wide side."""
    outcomes, p, weights = site
    _, units = np.unique(clusters, return_inverse=True)
    effects = [1.0]
    for values in (outcomes - p, outcomes):
        parts = weights / weights.sum() * (values - np.average(values, weights=weights))
        effects.append(np.sum(np.bincount(units, parts) ** 2) / (parts @ parts or 1))
    return max(effects)


def reliability_curve(site: Forecasts, n_bins: int | str, strategy: str, z: float) -> pd.DataFrame:
    n_rows = len(site.outcomes)
    n_bins = min(round(n_rows ** (1 / 3)), 15) if isinstance(n_bins, str) else n_bins
    _, sums, counts = _sum_bins(site, assign_bins(site, n_bins, strategy))
    return _with_band(sums, z).assign(n_samples=counts)


def smooth_reliability_curve(site: Forecasts, z: float) -> pd.DataFrame:
    """A bin with soft edges, which slides along the ranks of the scores.

    Outcomes and scores are averaged with the same weights, so smoothing cannot bend a calibrated
    model's curve, even at its ends.
    """
    p = site.probabilities
    # The arcsine narrows the bin in the tails, where few rows span a wide range of risk.
    places = np.arcsin(np.sqrt((rankdata(p) - 0.5) / len(p))) * 2 / np.pi
    cells, sums, counts = _sum_bins(site, (places * _N_POINTS).astype(np.intp))
    width = 0.3 * _N_POINTS * len(p) ** -0.2
    kernel = np.exp(-0.5 * ((cells[:, None] - cells) / width) ** 2)
    smoothed = np.vstack([sums[:3] @ kernel, sums[3] @ kernel**2])
    return _with_band(smoothed, z).assign(n_samples=counts)


def _sum_bins(site: Forecasts, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bins that have rows, the four sums that a point and its band need, and the counts."""
    outcomes, p, weights = site
    present, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    sums = [np.bincount(bins, weights * values) for values in (1, p, outcomes, weights)]
    return present, np.array(sums), counts


def _with_band(sums: np.ndarray, z: float) -> pd.DataFrame:
    """Wilson's interval."""
    totals, expected, events, squares = sums
    observed = np.minimum(events / totals, 1)
    spread = z**2 * squares / totals**2  # z² over the effective size
    centre = (observed + spread / 2) / (1 + spread)
    margin = np.sqrt(spread * observed * (1 - observed) + spread**2 / 4) / (1 + spread)
    band = {"low": (centre - margin).clip(0, observed), "high": (centre + margin).clip(observed, 1)}
    return pd.DataFrame({"predicted": expected / totals, "observed": observed, **band})


def score_histogram(site: Forecasts, limit: float) -> np.ndarray:
    scores, shares = np.minimum(site.probabilities, limit), site.weights / site.weights.sum()
    return np.histogram(scores, _HISTOGRAM_BINS, (0, limit), weights=shares)[0]


def excess_gap(curve: pd.DataFrame) -> float:
    """How far the diagonal lies outside the band, so that small sites do not rank first."""
    predicted, low, high = curve[["predicted", "low", "high"]].to_numpy().T
    return np.average(np.abs(predicted - predicted.clip(low, high)), weights=curve["n_samples"])


def usual_thresholds(forecasts: Forecasts) -> np.ndarray:
    """Up to where few rows are treated, or to where treating all has long stopped paying."""
    outcomes, p, weights = forecasts
    high_risk = np.quantile(p, 0.99, weights=weights, method="inverted_cdf")
    end = max(high_risk, 2 * np.average(outcomes, weights=weights))
    return np.linspace(0, min(end, 0.9) or 0.9, _N_POINTS)


def decision_curve(
    site: Forecasts, thresholds: np.ndarray, z: float, standardized: bool
) -> pd.DataFrame:
    outcomes, p, weights = site
    shares, costs = weights / weights.sum(), odds(thresholds)
    prevalence, squares = shares @ outcomes, shares**2
    gains, losses = treated_weights(Forecasts(outcomes, p, shares), thresholds)
    benefit = gains - costs * losses
    # Each row's benefit is compared with the mean: over all rows, or over the events.
    unit = (prevalence or np.nan) if standardized else 1
    of_event, of_other = benefit / unit, 0 if standardized else benefit
    hits, alarms = treated_weights(Forecasts(outcomes, p, squares), thresholds)
    variance = (
        hits * (1 - of_event) ** 2
        + (squares @ outcomes - hits) * of_event**2
        + alarms * (costs + of_other) ** 2
        + (squares @ ~outcomes - alarms) * of_other**2
        + squares.mean() * (1 + costs**2) / 2  # half a row of each, lest no treated rows look sure
    )
    margin, treat_all = z * np.sqrt(variance), prevalence - costs * (1 - prevalence)
    benefits = {"net_benefit": benefit, "low": benefit - margin, "high": benefit + margin}
    curve = pd.DataFrame(benefits | {"treat_all": treat_all}) / unit
    curve.insert(0, "threshold", thresholds)
    return curve
