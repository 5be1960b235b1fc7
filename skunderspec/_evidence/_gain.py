"""How much evidence the rows hold, and a held-out gain with its standard error."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from skunderspec._saving import stored


@stored("gain")
@dataclass(frozen=True)
class Gain:
    """A mean over ``n_units`` effective units. With only one, its error is infinite."""

    mean: float
    error: float
    n_units: float

    def lower_bound(self, level: float = 0.95) -> float:
        """The gain is at least this, with one-sided confidence ``level``."""
        if math.isinf(self.error):
            return -math.inf
        return self.mean - float(stdtrit(self.n_units - 1, level)) * self.error

    @property
    def p_value(self) -> float:
        """Of the hypothesis that there is no gain, or a loss."""
        if math.isinf(self.error):
            return 1.0
        if self.error == 0:
            return float(self.mean <= 0)
        return float(stdtr(self.n_units - 1, -self.mean / self.error))


def count_evidence(units: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Kish's effective number of units: fewer if some weigh much more than others."""
    totals = np.bincount(units, weights)
    return float(1 / np.square(totals / totals.sum()).sum()) if totals.any() else 0.0


def evidence_weights(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The weights, scaled to sum to the evidence, as a prior or a penalty must see them."""
    return weights * (count_evidence(units, weights) / weights.sum())


def paired_gain(
    differences: np.ndarray, units: np.ndarray, weights: np.ndarray | None = None
) -> Gain:
    """The mean of each held-out row's gain, with a standard error that allows for the units."""
    shares = np.ones(len(units)) if weights is None else np.asarray(weights, dtype=float)
    n_units = count_evidence(units, shares)
    if not n_units:
        return Gain(0.0, math.inf, 0.0)
    shares = shares / shares.sum()
    differences = np.where(shares > 0, differences, 0.0)
    mean = float(shares @ differences)
    if math.isclose(n_units, 1):
        return Gain(mean, math.inf, n_units)
    residuals = np.bincount(units, shares * (differences - mean))
    return Gain(mean, math.sqrt(residuals @ residuals * n_units / (n_units - 1)), n_units)
