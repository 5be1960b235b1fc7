"""Which sites do worse than the others, beyond chance and by enough to matter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from skunderspec.inspection._study import Study
from skunderspec.metrics._measures import IF_CALIBRATED

_LEVEL = 0.05  # the chance of marking any site where all are alike
_IDEALS = IF_CALIBRATED | {"bias": 0.0}


class Shortfall(NamedTuple):
    """``size`` is how many times over the difference is large enough to matter."""

    site: int
    measure: str
    value: float
    usual: float
    size: float


def find_shortfalls(report: pd.DataFrame, study: Study) -> list[Shortfall]:
    """From the report's estimates and 95% intervals, the largest first."""
    margins = _margins(report, study)
    level = _LEVEL / (len(report) * len(margins))
    found, n_units = [], np.array(study.units_by_site)
    for measure, margin in margins.items():
        first = _fall_short(report, measure, margin, n_units, level, ignored=[])
        # A broken site lowers the bar for the rest, so they are judged again without it.
        ignored = [shortfall.site for shortfall in first]
        if 0 < len(ignored) <= min(len(report) / 2, len(report) - 2):
            first = _fall_short(report, measure, margin, n_units, level, ignored)
        found += first
    return sorted(found, key=lambda shortfall: -shortfall.size)


def _margins(report: pd.DataFrame, study: Study) -> dict[str, float]:
    """The least difference that matters. It is negative where only a lower value is worse."""
    if study.is_numeric:
        quarter = report["rmse"].median() / 4
        return {"rmse": quarter, "bias": 2 * quarter}
    rate = report["n_events"].sum() / report["n_samples"].sum()
    # A quarter of the events, or of the other cases if those are fewer.
    share = max(0.25 * min(1, (1 - rate) / rate), 0.02) if rate else 0.25
    margins = {"observed_expected": share, "auc": -0.05, "slope": -0.3}
    return margins if study.y_prob.ndim == 1 else margins | {"accuracy": -0.05}


def _fall_short(
    report: pd.DataFrame,
    measure: str,
    margin: float,
    n_units: np.ndarray,
    level: float,
    ignored: list[int],
) -> list[Shortfall]:
    value, low, high = report[[measure, f"{measure}_low", f"{measure}_high"]].to_numpy(float).T
    is_two_sided = measure in ("observed_expected", "bias")
    is_known = np.isfinite([value, low, high]).all(axis=0)
    weights = np.where(is_known, n_units, 0)
    weights[ignored] = 0
    values, variances = (
        np.where(is_known, each, 0) for each in (value, ((high - low) / (2 * ndtri(0.975))) ** 2)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        others = weights.sum() - weights
        usual = (weights @ values - weights * values) / others
        usual_variance = (weights**2 @ variances - weights**2 * variances).clip(0) / others**2
        difference = value - usual
        if measure in _IDEALS:
            # A site that is right is not bad because the others are wrong.
            off = value - _IDEALS[measure]
            difference = np.sign(off) * np.minimum(np.sign(off) * difference, np.abs(off)).clip(0)
        # Intervals are lopsided, and the side towards the others counts.
        error = np.where(difference > 0, value - low, high - value) / ndtri(0.975)
        bound = stdtrit(n_units - 1, 1 - level / (1 + is_two_sided))
        is_shown = np.abs(difference) > bound * np.sqrt(error**2 + usual_variance)
        if measure == "observed_expected":  # half as many is as bad as twice as many
            size = np.abs(np.log(np.maximum(value / (value - difference), 0.1))) / np.log1p(margin)
        else:
            size = np.abs(difference / margin) if is_two_sided else difference / margin
    return [
        Shortfall(int(site), measure, value[site], usual[site], size[site])
        for site in np.flatnonzero(is_known & is_shown & (size >= 1))
    ]
