"""The automatic weight does no harm: on real data, and where the environments hide no shortcut.

The model is linear. Targets: on every data set, with its own environments and with 30 drawn at
random, the held-out AUC is at most 0.005 below that of weight 0, and the accuracy at most 0.5
points. Without a shortcut, one is reported in at most 5% of the draws.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks._data import ENVIRONMENT_SETS, load_environments
from benchmarks._report import show
from skunderspec import CLOvEClassifier, CLOvERegressor

FIRST_SEED, MIN_RUNS, N_DRAWS = 100, 5, 100
# For 3,000 rows: the environments' shares, and how far apart their intercepts lie.
NO_SHORTCUT = {
    "3 identical": (np.ones(3), 0),
    "30 identical": (np.ones(30), 0),
    "sizes from 1 to 81": (3.0 ** np.arange(5), 0),
    "prevalences from 20% to 80%": (np.ones(3), 2),
}


def mean_auc(model: Any, X: Any, y: np.ndarray) -> float:
    """Over the classes that the rows have, each against the rest."""
    columns = zip(model.classes_, model.predict_proba(X).T, strict=True)
    return np.mean([roc_auc_score(y == label, p) for label, p in columns if (y == label).any()])


def compare(name: str, random_sites: bool) -> dict[str, Any]:
    """Each run has its own seed, and leaves out the next environment or a fifth of the rows."""
    table, y, sites, preprocessor = load_environments(name)
    names, runs = np.unique(sites), []
    for run in range(MIN_RUNS if random_sites else max(MIN_RUNS, len(names))):
        rng, groups = np.random.default_rng(FIRST_SEED + run), sites
        train = sites != names[run % len(names)]
        if random_sites:
            groups, train = rng.integers(30, size=len(y)), rng.random(len(y)) < 0.8
        X, record = preprocessor.fit(table[train]).transform(table), {}
        for label, weight in [("weight 0", 0), ("default", "auto")]:
            model = CLOvEClassifier(penalty_weight=weight, random_state=FIRST_SEED + run)
            model.fit(X[train], y[train], groups=groups[train])
            record[f"AUC, {label}"] = mean_auc(model, X[~train], y[~train])
            record[f"accuracy, {label}"] = 100 * model.score(X[~train], y[~train])
        differs = model.evidence_["passed"].iloc[0]
        runs.append(record | {"differences": differs, "shortcuts": model.shortcut_found_})
    runs = pd.DataFrame(runs)
    counts = runs[["differences", "shortcuts"]].sum()
    return {**runs.mean(), **counts, "runs": len(runs)}


def false_alarms(shares: np.ndarray, gap: float, regression: bool) -> dict[str, int]:
    counts = {"differences": 0, "shortcuts": 0}
    for seed in range(FIRST_SEED, FIRST_SEED + N_DRAWS):
        rng = np.random.default_rng(seed)
        X, groups = (
            rng.normal(size=(3000, 6)),
            rng.choice(len(shares), 3000, p=shares / sum(shares)),
        )
        y = 1.5 * X[:, 0] - X[:, 1] + gap * (groups - 1) + rng.logistic(size=3000)
        model = (CLOvERegressor if regression else CLOvEClassifier)(random_state=seed)
        model.fit(X, y if regression else y > 0, groups=groups)
        counts["differences"] += model.evidence_["passed"].iloc[0]
        counts["shortcuts"] += model.shortcut_found_
    return counts


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # some environments are small, or lack a class
    for random_sites, title in [(False, "Own environments"), (True, "30 random environments")]:
        rows = {name: compare(name, random_sites) for name in ENVIRONMENT_SETS}
        show(title, pd.DataFrame(rows).T)
    rows = {name: false_alarms(*design, False) for name, design in NO_SHORTCUT.items()}
    rows["regression, 3 shifted"] = false_alarms(np.ones(3), 2, True)
    show(f"False alarms in {N_DRAWS} draws", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
