"""From the known sites' own thresholds to one for a new site, by split conformal prediction."""

import math
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression

from skunderspec._evidence import count_evidence
from skunderspec.thresholds._one_site import (
    Rows,
    count_events,
    implied_threshold,
    precision_threshold,
    recall_threshold,
)

_ROUNDING = 1e-9  # 1 - 0.9 is a little below 0.1
_N_DRAWS, _MAX_DRAWN = 200, 2000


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
    def safe_side(self) -> int:
        """Recall grows as the threshold falls, and precision as it rises."""
        return -1 if self.is_recall else 1

    @property
    def cases(self) -> str:
        return "negative cases" if self.is_mirrored else "positive cases"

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


def for_same_site(rows: Rows, goal: Goal) -> float:
    """The threshold for new rows from the population of these."""
    find = recall_threshold if goal.is_recall else precision_threshold
    threshold = find(rows, goal.target, goal.confidence)
    if threshold == np.inf:
        raise ValueError(
            f"No threshold is shown to give {goal} on these {len(rows.scores):,} rows. Lower the "
            "target or the confidence, or add rows."
        )
    return -np.inf if np.isnan(threshold) else threshold


def own_thresholds(sites: list[Rows], pooled: Rows, goal: Goal) -> np.ndarray:
    """Where each site just reaches the target: infinity for nowhere, and NaN for unknown.

    They are bounds with 50% confidence, and so as likely to be too high as too low. Their noise
    widens their spread, which makes the order statistic more cautious.
    """
    if not goal.is_recall:
        return np.array(
            [precision_threshold(site, goal.target, 0.5, share_error=False) for site in sites]
        )
    events = [count_events(site) for site in sites]
    counts = np.array([count for _, count in events])
    counted = np.round(counts) >= 2
    # The lowest of n events' scores has a median recall of 0.5 ** (1 / n).
    reached = 0.5 ** (1 / counts.clip(1))
    is_small = counted & (reached < goal.target)
    own = np.full(len(sites), np.nan)
    for at in np.flatnonzero(counted & ~is_small):
        own[at] = recall_threshold(sites[at], goal.target, 0.5)
    if is_small.any():
        # From there to the target, a small site's scores are taken to fall as all sites' do.
        lowest = [events[at][0].scores[-1] for at in np.flatnonzero(is_small)]
        alike = count_events(pooled)[0].at_quantiles(reached[is_small]).scores
        own[is_small] = lowest - (alike - recall_threshold(pooled, goal.target, 0.5)).clip(0)
    return own


def cautious_rank(n_counted: int, n_sites: int, goal: Goal) -> int:
    """Which site's threshold to take, counting from the most cautious. Too few are refused."""
    rank = min(math.floor((1 - goal.confidence) * (n_counted + 1) + _ROUNDING), n_counted)
    if rank < 1:
        raise ValueError(_too_few_sites(n_counted, n_sites, goal))
    return rank


def for_any_site(own: np.ndarray, goal: Goal) -> float:
    """The order statistic of the sites' thresholds that a new site's lies on the safe side of."""
    counted = np.sort(own[~np.isnan(own)])
    rank = cautious_rank(len(counted), len(own), goal)
    threshold = counted[rank - 1 if goal.is_recall else -rank]
    if np.isinf(threshold):
        raise ValueError(_not_reached(np.isfinite(counted).sum(), len(counted), goal))
    return threshold


def for_this_site(
    own: np.ndarray, sites: list[Rows], pooled: Rows, new: Rows, goal: Goal
) -> tuple[float, np.ndarray]:
    """The threshold that the new site's scores imply, less the error of that at the known sites.

    Also the threshold that each known site would get so. Scores are first mapped to the chance of
    an event at all the known sites together, so they need not be calibrated.
    """
    # No score rules an event out.
    chances = IsotonicRegression(y_min=pooled.events.mean() / 1000)
    chances.fit(pooled.scores, pooled.events, pooled.weights)
    *sites, new, pooled = (
        rows._replace(events=np.interp(rows.scores, chances.X_thresholds_, chances.y_thresholds_))
        for rows in (*sites, new, pooled)
    )
    *at_known, implied = (
        implied_threshold(rows, goal.target, goal.is_recall) for rows in (*sites, new)
    )
    errors = own - at_known
    cautious, typical = for_any_site(errors, goal), np.median(errors[np.isfinite(errors)])
    if not goal.is_recall and new.events[0] < goal.target:
        raise ValueError(
            f"No threshold gives {goal} at the new site: at the known sites, not even scores like "
            f"its most extreme reach more than {new.events[0]:.0%}. Lower the target."
        )

    # The new site's rows are a sample too, and that noise is independent of the sites' errors.
    noise = _sampling_noise(pooled, count_evidence(new.units), goal)
    margin = goal.safe_side * (cautious - typical)
    shift = typical + goal.safe_side * (np.hypot(max(margin, 0), noise) + min(margin, 0))
    return implied + shift, np.add(at_known, shift)


def _sampling_noise(pooled: Rows, n_rows: float, goal: Goal) -> float:
    """How far to the unsafe side the threshold that so many rows imply may lie, by resampling."""
    size = min(round(n_rows), _MAX_DRAWN)
    shares = np.sort(np.random.default_rng(0).random((_N_DRAWS, size)))
    drawn = pooled.at_quantiles(shares.ravel())
    whole, *parts = (
        implied_threshold(rows, goal.target, goal.is_recall)
        for rows in (pooled, *map(drawn.take, np.arange(shares.size).reshape(shares.shape)))
    )
    unsafe = np.quantile(goal.safe_side * (whole - np.array(parts)), goal.confidence)
    return max(unsafe, 0) * np.sqrt(size / n_rows)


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
