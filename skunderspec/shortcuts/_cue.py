"""A candidate cue, and the rows on which it is judged."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.stats import chi2

from skunderspec._evidence import evidence_weights
from skunderspec.shortcuts._weights import (
    UNKNOWN,
    balance_classes,
    count_cells,
    removal_weights,
    shrink,
    value_shares,
    within_sites,
)


@dataclass(frozen=True)
class Sample:
    """The labelled rows that the search sees. Their weights are positive, and on the scale of 1."""

    y: np.ndarray  # codes, with every class present
    weights: np.ndarray
    units: np.ndarray
    sites: np.ndarray | None

    @property
    def n_classes(self) -> int:
        return int(self.y.max()) + 1

    @cached_property
    def balanced(self) -> np.ndarray:
        return balance_classes(self.y, self.weights)


@dataclass(eq=False)
class Cue:
    """Something that takes one of a few values in each row of the sample.

    It *holds* in a row whose value is more common in the row's class than in the classes on
    average, and *fails* in the other rows whose value is known.
    """

    sample: Sample
    kind: Literal["column", "hidden", "attribute"]
    name: str
    description: str
    levels: list[str]  # each value in words
    values: np.ndarray
    reader: Any  # gives the values of other rows
    is_cut: bool = False  # whether a threshold made the values from a number
    by_site: bool = False  # whether it is removed within each site, and not only overall

    @cached_property
    def shares(self) -> np.ndarray:
        """Of each value within each class, (n_classes, n_values)."""
        sample, shape = self.sample, (self.sample.n_classes, len(self.levels))
        return value_shares(count_cells(sample.y, self.values, sample.weights, shape))

    @cached_property
    def agrees(self) -> np.ndarray:
        """Whether the cue holds, for each class and value."""
        return self.shares > self.shares.mean(axis=0) + 1e-12

    @cached_property
    def is_known(self) -> np.ndarray:
        return self.values != UNKNOWN

    @cached_property
    def n_failing(self) -> int:
        """How many units have a row in which it fails."""
        return len(np.unique(self.sample.units[self.fails]))

    @cached_property
    def holds(self) -> np.ndarray:
        return self.agrees[self.sample.y, self.values] & self.is_known

    @cached_property
    def fails(self) -> np.ndarray:
        return ~self.holds & self.is_known

    @cached_property
    def strength(self) -> float:
        """How much more often it holds than if it were independent of the label."""
        excess = (self.shares - self.shares.mean(axis=0)) * self.agrees
        return float(excess.sum(axis=1).mean() * self.is_known.mean())

    @cached_property
    def independence(self) -> float:
        """Pearson's p-value for the hypothesis that it is independent of the label."""
        weights = evidence_weights(self.sample.weights, self.sample.units)
        counts = count_cells(self.sample.y, self.values, weights)
        counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
        if min(counts.shape) < 2:
            return 1.0
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        statistic = np.sum((counts - expected) ** 2 / expected)
        return float(chi2.sf(statistic, (counts.shape[0] - 1) * (counts.shape[1] - 1)))

    @cached_property
    def removed(self) -> np.ndarray:
        """Weights with balanced classes, under which the cue is independent of the label."""
        sample, start = self.sample, None
        if self.by_site and sample.sites is not None:
            start = within_sites(sample.y, self.values, sample.sites, sample.weights)
        removed = removal_weights(sample.y, [self.values], sample.balanced, start)
        return shrink(removed, sample.weights)

    def overlap(self, other: "Cue") -> float:
        """The correlation, within the classes, between the failures of two cues."""
        if not self.fails.any() and not other.fails.any():
            return 1.0
        first, second = self._surprises, other._surprises
        return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))

    @cached_property
    def _surprises(self) -> np.ndarray:
        y = self.sample.y
        rates = np.bincount(y, self.fails) / np.bincount(y)
        return (self.fails - rates[y]) * np.sqrt(self.sample.balanced)
