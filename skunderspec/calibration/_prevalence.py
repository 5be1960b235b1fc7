"""Probabilities for an environment whose classes have other, known frequencies."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._columns import frame_columns
from skunderspec._score_columns import are_probabilities, read_scores
from skunderspec._validation import quote
from skunderspec.calibration._scores import column_order

_SUM_SLACK = 0.02  # rounding to two decimals


def shift_prevalence(y_prob: ArrayLike, *, source: Any, target: Any) -> np.ndarray:
    """Move probabilities from one prevalence to another, by Bayes' rule.

    Each class's probability is multiplied by ``target / source``, and the row is renormalised.
    That is right if the classes' frequencies change, and the rows of each class look the same in
    both environments. It needs no labels from the new one.

    Parameters
    ----------
    y_prob : float, or array-like of shape (n_samples,) or (n_samples, n_classes)
        Probabilities that are calibrated at the prevalence ``source``. One column is the positive
        class's.
    source, target : float, array-like of shape (n_classes,), dict or Series
        The prevalence in the old environment and in the new one: the share of the positive class,
        or of each class in the order of the columns. A dict, or a Series such as
        ``y.value_counts(normalize=True)``, is matched by name to a data frame's columns, and
        otherwise read in sorted order. Only ``target`` may give a class the share 0.

    Returns
    -------
    shifted : ndarray of the shape of ``y_prob``
        The probabilities at the prevalence ``target``.

    Examples
    --------
    >>> from skunderspec.calibration import shift_prevalence
    >>> shift_prevalence([0.05, 0.1, 0.15], source=0.1, target=0.2).round(4)
    array([0.1059, 0.2   , 0.2842])
    """
    if isinstance(y_prob, Real):
        return shift_prevalence([y_prob], source=source, target=target)[0]
    given = read_scores(y_prob, name="y_prob")
    columns = given.reshape(len(given), -1)
    is_single = columns.shape[1] == 1
    probabilities = np.hstack([1 - columns, columns]) if is_single else columns
    if not are_probabilities(columns) or np.abs(probabilities.sum(axis=1) - 1).max() > _SUM_SLACK:
        raise ValueError(
            f"y_prob runs from {given.min():g} to {given.max():g}, and must hold probabilities "
            "whose rows sum to 1. Pass the output of predict_proba, without NaN."
        )
    named = [dict(shares) for shares in (source, target) if isinstance(shares, Mapping | pd.Series)]
    if len(named) == 2 and set(named[0]) != set(named[1]):
        raise ValueError(
            f"source names the classes {quote(named[0], 20)}, but target {quote(named[1], 20)}. "
            "Give both a share for every class."
        )
    old = _class_shares(source, "source", y_prob, probabilities.shape[1])
    new = _class_shares(target, "target", y_prob, probabilities.shape[1])
    if not old.all():
        raise ValueError(
            f"source is {source!r}, so the model has never met some class, and its probability "
            "cannot be scaled. Pass a prevalence strictly between 0 and 1."
        )
    shifted = probabilities.clip(0, 1) * (new / old)
    # A row that was sure of a class that does not occur says nothing about the others.
    shifted[~shifted.any(axis=1)] = new
    shifted /= shifted.sum(axis=1, keepdims=True)
    return shifted[:, 1].reshape(given.shape) if is_single else shifted


def _class_shares(prevalence: Any, name: str, y_prob: Any, n_classes: int) -> np.ndarray:
    shares = prevalence
    if isinstance(prevalence, Mapping | pd.Series):
        shares = pd.Series(dict(prevalence)).sort_index()
        names = [column for column, _ in frame_columns(y_prob)]
        if len(shares) == len(names) == n_classes:
            shares = shares.iloc[np.argsort(column_order(names, shares.index.to_numpy()))]
    try:
        shares = np.asarray(shares, dtype=np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if shares.ndim == 0:
        shares = np.array([1 - shares, shares])
    if not (
        shares.shape == (n_classes,) and shares.min() >= 0 and abs(shares.sum() - 1) <= _SUM_SLACK
    ):
        lone = "the positive class's share, from 0 to 1, or " * (n_classes == 2)
        raise ValueError(
            f"{name} must be {lone}{n_classes} shares that sum to 1, one for each class; got "
            f"{prevalence!r}."
        )
    return shares
