"""From the steps of an isotonic fit to the knots of a map that holds up on fresh rows."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit

from skunderspec.calibration._scores import one_vs_rest_logits, to_distribution
from skunderspec.calibration._sorted_rows import SortedRows, Steps

# Half way to the sigmoid keeps three quarters of what the steps gain on the calibration rows.
_MOST_AUTO_SMOOTHING = 0.5
_N_CURVE_KNOTS = 201
# Keeps the sigmoid's slope finite when the classes are separated.
_RIDGE = 1e-6
# The tilt's rise: at most this much, and at most this share of the rarer class's frequency.
_RANKING_RISE, _RANKING_SHARE = 1e-3, 0.005
_MOST_SHARPENING = 2

Map = tuple[np.ndarray, np.ndarray]  # the knots and their values


def smoothed_knots(
    column: SortedRows,
    steps: Steps,
    score_type: str,
    smoothing: float | str,
    weights: np.ndarray,
    sizes: np.ndarray,
) -> Map:
    """Move the steps towards their nearest sigmoid, under the environments' ``weights``."""
    step_knots, step_values = column.knots(steps)
    if smoothing == 0 or len(steps.values) == 1:
        return step_knots, step_values
    knots = np.union1d(step_knots, _curve_knots(step_knots[0], step_knots[-1], score_type))

    # The rows between two knots share a step, so one point can stand for them.
    edges = np.union1d(np.searchsorted(column.scores, knots), len(column.scores))
    row_masses = column.shares * weights[column.codes]
    masses = np.add.reduceat(row_masses, edges[:-1])
    centres = np.add.reduceat(row_masses * column.scores, edges[:-1]) / masses
    step_of = np.searchsorted(steps.edges, edges[:-1], side="right") - 1
    logits, fitted = one_vs_rest_logits(centres[:, None], score_type)[:, 0], steps.values[step_of]
    slope, intercept = _nearest_sigmoid(logits, fitted, masses)

    if isinstance(smoothing, str):
        # As in Stein's estimator: the share of the distance between the two that noise explains.
        curve = expit(slope * logits + intercept)
        squared_masses = column.sums(edges)[0] @ (weights**2 / sizes)
        noise = (squared_masses * curve * (1 - curve)) @ (1 / np.bincount(step_of, masses))[step_of]
        distance = masses @ (fitted - curve) ** 2
        smoothing = noise / max(distance, noise / _MOST_AUTO_SMOOTHING, np.finfo(float).tiny)

    curve = expit(slope * one_vs_rest_logits(knots[:, None], score_type)[:, 0] + intercept)
    values = np.interp(knots, step_knots, step_values)
    values += float(smoothing) * (curve - values)
    return knots, np.maximum.accumulate(values)


def sharpened(
    maps: list[Map], scores: np.ndarray, events: np.ndarray, masses: np.ndarray
) -> list[Map]:
    """Raise all maps to the power that gives the lowest Brier score after renormalising.

    Each is fitted alone, so what many unlikely classes get adds up, at the likely one's expense.
    """
    mapped = np.column_stack([np.interp(x, *pair) for x, pair in zip(scores.T, maps, strict=True)])

    def brier(power: float) -> float:
        return masses @ ((to_distribution(mapped**power) - events) ** 2).sum(axis=1)

    power = minimize_scalar(brier, bounds=(1, _MOST_SHARPENING), options={"xatol": 1e-3}).x
    return [(knots, values**power) for knots, values in maps]


def strictly_increasing(knots: np.ndarray, values: np.ndarray, event_rate: float) -> Map:
    """Tilt the map slightly, so that different scores get different values.

    Each knot adds the same rise. A ladder of knots over every magnitude, and towards 1, keeps
    scores apart outside the calibration range and where a model's probabilities saturate.
    """
    ladder = 2.0 ** np.arange(-960, 97, 8)
    spread = np.linspace(knots[0], knots[-1], _N_CURVE_KNOTS)
    tilted = np.unique(np.r_[knots, spread, -ladder, 0, ladder, 1 - ladder[ladder < 1]])
    rise = np.linspace(0, 1, len(tilted) + 2)[1:-1]
    share = min(_RANKING_RISE, _RANKING_SHARE * min(event_rate, 1 - event_rate))
    return tilted, (1 - share) * np.interp(tilted, knots, values) + share * rise


def _curve_knots(low: float, high: float, score_type: str) -> np.ndarray:
    """Inner knots, evenly spaced in logits."""
    ends = one_vs_rest_logits(np.array([[low], [high]]), score_type)[:, 0]
    logits = np.linspace(ends[0], ends[1], _N_CURVE_KNOTS)[1:-1]
    return (expit(logits) if score_type == "probability" else logits).clip(low, high)


def _nearest_sigmoid(
    logits: np.ndarray, targets: np.ndarray, masses: np.ndarray
) -> tuple[float, float]:
    """The slope and intercept of the logistic regression of ``targets`` on ``logits``."""
    centre = masses @ logits
    scale = np.sqrt(masses @ (logits - centre) ** 2) or 1.0
    design = np.column_stack([(logits - centre) / scale, np.ones(len(logits))])
    ridge = np.array([_RIDGE * (masses @ targets) * (masses @ (1 - targets)), 0])

    def log_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        linear = design @ coefficients
        loss = masses @ (np.logaddexp(0, linear) - targets * linear) + ridge @ coefficients**2
        return loss, (masses * (expit(linear) - targets)) @ design + 2 * ridge * coefficients

    slope, intercept = minimize(
        log_loss,
        np.zeros(2),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None), (None, None)],
        options={"ftol": 1e-14, "gtol": 1e-10},
    ).x
    return slope / scale, intercept - slope * centre / scale
