"""A warning for rows that are given beside X, and were not preprocessed like it."""

import numpy as np

from skunderspec._evidence import sample_rows
from skunderspec._nn.inputs import Matrix, read_rows
from skunderspec._nn.module_inputs import ModuleInputs
from skunderspec._nn.scaling import Scaling, fit_scaling
from skunderspec._warn import warn
from skunderspec.exceptions import DataScaleWarning

_MAX_SPREAD_RATIO, _MAX_SHIFT, _MAX_FAR_SHIFT = 4, 4, 30


def warn_of_scale(rows: Matrix, name: str, statistics: Scaling, spreads: np.ndarray) -> None:
    """Warn if the columns are far from those of X, as when only X went through a scaler."""
    if rows.shape[0] < 20 or isinstance(rows, ModuleInputs):
        return
    scaled = (_sampled(rows) - statistics.mean) * statistics.gain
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
            f"{pipeline_hint(name)}",
            DataScaleWarning,
        )


def warn_unless_like(rows: Matrix, name: str, X: Matrix) -> None:
    """The same, where nothing is known yet about the columns of X."""
    if not isinstance(X, ModuleInputs):
        sample = _sampled(X)
        statistics = fit_scaling(sample, np.ones(len(sample)))
        warn_of_scale(rows, name, statistics, statistics.apply(sample).std(axis=0))


def pipeline_hint(name: str) -> str:
    if name == "validation_data":  # transform_input would transform its labels too
        return "Preprocess its rows like X yourself: a Pipeline hands them on as they are."
    return (
        f"Preprocess it like X. In a Pipeline, set transform_input=[{name!r}] for fit, and pass "
        "pipeline[:-1].transform(rows) to other methods."
    )


def _sampled(rows: Matrix) -> np.ndarray:
    """Up to 200 rows, flat."""
    block = read_rows(rows, sample_rows(rows.shape[0], 200))
    return block.reshape(len(block), -1)
