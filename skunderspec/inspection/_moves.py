"""Which of the user's columns are shifted at each site, and how far that moves the predictions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skunderspec._rows import take_rows
from skunderspec.inspection._agreement import Swap, find_swaps
from skunderspec.inspection._alignment import align_categories, align_ordered
from skunderspec.inspection._cells import MISSING, Column, read_column, with_cells
from skunderspec.inspection._recoding import Recoding, Suspects
from skunderspec.inspection._shifts import Sample, Shift, describe_shift, describe_text
from skunderspec.inspection._site_columns import names_the_site
from skunderspec.inspection._study import Study, distances, draw
from skunderspec.inspection._wording import column_title

# How many rows the model is asked about, over all sites and columns, and the bounds for a site.
_PREDICTIONS, _FEWEST_ROWS, _MOST_ROWS = 150_000, 30, 500
_REFERENCE_ROWS, _COMPARED_ROWS = 20_000, 50_000
_NOTICEABLE = 0.02  # of the spread of the predictions
_FAR = 0.2  # between two sites' shares of rows below any value
_LEVEL = 0.01  # the chance of describing any shift where all sites are alike


class ColumnResult(NamedTuple):
    """One column. Both sequences run over the sites, and then the new site if there is one."""

    moves: np.ndarray
    shifts: list[Shift | None]  # only those that move the predictions
    names_the_site: bool  # and the model reads it


class ColumnSearch:
    """Draws the rows once, so that every column is judged on the same ones."""

    def __init__(
        self, study: Study, n_columns: int, suspects: Iterable[int], rng: np.random.Generator
    ) -> None:
        self.study, self.rng = study, rng
        self.n_sites, self.n_rows = len(study.names), len(study.sites)
        # Positions from n_rows on are rows of the new site, as in Column.codes.
        self.rows = list(study.rows_by_site)
        self.n_units = list(study.units_by_site)
        if study.X_new is not None:
            self.rows.append(self.n_rows + np.arange(len(study.new_predictions)))
            self.n_units.append(study.n_new_units)
        self.level = _LEVEL / (len(self.rows) * n_columns)
        # At the median site, since a fault can spread one site's predictions without limit.
        by_site = [study.predictions[rows] for rows in study.rows_by_site]
        centre = np.median([each.mean(axis=0) for each in by_site], axis=0)
        spreads = [distances(each, centre).mean() for each in by_site]
        self.least_move = _NOTICEABLE * np.quantile(spreads, 0.5, method="lower")

        size = np.clip(_PREDICTIONS // (len(self.rows) * n_columns), _FEWEST_ROWS, _MOST_ROWS)
        self.probes = [draw(rows, size, rng) for rows in self.rows]
        self.probed = np.concatenate(self.probes[: self.n_sites])
        self.X_probed = take_rows(study.X, self.probed)
        size = max(_REFERENCE_ROWS // self.n_sites, _FEWEST_ROWS)
        self.pools = [draw(rows, size, rng) for rows in study.rows_by_site]
        self.suspects = Suspects(study, suspects, n_columns, _LEVEL, rng)

    def run(self, names: list[Any], progress: Iterable[int]) -> list[ColumnResult]:
        """``progress`` runs over the columns' positions."""
        study, results = self.study, [self._examine(each, names[each]) for each in progress]

        def read(position: int) -> Column:
            return read_column(study.X, study.X_new, position, names[position])

        size = np.clip(_COMPARED_ROWS // len(self.rows), 100, 2000)
        rows = [draw(each, size, self.rng) for each in self.rows]
        units = study.units if study.X_new is None else np.r_[study.units, study.new_units]
        order = np.argsort([-result.moves.max() for result in results], kind="stable").tolist()
        columns = ((each, read(each)) for each in order if not results[each].names_the_site)
        for swap in find_swaps(
            columns, rows, [units[each] for each in rows], self.n_sites, self.level
        ):
            column, result = read(swap.position), results[swap.position]
            shift = result.shifts[swap.site]
            sign = f"{shift.words}," if shift else f"{column_title(column.name)} looks"
            words = f"{sign} as if its codes were swapped"
            move = self._move_of_swap(column, swap)
            if move > self.least_move:
                self._prefer(Recoding(swap.site, words, move), result.moves, result.shifts)
        return results

    def _move_of_swap(self, column: Column, swap: Swap) -> float:
        study, probes = self.study, self.probes[swap.site]
        probes = probes[column.codes[probes] != MISSING]
        donors = pd.Series(column.codes[: self.n_rows]).drop_duplicates()
        donors = pd.Series(donors.index, donors).reindex(swap.meant[column.codes[probes]])
        probes, donors = probes[donors.notna()], donors.dropna().to_numpy(int)
        if not len(probes):
            return 0
        X, before = study.X, study.predictions
        if swap.site == self.n_sites:
            X, before, probes = study.X_new, study.new_predictions, probes - self.n_rows
        after = study.model.predict(
            with_cells(take_rows(X, probes), swap.position, study.X, donors)
        )
        return distances(before[probes], after).sum() / len(self.probes[swap.site])

    def _examine(self, position: int, name: Any) -> ColumnResult:
        study = self.study
        column = read_column(study.X, study.X_new, position, name)
        is_site_column = names_the_site(column, study, np.concatenate(self.pools), self.rng)
        is_sound = np.ones(self.n_sites, bool) if is_site_column else self._sound_sites(column)
        others = [self._others(site, is_sound) for site in range(len(self.rows))]
        references = [np.concatenate([self.pools[other] for other in each]) for each in others]
        shifts: list[Shift | None] = [None] * len(self.rows)
        if column.kind == "text":
            moves = self._text_moves(column, position, references, shifts)
        else:
            moves = self._moves(column, position, references)
        for site in np.flatnonzero(moves > self.least_move).tolist():
            shift = describe_shift(column, *self._samples(column, site, others[site]), self.level)
            shifts[site] = shift or shifts[site]
        shifts[: self.n_sites] = _without_the_usual(shifts[: self.n_sites], is_site_column)
        if not is_site_column:
            for recoding in self.suspects.recodings(column, position):
                self._prefer(recoding, moves, shifts)
        shifts = [
            each if move > self.least_move else None
            for each, move in zip(shifts, moves, strict=True)
        ]
        return ColumnResult(moves, shifts, is_site_column and moves.max() > self.least_move)

    def _others(self, site: int, is_sound: np.ndarray) -> np.ndarray:
        others = np.flatnonzero(is_sound & (np.arange(self.n_sites) != site))
        return others if len(others) else np.array([site])  # the only site, beside a new one

    def _samples(self, column: Column, site: int, others: Iterable[int]) -> tuple[Sample, Sample]:
        rows = np.concatenate([self.pools[other] for other in others])
        n_units = sum(min(self.n_units[other], len(self.pools[other])) for other in others)
        codes = column.codes[self.rows[site]]

        def n_holding(code: int) -> float:
            if site == self.n_sites:  # whose clusters are not known
                return np.mean(codes == code) * self.n_units[site]
            return len(np.unique(self.study.units[self.rows[site]][codes == code]))

        here = Sample(np.sort(codes), self.n_units[site], n_holding)
        return here, Sample(np.sort(column.codes[rows]), n_units)

    def _sound_sites(self, column: Column) -> np.ndarray:
        """Those that record the column as most do. One in other units must not shift the rest."""
        bins = np.unique(np.quantile(column.codes[np.concatenate(self.pools)], np.arange(20) / 20))
        edges = np.unique(np.r_[bins, 0, len(column.levels)])
        below = np.array([np.mean(column.codes[pool, None] < edges, axis=0) for pool in self.pools])
        typical = np.abs(below - np.median(below, axis=0)).sum(axis=1).argmin()
        is_sound = np.ones(self.n_sites, bool)
        for site in np.flatnonzero(np.abs(below - below[typical]).max(axis=1) > _FAR).tolist():
            shift = describe_shift(column, *self._samples(column, site, [typical]), self.level)
            is_sound[site] = shift is None or shift.fault is None
        return is_sound if 3 * is_sound.sum() >= 2 * self.n_sites else np.ones(self.n_sites, bool)

    def _moves(self, column: Column, position: int, references: list[np.ndarray]) -> np.ndarray:
        align = align_ordered if column.kind == "ordered" else align_categories
        donors = []
        for rows, probes, reference in zip(self.rows, self.probes, references, strict=True):
            chosen = align(column.codes[rows], column.codes[reference], self.rng)
            donors.append(reference[chosen[np.searchsorted(rows, probes)]])
        study = self.study
        before = [study.predictions[probes] for probes in self.probes[: self.n_sites]]
        weights = [study.weights[probes] for probes in self.probes[: self.n_sites]]
        after = self._predict(column, position, donors)
        if study.X_new is not None:
            before.append(study.new_predictions[self.probes[-1] - self.n_rows])
            weights.append(np.ones(len(before[-1])))
        sites = zip(before, after, weights, strict=True)
        return np.array([np.average(distances(old, new), weights=each) for old, new, each in sites])

    def _text_moves(
        self,
        column: Column,
        position: int,
        references: list[np.ndarray],
        shifts: list[Shift | None],
    ) -> np.ndarray:
        """Texts have no quantiles, so compare the predictions under others' texts and under own."""

        def sorted_predictions(pools: list[np.ndarray]) -> list[np.ndarray]:
            pairs = zip(pools, self.probes, strict=True)
            donors = [self.rng.choice(pool, len(probes)) for pool, probes in pairs]
            return [np.sort(each, axis=0) for each in self._predict(column, position, donors)]

        sites = zip(*map(sorted_predictions, (self.rows, self.rows, references)), strict=True)
        moves = np.zeros(len(self.rows))
        for site, (own, again, other) in enumerate(sites):
            moves[site] = max(np.mean(distances(own, other) - distances(own, again)), 0)
            n_units = min(self.n_units[site], len(own)) / 2  # drawn with replacement
            here, there = (Sample(each[:, 0], n_units) for each in (own, other))
            shifts[site] = describe_text(column, here, there, self.level)
        return moves

    def _predict(self, column: Column, position: int, donors: list[np.ndarray]) -> list[np.ndarray]:
        """Each site's predictions when its probed rows take the column from these rows."""
        study, known = self.study, np.concatenate(donors[: self.n_sites])
        changed = with_cells(self.X_probed, position, study.X, known)
        ends = np.cumsum([len(each) for each in donors[: self.n_sites]])
        predictions = np.split(study.model.predict(changed), ends[:-1])
        if study.X_new is not None:
            rows = take_rows(study.X_new, self.probes[-1] - self.n_rows)
            if donors[-1][0] < self.n_rows:
                changed = with_cells(rows, position, study.X, donors[-1])
            else:
                changed = with_cells(rows, position, study.X_new, donors[-1] - self.n_rows)
            predictions.append(study.model.predict(changed))
        return predictions

    @staticmethod
    def _prefer(recoding: Recoding, moves: np.ndarray, shifts: list[Shift | None]) -> None:
        """A fault that the values show by themselves keeps its own words."""
        shift = shifts[recoding.site]
        if shift is None or shift.fault in (None, "values"):
            shifts[recoding.site] = Shift(recoding.words, "codes")
            moves[recoding.site] = max(moves[recoding.site], recoding.move)


def _without_the_usual(shifts: list[Shift | None], is_site_column: bool) -> list[Shift | None]:
    """Where many sites have values of their own, such as a month or a price, that is no fault."""
    faults = [shift and shift.fault for shift in shifts]
    if is_site_column:
        return [
            each if fault in ("gaps", "units", "range", "impossible") else None
            for each, fault in zip(shifts, faults, strict=True)
        ]
    if faults.count("values") <= max(len(shifts) / 4, 2):
        return shifts
    return [Shift(each.words) if each and each.fault == "values" else each for each in shifts]
