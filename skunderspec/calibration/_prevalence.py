"""Probabilities for an environment whose classes have other, known frequencies."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._score_columns import (
    are_probabilities,
    class_of_single_column,
    column_names,
    read_scores,
)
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
        Probabilities that are calibrated at the prevalence ``source``.
    source, target : float, array-like of shape (n_classes,), dict or Series
        The prevalence in the old environment and in the new one: the share of each class, in the
        order of the columns, or one number. That is the share of a single column's class, or of
        the second of two, unless they are named 1 and 0. A dict, or a Series such as
        ``y.value_counts(normalize=True)``, is matched by name to the columns, and read in sorted
        order if several have no names. Only ``target`` may give a class the share 0.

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
    order = _classes_of_columns(y_prob, named[0] if named else {}, columns)
    old = _class_shares(source, "source", order, probabilities.shape[1], is_single)
    new = _class_shares(target, "target", order, probabilities.shape[1], is_single)
    if not old.all():
        raise ValueError(
            f"source is {source!r}, so the model has never met some class, and its probability "
            "cannot be scaled. Pass a prevalence strictly between 0 and 1."
        )
    if isinstance(source, Real) and not is_single and not order:
        _refuse_other_class(probabilities, source)
    shifted = probabilities.clip(0, 1) * (new / old)
    # A row that was sure of a class that does not occur says nothing about the others.
    shifted[~shifted.any(axis=1)] = new
    shifted /= shifted.sum(axis=1, keepdims=True)
    return shifted[:, 1].reshape(given.shape) if is_single else shifted


def _refuse_other_class(probabilities: np.ndarray, source: Any) -> None:
    """Calibrated probabilities average to their class's prevalence."""
    first, second = probabilities.mean(axis=0)
    if len(probabilities) >= 20 and abs(second - source) > 0.5 and abs(first - source) < 0.1:
        raise ValueError(
            f"source={source:g} is read as the share of the second column's class, but that column "
            f"averages {second:.2g}, and the first {first:.2g}. Pass only the column that you "
            "mean, or a share for each class."
        )


def _classes_of_columns(y_prob: Any, shares: dict[Any, Any], columns: np.ndarray) -> list[Any]:
    """The class of each column, among those in ``shares``. A single column is the second."""
    names = column_names(y_prob)
    if not shares:
        with suppress(ValueError):  # names such as 1 and 2
            if len(names) == 2 and column_order(names, np.arange(2))[0]:
                return [1, 0]
        return []
    classes = pd.Series(shares).sort_index().index.to_numpy()
    if len(names) == columns.shape[1] == len(classes):
        return classes[np.argsort(column_order(names, classes))].tolist()
    if columns.shape[1] > 1 or len(classes) != 2:
        return classes.tolist()
    if (own := class_of_single_column(y_prob, classes)) is not None:
        return [*classes[classes != own], own]
    if str(classes[1]).casefold() not in ("1", "1.0", "true", "yes", "positive"):
        raise ValueError(
            f"y_prob is one column, which may be the probability of {quote(classes[:1])} or of "
            f"{quote(classes[1:])}. Name it for its class, or pass that class's shares alone as "
            "source and target."
        )
    return classes.tolist()


def _class_shares(
    prevalence: Any, name: str, order: list[Any], n_classes: int, is_single: bool
) -> np.ndarray:
    shares = prevalence
    if isinstance(prevalence, Mapping | pd.Series):
        shares = [dict(prevalence)[label] for label in order]
    try:
        shares = np.asarray(shares, dtype=np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if shares.ndim == 0:
        is_reversed = not is_single and order == [1, 0]
        shares = np.array([shares, 1 - shares] if is_reversed else [1 - shares, shares])
    if not (
        shares.shape == (n_classes,) and shares.min() >= 0 and abs(shares.sum() - 1) <= _SUM_SLACK
    ):
        lone = "the positive class's share, from 0 to 1, or " * (n_classes == 2)
        raise ValueError(
            f"{name} must be {lone}{n_classes} shares that sum to 1, one for each class; got "
            f"{prevalence!r}."
        )
    return shares
