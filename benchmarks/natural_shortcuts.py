"""On CelebA, with no attribute labels, the worst group is within 3 points of the oracle's.

Beside it are JTT, AFR, XRM and DFR on the same features, and HateXplain and the actions too. The
other methods' results are cached. The first run takes about 4 CPU minutes.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.model_selection import GroupShuffleSplit
from sklearn.preprocessing import StandardScaler

from benchmarks._data import DATA
from benchmarks._label_free import afr, balanced, dfr, jtt, logistic, xrm
from benchmarks._left_out_scores import CACHE
from benchmarks._report import mean_and_error, show
from skunderspec import ReweightedClassifier

FILES = {"CelebA": "celeba_dinov2", "HateXplain": "hatexplain_minilm", "actions": "actions_dinov2"}


class Part(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    attribute: np.ndarray  # all 0 for the actions, which have none


def resample(name: str, seed: int) -> list[Part]:
    """Training, validation and test rows. No person is in two of them.

    The actions in unusual places, and CelebA's extra blond men, are only ever tested.
    """
    arrays = dict(np.load(DATA / "shortcuts" / f"{FILES[name]}.npz"))
    X, y = arrays["X"].astype(np.float32), arrays["y"].astype(int)
    attribute = arrays.get("attribute", np.zeros_like(y)).astype(int)
    person = arrays.get("person", np.arange(len(y)))
    reserved = arrays.get("split", np.full(len(y), "")) == (
        "test" if name == "actions" else "extra"
    )

    def divide(rows: np.ndarray, share: float) -> list[np.ndarray]:
        splitter = GroupShuffleSplit(1, test_size=share, random_state=seed)
        return [rows[part] for part in next(splitter.split(rows, groups=person[rows]))]

    known, test = np.flatnonzero(~reserved), np.empty(0, dtype=int)
    if name != "actions":
        known, test = divide(known, 2 / 9)
    test = np.r_[test, np.flatnonzero(reserved & ~np.isin(person, person[known]))]
    train, validation = divide(known, 1 / 7)
    X = StandardScaler().fit(X[train]).transform(X)
    return [Part(X[rows], y[rows], attribute[rows]) for rows in (train, validation, test)]


def cell_accuracies(model: Any, part: Part, by_attribute: bool = True) -> pd.Series:
    correct = pd.Series(100.0 * (model.predict(part.X) == part.y))
    return correct.groupby([part.y, part.attribute * by_attribute]).mean()


def record(model: Any, test: Part) -> dict[str, float]:
    cells = cell_accuracies(model, test)
    return {"worst": cells.min(), "mean": cells.mean()}


def other_methods(name: str, seed: int) -> dict[str, dict[str, float]]:
    (X, y, attribute), validation, test = resample(name, seed)

    def worst(model: Any, by_attribute: bool) -> float:
        return cell_accuracies(model, validation, by_attribute).min()

    searched = {"JTT": list(jtt(X, y)), "AFR": list(afr(X, y, seed))}
    models = {"plain": logistic(X, y), "balanced classes": logistic(X, y, balanced(y))}
    for method, candidates in searched.items():
        models[f"{method}, by worst class"] = max(
            candidates, key=partial(worst, by_attribute=False)
        )
    models["XRM"] = xrm(X, y, seed)
    if attribute.any():
        for method, candidates in searched.items():
            models[f"{method}, by worst group"] = max(
                candidates, key=partial(worst, by_attribute=True)
            )
        models["DFR"] = dfr(*validation, seed)
        models["oracle"] = logistic(X, y, balanced(y, attribute))
    return {method: record(model, test) for method, model in models.items()}


def ours(name: str, seed: int) -> dict[str, dict[str, float]]:
    train, _, test = resample(name, seed)
    model = ReweightedClassifier(remove=1, class_weight="balanced", random_state=seed)
    scores = record(model.fit(train.X, train.y), test)
    if train.attribute.any():
        cue = model.shortcuts_.values[:, 0]
        scores["cue is the attribute"] = 100 * max(
            np.mean(cue == train.attribute), np.mean(cue != train.attribute)
        )
    return {"remove=1, balanced": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=list(FILES))
    parser.add_argument("--seed", type=int, default=100, help="the first of five")
    options = parser.parse_args()
    cached: Callable = Memory(CACHE, verbose=0).cache(other_methods)
    for name in options.data_sets:
        seeds = range(options.seed, options.seed + 5)
        runs = pd.concat([pd.DataFrame(cached(name, seed) | ours(name, seed)).T for seed in seeds])
        table = runs.groupby(level=0, sort=False).agg(mean_and_error).replace("nan ± nan", "")
        show(f"{name}: accuracy of the worst group and the mean over groups", table)
        if "oracle" in runs.index:
            gaps = runs.loc["remove=1, balanced", "worst"].to_numpy() - runs.loc["oracle", "worst"]
            print(f"Worst group, against the oracle's: {mean_and_error(gaps)}")


if __name__ == "__main__":
    main()
