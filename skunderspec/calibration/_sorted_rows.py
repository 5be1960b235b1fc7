"""Rows in order of score, with the sums over runs of them that an isotonic fit needs."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.sparse import csr_array


class Steps(NamedTuple):
    """A step function on sorted rows."""

    edges: np.ndarray  # (n_steps + 1,): step i covers the rows edges[i]:edges[i + 1]
    values: np.ndarray  # (n_steps,)


class SortedRows:
    """One column of scores and its events. Each environment's ``shares`` add up to 1."""

    def __init__(
        self,
        order: np.ndarray,
        scores: np.ndarray,
        events: np.ndarray,
        codes: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        self.order, self.scores, self.events = order, scores, events
        self.codes, self.shares, self.event_shares = codes, shares, shares * events
        self.n_environments = int(codes.max()) + 1
        self.possible_edges = _possible_edges(scores, events)

    @classmethod
    def sort(
        cls, scores: np.ndarray, events: np.ndarray, codes: np.ndarray, shares: np.ndarray
    ) -> SortedRows:
        order, scores = _sort(scores)
        columns = events, codes.astype(np.int32), shares
        return cls(order, scores, *(column.take(order) for column in columns))

    def keep(self, environments: np.ndarray) -> SortedRows:
        """The rows of the environments in a boolean mask, which need no new sort."""
        at = np.flatnonzero(environments.take(self.codes))
        codes = (np.cumsum(environments, dtype=np.int32) - 1).take(self.codes.take(at))
        order, scores, events = (part.take(at) for part in (self.order, self.scores, self.events))
        return SortedRows(order, scores, events, codes, self.shares.take(at))

    def sums(self, edges: np.ndarray) -> tuple[csr_array, csr_array]:
        """Each environment's share of rows and of events in each run, (n_runs, n_environments).

        The rows themselves serve as the matrices' entries, which add up where they repeat.
        """
        shape, edges = (len(edges) - 1, self.n_environments), edges.astype(self.codes.dtype)
        return (
            csr_array((self.shares, self.codes, edges), shape=shape),
            csr_array((self.event_shares, self.codes, edges), shape=shape),
        )

    @cached_property
    def _finest_sums(self) -> tuple[csr_array, csr_array]:
        return self.sums(self.possible_edges)

    def fit(self, weights: np.ndarray) -> Steps:
        """The monotone fit that minimises the sum of the risks with these positive weights."""
        rows, events = (matrix @ weights for matrix in self._finest_sums)
        fit = isotonic_regression(events / rows, weights=rows)
        return Steps(self.possible_edges[fit.blocks], fit.x[fit.blocks[:-1]].clip(0, 1))

    def risks(self, steps: Steps) -> np.ndarray:
        """Each environment's Brier score."""
        rows, events = self.sums(steps.edges)
        return steps.values**2 @ rows + (1 - 2 * steps.values) @ events

    def lowest_risks(self) -> np.ndarray:
        """Each environment's Brier score under the isotonic fit to its rows alone."""
        by_environment = np.argsort(self.codes, kind="stable")
        ends = np.cumsum(np.bincount(self.codes))
        risks = []
        for rows in np.split(by_environment, ends[:-1]):
            starts = _possible_edges(self.scores[rows], self.events[rows])[:-1]
            shares = np.add.reduceat(self.shares[rows], starts)
            rates = np.add.reduceat(self.event_shares[rows], starts) / shares
            fitted = isotonic_regression(rates, weights=shares).x
            risks.append(shares @ (fitted * (1 - fitted)))
        return np.array(risks)

    def knots(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """The scores at which each step starts and ends, and the values there."""
        ends = np.column_stack([steps.edges[:-1], steps.edges[1:] - 1]).ravel()
        knots, first = np.unique(self.scores[ends], return_index=True)
        return knots, steps.values[first // 2]


def _sort(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of float64 scores, and the sorted scores, in two thirds of the time of argsort.

    A plain sort carries each row's number along in the last bits of its score. That leaves only
    nearly equal scores out of order, which a stable sort mends in linear time.
    """
    row_bits = (1 << len(scores).bit_length()) - 1
    tagged = scores.view(np.int64) & ~row_bits | np.arange(len(scores))
    tagged.view(np.float64).sort()
    order = tagged & row_bits
    nearly_sorted = scores.take(order)
    mended = np.argsort(nearly_sorted, kind="stable")
    return order.take(mended), nearly_sorted.take(mended)


def _possible_edges(scores: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Whatever the weights, a fit rises only from ties with a non-event to ties with an event."""
    starts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1]])
    only_events = some_event = events
    if len(starts) < len(scores):
        only_events = np.logical_and.reduceat(events, starts)
        some_event = np.logical_or.reduceat(events, starts)
    return np.r_[0, starts[1:][~only_events[:-1] & some_event[1:]], len(scores)]
