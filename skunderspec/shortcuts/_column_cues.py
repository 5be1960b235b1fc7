"""Cues that a user can point to: a category, a gap, a word, or a number above a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from skunderspec._nn.inputs import Matrix
from skunderspec._saving import stored
from skunderspec._table import TableVectorizer, dense
from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._features import Block
from skunderspec.shortcuts._weights import UNKNOWN

_N_SCREENED = 40
MAX_LEVELS = 8  # a number with no more distinct values is read as a category
_WIDEST_TABLE = 100


@stored("column cue reader")
@dataclass(frozen=True)
class ColumnReader:
    """The interval in which a feature lies or, with no ``edges``, which of some flags is set."""

    features: np.ndarray
    edges: np.ndarray | None = None
    gap: int | None = None  # the flag for rows in which the feature is missing

    def read(self, raw: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value, and how clearly the row shows it."""
        block = dense(raw[:, self.features])
        if self.edges is None:
            values = np.where(block.any(axis=1), block.argmax(axis=1), len(self.features))
            return values, np.ones(len(values))
        values = np.searchsorted(self.edges, block[:, 0])
        if self.gap is not None:
            values[dense(raw[:, [self.gap]])[:, 0] > 0] = UNKNOWN
        return values, np.abs(block - self.edges).min(axis=1)


