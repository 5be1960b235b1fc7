"""What the bootstrap and the Monte Carlo tests share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from skunderspec._parameters import RANDOM_STATE, check_parameter, integer
from skunderspec._validation import encode_groups
from skunderspec.metrics._numeric import NumericPredictions
from skunderspec.metrics._predictions import Forecasts, Predictions

_MAX_RESAMPLES, _MAX_RESAMPLES_TIMES_ENVIRONMENTS = 1_000_000, 20_000_000
_CELLS_PER_BATCH = 2**16  # small enough for the processor's cache
# A shift and a tilt of the reliability curve are the usual faults; two bends count for less.
_SHAPE_WEIGHTS = np.array([1, 1, 0.5, 0.25])
N_SHAPES = len(_SHAPE_WEIGHTS)

Rows = TypeVar("Rows", Predictions, NumericPredictions)


@dataclass(frozen=True)
class Sample(Generic[Rows]):
    """The rows of positive weight, by increasing score, and the units that are independent."""

    predictions: Rows
    clusters: np.ndarray | None  # (n_samples,), from 0 with no gaps

    def take(self, rows: np.ndarray) -> Sample[Rows]:
        if self.clusters is None:
            return Sample(self.predictions.take(rows), None)
        _, clusters = np.unique(self.clusters[rows], return_inverse=True)
        return Sample(self.predictions.take(rows), clusters)

    @property
    def n_units(self) -> int:
        return len(self.predictions.weights) if self.clusters is None else self.clusters.max() + 1

    def sum_units(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """From the values of these rows to each independent unit's sum."""
        return values if self.clusters is None else np.bincount(self.clusters[rows], values)

    def effective_size(self) -> float:
        """The number of units of equal weight that would tell as much."""
        weights = self.predictions.weights
        return 1 / np.sum(self.sum_units(weights / weights.sum()) ** 2)


def sort_sample(predictions: Rows, clusters: ArrayLike | None) -> tuple[Sample[Rows], np.ndarray]:
    """The sample, and where its rows came from. Sorting frees the results from the row order."""
    (outcomes, _, weights), p = predictions, predictions.scores()
    codes = None if clusters is None else encode_groups(clusters, len(p), "clusters").codes
    order = np.argsort(p)
    if (np.diff(p[order]) == 0).any():
        order = np.lexsort([key for key in (codes, weights, outcomes, p) if key is not None])
    order = order[weights[order] > 0]
    return Sample(predictions, codes).take(order), order


def check_n_resamples(n_resamples: int, n_environments: int = 1, least: int = 1) -> None:
    most = min(_MAX_RESAMPLES, _MAX_RESAMPLES_TIMES_ENVIRONMENTS // n_environments)
    check_parameter("n_resamples", n_resamples, integer(least, most))


def make_rng(random_state: int | np.random.RandomState | None) -> np.random.Generator:
    check_parameter("random_state", random_state, RANDOM_STATE)
    return np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))


def batch_sizes(n_resamples: int, n_samples: int) -> Iterator[int]:
    size = max(_CELLS_PER_BATCH // n_samples, 1)
    return (min(size, n_resamples - start) for start in range(0, n_resamples, size))


def draw_counts(sample: Sample, size: int, rng: np.random.Generator) -> np.ndarray:
    """How often each row appears in each of ``size`` bootstrap resamples."""
    n_units = sample.n_units
    draws = rng.integers(n_units, size=(size, n_units))
    draws += n_units * np.arange(size)[:, None]
    counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    return counts if sample.clusters is None else counts.take(sample.clusters, axis=1)


def draw_signs(clusters: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """A random sign for each cluster, given to each of its rows."""
    signs = 1 - 2 * rng.integers(2, size=(size, clusters.max() + 1), dtype=np.int8)
    return signs.take(clusters, axis=1)


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, values[1:] != values[:-1]])


def shapes(sorted_scores: np.ndarray) -> np.ndarray:
    """Polynomials of the scores' ranks, of shape (n_samples, N_SHAPES). Ties share a rank."""
    starts = run_starts(sorted_scores)
    sizes = np.diff(starts, append=len(sorted_scores))
    ranks = np.repeat((2 * starts + sizes) / len(sorted_scores) - 1, sizes)
    return legvander(ranks, N_SHAPES - 1)


def event_weight(forecasts: Forecasts) -> float:
    """How many times more an event weighs than another row of its score, if clearly not once.

    Class weights, and those that undo sampling by outcome, would be different had the outcome been.
    """
    outcomes, p, weights = forecasts
    if weights.min() == weights.max():
        return 1.0
    basis, columns = shapes(p), np.c_[outcomes, np.log(weights)]
    events, logs = (columns - basis @ np.linalg.lstsq(basis, columns)[0]).T
    if (spread := events @ events) < 1e-6:
        return 1.0
    effect = events @ logs / spread
    error = np.sqrt(np.sum((logs - effect * events) ** 2) / max(len(p) - N_SHAPES - 1, 1) / spread)
    return np.exp(effect) if abs(effect) > 4 * error + 1e-6 else 1.0


def smooth_statistics(sums: np.ndarray) -> np.ndarray:
    """From sums of residual times shape, (..., n_draws, N_SHAPES), to statistics (..., n_draws).

    The shapes are made orthonormal over all draws, the observed one included, so that under the
    null hypothesis the draws stay exchangeable.
    """
    moments = sums.mT @ sums / sums.shape[-2]
    size = np.trace(moments, axis1=-2, axis2=-1)[..., None, None]
    # The ridge silences the shapes that too few distinct scores cannot tell apart.
    factor = np.linalg.cholesky(moments + (1e-10 * size + 1e-20) * np.eye(N_SHAPES))
    return (sums @ np.linalg.inv(factor).mT) ** 2 @ _SHAPE_WEIGHTS


def monte_carlo_pvalue(statistics: np.ndarray) -> np.ndarray:
    """The rank of the first draw, the observed one, among all. Ties count half."""
    observed, null = statistics[..., :1], statistics[..., 1:]
    tied = np.isclose(null, observed, rtol=1e-7, atol=1e-9)
    exceeding = ((null > observed) & ~tied).sum(axis=-1) + tied.sum(axis=-1) / 2
    return np.where(tied.all(axis=-1), 1, (1 + exceeding) / statistics.shape[-1])
