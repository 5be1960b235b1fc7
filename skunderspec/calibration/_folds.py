"""The folds in which an unfitted model scores rows, with no patient on both sides."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv

from skunderspec._evidence import split_folds
from skunderspec._rows import count_rows, is_dataset, is_mapping
from skunderspec._validation import quote

_DEFAULT_FOLDS = 5

Folds = list[tuple[np.ndarray, np.ndarray]]


def cross_fitting_folds(
    cv: Any,
    X: Any,
    y: np.ndarray,
    units: np.ndarray,
    sites: np.ndarray | None,
    split_params: Mapping[str, Any],
) -> Folds:
    """The training and held-out rows of each fold. ``cv=None`` tries whole ``sites`` first."""
    classes, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {quote(classes)}. A model needs two to train.")
    if cv is None:
        if sites is not None and (folds := _site_folds(labels, units, sites)):
            return folds
        cv = int(np.clip(counts.min(), 2, _DEFAULT_FOLDS))
    if isinstance(cv, Integral) and np.bincount(units).max() > 1:
        if not (folds := split_folds(units, int(cv), strata=labels, random_state=0)):
            raise ValueError("All rows are in one cluster, so none can be held out. Add clusters.")
        return folds
    given = _splits(cv, X, y, split_params)
    if not hasattr(cv, "split"):
        return given  # the user has listed the very rows
    folds = _without_leaks(given, units)
    if any(2 * len(kept) < len(train) for (kept, _), (train, _) in zip(folds, given, strict=True)):
        raise ValueError(
            "cv puts the rows of one cluster, or near copies of a row, on both sides of a split, "
            "so the model would score rows that it has as good as seen. Pass a number as cv, "
            "which keeps them together."
        )
    return folds


def _site_folds(labels: np.ndarray, units: np.ndarray, sites: np.ndarray) -> Folds:
    """These keep even unnamed patients together. Empty if a fold would have too little to learn."""
    n_sites = len(np.unique(sites))
    if n_sites < 2:
        return []
    splitter = GroupKFold(min(n_sites, _DEFAULT_FOLDS))
    folds = _without_leaks(list(splitter.split(labels, groups=sites)), units)
    counts = np.bincount(labels)
    shares = [np.bincount(labels[train], minlength=len(counts)) / counts for train, _ in folds]
    return folds if np.min(shares) >= 0.25 else []


def _without_leaks(folds: Folds, units: np.ndarray) -> Folds:
    """Drop the training rows whose unit is held out."""
    return [(train[~np.isin(units[train], units[test])], test) for train, test in folds]


def _splits(cv: Any, X: Any, y: np.ndarray, split_params: Mapping[str, Any]) -> Folds:
    positions = np.arange(len(y))
    if is_mapping(X) or is_dataset(X):
        X = np.empty((count_rows(X), 0))  # scikit-learn cannot count their rows
    with warnings.catch_warnings():
        # The user gave the groups to the calibrator, which does not ignore them.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        splits = check_cv(cv, y, classifier=True).split(X, y, **split_params)
        folds = [(positions[train], positions[test]) for train, test in splits]
    if not folds:
        raise ValueError("cv gave no splits. Pass a splitter or a list, not a used-up generator.")
    return folds
