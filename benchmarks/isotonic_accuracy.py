"""The isotonic solver reaches the optimum of a direct cvxpy formulation, to within 1e-6.

With one environment it equals scikit-learn's IsotonicRegression.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression

from benchmarks._direct_isotonic import awkward_problem, direct_objective
from benchmarks._report import show
from skunderspec import RobustIsotonicCalibrator
from skunderspec.calibration import robust_isotonic_regression
from skunderspec.exceptions import EnvironmentWarning

SEEDS = range(1000, 1300)


def against_cvxpy(seed: int, objective: str) -> dict[str, float]:
    scores, y, groups, weights = awkward_problem(seed)
    result = robust_isotonic_regression(
        scores, y, groups=groups, sample_weight=weights, objective=objective
    )
    direct = direct_objective(scores, y, groups, weights, objective)
    return {"distance": abs(result.objective - direct), "duality gap": result.duality_gap}


def against_scikit_learn(seed: int) -> dict[str, float]:
    scores, y, _, weights = awkward_problem(seed)
    one_site = {"groups": np.zeros(len(y)), "sample_weight": weights}
    peer = IsotonicRegression(out_of_bounds="clip").fit(scores, y, weights)
    values = robust_isotonic_regression(scores, y, **one_site).values
    exact = RobustIsotonicCalibrator("precomputed", shrinkage=0, smoothing=0, min_probability=0)
    new = np.linspace(scores.min() - 0.2, scores.max() + 0.2, 1001)
    predicted = exact.fit(scores, y, **one_site).predict_proba(new)[:, 1]
    return {
        "fitted values": np.abs(values - peer.predict(scores)).max(),
        "predictions at new scores": np.abs(predicted - peer.predict(new)).max(),
    }


def main() -> None:
    warnings.simplefilter("ignore", EnvironmentWarning)
    largest = {
        objective: pd.DataFrame(against_cvxpy(seed, objective) for seed in SEEDS).max()
        for objective in ("brier", "regret", "balanced")
    }
    show(f"Against cvxpy, the largest of {len(SEEDS)} problems", pd.DataFrame(largest).T)
    differences = pd.DataFrame(map(against_scikit_learn, SEEDS)).max()
    show("Against IsotonicRegression, with one environment", differences.to_frame("largest"))


if __name__ == "__main__":
    main()
