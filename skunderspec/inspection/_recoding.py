"""Codes that are swapped at one site, as shown by its labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import factorial
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from skunderspec._evidence import paired_gain
from skunderspec._rows import take_rows
from skunderspec.inspection._cells import MISSING, Column, with_cells
from skunderspec.inspection._study import Study, distances, draw
from skunderspec.inspection._wording import column_title

_PREDICTIONS, _FEWEST_ROWS, _MOST_ROWS = 100_000, 100, 2000
_MOST_CODES = 6


class Recoding(NamedTuple):
    site: int
    words: str
    move: float


class Suspects:
    """The sites to search, with the rows drawn from each."""

    def __init__(
        self,
        study: Study,
        sites: Iterable[int],
        n_columns: int,
        level: float,
        rng: np.random.Generator,
    ) -> None:
        self.study, self.rng, sites = study, rng, list(sites)
        size = np.clip(_PREDICTIONS // max(len(sites) * n_columns, 1), _FEWEST_ROWS, _MOST_ROWS)
        self.rows = {site: draw(study.rows_by_site[site], size, rng) for site in sites}
        self.level = level / (len(study.names) * n_columns)

    def recodings(self, column: Column, position: int) -> Iterator[Recoding]:
        """The sites where the predictions follow the labels better once the codes are swapped."""
        study = self.study
        trials = {site: _donors(column, rows) for site, rows in self.rows.items()}
        trials = {site: donors for site, donors in trials.items() if len(donors)}
        if not trials:
            return
        tried = np.concatenate(
            [np.tile(self.rows[site], len(each)) for site, each in trials.items()]
        )
        donors = np.concatenate([each.ravel() for each in trials.values()])
        changed = with_cells(take_rows(study.X, tried), position, study.X, donors)
        ends = np.cumsum([each.size for each in trials.values()])[:-1]
        for site, found in zip(trials, np.split(study.model.predict(changed), ends), strict=True):
            rows, n_codes = self.rows[site], len(trials[site])
            before, weights = study.predictions[rows], study.weights[rows]
            after = found if n_codes == 1 else self._best_swap(column.codes[rows], rows, found)
            gains = self._unexplained(rows, before) - self._unexplained(rows, after)
            gain = paired_gain(gains, study.units[rows], weights)
            if gain.mean > 0 and gain.p_value < self.level / factorial(n_codes):
                how = "its scale were reversed" if n_codes == 1 else "its codes were swapped"
                words = f"{column_title(column.name)} relates to the outcome as if {how}"
                yield Recoding(site, words, np.average(distances(before, after), weights=weights))

    def _best_swap(self, codes: np.ndarray, rows: np.ndarray, found: np.ndarray) -> np.ndarray:
        """From the predictions under each code, those under the swap that fits best."""
        under_each = found.reshape(-1, len(rows), found.shape[1])
        errors = ((under_each - self.study.targets[rows]) ** 2).sum(axis=2)
        values = np.unique(codes[codes != MISSING])
        costs = (codes == values[:, None]) * self.study.weights[rows] @ errors.T
        _, best = linear_sum_assignment(costs)
        chosen = best[np.searchsorted(values, codes)]
        return under_each[chosen, np.arange(len(rows))]

    def _unexplained(self, rows: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Squared errors after the best rescaling, so that flipped labels blame no column."""
        weights = self.study.weights[rows]
        targets, predictions = (
            each - np.average(each, axis=0, weights=weights)
            for each in (self.study.targets[rows], predictions)
        )
        spread = weights @ (predictions**2).sum(axis=1)
        slope = weights @ (targets * predictions).sum(axis=1) / spread if spread > 0 else 0
        return ((targets - slope * predictions) ** 2).sum(axis=1)


def _donors(column: Column, rows: np.ndarray) -> np.ndarray:
    """The rows to take the cells from: a set for each of a few codes, or one that reverses a scale.

    A gap stays a gap.
    """
    codes = column.codes[rows]
    present = np.flatnonzero(codes != MISSING)
    values, firsts = np.unique(codes[present], return_index=True)
    if column.kind != "text" and 2 <= len(values) <= _MOST_CODES:
        return np.where(codes == MISSING, rows, rows[present[firsts], None])
    if column.kind != "ordered" or len(values) < 2:
        return np.empty((0, len(rows)), dtype=int)
    order, donors = present[np.argsort(codes[present])], rows.copy()
    donors[order] = rows[order[::-1]]
    return donors[None]