@dataclass(frozen=True)
class Columns:
    """The features of the sample, with their words."""

    vectorizer: TableVectorizer
    block: Block
    phrases: list[str]  # each feature in words
    sample: Sample

    @property
    def is_embedding(self) -> bool:
        n_numbers = int(np.count_nonzero(self.vectorizer.kinds == "number"))
        return n_numbers > _WIDEST_TABLE and not self.vectorizer.is_sparse

    @cached_property
    def telling(self) -> np.ndarray:
        """The features that may be cues, in order of how much their class means differ."""
        y, is_number = self.sample.y, self.vectorizer.kinds == "number"
        classes = np.eye(self.sample.n_classes)[y] / np.bincount(y)
        differences = (self.block.scaled.T @ classes.astype(np.float32)).std(axis=1)
        order = np.argsort(-differences, kind="stable")
        if not self.is_embedding:
            return order
        # Every dimension of an embedding follows the label a little, and means nothing alone.
        usual = differences[order][is_number[order]][_N_SCREENED // 4]
        return order[(differences[order] > 1.5 * usual) | ~is_number[order]]

    def candidates(self, required: list[str]) -> Iterator[Cue]:
        """The cues of the most telling features, and of those with the ``required`` names."""
        features = range(len(self.phrases)) if required else ()
        named = [feature for feature in features if self._name(feature) in required]
        done: set[int] = set()
        for feature in dict.fromkeys([*self.telling[:_N_SCREENED], *named]):
            if feature not in done and (cue := self.cue(feature)):
                done.update(cue.reader.features)
                yield cue

    def cue(self, feature: int) -> Cue | None:
        columns, kinds = self.vectorizer.columns, self.vectorizer.kinds
        siblings = np.flatnonzero(columns == columns[feature])
        if kinds[feature] != "word" and np.any(kinds[siblings] == "value"):
            return self._category(siblings[kinds[siblings] != "word"])
        if kinds[feature] in ("missing", "word"):
            phrase = self.phrases[feature]
            opposite = phrase.replace(" is missing", " is given").replace(" has ", " lacks ", 1)
            reader = ColumnReader(np.array([feature]), np.array([0.5]))
            return self._make(reader, phrase, [opposite, phrase])
        gaps = siblings[kinds[siblings] == "missing"]
        return self._number(feature, int(gaps[0]) if len(gaps) else None)

    def closest(self, cue: Cue, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The features that go most with a cue's values, within the classes, and how much."""
        shown = np.eye(len(cue.levels))[cue.values] - cue.shares[self.sample.y]
        products = self.block.scaled.T @ shown.astype(np.float32)
        closeness = np.linalg.norm(products, axis=1)
        features = np.argsort(-closeness, kind="stable")[:count]
        return features, closeness[features]

    def summarise(self, features: np.ndarray) -> str:
        """The columns or words of some features."""
        return ", ".join(dict.fromkeys(map(self._name, features)))

    def _category(self, flags: np.ndarray) -> Cue | None:
        sizes = np.asarray(self.block.raw[:, flags].sum(axis=0)).ravel()
        common = flags[sizes >= len(self.sample.y) / 100]
        if not len(common):
            return None
        name, levels = self._name(common[0]), [self.phrases[flag] for flag in common]
        has_others = self.block.raw[:, common].sum() < len(self.sample.y)
        reader = ColumnReader(common if has_others else common[:-1])
        levels += [f"{name} is something else"] * bool(has_others)
        return self._make(
            reader, levels[-1] if len(levels) == 2 else f"the value of {name}", levels
        )

    def _number(self, feature: int, gap: int | None) -> Cue | None:
        numbers, name = dense(self.block.raw[:, [feature]])[:, 0], self._name(feature)
        if gap is not None:
            numbers = np.where(dense(self.block.raw[:, [gap]])[:, 0] > 0, np.nan, numbers)
        kind = self.vectorizer.kinds[feature]
        edges, levels, is_cut = split_numbers(numbers, self.sample, name, kind)
        description = levels[-1] if len(levels) == 2 else f"the value of {name}"
        reader = ColumnReader(np.array([feature]), edges, gap)
        return self._make(reader, description, levels, is_cut) if len(edges) else None

    def _make(
        self, reader: ColumnReader, description: str, levels: list[str], is_cut: bool = False
    ) -> Cue | None:
        if len(levels) < 2:
            return None
        name, values = self._name(reader.features[0]), reader.read(self.block.raw)[0]
        return Cue(self.sample, "column", name, description, levels, values, reader, is_cut)

    def _name(self, feature: int) -> str:
        """The column or, since a text holds many cues, the word."""
        column = self.vectorizer.column_name(self.vectorizer.columns[feature])
        if self.vectorizer.kinds[feature] != "word":
            return column
        word = self.phrases[feature].removeprefix(f"{column} has ")[1:-1]
        return word if len(self.vectorizer.types) == 1 else f"{column}: {word}"


def split_numbers(
    numbers: np.ndarray, sample: Sample, name: str, kind: str = "number"
) -> tuple[np.ndarray, list[str], bool]:
    """The edges between a few values, or else the one that parts the classes best.

    Also gives the words for each interval, and whether it is the second case. NaN is left out.
    """
    rows = np.flatnonzero(~np.isnan(numbers))
    distinct, positions = np.unique(numbers[rows].astype(np.float64), return_inverse=True)
    if len(distinct) <= MAX_LEVELS:
        edges = np.array([(low + high) / 2 for low, high in pairwise(distinct)])
        return edges, [f"{name} is {_show(value, kind)}" for value in distinct], False
    cells = np.zeros((len(distinct), sample.n_classes))
    np.add.at(cells, (positions, sample.y[rows]), sample.weights[rows])
    below = np.cumsum(cells, axis=0)[:-1] / np.maximum(cells.sum(axis=0), 1e-300)
    parting = below.std(axis=1).round(12)
    best = int(parting.argmax())
    # Any cut nearby that does about as well will do, and a round one reads better.
    worse = np.flatnonzero(parting < 0.99 * parting[best])
    first, last = (
        worse[worse < best].max(initial=-1) + 1,
        worse[worse > best].min(initial=len(below)),
    )
    edge = _roundest(distinct[first], distinct[last])
    levels = [f"{name} is {side} {_show(edge, kind)}" for side in ("at most", "above")]
    return np.array([edge]), levels, True


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is at least ``low`` and less than ``high``."""
    shortened = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(2, 16))
    is_whole = low == round(low) and (low == 0 or high - low <= 1)
    return low if is_whole else next((edge for edge in shortened if low <= edge < high), low)


def _show(value: float, kind: str) -> str:
    if kind == "date":
        return str(pd.Timestamp(round(value * 86400), unit="s")).removesuffix(" 00:00:00")
    return f"{value:g} days" if kind == "duration" else f"{value:g}"
