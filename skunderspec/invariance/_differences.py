"""Whether a model's outputs mean different things in different environments.

Each environment gets its own intercept, so that prevalence does not count, and all share one
calibration curve. A score test then asks whether a curve for each would fit better. Its statistic
is Cochran's Q for the curves' coefficients, and needs no fit to a single environment, which fails
where one is small or separable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import entr, log_softmax
from scipy.stats import chi2

# A ridge on the curve's slope, bump and wave. Without it, the last two would read a discrete
# feature from the slightest trace of weight on it.
_DAMPING = np.diag([1e-4, 0.3, 0.3])
_MAX_LOGIT = 15.0
_NEWTON_STEPS = 25
_TINY = 1e-12


class Outcomes(NamedTuple):
    """A model's outputs and the truth, in one environment."""

    outputs: np.ndarray  # (n_rows, n_outputs)
    y: np.ndarray
    weights: np.ndarray
    squared_weights: np.ndarray  # summed over the draws that a row stands for


@dataclass(frozen=True)
class Differences:
    statistic: float = 0.0
    # The statistic's mean and variance if the environments share a curve.
    expected: float = 0.0
    variance: float = 0.0
    skill: float = 0.0  # on the same scale: what the shared curve gains on the intercepts alone

    @property
    def p_value(self) -> float:
        """By Satterthwaite's approximation."""
        if min(self.expected, self.variance) < _TINY:
            return 1.0
        scale = self.variance / (2 * self.expected)
        return float(chi2.sf(self.statistic / scale, self.expected / scale))

    def size(self, standard_errors: float = 0.0) -> float:
        """The excess over chance, relative to the skill: a weak model hides its differences."""
        excess = max(self.statistic - self.expected, 0.0)
        error = np.sqrt(max(self.variance, 0.0) + 4 * excess)
        return float((excess + standard_errors * error) / max(self.skill, _TINY))


class _Score(NamedTuple):
    """For the curve's coefficients in one environment, with its intercepts profiled out."""

    gradient: np.ndarray
    information: np.ndarray
    variance: np.ndarray  # of the gradient
    unit: float  # that variance for a feature of variance 1


def class_differences(environments: Sequence[Outcomes]) -> Differences:
    """For logits: one column for two classes, or one for each class."""
    pooled, ends = _pool(environments)
    features = np.split(_class_features(pooled.outputs, pooled.weights), ends)
    counts = np.array([np.bincount(e.y, e.weights, features[0].shape[1]) for e in environments])
    shares = counts / counts.sum(axis=1, keepdims=True)
    ridge = _DAMPING * ((counts * (1 - shares)).sum() / 2 + _TINY)
    row_weight = pooled.squared_weights.sum() / pooled.weights.sum()

    def evaluate(intercepts: np.ndarray, curve: np.ndarray) -> tuple[list[np.ndarray], float]:
        logs = [
            log_softmax(f @ curve + a, axis=1) for f, a in zip(features, intercepts, strict=True)
        ]
        observed = np.concatenate(logs)[np.arange(len(pooled.y)), pooled.y]
        return logs, curve @ ridge @ curve / 2 - pooled.weights @ observed

    intercepts, curve = np.log(shares + _TINY), np.zeros(len(ridge))
    logs, loss = evaluate(intercepts, curve)
    for _ in range(_NEWTON_STEPS):
        scores, moves, links = zip(*map(_class_score, features, logs, environments), strict=True)
        information = sum(score.information for score in scores) + ridge
        step = np.linalg.solve(information, sum(s.gradient for s in scores) - ridge @ curve)
        move = np.array(moves) - np.array(links) @ step
        for rate in 0.5 ** np.arange(12):
            logs, lower = evaluate(intercepts + rate * move, curve + rate * step)
            if lower <= loss:
                break
        if loss - lower < 0.01 * row_weight:
            break
        intercepts, curve, loss = intercepts + rate * move, curve + rate * step, lower
    loss_of_intercepts = counts.sum(axis=1) @ entr(shares).sum(axis=1)
    return _compare(scores, 2 * (loss_of_intercepts - loss) / row_weight)


