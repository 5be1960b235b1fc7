"""How much of a cue's tie to the label is left in unlabeled rows of the target.

The labelled rows give a linear read-out of the label that is blind to the cue, and one of the cue
that is blind to the label. Their covariance in any rows, less that of their errors, is the
covariance of the label and the cue themselves. An offset of the features leaves it as it is.
"""

from typing import NamedTuple

import numpy as np

from skunderspec._evidence import paired_gain
from skunderspec.shortcuts._cue import Cue
from skunderspec.shortcuts._features import Block
from skunderspec.shortcuts._hidden import AdditiveModel, fit_effects
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._weights import UNKNOWN

_MIN_ROWS = 30
# The read-outs mean nothing in rows where they give one class, spread far more widely than they
# should, or show a stronger tie than there can be.
_MAX_SHARE, _MAX_WIDENING, _MAX_TIE = 0.97, 2, 0.75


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
        here, is_read = shown[:, 1:], values != UNKNOWN
        there[:, n_labels:] = np.eye(len(cue.levels))[values, 1:]
    if is_read.sum() < _MIN_ROWS:
        return TargetTest()

    # Solve for each row's class and value, as indicators with noise.
    scores = np.hstack([model.label_scores, here])
    effects = fit_effects(scores[known], model.classes[known], shown[known])
    offsets = np.vstack([effects.classes[1:] - effects.classes[0], effects.values[1:]])
    inverse = np.linalg.pinv(offsets)
    indicators = (there[is_read] - effects.classes[0]) @ inverse
    noise = inverse.T @ effects.noise @ inverse
    left, error = _share_left(cue, indicators, noise, target.units[is_read])
    return TargetTest(left, error, _drift(model.ridge, coef, target))


def _share_left(
    cue: Cue, indicators: np.ndarray, noise: np.ndarray, units: np.ndarray
) -> tuple[float, float]:
    """``indicators`` are those of all classes but the first, and then of all values but one."""
    split = cue.sample.n_classes - 1
    labels, values = slice(split), slice(split, None)
    shares, centred = [], []
    for part in labels, values:
        means = indicators[:, part].mean(axis=0)
        share = np.maximum(np.append(1 - means.sum(), means), 0)
        share /= share.sum()
        variance = share[1:] @ (1 - share[1:]) + np.trace(noise[part, part])
        widening = np.sqrt(indicators[:, part].var(axis=0).sum() / variance)
        if share.max() > _MAX_SHARE or not 1 / _MAX_WIDENING < widening < _MAX_WIDENING:
            return np.nan, np.nan
        shares.append(share)
        # Where all features are fainter, every covariance is smaller, and no tie has changed.
        centred.append((indicators[:, part] - means) / min(widening, 1))

    agrees, prevalence = cue.agrees.astype(float), shares[0]
    contrast = agrees[1:, 1:] - agrees[1:, :1] - agrees[:1, 1:] + agrees[0, 0]
    gain = paired_gain(np.sum((centred[0] @ contrast) * centred[1], axis=1), units)
    tie = gain.mean - np.sum(noise[labels, values] * contrast)
    expected = np.sum(agrees * prevalence[:, None] * (cue.shares - prevalence @ cue.shares))
    if expected < 1e-3 or tie < -_MAX_TIE:
        return np.nan, np.nan
    # The read-outs are told apart by the rows in which the cue fails, and those may be few.
    blindness = np.sqrt(np.trace(noise) / split / cue.n_failing) / 2
    return float(tie / expected), float(np.hypot(gain.error, blindness) / expected)


def _drift(ridge: Ridge, coef: np.ndarray, target: Target) -> float:
    """The Mahalanobis distance between the means, across the directions of label and cue."""
    shift = (np.asarray(target.block.scaled.mean(axis=0)) - ridge.mean) @ ridge.basis
    shift -= coef @ np.linalg.lstsq(coef, shift)[0]
    chance = ridge.leverage.sum() * (1 / len(ridge.rows) + 1 / len(np.unique(target.units)))
    return float(np.sqrt(max(len(ridge.rows) * shift @ shift - chance, 0)))
