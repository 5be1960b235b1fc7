"""Whether bare scores are probabilities or logits, and refusing those in other units."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from skunderspec._score_columns import are_probabilities
from skunderspec.calibration._scores import CalibrationRows

# How often a batch of logits may be mistaken for probabilities.
_FALSE_ALARM = 1e-6
_ROWS_TO_JUDGE, _FAR_IN_LOG_ODDS = 20, 20


def guess_score_type(scores: np.ndarray, counted: np.ndarray | slice) -> str:
    """The type of the ``counted`` rows."""
    if _look_like_probabilities(scores[counted].min(), scores[counted].max()):
        return "probability"
    values = np.full_like(scores, np.nan)
    values[counted] = scores[counted]
    _refuse_strays(values, min_fractions=5)
    _refuse_codes(values)
    return "logit"


def share_from_0_to_1(scores: np.ndarray) -> float:
    """How often a row of these scores could pass for probabilities. It is never quite 0 or 1."""
    return (np.count_nonzero(((scores >= 0) & (scores <= 1)).all(axis=1)) + 1) / (len(scores) + 2)


def check_units(
    scores: np.ndarray, score_type: str, fitted_share: float, fitted_range: Any = (np.nan, np.nan)
) -> None:
    """Refuse new scores that are clearly not in the units that were fitted.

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
        if _have_other_units(scores, *fitted_range):
            raise ValueError(
                f"The scores at fit ran from {fitted_range[0]:g} to {fitted_range[1]:g}, {found}. "
                "Pass scores in the units of fit, such as logits, percentages or points."
            )
        _refuse_codes(scores)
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


def _have_other_units(scores: np.ndarray, fitted_low: float, fitted_high: float) -> bool:
    """Whether most lie far from the fitted range, or the two ranges are of different kinds."""
    if scores.shape[1] > 1 or len(scores) < _ROWS_TO_JUDGE:
        return False
    middle, reach = np.median(scores), max((fitted_high - fitted_low) / 4, _FAR_IN_LOG_ODDS)
    kinds = {_name_units(fitted_low, fitted_high), _name_units(scores.min(), scores.max())}
    return middle < fitted_low - reach or middle > fitted_high + reach or len(kinds - {""}) > 1


def _name_units(low: float, high: float) -> str:
    """Empty unless the range is typical of one kind of score."""
    if low < -1 and high < 15:
        return "logits"
    return "percentages" if low >= 0 and 20 < high <= 100 else ""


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


def _refuse_codes(scores: np.ndarray) -> None:
    """Refuse a whole number far from fractional scores, such as 999 among logits or percentages.

    Among several columns it may be a mask that rules a class out.
    """
    if scores.shape[1] > 1:
        return
    ends = [end for end in (np.nanmin(scores), np.nanmax(scores)) if not end % 1]
    rest = scores[np.isfinite(scores) & ~np.isin(scores, ends)] if ends else np.empty(0)
    if np.count_nonzero(rest % 1) < _ROWS_TO_JUDGE:
        return
    for end in ends:
        if np.abs(rest - end).min() > 5 * np.ptp(rest) > 0:
            rows = np.flatnonzero(scores == end)
            raise ValueError(
                f"The scores run from {rest.min():g} to {rest.max():g}, but row {rows[0]} holds "
                f"{end:g}, as {len(rows):,} in all do. If that stands for a missing score, drop "
                "those rows. If it stands for certainty, clip it to the others' range."
            )


def are_log_odds(rows: CalibrationRows) -> bool:
    """False for unbounded scores that are absurd as logits, as percentages and points are.

    Read as logits, they round to certainty, or lose far more than the labels' frequencies alone.
    """
    if rows.score_type == "probability":
        return True
    logits = as_logits(rows.scores)
    loss, frequencies = _log_loss(logits, rows), rows.class_frequencies
    entropy = -frequencies @ np.log(frequencies)
    is_worse = loss > 3 * entropy and (loss - entropy) * rows.sizes.sum() > 10
    return not (is_worse or np.median(np.ptp(logits, axis=1)) > 30)


def line_to_log_odds(rows: CalibrationRows) -> dict[str, Any] | None:
    """The line that gives scores in other units the usual spread of logits. None for log odds."""
    if rows.score_type == "probability":
        return None
    logits = as_logits(rows.scores)
    means = np.average(logits, axis=0, weights=rows.weights)
    spread = np.sqrt(np.average((logits - means).var(axis=1), weights=rows.weights))
    slope = 0.75 / spread if spread > 1e-9 * np.abs(means).max() else 0.0
    intercepts = np.log(rows.class_frequencies) - slope * means
    # Scores that hardly vary may be a weak model's logits, so the labels must speak for the line.
    gain = _log_loss(logits, rows) - _log_loss(slope * logits + intercepts, rows)
    are_too_close = slope > 4 and gain * rows.sizes.sum() > 2
    if are_log_odds(rows) and not are_too_close:
        return None
    return {"slope": slope, "intercepts": intercepts}


def _log_loss(logits: np.ndarray, rows: CalibrationRows) -> float:
    losses = -log_softmax(logits, axis=1)[np.arange(len(logits)), rows.labels]
    return np.average(losses, weights=rows.weights)


def require_log_odds(rows: CalibrationRows) -> None:
    """For maps that take 0 to mean even odds. Scores of both signs may be merely overconfident."""
    is_one_sided = rows.scores.shape[1] == 1 and rows.scores.min() >= 0
    if is_one_sided and len(rows.scores) >= _ROWS_TO_JUDGE and not are_log_odds(rows):
        raise ValueError(
            f"The scores run from {rows.scores.min():g} to {rows.scores.max():g}, and are neither "
            "probabilities nor logits. Divide percentages by 100. For points, use a sigmoid or an "
            "isotonic map, which take any units."
        )


def as_logits(scores: np.ndarray) -> np.ndarray:
    """Reduced logits with a column for every class."""
    return np.hstack([-scores, scores]) / 2 if scores.shape[1] == 1 else scores
