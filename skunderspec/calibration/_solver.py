"""The min-max isotonic problem, solved between a lower and an upper bound.

With weights on the environments the problem is an ordinary isotonic regression, whose value is
a lower bound. The min-max problem on just the steps found so far is small. Its value is an upper
bound, and its duals are the next weights.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, isotonic_regression, minimize
from sklearn.exceptions import ConvergenceWarning

from skunderspec._warn import warn
from skunderspec.calibration._objectives import RiskObjective
from skunderspec.calibration._sorted_rows import SortedRows, Steps

# Every environment keeps this much weight, so that where only slack environments have rows the
# map follows their labels.
_TIE_BREAK = 1e-8
# Few environments bind, so the small problem has only those that were once among the worst.
_NEW_ENVIRONMENTS_PER_ROUND = 25
# Brings the lower bound's curvature near 1, which is the optimiser's first guess.
_DUAL_SCALE = 100


class Solution(NamedTuple):
    steps: list[Steps]  # one per column
    objective: float
    duality_gap: float
    environment_weights: np.ndarray
    n_iter: int


def with_tie_break(weights: np.ndarray) -> np.ndarray:
    return weights + _TIE_BREAK * (1 / len(weights) - weights)


def solve(
    columns: Sequence[SortedRows],
    objective: RiskObjective,
    offsets: np.ndarray,
    *,
    tol: float,
    max_iter: int,
    start: np.ndarray | None = None,
) -> Solution:
    """Fit a monotone map to each column.

    An environment's risk is the sum of its Brier scores over the columns, less its offset.
    ``start`` is a guess at the dual weights of a worst case.
    """

    def risks_of(steps: list[Steps]) -> np.ndarray:
        return objective.shrink(sum(map(SortedRows.risks, columns, steps), start=-offsets))

    weights = objective.mean_weights if start is None else start
    edges = [column.possible_edges[[0, -1]] for column in columns]
    watched = np.zeros(len(weights), dtype=bool)
    best_steps, upper, lower = [], np.inf, -np.inf
    for n_iter in range(1, max_iter + 1):
        positive = with_tie_break(weights)
        steps = [column.fit(objective.spread(positive)) for column in columns]
        risks = risks_of(steps)
        if not (objective.is_worst_case and columns):
            return Solution(steps, float(risks.mean()), 0.0, weights, n_iter)
        if positive @ risks > lower:
            lower, best_weights = positive @ risks, weights
        # This fit is exact where cvxpy's is only accurate, so it wins whenever it is good enough.
        if risks.max() < max(upper, lower + tol):
            best_steps, upper = steps, risks.max()
        if upper - lower <= tol or n_iter == max_iter:
            break

        edges = [np.union1d(known, new.edges) for known, new in zip(edges, steps, strict=True)]
        watched[np.argsort(-risks)[:_NEW_ENVIRONMENTS_PER_ROUND]] = True
        problem = _on_steps(columns, edges, objective, offsets, watched)
        values, duals = _ascend(problem, weights[watched], tol) or _solve_cone_program(problem)
        weights = np.zeros(len(watched))
        weights[watched] = duals / duals.sum()
        steps = [
            Steps(at, np.maximum.accumulate(part).clip(0, 1))
            for at, part in zip(edges, np.split(values, problem.starts), strict=True)
        ]
        worst = risks_of(steps).max()
        if worst < upper:
            best_steps, upper = steps, worst

    gap = max(float(upper - lower), 0.0)
    if gap > tol:
        warn(
            f"The duality gap is still {gap:.2g} after {n_iter} rounds, above tol={tol:g}. The map "
            "is valid, and its objective is within that gap of the best. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    return Solution(best_steps, float(upper), gap, best_weights, n_iter)


class _SmallProblem(NamedTuple):
    """The risks of the steps' values ``v`` are ``rows @ v**2 - 2 * events @ v + constant``."""

    rows: np.ndarray  # (n_watched, n_steps), the steps of one column after another
    events: np.ndarray
    constant: np.ndarray
    starts: np.ndarray  # the first step of each column but the first


def _on_steps(
    columns: Sequence[SortedRows],
    edges: list[np.ndarray],
    objective: RiskObjective,
    offsets: np.ndarray,
    watched: np.ndarray,
) -> _SmallProblem:
    """The problem of maps that rise only at ``edges``."""
    sums = [column.sums(at) for column, at in zip(columns, edges, strict=True)]
    rows, events = (
        objective.shrink(np.vstack([matrix.toarray() for matrix in matrices]).T)[watched]
        for matrices in zip(*sums, strict=True)
    )
    constant = events.sum(axis=1) - objective.shrink(offsets)[watched]
    return _SmallProblem(rows, events, constant, np.cumsum([len(at) - 1 for at in edges])[:-1])


def _ascend(
    problem: _SmallProblem, weights: np.ndarray, tol: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """The values and the dual weights, if raising the lower bound closes the gap.

    It is several times faster than the cone program, but stalls where the bound has a kink: at
    steps in which the binding environments have no rows.
    """
    rows, events, constant, starts = problem
    # Lifting each column above the one before lets one isotonic regression fit them all.
    lifts = 2 * np.searchsorted(starts, np.arange(rows.shape[1]), side="right")

    def fit(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positive = weights.clip(0) + _TIE_BREAK / len(weights)
        masses = (positive @ rows).clip(_TIE_BREAK**4)
        values = isotonic_regression(positive @ events / masses + lifts, weights=masses).x - lifts
        return values, rows @ values**2 - 2 * events @ values + constant

    level = fit(weights)[1].max()

    def negative_bound(weights: np.ndarray) -> tuple[float, np.ndarray]:
        shortfalls = _DUAL_SCALE * (level - fit(weights)[1])
        return weights @ shortfalls, shortfalls

    weights = minimize(
        negative_bound,
        weights,
        jac=True,
        method="SLSQP",
        bounds=Bounds(0, 1),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        options={"ftol": 1e-14, "maxiter": 100},
    ).x.clip(0)
    values, risks = fit(weights)
    return (values, weights) if risks.max() - weights @ risks <= tol / 2 else None


def _solve_cone_program(problem: _SmallProblem) -> tuple[np.ndarray, np.ndarray]:
    """The values and the dual weights."""
    import cvxpy as cp  # takes a second, and most fits never get here

    rows, events, constant, starts = problem
    n_steps = rows.shape[1]
    rising = np.setdiff1d(np.arange(1, n_steps), starts)

    # With the squares as variables, the risks are linear and all environments share the cones.
    values, squares, worst = cp.Variable(n_steps), cp.Variable(n_steps), cp.Variable()
    bound = rows @ squares - 2 * events @ values + constant <= worst
    # Older cvxpy refuses an empty constraint.
    monotone = [values[rising - 1] <= values[rising]] if len(rising) else []
    program = cp.Problem(cp.Minimize(worst), [bound, *monotone, values**2 <= squares, squares <= 1])
    with warnings.catch_warnings():
        # The duality gap, computed outside cvxpy, is the judge of accuracy.
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        program.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return np.asarray(values.value), np.maximum(bound.dual_value, 0)
