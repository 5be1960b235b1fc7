"""Warnings that a fit, or the rows of a diagnosis, fall short of what the search for cues saw."""

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skunderspec._warn import warn
from skunderspec.diversity._cues import Cues
from skunderspec.exceptions import CollapseWarning
from skunderspec.shortcuts._comparison import strengths

_MIN_EXPLAINED = 0.01


def warn_if_untrained(
    members: np.ndarray, baseline: np.ndarray, y: np.ndarray, weights: np.ndarray, cues: Cues | None
) -> None:
    """Judge the probabilities on training rows by the share of the labels' variance explained."""
    truth, shares = np.eye(baseline.shape[-1])[y], weights / weights.sum()
    errors = ((np.concatenate([members, baseline]) - truth) ** 2).sum(axis=2) @ shares
    variance = max(shares @ ((truth - shares @ truth) ** 2).sum(axis=1), 1e-12)
    *by_members, by_baseline = np.maximum(1 - errors / variance, 0)
    if cues is not None and _falls_short(by_baseline**0.5, cues.plain_strength, len(y)):
        warn(
            "Training stopped well short of convergence: the baseline fits its own rows worse "
            "than a linear model fits held-out ones. Raise max_iter or learning_rate_init, or "
            "lower alpha. With your own module, scale X too.",
            ConvergenceWarning,
        )
    elif max(by_members) < _MIN_EXPLAINED and by_baseline > 10 * _MIN_EXPLAINED:
        warn(
            "The members have collapsed: none fits the training rows much better than a constant "
            "does, though the baseline can. Lower independence_weight or manifold_weight.",
            CollapseWarning,
        )


def warn_if_out_of_domain(
    members: np.ndarray, baseline: np.ndarray, y: np.ndarray, cues: Cues | None
) -> None:
    """A cue that held on held-out training rows fails on rows of the target domain."""
    if cues is None:
        return
    found, expected = strengths(baseline, y), np.array([cues.plain_strength])
    if len(members) == cues.n_cues and cues.source != "reweighting":
        found = np.append(found, -np.sort(-strengths(members, y)))
        expected = np.append(expected, cues.strengths)
    if _falls_short(found, expected, len(y)):
        warn(
            "X_val does not look like the training domain: cues that predicted held-out training "
            "rows fail on it, so this report is misleading. diagnose needs held-out rows of the "
            "training domain as X_val. Rows of the target domain belong in X_unlabeled, or with "
            "their labels in select."
        )


def _falls_short(found: np.ndarray, expected: np.ndarray | float, n_rows: int) -> bool:
    """For correlations, whose standard error is at most 1 / sqrt(n_rows)."""
    return bool(np.any(expected - found > np.maximum(0.4 * expected, 3 / n_rows**0.5) + 0.02))
