"""From the known sites' own thresholds to one for a new site, by split conformal prediction."""

import math
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression

from skunderspec.thresholds._one_site import (
    Rows,
    implied_threshold,
    precision_threshold,
    recall_threshold,
)

_ROUNDING = 1e-9  # 1 - 0.9 is a little below 0.1


class Goal(NamedTuple):
    """A measure to reach. Specificity and NPV are recall and precision of the other class."""

    metric: str
    target: float
    confidence: float

    @property
    def is_recall(self) -> bool:
        return self.metric in ("sensitivity", "specificity")

    @property
    def is_mirrored(self) -> bool:
        return self.metric in ("specificity", "npv")

    @property
    def cases(self) -> str:
        return "negative cases" if self.is_mirrored else "positive cases"

    def at_one_site(self, rows: Rows, confidence: float) -> float:
        find = recall_threshold if self.is_recall else precision_threshold
        return find(rows, self.target, confidence)

    def __str__(self) -> str:
        name = self.metric if self.is_recall else self.metric.upper()
        return f"{100 * self.target:g}% {name} with {100 * self.confidence:g}% confidence"


def highest_confidence(n_environments: int) -> float:
    """The highest confidence that so many known sites allow for a new one: k / (k + 1).

    Parameters
    ----------
    n_environments : int
        The number of known sites.

    Returns
    -------
    confidence : float
        The chance that a new site is not the worst of them all.

    Examples
    --------
    >>> from skunderspec.thresholds import highest_confidence
    >>> highest_confidence(3), highest_confidence(9)
    (0.75, 0.9)
    """
    return n_environments / (n_environments + 1)


def for_any_site(own: np.ndarray, goal: Goal) -> float:
    """The order statistic of the sites' thresholds that a new site's lies on the safe side of.

    NaN stands for a site that says nothing, and infinity for one that does not reach the target.
    """
    counted = np.sort(own[~np.isnan(own)])
    rank = math.floor((1 - goal.confidence) * (len(counted) + 1) + _ROUNDING)
    if rank < 1:
        raise ValueError(_too_few_sites(len(counted), len(own), goal))
    rank = min(rank, len(counted))
    threshold = counted[rank - 1 if goal.is_recall else -rank]
    if np.isinf(threshold):
        raise ValueError(_not_reached(np.isfinite(counted).sum(), len(counted), goal))
    return threshold


def for_this_site(
    own: np.ndarray, sites: list[Rows], new: Rows, goal: Goal
) -> tuple[float, np.ndarray]:
    """The threshold that the new site's scores imply, less the error of that at the known sites.

    Also the threshold that each known site would get so. Scores are first mapped to the chance of
    an event at all the known sites together, so they need not be calibrated.
    """
    scores, events, weights, _ = map(np.concatenate, zip(*sites, strict=True))
    chances = IsotonicRegression().fit(scores, events, weights)
    knots = chances.X_thresholds_, chances.y_thresholds_
    *sites, new = (rows._replace(events=np.interp(rows.scores, *knots)) for rows in (*sites, new))
    *at_known, implied = (
        implied_threshold(rows, goal.target, goal.is_recall) for rows in (*sites, new)
    )
    errors = own - at_known
    worst, typical = for_any_site(errors, goal), np.median(errors[np.isfinite(errors)])

    # The new site's rows are a sample too, and that noise is independent of the sites' errors.
    noise = goal.at_one_site(new, goal.confidence) - implied
    if not np.isfinite(noise):
        raise ValueError(
            f"The new site's {len(new.scores):,} unlabeled rows are too few, or too alike in "
            f"their scores, to suggest a threshold for {goal}. Pass more of them, or none to get "
            "the threshold for any site."
        )
    safe_side = -1 if goal.is_recall else 1
    margin = safe_side * (worst - typical)
    shift = typical + safe_side * (np.hypot(max(margin, 0), noise) + min(margin, 0))
    return implied + shift, np.add(at_known, shift)


def _too_few_sites(n_counted: int, n_sites: int, goal: Goal) -> str:
    needed = math.ceil(1 / (1 - goal.confidence) - 1 - _ROUNDING)
    found = f"there {'is' if n_sites == 1 else 'are'} {n_sites}"
    if n_counted < n_sites:
        found = f"only {n_counted} of the {n_sites} have enough {goal.cases}"
    allowed = _as_setting(highest_confidence(n_counted))
    lower = f", which allows a confidence of {allowed}. Pass confidence={allowed}, or add sites"
    return (
        f"A promise of {goal} at a new site takes at least {max(needed, 1)} known sites, and "
        f"{found}{lower if n_counted else '. Add rows'}. Without groups, the promise is for new "
        "rows of the same sites, taken together."
    )


def _not_reached(n_reached: int, n_sites: int, goal: Goal) -> str:
    allowed = _as_setting(n_reached / (n_sites + 1))
    return (
        f"No threshold gives {goal} at a new site: at {n_sites - n_reached} of the {n_sites} known "
        "sites the model does not reach that target, or has too few rows to show it. Lower the "
        f"target{f', or pass confidence={allowed}' if n_reached else ''}."
    )


def _as_setting(confidence: float) -> str:
    """Rounded down, so that it is accepted when typed back."""
    return f"{math.floor(1000 * confidence + _ROUNDING) / 1000:g}"
