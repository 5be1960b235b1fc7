"""The value that each measure would have if the scores were calibrated, which needs no labels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from skunderspec.metrics._decisions import is_treated, odds
from skunderspec.metrics._measures import IF_CALIBRATED, Ratio, ratios
from skunderspec.metrics._predictions import Predictions, logits

_SLOPE_PER_INTERCEPT = 0.3  # how much sites' slopes differ, as a rule, beside their intercepts


class Implied(NamedTuple):
    value: float
    influences: np.ndarray  # (n_samples,): each row's part in the sampling error of the value


def implied_measures(
    probabilities: np.ndarray, weights: np.ndarray | None = None, threshold: float | None = None
) -> dict[str, float]:
    """Every measure of the report, from scores of shape (n_samples,) or (n_samples, n_classes).

    One column is the probability of the positive class. Sensitivity, specificity, ppv, npv and
    net benefit need a ``threshold``. What the scores cannot determine is NaN.
    """
    if probabilities.ndim == 2 and probabilities.shape[1] <= 2:
        probabilities = probabilities[:, -1]
    weights = np.ones(len(probabilities)) if weights is None else weights
    found = imply(probabilities, weights, threshold)
    fixed = {name: value for name, value in IF_CALIBRATED.items() if name != "bias"}
    return fixed | {name: float(each.value) for name, each in found.items()}


def imply(p: np.ndarray, weights: np.ndarray, threshold: float | None) -> dict[str, Implied]:
    """The measures that depend on the scores even when those are calibrated."""
    with np.errstate(divide="ignore", invalid="ignore"):
        found = {
            name: Implied(ratio.value(weights), ratio.influences(weights))
            for name, ratio in expected_ratios(p, threshold).items()
        }
    return found | {"auc": implied_auc(p, weights)}


def implied_auc(p: np.ndarray, weights: np.ndarray) -> Implied:
    """With several columns, the mean over the classes that have any probability."""
    with np.errstate(divide="ignore", invalid="ignore"):
        areas = [_area(column, weights) for column in ([p] if p.ndim == 1 else p.T)]
    areas = [area for area in areas if np.isfinite(area.value)] or areas
    values, influences = zip(*areas, strict=True)
    return Implied(float(np.mean(values)), np.mean(influences, axis=0))


def expected_ratios(p: np.ndarray, threshold: float | None) -> dict[str, Ratio]:
    if p.ndim == 1:
        risk, losses = p, (p * (1 - p), entr(p) + entr(1 - p), np.maximum(p, 1 - p))
    else:
        risk = p.max(axis=1)
        losses = 1 - np.vecdot(p, p), entr(p).sum(axis=1), risk
    every = np.ones(len(p))
    names = "brier", "log_loss", "accuracy"
    found = {name: Ratio(loss, every) for name, loss in zip(names, losses, strict=True)}
    if threshold is None:
        return found
    treated = is_treated(risk, threshold)
    true_positive, true_negative = treated * risk, ~treated * (1 - risk)
    return found | {
        "sensitivity": Ratio(true_positive, risk),
        "specificity": Ratio(true_negative, 1 - risk),
        "ppv": Ratio(true_positive, treated),
        "npv": Ratio(true_negative, ~treated),
        "net_benefit": Ratio(treated * (risk - (1 - risk) * odds(threshold)), every),
    }


def susceptibilities(
    p: np.ndarray, weights: np.ndarray, threshold: float | None
) -> dict[str, float]:
    """How far an error in the calibration's intercept or slope would move each implied value.

    A shift of the log odds hardly changes the Brier score of risks near a half, and multiplies
    that of low risks. So the same faults leave the one site's value surer than the other's.
    """
    events = Predictions(np.ones(len(p), bool) if p.ndim == 1 else p.argmax(axis=1), p, weights)
    if_event, if_none = ratios(events, threshold), ratios(events.with_other_outcomes(), threshold)
    risk, found = events.scores(), {}
    shift, log_odds = weights * risk * (1 - risk), logits(risk)
    tilt = _SLOPE_PER_INTERCEPT * shift * (log_odds - shift @ log_odds / (shift.sum() or 1))
    for name, expected in expected_ratios(p, threshold).items():
        above, below = (
            np.subtract(*pair, dtype=float)
            for pair in zip(if_event[name], if_none[name], strict=True)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            changes = (above - expected.value(weights) * below) / (weights @ expected.denominator)
        found[name] = np.hypot(shift @ changes, tilt @ changes)
    return found


def _area(p: np.ndarray, weights: np.ndarray) -> Implied:
    """The AUC when each row counts as an event by its probability, and as none by the rest."""
    _, ranks = np.unique(p, return_inverse=True)
    ups, downs = (weights * chances / (weights @ chances) for chances in (p, 1 - p))

    def share_below(shares: np.ndarray) -> np.ndarray:  # ties count half
        tied = np.bincount(ranks, shares)
        return (np.cumsum(tied) - tied / 2)[ranks]

    beaten, beating = share_below(downs), 1 - share_below(ups)
    area = ups @ beaten
    return Implied(area, ups * (beaten - area) + downs * (beating - area))
