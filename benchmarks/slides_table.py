"""The table of Wald et al. on four real data sets, with one environment left out.

Target: CLOvE is on average no more than 0.5 points of accuracy below ERM.
"""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks._left_out import leave_out, over_environments, scores
from benchmarks._report import mean_and_error, show
from benchmarks._slides import slides_models
from skunderspec.model_selection import WithinEnvironmentSplit

SEEDS = range(103, 105)


def measure(data_set: str, environment: Any) -> list[dict]:
    X, y, groups, X_test, y_test = leave_out(data_set, environment)
    records = []
    for seed in SEEDS:
        split = WithinEnvironmentSplit(1, test_size=0.2, random_state=seed)
        [(_, rows)] = split.split(X, y, groups)
        held_out = np.isin(np.arange(len(y)), rows)
        for algorithm, variant, model in slides_models(X, y, groups, held_out, width=16, seed=seed):
            found = variant == "CLOvE" and model[-1].shortcut_found_
            cell = {"algorithm": algorithm, "variant": variant, "found": found, "seed": seed}
            records.append(cell | scores(model, X_test, y_test))
    return records


def main() -> None:
    runs = over_environments(measure)
    for metric in ("accuracy", "ECE"):
        table = runs.pivot_table(metric, ["data set", "algorithm"], "variant", sort=False)
        show(f"{metric}, %, mean over the environments left out", table)
        show("Mean over the data sets", table.groupby("algorithm", sort=False).mean())
    by_seed = runs.pivot_table("accuracy", ["algorithm", "seed", "data set"], "variant", sort=False)
    gains = by_seed.sub(by_seed["original"], axis=0).groupby(["algorithm", "seed"]).mean()
    errors = gains.groupby("algorithm").agg(mean_and_error, digits=2)
    show("Accuracy minus the original's, over the seeds", errors)
    heads = runs[runs["variant"] == "CLOvE"]
    show("Heads that found a shortcut", pd.crosstab(heads["data set"], heads["found"]))


if __name__ == "__main__":
    main()
