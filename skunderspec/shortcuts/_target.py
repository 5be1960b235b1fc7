"""How much of a cue's tie to the label is left in unlabeled rows of the target.

The labelled rows give a linear read-out of the label that is blind to the cue, and one of the cue
that is blind to the label. Their covariance in any rows, less that of their errors, is the
covariance of the label and the cue themselves. An offset of the features leaves it as it is.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from skunderspec._evidence import assign_folds, paired_gain, sample_rows
from skunderspec._nn.inputs import Matrix
from skunderspec._table import dense
from skunderspec.shortcuts._cue import Cue
from skunderspec.shortcuts._features import Block
from skunderspec.shortcuts._hidden import AdditiveModel, Effects, fit_effects
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._weights import UNKNOWN, value_shares

_MIN_ROWS, _N_PARTS = 30, 8
_MIN_EXPECTED = 20  # rows with another value, for it to be no chance that there are none
# The read-outs mean nothing in rows where they give one class, spread far more widely than they
# should, or show a stronger tie than there can be.
_MAX_SHARE, _MAX_WIDENING, _FULL_TIE = 0.97, 2, 0.5


class Target(NamedTuple):
    block: Block
    units: np.ndarray


class TargetTest(NamedTuple):
    """All NaN if the target's rows cannot tell."""

    # As a share of the tie in the labelled rows: 1 if only the prevalence has changed, 0 if the
    # cue tells nothing there, and negative if it is reversed.
    left: float = np.nan
    left_error: float = np.nan
    drift: float = np.nan  # how far the rows have moved in other ways, in standard deviations


def model_for_target(model: AdditiveModel, X: Matrix, target: Target, seed: int) -> AdditiveModel:
    """The model without the features that have stopped varying, such as a site's name.

    A read-out that needs those to be blind to the cue would not be blind in the target's rows.
    """
    there = target.block.scaled
    low, high = dense(there.min(axis=0)).ravel(), dense(there.max(axis=0)).ravel()
    is_kept, n_there = low < high, len(np.unique(target.units))
    fixed = np.flatnonzero(~is_kept)
    some = dense(X[sample_rows(X.shape[0], 200)][:, fixed])
    is_kept[fixed] = (some != low[fixed]).mean(axis=0) * n_there < _MIN_EXPECTED
    if is_kept.all():
        return model
    kept = X @ sparse.diags_array(is_kept.astype(X.dtype))
    return AdditiveModel(Ridge(kept, seed), model.y, model.n_classes)


def compare_target(cue: Cue, model: AdditiveModel, target: Target) -> TargetTest:
    known, n_labels = cue.is_known, model.n_classes - 1
    shown = np.eye(len(cue.levels))[cue.values] * known[:, None]
    coef, here = model.ridge.fit(shown[:, 1:])
    coef = np.hstack([model.label_coef, coef])
    projection = model.ridge.basis @ coef
    there = target.block.scaled @ projection - model.ridge.mean @ projection
    is_read = np.ones(len(there), dtype=bool)
    if cue.kind == "column":
        values = cue.reader.read(target.block.raw)[0]
        if not np.ptp(values):
            return TargetTest()
        if not cue.is_cut:
            here, is_read = shown[:, 1:], values != UNKNOWN
            there[:, n_labels:] = np.eye(len(cue.levels))[values, 1:]
    if is_read.sum() < _MIN_ROWS:
        return TargetTest()

    scores, units = np.hstack([model.label_scores, here]), target.units[is_read]

    def measure(rows: np.ndarray) -> tuple[float, float, float]:
        effects = fit_effects(scores[rows], model.classes[rows], shown[rows])
        return _share_left(cue.agrees, effects, there[is_read], units)

    left, error, least = measure(known)
    if left < 1:
        # The read-outs are told apart by the few rows in which the cue fails. A jackknife shows
        # how much the result owes to those.
        parts = assign_folds(cue.sample.units, _N_PARTS, strata=cue.fails, random_state=0)
        others = [measure(known & (parts != part))[0] for part in range(_N_PARTS)]
        if left + 2 * _with_jackknife(error, others) < least:
            left = np.nan
        # Noise can carry a reversed tie beyond the strongest there is.
        left, error = np.maximum(left, least), _with_jackknife(error, np.maximum(others, least))
    return TargetTest(float(left), error, _drift(model.ridge, coef, target))


def _with_jackknife(error: float, estimates: ArrayLike) -> float:
    read = np.extract(~np.isnan(estimates), estimates)
    variance = np.var(read) if len(read) > _N_PARTS / 2 else np.nan
    return float(np.sqrt(error**2 + (_N_PARTS - 1) * variance))


def _share_left(
    agrees: np.ndarray, effects: Effects, scores: np.ndarray, units: np.ndarray
) -> tuple[float, float, float]:
    """The share in the target's rows, the standard error that they alone give it, and its least."""
    # Solve for noisy indicators of all classes but the first, and of all values but the first.
    offsets = np.vstack([effects.classes[1:] - effects.classes[0], effects.values[1:]])
    inverse = np.linalg.pinv(offsets)
    indicators, noise = (scores - effects.classes[0]) @ inverse, inverse.T @ effects.noise @ inverse
    split = len(agrees) - 1
    labels, values = slice(split), slice(split, None)
    shares, centred = [], []
    for part in labels, values:
        means = indicators[:, part].mean(axis=0)
        share = np.maximum(np.append(1 - means.sum(), means), 0)
        share /= share.sum()
        variance = share[1:] @ (1 - share[1:]) + np.trace(noise[part, part])
        widening = np.sqrt(indicators[:, part].var(axis=0).sum() / variance)
        if share.max() > _MAX_SHARE or not 1 / _MAX_WIDENING < widening < _MAX_WIDENING:
            return np.nan, np.nan, np.nan
        shares.append(share)
        # Where all features are fainter, every covariance is smaller, and no tie has changed.
        centred.append((indicators[:, part] - means) / min(widening, 1))

    agrees, prevalence, given = agrees.astype(float), shares[0], value_shares(effects.counts)
    contrast = agrees[1:, 1:] - agrees[1:, :1] - agrees[:1, 1:] + agrees[0, 0]
    gain = paired_gain(np.sum((centred[0] @ contrast) * centred[1], axis=1), units)
    tie = gain.mean - np.sum(noise[labels, values] * contrast)
    expected = np.sum(agrees * prevalence[:, None] * (given - prevalence @ given))
    if expected < 1e-3:
        return np.nan, np.nan, np.nan
    return float(tie / expected), gain.error / expected, -_FULL_TIE / expected


def _drift(ridge: Ridge, coef: np.ndarray, target: Target) -> float:
    """The Mahalanobis distance between the means, across the directions of label and cue."""
    shift = (np.asarray(target.block.scaled.mean(axis=0)) - ridge.mean) @ ridge.basis
    shift -= coef @ np.linalg.lstsq(coef, shift)[0]
    chance = ridge.leverage.sum() * (1 / len(ridge.rows) + 1 / len(np.unique(target.units)))
    return float(np.sqrt(max(len(ridge.rows) * shift @ shift - chance, 0)))