def value_differences(environments: Sequence[Outcomes]) -> Differences:
    """For predictions of a number. The noise may differ between environments."""
    pooled, ends = _pool(environments)
    table = np.column_stack([_curves(pooled.outputs[:, 0], pooled.weights)[0], pooled.y])
    for part, rows in zip(np.split(table, ends), environments, strict=True):
        part -= np.average(part, axis=0, weights=rows.weights)
    features, y, total = table[:, :-1], table[:, -1], pooled.weights.sum()
    weighted = features.T * pooled.weights
    curve = np.linalg.solve(weighted @ features + _DAMPING * total, weighted @ y)
    errors = y - features @ curve
    before, after = (pooled.weights @ values**2 / total + _TINY for values in (y, errors))

    def score(features: np.ndarray, errors: np.ndarray, rows: Outcomes) -> _Score:
        # Halfway to the pooled noise, since a few rows can underestimate their own.
        noise = rows.squared_weights * (errors**2 + after) / 2
        weighted = features.T * rows.weights
        variance = (features.T * noise) @ features
        return _Score(weighted @ errors, weighted @ features, variance, noise.sum())

    scores = list(map(score, np.split(features, ends), np.split(errors, ends), environments))
    return _compare(scores, total**2 / pooled.squared_weights.sum() * np.log(before / after))


def _pool(environments: Sequence[Outcomes]) -> tuple[Outcomes, np.ndarray]:
    """All the rows, and where to split them again."""
    pooled = Outcomes(*map(np.concatenate, zip(*environments, strict=True)))
    return pooled, np.cumsum([len(rows.y) for rows in environments])[:-1]


def _curves(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """A slope, a bump and a wave in the standardised values, along a new axis; and their scale."""
    centred = values - np.average(values, weights=weights)
    scale = np.sqrt(np.average(centred**2, weights=weights)) + _TINY
    slope = centred / scale
    bump = 2 * np.exp(-(slope**2) / 2)
    return np.stack([slope, bump, slope * bump], axis=-1), scale


def _class_features(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(n_rows, n_classes, 3). The curves bend where the model is in doubt."""
    if logits.shape[1] == 1:
        log_odds = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
        features = _curves(log_odds, weights[:, None] / np.cosh(log_odds / 2) ** 2)[0]
        return np.concatenate([np.zeros_like(features), features], axis=1)
    logs = log_softmax(logits, axis=1).clip(-_MAX_LOGIT, -np.exp(-_MAX_LOGIT))
    log_odds = logs - np.log(-np.expm1(logs))
    features, scale = _curves(log_odds, weights[:, None] / np.cosh(log_odds / 2) ** 2)
    features[..., 0] = logs / scale  # so that the slope alone is a temperature
    return features


def _class_score(
    features: np.ndarray, logs: np.ndarray, rows: Outcomes
) -> tuple[_Score, np.ndarray, np.ndarray]:
    """Also the intercepts' Newton step, and how a step of the curve changes that."""
    proba, (n_rows, n_classes, n_terms) = np.exp(logs), features.shape
    weighted = rows.weights[:, None] * proba
    totals = weighted.sum(axis=0)
    inverse = np.linalg.inv(np.diag(totals + 1e-9 * totals.sum()) - weighted.T @ proba)

    def centre(values: np.ndarray) -> np.ndarray:
        return values - proba[:, None] @ values

    link = inverse @ np.einsum("ik,ikj->kj", weighted, centre(features))
    own = centre(features - link)
    flat, observed = own.reshape(-1, n_terms), own[np.arange(n_rows), rows.y]
    spread = rows.squared_weights[:, None] * proba
    # The mean of what the curve expects and what was seen: either alone can be far too small.
    variance = (flat.T * spread.ravel()) @ flat + (observed.T * rows.squared_weights) @ observed
    score = _Score(
        rows.weights @ observed,
        (flat.T * weighted.ravel()) @ flat,
        variance / 2,
        float((spread * (1 - proba)).sum() / 2),
    )
    return score, inverse @ (np.bincount(rows.y, rows.weights, n_classes) - totals), link


def _compare(scores: Sequence[_Score], skill: float) -> Differences:
    """What remains of the whitened gradients after the best shared step, and its moments."""
    gradient, information, variance, unit = map(np.array, zip(*scores, strict=True))
    damping = (unit + 1e-6 * unit.sum() + _TINY)[:, None, None] * _DAMPING
    whiten = np.linalg.inv(np.linalg.cholesky(variance + damping))
    gradient, noise = whiten @ gradient[..., None], whiten @ variance @ whiten.transpose(0, 2, 1)
    # Outputs with few distinct values span fewer curves.
    shared = orth(np.concatenate(whiten @ information), rcond=1e-6)
    shared = shared.reshape(*information.shape[:2], shared.shape[1])
    statistic = np.square(gradient).sum() - np.square((shared * gradient).sum(axis=(0, 1))).sum()
    shared_noise = np.einsum("eji,ejk->ik", shared, noise @ shared)
    expected = np.einsum("ejj->", noise) - np.trace(shared_noise)
    squares = [np.square(matrix).sum() for matrix in (noise, noise @ shared, shared_noise)]
    variance = 2 * (squares[0] - 2 * squares[1] + squares[2])
    return Differences(max(float(statistic), 0.0), float(expected), float(variance), float(skill))
