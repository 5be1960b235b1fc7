"""The last step of minibatch training where a class is rare: making its mean probability right.

A few events in each batch move the intercept too erratically for that, and weight decay stops it
short.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from skunderspec._nn.batching import Rows

# Of two classes, one is rare below this share of the weight.
_RARE = 0.05
# A class that is off by less is left alone: the rows that were read may be to blame.
_STANDARD_ERRORS = 3


def rare_class_shifts(
    logits_at: Callable[[np.ndarray], np.ndarray],
    rows: Rows,
    n_classes: int,
    max_rows: int = 100_000,
) -> np.ndarray | None:
    """What to add to the logits, (..., n_outputs), or None if no class is rare.

    ``logits_at`` takes positions in X and gives (..., n_rows, n_outputs), where one output stands
    for two classes. The rows have the columns "y" and "weight". About ``max_rows`` are read.
    """
    y, weights = (rows.columns[name][rows.index] for name in ("y", "weight"))
    rates = np.bincount(y, weights, n_classes) / weights.sum()
    if not 0 < rates.min() < _RARE * 2 / n_classes:
        return None
    # Rare classes are read whole, as far as the budget goes.
    chances = (max_rows / n_classes / np.bincount(y)).clip(max_rows / len(y)).clip(max=1)[y]
    is_read = np.random.default_rng(0).random(len(y)) < chances
    y, chances, shares = y[is_read], chances[is_read], (weights / chances)[is_read]
    shares = shares * rates[y] / np.bincount(y, shares)[y]

    outputs = logits_at(rows.index[is_read])
    n_outputs = outputs.shape[-1]
    logits = np.concatenate([0 * outputs, outputs], axis=-1) if n_outputs == 1 else outputs
    proba = softmax(logits, axis=-1)
    means = shares @ proba
    errors = np.sqrt((shares**2 * (1 - chances)) @ proba**2)
    wanted = np.where(np.abs(means - rates) > _STANDARD_ERRORS * errors, rates, means)

    shifts = np.zeros_like(means)
    for _ in range(30):  # iterative proportional fitting
        step = np.log(wanted / wanted.sum(axis=-1, keepdims=True) / means.clip(1e-300))
        shifts += step
        if np.abs(step).max() < 1e-3:
            break
        means = shares @ softmax(logits + shifts[..., None, :], axis=-1)
    return np.diff(shifts) if n_outputs == 1 else shifts
