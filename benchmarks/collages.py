"""The default ensemble on collages, beside the upper bound of the same run.

Name some of the variants on the command line to run only those, and use --seeds for fewer seeds.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from benchmarks._collages import real_collages, upper_bound
from benchmarks._data import DATA
from benchmarks._report import mean_and_error, show
from benchmarks.shortcuts import logistic_score
from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_collages

FIRST_SEED, FEW_LABELS = 100, 20


def permuted_collages(seed: int) -> Bunch:
    data = real_collages(seed)
    order = np.random.default_rng(seed).permutation(data.X.shape[1])
    for key in ("X", "X_val", "X_unlabeled"):
        data[key] = data[key][:, order]
    for key in ("X_test", "X_target"):
        data[key] = [X[:, order] for X in data[key]]
    return data


def six_mnist_tiles(seed: int) -> Bunch:
    arrays = np.load(DATA / "tiles" / "mnist.npz")
    images, labels = arrays["X_train"][:, 2::4, 2::4] / 255, arrays["y_train"]
    pairs = [(0, 1), (2, 7), (3, 5), (4, 9), (5, 8), (7, 9)]
    tiles = {str(p): (images[np.isin(labels, p)], labels[np.isin(labels, p)]) for p in pairs}
    return make_collages(tiles, n_samples=20_000, random_state=seed)


def two_hard_tiles(seed: int) -> Bunch:
    return real_collages(seed, sources=("fashion_mnist", "cifar10"))


def bundled_digits(seed: int) -> Bunch:
    return make_collages(random_state=seed)


class Variant(NamedTuple):
    make: Callable[[int], Bunch]
    plain: Callable[[int], Bunch]  # the same tiles in place, for the upper bound
    unlabeled: bool
    n_seeds: int = 10
    cosine: bool = False  # the paper's objective, with masks over the groups that a search finds


VARIANTS = {
    "plain": Variant(real_collages, real_collages, unlabeled=False),
    "unlabeled": Variant(real_collages, real_collages, unlabeled=True),
    "permuted": Variant(permuted_collages, real_collages, unlabeled=False),
    "two-tiles": Variant(two_hard_tiles, two_hard_tiles, unlabeled=False),
    "six-tiles": Variant(six_mnist_tiles, six_mnist_tiles, unlabeled=False),
    "digits": Variant(bundled_digits, bundled_digits, unlabeled=False),
    "rotated": Variant(partial(real_collages, rotate=True), real_collages, True, 5),
    "shuffled": Variant(partial(real_collages, shuffle_positions=True), real_collages, True, 5),
    "cosine": Variant(real_collages, real_collages, False, 5, cosine=True),
}


@cache
def bound(plain: Callable[[int], Bunch], seed: int) -> float:
    return upper_bound(plain(seed), seed).mean()


def measure(variant: Variant, seed: int) -> dict[str, float]:
    data, start = variant.make(seed), time.process_time()
    unlabeled = data.X_unlabeled if variant.unlabeled else None
    ensemble = DiverseEnsembleClassifier(random_state=seed)
    ensemble.fit(data.X, data.y, X_unlabeled=unlabeled)
    if variant.cosine:
        groups = ensemble.cues_.feature_groups + 1
        ensemble.set_params(n_estimators=8, independence="cosine", feature_groups=groups)
        ensemble.set_params(max_iter=1500, batch_size=128).fit(data.X, data.y)
    seconds, scores = time.process_time() - start, []
    for X, y, X_target, y_target in zip(
        data.X_test, data.y_test, data.X_target, data.y_target, strict=True
    ):
        asked = ensemble.rows_to_label(X_target, FEW_LABELS)
        labelled = {"200 labels": slice(None), "20 random": slice(FEW_LABELS), "20 asked": asked}
        scores.append(
            {
                "baseline": ensemble.baseline_.score(X, y),
                "20 alone": logistic_score(X_target[:FEW_LABELS], y_target[:FEW_LABELS], X, y)
                / 100,
                "best member": (ensemble.predict_members(X) == y).mean(axis=1).max(),
                **{
                    name: ensemble.select(X_target[rows], y_target[rows]).score(X, y)
                    for name, rows in labelled.items()
                },
            }
        )
    in_domain = [model.score(data.X_val, data.y_val) for model in (ensemble, ensemble.baseline_)]
    return {
        "upper bound": bound(variant.plain, seed),
        **100 * pd.DataFrame(scores).mean(),
        "in domain, minus baseline": 100 * (in_domain[0] - in_domain[1]),
        "members": ensemble.n_estimators_,
        "CPU seconds": seconds,
    }


def main(names: list[str], n_seeds: int | None) -> None:
    for name in names:
        variant = VARIANTS[name]
        seeds = range(FIRST_SEED, FIRST_SEED + (n_seeds or variant.n_seeds))
        runs = pd.DataFrame(measure(variant, seed) for seed in seeds)
        gaps = runs.rsub(runs["upper bound"], axis=0)
        show(
            f"{name}: of {len(runs)} seeds, the best member is within 1.0 on "
            f"{sum(gaps['best member'] <= 1)}, and 200 labels are within 1.5 on "
            f"{sum(gaps['200 labels'] <= 1.5)}",
            pd.DataFrame(
                {"mean": runs.apply(mean_and_error), "least": runs.min(), "most": runs.max()}
            ),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--seeds", type=int)
    given = parser.parse_args()
    main(given.variants, given.seeds)
