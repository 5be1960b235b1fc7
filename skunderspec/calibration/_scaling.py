"""Sigmoid, intercept and temperature scaling under the robust objectives.

The Brier score of a sigmoid is not convex. The search starts from the constant prediction, where
no row is saturated, on standardised logits.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize
from scipy.sparse import csr_array
from scipy.special import expit, logit, softmax
from sklearn.exceptions import ConvergenceWarning

from skunderspec._warn import warn
from skunderspec.calibration._objectives import RiskObjective
from skunderspec.calibration._scores import (
    CalibrationRows,
    centred_logits,
    one_vs_rest_logits,
    without_tiny,
)

# Worth a small fraction of one row: it only keeps slopes finite when the classes are separated.
_RIDGE = 1e-3
_SMALLEST_INVERSE_TEMPERATURE = 1e-9
# The folds of a comparison share a grid of logits, if they have many more rows than it has points.
_GRID_QUANTILES, _GRID_STEPS, _GRID_FROM_ROWS = 192, 64, 4000

# Parameters to each environment's risk, (n_environments,), and its gradient, (n_environments, n).
Risks = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Sigmoids:
    """A sigmoid per fittable column. The parameters are the slopes, then the intercepts."""

    ridge = _RIDGE

    def __init__(self, rows: CalibrationRows) -> None:
        self.n_maps, self.fittable = rows.scores.shape[1], rows.fittable
        logits = one_vs_rest_logits(rows.scores, rows.score_type)[:, self.fittable]
        self.events = rows.events[:, self.fittable]
        weights = rows.weights / rows.weights.sum()
        self.centres = weights @ logits
        spreads = np.sqrt(weights @ (logits - self.centres) ** 2)
        self.scales = np.where((np.ptp(logits, axis=0) > 0) & (spreads > 0), spreads, 1)
        self.logits = (logits - self.centres) / self.scales
        self.start = np.r_[np.zeros(len(self.fittable)), logit(weights @ self.events)]
        self.lowest = np.repeat([0, -np.inf], len(self.fittable))

    def losses(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's squared error and its gradient."""
        slopes, intercepts = parameters.reshape(2, -1)
        logits = self.logits
        predicted = expit(slopes * logits + intercepts)
        errors = predicted - self.events
        derivatives = 2 * errors * predicted * (1 - predicted)
        return (errors**2).sum(axis=1), np.hstack([derivatives * logits, derivatives])

    def slopes_and_intercepts(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes, intercepts = np.ones(self.n_maps), np.zeros(self.n_maps)
        standard_slopes, standard_intercepts = np.split(parameters, 2)
        slopes[self.fittable] = standard_slopes / self.scales
        intercepts[self.fittable] = standard_intercepts - slopes[self.fittable] * self.centres
        return slopes, intercepts


class Intercepts:
    """A shift of the log odds of each fittable column."""

    ridge = 0.0

    def __init__(self, rows: CalibrationRows) -> None:
        self.n_maps, self.fittable = rows.scores.shape[1], rows.fittable
        self.logits = one_vs_rest_logits(rows.scores, rows.score_type)[:, self.fittable]
        self.events = rows.events[:, self.fittable]
        weights = rows.weights / rows.weights.sum()
        self.start = logit(weights @ self.events) - weights @ self.logits
        self.lowest = np.full(len(self.fittable), -np.inf)

    def losses(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log loss and its gradient."""
        shifted = self.logits + parameters
        losses = np.logaddexp(0, np.where(self.events, -shifted, shifted))
        return losses.sum(axis=1), expit(shifted) - self.events

    def slopes_and_intercepts(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        intercepts = np.zeros(self.n_maps)
        intercepts[self.fittable] = parameters
        return np.ones(self.n_maps), intercepts


class Temperature:
    """One factor on all logits."""

    ridge = _RIDGE

    def __init__(self, rows: CalibrationRows) -> None:
        logits = centred_logits(rows.scores, rows.score_type)
        self.scale = np.sqrt(np.average((logits**2).mean(axis=1), weights=rows.weights)) or 1.0
        self.logits, self.events = logits / self.scale, rows.events
        self.start = self.lowest = np.array([_SMALLEST_INVERSE_TEMPERATURE])

    def losses(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's squared error and its gradient."""
        logits = self.logits
        scaled = parameters * logits
        predicted = expit(scaled) if logits.shape[1] == 1 else softmax(scaled, axis=1)
        errors = predicted - self.events
        derivatives = predicted * (logits - (predicted * logits).sum(axis=1, keepdims=True))
        return (errors**2).sum(axis=1), 2 * (errors * derivatives).sum(axis=1, keepdims=True)

    def temperature(self, parameters: np.ndarray) -> float:
        return float(self.scale / parameters[0]) if len(parameters) else 1.0


Family = Sigmoids | Intercepts | Temperature
FAMILIES: dict[str, type[Family]] = {
    "sigmoid": Sigmoids,
    "intercept": Intercepts,
    "temperature": Temperature,
}


def fit_family(
    method: str, rows: CalibrationRows, objective: RiskObjective, max_iter: int
) -> tuple[Family, np.ndarray, np.ndarray, int]:
    """Return the family, its parameters, the environments' weights and the iterations."""
    family, plain_risks, unit = rows.summary(_risks_of, method)
    weights = objective.mean_weights
    if not len(rows.fittable):
        return family, np.empty(0), weights, 0
    ridge = family.ridge / objective.sizes.sum()

    def risks(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = plain_risks(parameters)
        return objective.shrink(values), objective.shrink(gradients)

    mean = "pooled" if objective.name == "pooled" else "balanced"
    result = rows.summary(_fit_mean, method, mean, objective.shrinkage, max_iter)
    parameters = result.x
    if objective.is_worst_case:
        offsets = np.zeros(len(weights))
        if objective.name == "regret":
            offsets = objective.shrink(rows.by_environment(_lowest_risks, method, max_iter) / unit)
        result = _minimise_worst(risks, offsets, family, parameters, ridge, max_iter)
        parameters = np.maximum(result.x[1:], family.lowest)
        multipliers = np.maximum(result.multipliers, 0) + np.finfo(float).tiny
        weights = multipliers / multipliers.sum()
    if result.nit >= max_iter:
        warn(
            f"The calibration map had not converged after {max_iter} iterations. Raise max_iter.",
            ConvergenceWarning,
        )
    return family, parameters, weights, max(result.nit, 1)


class _Risks:
    """The ``Risks`` before shrinkage. A closure could not be sent to another process."""

    def __init__(self, family: Family, averaging: Any) -> None:
        self.family, self.averaging = family, averaging

    def __call__(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, gradients = self.family.losses(parameters)
        return self.averaging @ losses, self.averaging @ gradients


def _risks_of(rows: CalibrationRows, method: str) -> tuple[Family, _Risks, float]:
    """Risks come in units of that at the start, so that tolerances also suit rare events."""
    if rows.whole and rows.scores.shape[1] == 1 and len(rows.codes) >= _GRID_FROM_ROWS:
        logits, sums = rows.whole.summary(_grid_sums)
        sums, labels = sums[rows.kept], np.repeat([0, 1], len(logits))
        averaging, scores = sums / rows.masses[:, None], np.tile(logits, 2)[:, None]
        weights = sums.sum(axis=0)
        each = np.arange(len(labels))
        pooled = weights, rows.environments[:1], 0 * labels, each, each
        points = CalibrationRows(scores, "logit", rows.classes, labels, *pooled).take(weights > 0)
        averaging = averaging[:, weights > 0]
    else:
        points, averaging = rows, csr_array((rows.shares, (rows.codes, np.arange(len(rows.codes)))))
    family = FAMILIES[method](points)
    unit = float(np.average(family.losses(family.start)[0], weights=points.weights)) or 1.0
    return family, _Risks(family, averaging / unit), unit


def _grid_sums(rows: CalibrationRows) -> tuple[np.ndarray, np.ndarray]:
    """A grid of logits, and each environment's weight on it: for non-events, then for events.

    A row is split between its two neighbours on the grid, so the error is of second order.
    """
    logits = without_tiny(one_vs_rest_logits(rows.scores, rows.score_type)[:, 0])
    quantiles = np.quantile(logits, np.linspace(0, 1, _GRID_QUANTILES))
    grid = np.union1d(quantiles, np.linspace(quantiles[0], quantiles[-1], _GRID_STEPS))
    upper_shares, lower = np.modf(np.interp(logits, grid, range(len(grid))))
    sums = np.zeros((len(rows.sizes), 2, len(grid) + 1))
    for step, shares in enumerate([1 - upper_shares, upper_shares]):
        np.add.at(sums, (rows.codes, rows.labels, lower.astype(int) + step), rows.weights * shares)
    return grid, sums[:, :, :-1].reshape(len(sums), -1)


def _fit_mean(
    rows: CalibrationRows, method: str, objective: str, shrinkage: float, max_iter: int
) -> OptimizeResult:
    family, risks, _ = rows.summary(_risks_of, method)
    mean = RiskObjective(objective, rows.masses, rows.sizes, shrinkage)
    weights, ridge = mean.spread(mean.mean_weights), family.ridge / rows.sizes.sum()

    def penalised(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = risks(parameters)
        moved = parameters - family.start
        return weights @ values + ridge * moved @ moved, weights @ gradients + 2 * ridge * moved

    return minimize(
        penalised,
        family.start,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(family.lowest, np.inf),
        options={"maxiter": max_iter, "ftol": 1e-13, "gtol": 1e-9},
    )


def _lowest_risks(rows: CalibrationRows, method: str, max_iter: int) -> np.ndarray:
    """What each environment reaches with parameters of its own."""

    def lowest(own: CalibrationRows) -> float:
        family, risks, unit = own.summary(_risks_of, method)
        if not len(family.start):
            return 0.0
        return unit * risks(_fit_mean(own, method, "pooled", 0, max_iter).x)[0].item()

    return np.array(list(map(lowest, rows.each_environment())))


def _minimise_worst(
    risks: Risks,
    offsets: np.ndarray,
    family: Family,
    start: np.ndarray,
    ridge: float,
    max_iter: int,
) -> OptimizeResult:
    """Minimise a bound on all the risks. The variables are that bound, then the parameters."""

    @lru_cache(maxsize=1)  # SLSQP asks for the values and the gradients separately
    def slack(bound: float, *parameters: float) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = risks(np.array(parameters))
        return bound - (values - offsets), np.column_stack([np.ones(len(values)), -gradients])

    def penalised_bound(variables: np.ndarray) -> tuple[float, np.ndarray]:
        moved = variables[1:] - family.start
        return variables[0] + ridge * moved @ moved, np.r_[1, 2 * ridge * moved]

    return minimize(
        penalised_bound,
        np.r_[-slack(0, *start)[0].min(), start],
        jac=True,
        method="SLSQP",
        bounds=Bounds(np.r_[-np.inf, family.lowest], np.inf),
        constraints={"type": "ineq", "fun": lambda v: slack(*v)[0], "jac": lambda v: slack(*v)[1]},
        options={"maxiter": max_iter, "ftol": 1e-11},
    )
