"""With shrinkage and smoothing, the min-max map beats pooled isotonic's worst site on fresh rows.

The fresh rows come from the sites that the map was fitted on.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.model_selection import train_test_split

from benchmarks._base_scores import Scored, leave_one_out_folds
from benchmarks._report import mean_and_error, show
from skunderspec import RobustIsotonicCalibrator
from skunderspec.metrics import environment_score

EXACT = {"shrinkage": 0, "smoothing": 0, "min_probability": 0}
POOLED = EXACT | {"objective": "pooled"}  # IsotonicRegression, for each class
VARIANTS: dict[str, dict[str, Any]] = {
    "exact": EXACT,
    "shrinkage": {"smoothing": 0},
    "smoothing": {"shrinkage": 0},
    "both (default)": {},
    "regret": {"objective": "regret"},
    "pooled, smoothed": {"objective": "pooled"},
}
# Each site's rows, and the standard deviation of the sites' shifts in log odds.
GENERATED = {
    "4 × 100, alike": ([100] * 4, 0),
    "4 × 100, shifted": ([100] * 4, 0.7),
    "4 × 2,000, alike": ([2000] * 4, 0),
    "4 × 2,000, shifted": ([2000] * 4, 0.7),
    "20 × 100, shifted": ([100] * 20, 0.7),
    "5,000 + 3 × 50, alike": ([5000, 50, 50, 50], 0),
    "5,000 + 3 × 50, shifted": ([5000, 50, 50, 50], 0.7),
    "18,000 + 2,000, shifted": ([18_000, 2000], 0.7),
}
FRESH_ROWS, N_GENERATED = 5000, 20

Problem = tuple[str, Scored, Scored]  # a name, the calibration rows and the fresh rows


def real_problems(seed: int) -> Iterator[Problem]:
    """The rows that a base model was not trained on, cut in two."""
    for index, fold in enumerate(leave_one_out_folds(seed)):
        rows, groups = np.arange(len(fold.seen.y)), fold.seen.groups
        halves = train_test_split(rows, test_size=0.5, stratify=groups, random_state=seed + index)
        yield f"{fold.data_set}, {fold.model}", *map(fold.seen.take, halves)


def generated_problems(seed: int) -> Iterator[Problem]:
    """An overconfident model whose reliability curve also has a bend that no sigmoid follows."""
    rng = np.random.default_rng(seed)

    def draw(sizes: list[int], shifts: np.ndarray) -> Scored:
        groups = np.repeat(np.arange(len(sizes)), sizes)
        logits = rng.normal(0, 2, len(groups))
        y = (
            rng.logistic(size=len(groups))
            < 0.7 * logits + 0.3 * np.sin(2 * logits) + shifts[groups]
        )
        return Scored(expit(np.c_[-logits, logits]), y.astype(int), groups)

    for name, (sizes, spread) in GENERATED.items():
        for _ in range(N_GENERATED):
            shifts = rng.normal(0, spread, len(sizes))
            yield name, draw(sizes, shifts), draw([FRESH_ROWS] * len(sizes), shifts)


def worst_brier(rows: Scored, probabilities: np.ndarray) -> float:
    labels = np.arange(probabilities.shape[1])
    return environment_score(
        rows.y, probabilities, groups=rows.groups, metric="brier", labels=labels
    )


def changes(seen: Scored, fresh: Scored) -> dict[str, float]:
    """The worst site's Brier score on the fresh rows minus pooled isotonic's, in thousandths."""

    def score(parameters: dict[str, Any]) -> float:
        calibrator = RobustIsotonicCalibrator("precomputed", **parameters)
        calibrator.fit(seen.scores, seen.y, groups=seen.groups)
        return worst_brier(fresh, calibrator.predict_proba(fresh.scores))

    scores = {"raw": worst_brier(fresh, fresh.scores)}
    scores |= {name: score(parameters) for name, parameters in VARIANTS.items()}
    pooled = score(POOLED)
    return {name: 1000 * (value - pooled) for name, value in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21])
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore", UserWarning)  # small sites, and absent classes
    for title, problems in (("Real", real_problems), ("Generated", generated_problems)):
        table = pd.DataFrame(
            {"problem": name, "seed": seed} | changes(seen, fresh)
            for seed in seeds
            for name, seen, fresh in problems(seed)
        )
        by_problem = table.drop(columns="seed").groupby("problem", sort=False)
        summary = by_problem.agg(mean_and_error)
        by_seed = table.groupby(["seed", "problem"]).mean().groupby("seed").mean()
        summary.loc["mean"] = by_seed.agg(mean_and_error)
        show(f"{title} sites: the worst Brier score minus pooled isotonic's, × 1,000", summary)


if __name__ == "__main__":
    main()
