"""Whether the default ensemble counts the cues of generated tables, and finds the right regions."""

import numpy as np
import pandas as pd
from scipy.stats import ortho_group

from benchmarks._report import show
from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_redundant_cues, make_region_questions

SEEDS = range(100, 105)


def count_cues(n_cues: int, rotated: bool, seed: int) -> dict[str, float]:
    data = make_redundant_cues(n_cues=n_cues, random_state=seed)
    size = data.X.shape[1]
    mixing = ortho_group.rvs(size, random_state=seed) if rotated else np.eye(size)
    X_val, unlabeled = data.X_val @ mixing, data.X_unlabeled @ mixing
    ensemble = DiverseEnsembleClassifier(random_state=seed)
    ensemble.fit(data.X @ mixing, data.y, X_unlabeled=unlabeled if rotated else None)
    tests = [(X @ mixing, y) for X, y in zip(data.X_test, data.y_test, strict=True)]
    return {
        "degree is right": ensemble.diagnose(X_val, data.y_val, X_unlabeled=unlabeled).degree
        == n_cues,
        "baseline": np.mean([ensemble.baseline_.score(X, y) for X, y in tests]),
        "best member": np.mean(
            [(ensemble.predict_members(X) == y).mean(axis=1).max() for X, y in tests]
        ),
        "in domain, minus baseline": ensemble.score(X_val, data.y_val)
        - ensemble.baseline_.score(X_val, data.y_val),
    }


def find_regions(seed: int) -> dict[str, float]:
    data = make_region_questions(random_state=seed)
    ensemble = DiverseEnsembleClassifier(feature_groups=data.feature_groups, random_state=seed)
    favourites = ensemble.fit(data.X, data.y).attributions(data.X_val).mean(axis=1).argmax(axis=1)
    tests = list(zip(data.X_test, data.y_test, strict=True))
    return {
        "one member per relevant region": sorted(favourites) == list(data.relevant_regions),
        "baseline": np.mean([ensemble.baseline_.score(X, y) for X, y in tests]),
        "best member": np.mean(
            [(ensemble.predict_members(X) == y).mean(axis=1).max() for X, y in tests]
        ),
    }


if __name__ == "__main__":
    tables = {
        (n_cues, rotated): pd.DataFrame(count_cues(n_cues, rotated, s) for s in SEEDS).mean()
        for rotated in (False, True)
        for n_cues in (1, 2, 4)
    }
    show("Tables: means over 5 seeds", pd.DataFrame(tables).T.rename_axis(["cues", "rotated"]))
    show("Regions: means over 5 seeds", pd.DataFrame(map(find_regions, SEEDS)).mean().to_frame())
