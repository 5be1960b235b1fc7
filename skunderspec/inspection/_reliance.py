"""Whether the audited model leans on the cues of a search, which trains and judges copies."""

from __future__ import annotations

import numpy as np
import pandas as pd

from skunderspec._evidence import paired_gain
from skunderspec._rows import take_rows
from skunderspec._table import TableVectorizer
from skunderspec.calibration._sources import model_probabilities
from skunderspec.inspection._cells import with_cells
from skunderspec.inspection._study import Study, draw
from skunderspec.inspection._words import with_words
from skunderspec.shortcuts import ShortcutReport

_PROBED_ROWS, _FEWEST_DONORS = 4000, 5
_LEAST_RELIANCE = 0.1  # in accuracy
_SAME_CUE = 0.7  # a correlation within the classes


def own_reliance(report: ShortcutReport, study: Study, rng: np.random.Generator) -> pd.DataFrame:
    """The report's table, with the audited model's accuracies and the verdicts they bear out."""
    table = report.table.assign(reliance=np.nan)
    if table.empty:
        return table
    probe = _Probe(study, rng)
    for at, cue in enumerate(report.table.itertuples()):
        holds, fails = report.holds[:, at], report.fails[:, at]
        accuracies = probe.accuracy(holds), probe.accuracy(fails)
        table.loc[at, ["accuracy_holds", "accuracy_fails"]] = accuracies
        if cue.verdict == "harmless":
            continue
        columns = probe.columns_of(cue.name, fails) if cue.kind == "column" else {}
        reliance, error = probe.reliance(columns, holds, fails)
        table.loc[at, "reliance"] = reliance
        # A mended model may read the cue just enough to cancel it in another column.
        is_even = accuracies[0] - accuracies[1] < _LEAST_RELIANCE
        if is_even or not reliance >= max(_LEAST_RELIANCE, 2 * error):
            table.loc[at, "verdict"] = "harmless"
    order = table["verdict"].map({"shortcut": 0, "suspect": 1, "harmless": 2})
    return table.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)


def _all_probabilities(study: Study) -> np.ndarray:
    """The model is asked again only if the study kept one of three or more classes."""
    model, kept = study.model, study.predictions
    if model.positive is None:
        return kept
    if len(model.fitted.classes_) == 2:
        return np.where(np.arange(2) == model.positive, kept, 1 - kept)
    return model_probabilities(model.fitted, study.X)


class _Probe:
    """Asks the model about changed copies of some rows of each class."""

    def __init__(self, study: Study, rng: np.random.Generator) -> None:
        self.study, self.rng = study, rng
        self.classes = [study.labels == label for label in np.unique(study.labels)]
        size = _PROBED_ROWS // len(self.classes)
        self.probes = [draw(np.flatnonzero(each), size, rng) for each in self.classes]
        self.rows = np.concatenate(self.probes)
        self.X = take_rows(study.X, self.rows)
        probabilities = _all_probabilities(study)
        self.usual = np.average(probabilities, axis=0, weights=study.weights) + 1e-12
        self.is_right = self._is_right(probabilities, study.labels)

    def accuracy(self, among: np.ndarray) -> float:
        if not among.any():
            return np.nan
        return float(np.average(self.is_right[among], weights=self._balanced(among)))

    def columns_of(self, name: str, fails: np.ndarray) -> dict[int, list[str]]:
        """The cue's column, and any that repeats it: the search lists only one of those.

        Each maps to the words that carry the cue if it is free text, and else to none.
        """
        if len(getattr(self.X, "shape", ())) > 2:
            return {}
        vectorizer = TableVectorizer(self.X, self.study.units[self.rows])
        names = map(vectorizer.column_name, range(len(vectorizer.types)))
        columns = {at for at, each in enumerate(names) if f"{name}: ".startswith(f"{each}: ")}
        if not columns and len(vectorizer.types) != 1:  # a lone text's cue is named by its word
            return {}
        features, start = vectorizer.transform(self.X).astype(float), 0
        together, scatter = np.zeros((2, features.shape[1]))
        for probes in self.probes:
            block, start = features[start : start + len(probes)], start + len(probes)
            if fails[probes].std():
                surprises = (fails[probes] - fails[probes].mean()) / fails[probes].std()
                together += np.abs(block.T @ surprises)
                variances = (block * block).mean(axis=0) - block.mean(axis=0) ** 2
                scatter += len(probes) * np.sqrt(variances.clip(0))
        repeats = (together > _SAME_CUE * scatter) & (scatter > 0)
        found: dict[int, list[str]] = {}
        for column in sorted(columns.union(vectorizer.columns[repeats].tolist())):
            is_own = vectorizer.columns == column
            words = repeats & is_own & (vectorizer.kinds == "word")
            # A category with a word changed would be one that the model has never seen.
            n_categories = features[:, is_own & (vectorizer.kinds == "value")].sum()
            is_free = words.any() and n_categories < len(self.rows) / 2
            found[column] = vectorizer.select(words).tokens(self.X) if is_free else []
        return found

    def reliance(
        self, columns: dict[int, list[str]], holds: np.ndarray, fails: np.ndarray
    ) -> tuple[float, float]:
        """The accuracy lost when the cue is made to fail rather than hold, and its error.

        Nothing else changes, so a sound predictor that goes with the cue plays no part.
        """
        study, donors, are_right = self.study, [], []
        for among in holds, fails:
            donors.append(self._donors(among, holds))
            changed = self.X if columns else take_rows(study.X, donors[-1])
            for position, words in columns.items():
                cells = changed, position, study.X, donors[-1]
                changed = with_words(*cells, words) if words else with_cells(*cells)
            probabilities = model_probabilities(study.model.fitted, changed)
            are_right.append(self._is_right(probabilities, study.labels[self.rows]))
        lost, weights = are_right[0] - are_right[1], self._balanced(self.rows)
        # A few rows may have given their cells to many.
        gains = [paired_gain(lost, study.units[rows], weights) for rows in (self.rows, *donors)]
        return gains[0].mean, max(gain.error for gain in gains)

    def _donors(self, among: np.ndarray, holds: np.ndarray) -> np.ndarray:
        """Rows of each probe's class. Where hardly any fails, another class has the other value."""
        donors = []
        for is_own, probes in zip(self.classes, self.probes, strict=True):
            pool = among & is_own
            if np.count_nonzero(pool) < _FEWEST_DONORS:
                pool = is_own if among is holds else pool | (holds & ~is_own)
            rows = np.flatnonzero(pool if pool.any() else is_own)
            weights = self.study.weights[rows]
            donors.append(self.rng.choice(rows, len(probes), p=weights / weights.sum()))
        return np.concatenate(donors)

    def _is_right(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each probability is set against its mean, or a rare class would never be chosen."""
        return 1.0 * ((probabilities / self.usual).argmax(axis=1) == labels)

    def _balanced(self, rows: np.ndarray) -> np.ndarray:
        labels, weights = self.study.labels[rows], self.study.weights[rows]
        return weights / np.bincount(labels, weights)[labels]
