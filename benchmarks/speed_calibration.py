"""Robust isotonic regression keeps up with pooled isotonic, and far outruns direct cvxpy.

Ten million rows take under 2 GB, and comparing every calibrator costs a few isotonic loops.
"""

from functools import partial

import pandas as pd
from sklearn.isotonic import IsotonicRegression

from benchmarks._direct_isotonic import direct_objective, shifted_sites
from benchmarks._processes import in_new_process, measure
from benchmarks._report import best_times, seconds, show
from skunderspec import RobustIsotonicCalibrator
from skunderspec.calibration import compare_calibrators, robust_isotonic_regression

MILLION = 1_000_000


def fit_calibrator(*data: object, groups: object, objective: str = "brier") -> None:
    RobustIsotonicCalibrator("precomputed", objective=objective).fit(*data, groups=groups)


def against_pooled(n_sites: int) -> pd.Series:
    scores, y, groups = shifted_sites(MILLION, n_sites, seed=0)
    jobs = {
        "robust_isotonic_regression": partial(robust_isotonic_regression, scores, y, groups=groups),
        "RobustIsotonicCalibrator": partial(fit_calibrator, scores, y, groups=groups),
        "the same, regret": partial(fit_calibrator, scores, y, groups=groups, objective="regret"),
    }
    pooled, *ours = best_times(partial(IsotonicRegression().fit, scores, y), *jobs.values())
    ratios = {name: time / pooled for name, time in zip(jobs, ours, strict=True)}
    return pd.Series({"IsotonicRegression, seconds": pooled} | ratios)


def against_cvxpy() -> pd.Series:
    scores, y, groups = shifted_sites(100_000, 4, seed=0)
    (ours,) = best_times(partial(robust_isotonic_regression, scores, y, groups=groups))
    direct = seconds(partial(direct_objective, scores, y, groups, 0 * scores + 1))
    return pd.Series({"ours, s": ours, "cvxpy, s": direct, "ratio": direct / ours, "target": 100})


def against_one_loop() -> pd.Series:
    scores, y, groups = shifted_sites(60_000, 40, seed=0)

    def loop() -> None:
        for out in (groups == site for site in range(40)):
            IsotonicRegression(out_of_bounds="clip").fit(scores[~out], y[~out]).predict(scores[out])

    compare = partial(compare_calibrators, "precomputed", scores, y, groups=groups)
    peer, ours = best_times(loop, compare, repeats=2)
    return pd.Series({"ours, s": ours, "loop, s": peer, "ratio": ours / peer, "target": 8})


def ten_million_rows(n_sites: int) -> pd.Series:
    scores, y, groups = shifted_sites(10 * MILLION, n_sites, seed=0)
    cost = measure(partial(fit_calibrator, scores, y, groups=groups))
    return pd.Series({"seconds": cost.seconds, "peak MB": cost.peak, "target MB": 2000})


def main() -> None:
    pooled = {f"{n} sites (target: {most})": against_pooled(n) for n, most in ((4, 1), (50, 1.1))}
    show("A million rows: time as a multiple of IsotonicRegression's", pd.DataFrame(pooled))
    show("100,000 rows, 4 sites", against_cvxpy().to_frame("robust isotonic").T)
    show("60,000 rows, 40 sites", against_one_loop().to_frame("compare_calibrators").T)
    large = {f"{n} sites": in_new_process(ten_million_rows, n) for n in (4, 50)}
    show("Ten million rows: the whole process, with the data", pd.DataFrame(large).T)


if __name__ == "__main__":
    main()
