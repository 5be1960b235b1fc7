"""Whether bare scores are probabilities or logits, and refusing those in other units."""

import numpy as np
from scipy.special import log_softmax

from skunderspec._score_columns import are_probabilities
from skunderspec.calibration._scores import CalibrationRows

# How often a batch of logits may be mistaken for probabilities.
_FALSE_ALARM = 1e-6


def guess_score_type(scores: np.ndarray, counted: np.ndarray | slice) -> str:
    """The type of the ``counted`` rows."""
    if _look_like_probabilities(scores[counted].min(), scores[counted].max()):
        return "probability"
    values = np.full_like(scores, np.nan)
    values[counted] = scores[counted]
    _refuse_strays(values, min_fractions=5)
    return "logit"


def share_from_0_to_1(scores: np.ndarray) -> float:
    """How often a row of these scores could pass for probabilities. It is never quite 0 or 1."""
    return (np.count_nonzero(((scores >= 0) & (scores <= 1)).all(axis=1)) + 1) / (len(scores) + 2)


def check_units(scores: np.ndarray, score_type: str, fitted_share: float) -> None:
    """Refuse new scores that are clearly not of the type that was fitted.

    ``fitted_share`` is `share_from_0_to_1` of the fitted scores.
    """
    low, high = scores.min(), scores.max()
    found = f"but these run from {low:g} to {high:g}"
    if score_type == "logit":
        if _look_like_probabilities(low, high) and _too_many_probabilities(scores, fitted_share):
            raise ValueError(
                f"The scores at fit were not probabilities, {found}, as probabilities do. Pass "
                "scores in the units of fit, such as logits or percentages."
            )
        return
    # A little way past the ends, the map has its end values.
    if (low < -1 or high > 2) and np.mean((scores < 0) | (scores > 1)) > 0.5:
        raise ValueError(
            f"The scores at fit were probabilities, {found}. Pass probabilities, not logits or "
            "percentages."
        )
    if (low <= -1) != (high >= 2):
        _refuse_strays(scores, min_fractions=1)


def _look_like_probabilities(low: float, high: float) -> bool:
    # Scores that lie mostly below 0 are no probabilities, however small they are.
    return are_probabilities(np.array([low, high])) and (low >= 0 or -low < high / 2)


def _too_many_probabilities(scores: np.ndarray, fitted_share: float) -> bool:
    if scores.shape[1] > 1 and scores.max() < 1 and np.allclose(scores.sum(axis=1), 1):
        return True
    return fitted_share ** len(np.unique(scores[:, -1])) < _FALSE_ALARM


def _refuse_strays(scores: np.ndarray, min_fractions: int) -> None:
    """Refuse probabilities with a few values far from them all, such as 999 for "unknown"."""
    distances = np.maximum(-scores, scores - 1)
    is_stray, inside = distances > 1e-3, scores[distances <= 1e-3]
    if not is_stray.any() or len(inside) <= np.count_nonzero(is_stray):
        return
    # Logits and points run on past 1 with no gap, and whole points have no fractions below it.
    nearest, n_fractions = distances[is_stray].min(), np.count_nonzero(np.unique(inside) % 1)
    if nearest >= 1 and n_fractions >= max(min_fractions, 30 / nearest):
        row, column = np.argwhere(is_stray)[0]
        raise ValueError(
            f"The scores look like probabilities, but row {row} holds {scores[row, column]:g}, and "
            f"{np.count_nonzero(is_stray.any(axis=1)):,} in all lie far outside [0, 1]. If that "
            "stands for a missing score, drop those rows."
        )


def are_log_odds(rows: CalibrationRows) -> bool:
    """False for unbounded scores that are absurd as logits, as percentages and points are.

    Read as logits, they round to certainty, or lose far more than the labels' frequencies alone.
    """
    if rows.score_type == "probability":
        return True
    logits = as_logits(rows.scores)
    losses = -log_softmax(logits, axis=1)[np.arange(len(logits)), rows.labels]
    loss = np.average(losses, weights=rows.weights)
    frequencies = rows.class_frequencies
    entropy = -frequencies @ np.log(frequencies)
    is_worse = loss > 3 * entropy and (loss - entropy) * rows.sizes.sum() > 10
    return not (is_worse or np.median(np.ptp(logits, axis=1)) > 30)


def require_log_odds(rows: CalibrationRows) -> None:
    """For maps that take 0 to mean even odds. Scores of both signs may be merely overconfident."""
    is_one_sided = rows.scores.shape[1] == 1 and len(rows.scores) >= 20 and rows.scores.min() >= 0
    if is_one_sided and not are_log_odds(rows):
        raise ValueError(
            f"The scores run from {rows.scores.min():g} to {rows.scores.max():g}, and are neither "
            "probabilities nor logits. Divide percentages by 100. For points, use a sigmoid or an "
            "isotonic map, which take any units."
        )


def as_logits(scores: np.ndarray) -> np.ndarray:
    """Reduced logits with a column for every class."""
    return np.hstack([-scores, scores]) / 2 if scores.shape[1] == 1 else scores
