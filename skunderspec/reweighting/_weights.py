"""Row weights, as pure functions of labels, environments and marks."""

import numpy as np

# However few of a class's rows are marked, one of them counts for at most this many others.
MAX_RATIO = 100
# An environment's class shares are estimated as if it had this many more rows, of all environments.
_PRIOR_ROWS = 10


def balance_classes(y: np.ndarray, environments: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights under which all classes are equally common in every environment, with the same sum.

    A model that is trained on them gains nothing from recognising an environment's prevalence.
    """
    totals = np.zeros((environments.max() + 1, y.max() + 1))
    np.add.at(totals, (environments, y), weights)
    totals += _PRIOR_ROWS * totals.sum(axis=0) / len(y)
    balanced = weights * (totals.sum(axis=1, keepdims=True) / totals)[environments, y]
    balanced /= np.bincount(y, balanced)[y]
    return balanced * weights.sum() / balanced.sum()


def upweight(y: np.ndarray, marked: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give the marked rows half of each class's weight, and keep the classes' shares.

    Unequal weights carry less information, so their sum falls with the effective number of rows.
    A regularised model then shrinks as it would on that many rows.
    """
    raised = weights * _factors(y, marked, weights)
    return raised * effective_size(raised) / effective_size(weights)


def subsample(
    y: np.ndarray, marked: np.ndarray, weights: np.ndarray, lots: np.ndarray
) -> np.ndarray:
    """The same balance, by leaving out unmarked rows: which ones, the ``lots`` decide.

    This works for a model that fits every row that it is given, whatever the row's weight.
    """
    factors = _factors(y, marked, weights)
    keep = np.zeros(len(y), dtype=bool)
    for label in np.unique(y):
        rows = np.flatnonzero(y == label)
        rows = rows[np.argsort(lots[rows])]
        chances = factors[rows] / factors[rows].max()
        # A row is kept each time that the running total of chances passes a whole number.
        keep[rows] = np.diff(np.ceil(np.cumsum(chances) - 1e-9), prepend=0) > 0
    shares = np.bincount(y, weights) / weights.sum()
    kept = np.bincount(y, weights * keep)
    return weights * keep * shares[y] * kept.sum() / kept[y]


def effective_size(weights: np.ndarray) -> float:
    """Kish's number of equally weighted rows that would give as exact a mean."""
    relative = weights / weights.max()
    return relative.sum() ** 2 / (relative @ relative)


def _factors(y: np.ndarray, marked: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What to multiply each weight by. A class that is mostly marked already is left as it is."""
    few, many = (np.bincount(y, weights * side)[y] for side in (marked, ~marked))
    factors = np.ones(len(y))
    factors[marked] = np.clip(many[marked] / few[marked], 1, MAX_RATIO)
    return factors * (few + many) / np.bincount(y, weights * factors)[y]
