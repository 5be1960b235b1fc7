"""The table of Wald et al. on four real data sets, with one environment left out.

Target: CLOvE is on average no more than 0.5 points of accuracy below ERM.
"""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks._left_out import leave_out, over_environments, scores
from benchmarks._report import show
from benchmarks._slides import slides_models
from skunderspec.model_selection import WithinEnvironmentSplit

SEED = 103


def measure(data_set: str, environment: Any) -> list[dict]:
    X, y, groups, X_test, y_test = leave_out(data_set, environment)
    [(_, rows)] = WithinEnvironmentSplit(1, test_size=0.2, random_state=SEED).split(X, y, groups)
    held_out = np.isin(np.arange(len(y)), rows)
    records = []
    for algorithm, variant, model in slides_models(X, y, groups, held_out, width=16, seed=SEED):
        found = variant == "CLOvE" and model[-1].shortcut_found_
        cell = {"algorithm": algorithm, "variant": variant, "found": found}
        records.append(cell | scores(model, X_test, y_test))
    return records


def main() -> None:
    runs = over_environments(measure)
    for metric in ("accuracy", "ECE"):
        table = runs.pivot_table(metric, ["data set", "algorithm"], "variant", sort=False)
        show(f"{metric}, %, mean over the environments left out", table)
        show("Mean over the data sets", table.groupby("algorithm", sort=False).mean())
    heads = runs[runs["variant"] == "CLOvE"]
    show("Heads that found a shortcut", pd.crosstab(heads["data set"], heads["found"]))


if __name__ == "__main__":
    main()
