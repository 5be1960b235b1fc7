"""How much equally good models differ in their predictions."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skunderspec._parameters import check_parameter, integer
from skunderspec._tensors import from_tensor
from skunderspec._validation import check_sample_weight

_CELLS_PER_CHUNK = 2**20
_MAX_MEMBERS = 5000


def ambiguity(
    predictions: ArrayLike,
    reference: int | ArrayLike = 0,
    *,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The share of rows on which at least one member contradicts the reference model.

    Parameters
    ----------
    predictions : array-like of shape (n_members, n_samples)
        Each member's predicted labels, as from ``predict_members``.
    reference : int or array-like of shape (n_samples,), default=0
        The position of a member, or another model's labels, such as the baseline's.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> from skunderspec.metrics import ambiguity
    >>> ambiguity([[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]])
    0.5
    """
    differs = _differs_from_reference(predictions, reference)
    weights = check_sample_weight(sample_weight, differs.shape[1])
    return float(np.average(differs.any(axis=0), weights=weights))


def discrepancy(
    predictions: ArrayLike,
    reference: int | ArrayLike = 0,
    *,
    sample_weight: ArrayLike | None = None,
) -> float:
    """The largest share of rows that would change if one member replaced the reference model.

    Parameters
    ----------
    predictions : array-like of shape (n_members, n_samples)
        Each member's predicted labels, as from ``predict_members``.
    reference : int or array-like of shape (n_samples,), default=0
        The position of a member, or another model's labels, such as the baseline's.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    float
        From 0 to the :func:`ambiguity`.

    Examples
    --------
    >>> from skunderspec.metrics import discrepancy
    >>> discrepancy([[0, 0, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1]])
    0.25
    """
    differs = _differs_from_reference(predictions, reference)
    weights = check_sample_weight(sample_weight, differs.shape[1])
    return float(max(np.average(member, weights=weights) for member in differs))


def disagreement(predictions: ArrayLike, *, sample_weight: ArrayLike | None = None) -> np.ndarray:
    """For each pair of members, the share of rows on which they predict different labels.

    Parameters
    ----------
    predictions : array-like of shape (n_members, n_samples)
        Each member's predicted labels, as from ``predict_members``.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.

    Returns
    -------
    ndarray of shape (n_members, n_members)
        Symmetric, with a zero diagonal.

    Examples
    --------
    >>> from skunderspec.metrics import disagreement
    >>> disagreement([["a", "a", "b", "b"], ["a", "b", "b", "b"]])
    array([[0.  , 0.25],
           [0.25, 0.  ]])
    """
    members = _check_members(predictions)
    n_members, n_samples = members.shape
    if n_members > _MAX_MEMBERS:
        raise ValueError(
            f"predictions has {n_members:,} members, and the limit is {_MAX_MEMBERS:,}. If those "
            "are the rows, transpose it to (n_members, n_samples)."
        )
    weights = check_sample_weight(sample_weight, n_samples)
    lower = np.zeros((n_members, n_members))
    size = max(_CELLS_PER_CHUNK // n_members, 1)
    for start in range(0, n_samples, size):
        chunk = members[:, start : start + size]
        codes = pd.factorize(chunk.ravel())[0].reshape(chunk.shape)
        for member in range(1, n_members):
            differs = codes[:member] != codes[member]
            lower[member, :member] += differs @ weights[start : start + size]
    return np.minimum((lower + lower.T) / weights.sum(), 1)


def _check_members(predictions: ArrayLike) -> np.ndarray:
    members = np.asarray(from_tensor(predictions))
    if members.ndim != 2 or not members.size:
        raise ValueError(
            f"predictions has shape {members.shape}, but must hold labels in the shape "
            "(n_members, n_samples). Pass the output of predict_members."
        )
    _check_are_labels(members, "predictions")
    return members


def _check_are_labels(values: np.ndarray, name: str) -> None:
    if n_missing := np.count_nonzero(pd.isna(values)):
        raise ValueError(f"{name} is missing in {n_missing} of its entries. Drop those rows.")
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError(f"{name} holds fractions. Pass predicted labels, not probabilities.")


def _differs_from_reference(predictions: ArrayLike, reference: int | ArrayLike) -> np.ndarray:
    members = _check_members(predictions)
    if isinstance(reference, Integral):
        check_parameter("reference", reference, integer(0, len(members) - 1))
        return members != members[int(reference)]
    labels = np.asarray(from_tensor(reference))
    if labels.shape != members.shape[1:]:
        raise ValueError(
            f"reference has shape {labels.shape}, but there are {members.shape[1]} rows. Pass one "
            "predicted label per row, or the position of a member."
        )
    _check_are_labels(labels, "reference")
    if isinstance(labels.flat[0], str) != isinstance(members.flat[0], str):
        raise ValueError(
            f"reference holds labels like {labels.item(0)!r} and predictions like "
            f"{members.item(0)!r}. Give both the same labels."
        )
    return members != labels
