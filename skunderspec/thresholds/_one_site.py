"""The threshold that the rows of one site support, with a given confidence.

Rows are flagged from the highest score down. Recall is the share of the events that are flagged,
and precision the share of events among the flagged rows. With the classes swapped and the scores
negated, they are specificity and the negative predictive value.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import betainc

from skunderspec._evidence import count_evidence


class Rows(NamedTuple):
    """Rows of positive weight, the highest score first."""

    scores: np.ndarray
    events: np.ndarray  # 0 or 1, or the chance of an event
    weights: np.ndarray
    units: np.ndarray  # rows that are one piece of evidence share a code

    def take(self, positions: np.ndarray) -> "Rows":
        return Rows(*(column[positions] for column in self))

    def at_quantiles(self, shares: np.ndarray) -> "Rows":
        """The rows that have these shares of the weight above them, each with a weight of 1."""
        total = np.cumsum(self.weights)
        rows = self.take(np.searchsorted(total, shares * total[-1]))
        return rows._replace(weights=np.ones(len(shares)))


def recall_threshold(rows: Rows, target: float, confidence: float) -> float:
    """The highest threshold at which recall's Clopper-Pearson lower bound reaches the target.

    If the events are too few for that, it lies below them all. NaN if they say nothing.
    """
    events, n_events = count_events(rows)
    if round(n_events) < 2:
        return np.nan
    recall = np.cumsum(events.weights) / events.weights.sum()
    shown = _p_values(recall, n_events, target) <= 1 - confidence
    if shown.any():
        return events.scores[shown.argmax()]
    highest, lowest = events.scores[[0, -1]]
    if highest == lowest:
        return np.nan
    return highest - _range_factor(n_events, target, confidence) * (highest - lowest)


def count_events(rows: Rows) -> tuple[Rows, float]:
    """The events, and how many independent ones they are worth."""
    events = rows.take(np.flatnonzero(rows.events))
    return events, count_evidence(events.units, events.weights) if len(events.units) else 0


def precision_threshold(
    rows: Rows, target: float, confidence: float, *, share_error: bool = True
) -> float:
    """The lowest threshold at which precision is shown to reach the target, or else infinity.

    Among many thresholds, some would pass by chance. So only a few starting points are tried, which
    share the allowed error. From one that passes, the threshold is lowered until a test fails,
    which needs no further correction (fixed-sequence testing).
    """
    ends = _ends_of_ties(rows.scores)
    n_flagged = _running_count(rows.units, rows.weights)[ends]
    p_values = _p_values(_precision(rows)[ends], n_flagged, target)
    sizes = n_flagged[-1] / 3.0 ** np.arange(20)
    sizes = sizes[target**sizes <= 1 - confidence]  # fewer rows cannot pass even if all are events
    starts = np.unique(np.searchsorted(np.maximum.accumulate(n_flagged), sizes))
    n_shares = max(len(starts), 1) if share_error else 1
    shown = np.append(p_values <= (1 - confidence) / n_shares, False)
    if not shown[starts].any():
        return np.inf
    start = starts[shown[starts]][-1]
    return rows.scores[ends[start + shown[start:].argmin() - 1]]


def implied_threshold(rows: Rows, target: float, for_recall: bool) -> float:
    """Where rows with these chances of an event reach the target, or come nearest to it."""
    if for_recall:
        flagged = np.cumsum(rows.weights * rows.events)
        return rows.scores[np.searchsorted(flagged, target * flagged[-1])]
    return rows.scores[max(int(np.count_nonzero(_precision(rows) >= target)) - 1, 0)]


def _precision(rows: Rows) -> np.ndarray:
    return np.cumsum(rows.weights * rows.events) / np.cumsum(rows.weights)


def _ends_of_ties(scores: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(scores[1:] != scores[:-1], True))


def _running_count(units: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The effective number of units (Kish's) among the first one, two, three ... rows."""
    weights = weights / weights.max()
    unit_so_far = pd.Series(weights).groupby(units, sort=False).cumsum().to_numpy()
    squares = np.cumsum(weights * (2 * unit_so_far - weights))
    return np.cumsum(weights) ** 2 / np.maximum(squares, np.finfo(float).tiny)


def _p_values(shares: np.ndarray, counts: np.ndarray | float, target: float) -> np.ndarray:
    """The binomial chance of such a share or a higher one, if the true share is the target."""
    successes = shares.clip(1e-12, 1) * counts
    return betainc(successes, counts - successes + 1, target)


def _range_factor(n_events: float, target: float, confidence: float) -> float:
    """How many times their range below the highest of a few events' scores the threshold lies.

    Hanson and Koopmans' bound, which holds if the scores' distribution function F is log-concave,
    as for the normal and the logistic. Then F(threshold) <= U * R ** factor, where U = F(highest)
    is Beta(n, 1), and R = F(lowest) / U is independent of it and Beta(1, n - 1).
    """
    highest = ((np.arange(1000) + 0.5) / 1000) ** (1 / n_events)
    allowed = np.minimum((1 - target) / highest, 1)

    def excess_error(inverse_factor: float) -> float:
        return np.mean((1 - allowed**inverse_factor) ** (n_events - 1)) - (1 - confidence)

    return 1.0 if excess_error(1) <= 0 else 1 / brentq(excess_error, 0, 1)
