"""Checks of what an ensemble takes beside X and y: other rows, and groups of features."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from skunderspec._nn.estimator import check_fitted_inputs
from skunderspec._nn.inputs import Matrix, read_rows
from skunderspec._nn.module_inputs import ModuleInputs
from skunderspec._nn.scaling import Scaling
from skunderspec._parameters import NONE, Rule
from skunderspec._warn import warn
from skunderspec.diversity._task import flatten_rows
from skunderspec.exceptions import DataScaleWarning

FEATURE_GROUPS = NONE | Rule(
    "an array of integers with each feature's group, or -1 for a feature that all members share",
    lambda value: (
        np.ndim(value) > 0 and np.asarray(value).dtype.kind in "iu" and np.min(value) >= -1
    ),
)
_MAX_SPREAD_RATIO, _MAX_SHIFT, _MAX_FAR_SHIFT = 4, 4, 30


def unwrap(value: Any) -> Any:
    """A search slices arguments as long as X, and a tuple of one protects them from that."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def check_other_rows(estimator: BaseEstimator, rows: Any, name: str, has_module: bool) -> Matrix:
    try:
        return check_fitted_inputs(estimator, unwrap(rows), has_module=has_module, name=name)
    except ValueError as error:
        raise ValueError(
            f"{name} must hold rows like those of X: {error}\n{_pipeline_hint(name)}"
        ) from error


def warn_of_scale(rows: Matrix, name: str, statistics: Scaling, spreads: np.ndarray) -> None:
    """Warn if the columns are far from those of X, as when only X went through a scaler."""
    if rows.shape[0] < 20 or isinstance(rows, ModuleInputs):
        return
    spaced = read_rows(rows, slice(None, None, -(-rows.shape[0] // 200)))
    scaled = (flatten_rows(spaced) - statistics.mean) * statistics.gain
    varies = (spreads > 1e-6) & (scaled.std(axis=0) > 1e-12)
    if not varies.any():
        return
    ratio = np.median(scaled.std(axis=0)[varies] / spreads[varies])
    # Codes and indicators hardly move under a scaler, and can hide the measurements that do.
    shift, far_shift = np.quantile(np.abs(scaled.mean(axis=0))[varies], [0.5, 0.9])
    is_near = shift <= _MAX_SHIFT and far_shift <= _MAX_FAR_SHIFT
    if not (is_near and 1 / _MAX_SPREAD_RATIO < ratio < _MAX_SPREAD_RATIO):
        warn(
            f"{name} is on another scale than X: a typical column has {ratio:.3g} times the "
            f"spread, and a tenth lie {far_shift:.3g} standard deviations away or more. "
            f"{_pipeline_hint(name)}",
            DataScaleWarning,
        )


def _pipeline_hint(name: str) -> str:
    return (
        f"Preprocess it like X. In a Pipeline, set transform_input=[{name!r}] for fit, and pass "
        "pipeline[:-1].transform(rows) to other methods."
    )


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
