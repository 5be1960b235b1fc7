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


def recall_threshold(rows: Rows, target: float, confidence: float) -> float:
    """The highest threshold at which recall's Clopper-Pearson lower bound reaches the target.

    NaN if the events are too few to say anything.
    """
    rows = rows.take(np.flatnonzero(rows.events))
    if not len(rows.scores):
        return np.nan
    mass = rows.weights * rows.events
    n_events = count_evidence(rows.units, mass)
    shown = _p_values(np.cumsum(mass) / mass.sum(), n_events, target) <= 1 - confidence
    if shown.any():
        return rows.scores[shown.argmax()]
    highest, lowest = rows.scores[[0, -1]]
    if round(n_events) < 2 or highest == lowest:
        return np.nan
    return highest - _range_factor(n_events, target, confidence) * (highest - lowest)


def precision_threshold(rows: Rows, target: float, confidence: float) -> float:
    """The lowest threshold at which precision is shown to reach the target, or else infinity.

    Among many thresholds, some would pass by chance. So a few starting points share the allowed
    error, and from one that passes the threshold is lowered until a test fails. That needs no
    further correction (fixed-sequence testing).
    """
    ends = _ends_of_ties(rows.scores)
    precision = _precision(rows)[ends]
    n_flagged = _running_count(rows.units, rows.weights)[ends]
    p_values = _p_values(precision, n_flagged, target)
    sizes = n_flagged[-1] / 3.0 ** np.arange(20)
    sizes = sizes[target**sizes <= 1 - confidence]  # fewer rows cannot pass even if all are events
    starts = np.unique(np.searchsorted(np.maximum.accumulate(n_flagged), sizes))
    shown = np.append(p_values <= (1 - confidence) / max(len(starts), 1), False)
    if not shown[starts].any():
        return np.inf
    start = starts[shown[starts]][-1]
    return rows.scores[ends[start + shown[start:].argmin() - 1]]


def implied_threshold(rows: Rows, target: float, for_recall: bool) -> float:
    """Where the rows as they are reach the target, or come nearest to it."""
    if for_recall:
        flagged = np.cumsum(rows.weights * rows.events)
        return rows.scores[np.searchsorted(flagged, target * flagged[-1])]
    return rows.scores[max(np.count_nonzero(_precision(rows) >= target) - 1, 0)]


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


def _p_values(shares: np.ndarray, counts: np.ndarray, target: float) -> np.ndarray:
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
