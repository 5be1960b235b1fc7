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
from skunderspec.shortcuts._weights import UNKNOWN

MIN_TARGET_ROWS = 30


class Target(NamedTuple):
    block: Block
    units: np.ndarray


def share_left(cue: Cue, model: AdditiveModel, target: Target) -> tuple[float, float]:
    """The tie there as a share of that in the labelled rows, and its standard error.

    It is 1 if only the prevalence has changed, 0 if the cue tells nothing there, and negative if
    it is reversed.
    """
    ridge, known = model.ridge, cue.values != UNKNOWN
    shown, rows = np.eye(len(cue.levels))[cue.values] * known[:, None], target.block.scaled

    def elsewhere(coef: np.ndarray) -> np.ndarray:
        projection = ridge.basis @ coef
        return rows @ projection - ridge.mean @ projection

    if cue.kind == "column":
        values = cue.reader.read(target.block.raw)[0]
        here, there, is_read = shown[:, 1:], np.eye(len(cue.levels))[values, 1:], values != UNKNOWN
    else:
        coef, here = ridge.fit(shown[:, 1:])
        there, is_read = elsewhere(coef), np.ones(rows.shape[0], dtype=bool)
    if is_read.sum() < MIN_TARGET_ROWS:
        return np.nan, np.nan
    here = np.hstack([model.label_scores, here])[known]
    there = np.hstack([elsewhere(model.label_coef), there])[is_read]

    # Solve for each row's class and value, as indicators with noise.
    effects = fit_effects(here, model.classes[known], shown[known])
    inverse = np.linalg.pinv(
        np.vstack([effects.classes[1:] - effects.classes[0], effects.values[1:]])
    )
    n_labels = model.n_classes - 1
    here, there = ((scores - effects.classes[0]) @ inverse for scores in (here, there))
    noise = inverse.T @ effects.noise @ inverse
    agrees = cue.agrees.astype(float)
    contrast = agrees[1:, 1:] - agrees[1:, :1] - agrees[:1, 1:] + agrees[0, 0]

    means = there.mean(axis=0)
    prevalence, frequency = _as_shares(means[:n_labels]), _as_shares(means[n_labels:])
    joint = prevalence[:, None] * (cue.shares - prevalence @ cue.shares)
    expected = np.sum(joint * agrees)
    # Where all features are fainter, every covariance is smaller, and no tie has changed.
    gains = [
        np.sqrt(1 - shares @ shares - shares[0] * (1 - shares[0]) + np.trace(noise[part, part]))
        / max(np.sqrt(there[:, part].var(axis=0).sum()), 1e-9)
        for shares, part in ((prevalence, slice(n_labels)), (frequency, slice(n_labels, None)))
    ]
    centred = (there - means) * np.repeat(np.maximum(gains, 1), [n_labels, len(means) - n_labels])
    products = np.sum((centred[:, :n_labels] @ contrast) * centred[:, n_labels:], axis=1)
    tie = paired_gain(products, target.units[is_read])
    if expected < 1e-3:
        return np.nan, np.nan
    left = (tie.mean - np.sum(noise[:n_labels, n_labels:] * contrast)) / expected
    # The read-outs are told apart by the rows in which the cue fails, and those may be few.
    n_failing = cue.n_failing
    blindness = np.sqrt(np.trace(noise) / n_labels / n_failing) * 0.5 / expected
    return float(left), float(np.hypot(tie.error / expected, blindness))


def _as_shares(indicators: np.ndarray) -> np.ndarray:
    """Shares of all categories, from noisy means of the indicators of all but the first."""
    shares = np.maximum(np.append(1 - indicators.sum(), indicators), 0.01)
    return shares / shares.sum()
