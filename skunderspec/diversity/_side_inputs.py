"""Checks of what an ensemble takes beside X and y: other rows, sites, and groups of features."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skunderspec._nn.estimator import check_fitted_inputs
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.scale_warning import pipeline_hint
from skunderspec._parameters import NONE, Rule
from skunderspec._rows import count_rows
from skunderspec._validation import MAX_ENVIRONMENTS, Environments, check_groups, encode_groups
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning

FEATURE_GROUPS = NONE | Rule(
    "an array of integers with each feature's group, or -1 for a feature that all members share",
    lambda value: (
        np.ndim(value) > 0 and np.asarray(value).dtype.kind in "iu" and np.min(value) >= -1
    ),
)


class SideInputs(NamedTuple):
    """What a fit was told beside X, y and the weights, after its checks."""

    X_unlabeled: Matrix | None = None
    sites: Environments | None = None
    clusters: np.ndarray | None = None
    feature_names: Any = None
    random_state: Any = None


def usable_sites(groups: Any, weights: np.ndarray) -> Environments | None:
    """A search may pass on the patients that it splits by, so such groups are no error."""
    if groups is None:
        return None
    try:
        n_sites = len(encode_groups(groups, len(weights)).names)
    except ValueError as error:
        if count_rows(groups) != len(weights):
            raise
        warn(f"{error} Until then, the ensemble does without the sites.", EnvironmentWarning)
        return None
    is_usable = 1 < n_sites <= min(len(weights) / 5, MAX_ENVIRONMENTS)
    return check_groups(groups, weights) if is_usable else None


def unwrap(value: Any) -> Any:
    """A search slices arguments as long as X, and a tuple of one protects them from that."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def check_other_rows(estimator: BaseEstimator, rows: Any, name: str, has_module: bool) -> Matrix:
    try:
        return check_fitted_inputs(estimator, unwrap(rows), has_module=has_module, name=name)
    except ValueError as error:
        raise ValueError(
            f"{name} must hold rows like those of X: {error}\n{pipeline_hint(name)}"
        ) from error


def check_feature_groups(
    feature_groups: Any, row_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The groups' sorted names, and each flat feature's position among them or -1."""
    given = np.asarray(feature_groups)
    if given.shape not in (row_shape, (np.prod(row_shape),)):
        raise ValueError(
            f"feature_groups has shape {given.shape}, but each row of X has shape {row_shape}. "
            "Give one group for each feature."
        )
    given = given.ravel()
    names = np.unique(given[given >= 0])
    if len(names) < 2:
        raise ValueError(
            f"feature_groups names {len(names)} groups, so members have nothing to divide. Name "
            "at least 2; a feature may be a group by itself."
        )
    return names, np.where(given >= 0, np.searchsorted(names, given), -1)
