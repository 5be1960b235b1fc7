"""Seeded splits and samples of rows."""

import numpy as np
from sklearn.utils import check_random_state

Seed = int | np.random.RandomState | np.random.Generator | None


def assign_folds(
    units: np.ndarray, n_folds: int, *, strata: np.ndarray | None = None, random_state: Seed = None
) -> np.ndarray:
    """Each row's fold. The rows of a unit share one, and each stratum is spread over them all.

    ``strata`` holds a label for each row, or a row of labels such as (site, class). With fewer
    units than folds, the last folds stay empty.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    unit_strata = np.zeros(len(sizes), dtype=np.intp)
    if strata is not None:
        # A unit goes with its rarest stratum, so a patient who was ever sick counts as sick.
        np.maximum.at(unit_strata, units, _rank_by_rarity(strata))
    order = np.lexsort((_generator(random_state).permutation(len(sizes)), -sizes, unit_strata))
    folds = np.empty(len(sizes), dtype=np.intp)
    folds[order] = np.arange(len(sizes)) % n_folds
    return folds[units]


def split_folds(
    units: np.ndarray, n_folds: int, *, strata: np.ndarray | None = None, random_state: Seed = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and held-out rows for each fold of `assign_folds`. One unit gives none."""
    folds = assign_folds(units, n_folds, strata=strata, random_state=random_state)
    masks = [folds == fold for fold in np.unique(folds)]
    return [(np.flatnonzero(~held), np.flatnonzero(held)) for held in masks if not held.all()]


def sample_rows(n_rows: int, size: int, random_state: Seed = 0) -> np.ndarray:
    """The sorted positions of at most ``size`` rows. A stride would follow the file's order."""
    if n_rows <= size:
        return np.arange(n_rows)
    return np.sort(_generator(random_state).choice(n_rows, size, replace=False))


def _generator(seed: Seed) -> np.random.Generator:
    if seed is None or isinstance(seed, np.random.RandomState):
        seed = check_random_state(seed).randint(2**31 - 1)
    return np.random.default_rng(seed)


def _rank_by_rarity(strata: np.ndarray) -> np.ndarray:
    codes = np.zeros(len(strata), dtype=np.intp)
    for column in np.reshape(strata, (len(strata), -1)).T:
        names, labels = np.unique(column, return_inverse=True)
        codes = np.unique(codes * len(names) + labels, return_inverse=True)[1]
    return np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes]
