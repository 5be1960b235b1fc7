"""What a report keeps of each cue, and the cue's value in every row."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from skunderspec._saving import stored
from skunderspec._validation import Environments
from skunderspec.shortcuts._attributes import AttributeCue
from skunderspec.shortcuts._column_cues import ColumnReader
from skunderspec.shortcuts._features import Block
from skunderspec.shortcuts._hidden import HiddenReader
from skunderspec.shortcuts._search import Finding
from skunderspec.shortcuts._tied import TiedReader
from skunderspec.shortcuts._verdict import Evidence
from skunderspec.shortcuts._weights import UNKNOWN, count_cells

Reader = ColumnReader | HiddenReader | TiedReader


@stored("cue record")
@dataclass(frozen=True)
class CueRecord:
    name: str
    kind: str
    description: str
    levels: list[str]
    agrees: np.ndarray  # (n_classes, n_values): where the cue holds
    reader: Reader
    evidence: Evidence
    accuracies: np.ndarray  # (2, n_classes, n_values), of the plain model and without the cue
    by_site: np.ndarray | None  # (3, n_sites): rows, those where it holds, and their excess

    def for_all_classes(self, searched: np.ndarray) -> Self:
        """With rows for the classes that were too small to search. The cue never fails there."""
        agrees = np.ones((len(searched), len(self.levels)), dtype=bool)
        accuracies = np.full((2, *agrees.shape), np.nan)
        agrees[searched], accuracies[:, searched] = self.agrees, self.accuracies
        return replace(self, agrees=agrees, accuracies=accuracies)


def read_cue(
    reader: Reader, block: Block, y: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's value, and how clearly the row shows it."""
    if isinstance(reader, ColumnReader):
        return reader.read(block.raw)
    logits = reader.logits(block.scaled, y)
    highest = np.sort(logits, axis=1)[:, -2:]
    return logits.argmax(axis=1), highest[:, 1] - highest[:, 0]


def where_it_holds(agrees: np.ndarray, y: np.ndarray, values: np.ndarray) -> np.ndarray:
    return agrees[y, values] & (values != UNKNOWN) & (y != UNKNOWN)


class Recorded(NamedTuple):
    cues: list[CueRecord]
    values: np.ndarray  # (n_rows, n_cues)
    clarity: np.ndarray


def no_cues(n_rows: int) -> Recorded:
    return Recorded([], np.zeros((n_rows, 0), dtype=np.intp), np.zeros((n_rows, 0)))


def record_cues(
    findings: list[Finding],
    attributes: list[AttributeCue],
    blocks: Iterable[tuple[np.ndarray, Block]],
    y: np.ndarray,
    sampled: np.ndarray,
    sites: Environments | None,
) -> Recorded:
    """Read the cues in all rows. In each block, ``y`` is ``UNKNOWN`` in all rows or in none."""
    values = np.zeros((len(y), len(findings)), dtype=np.intp)
    clarity = np.zeros(values.shape, dtype=np.float32)
    for rows, block in blocks if findings else ():
        labels = None if y[rows[0]] == UNKNOWN else y[rows]
        for at, finding in enumerate(findings):
            values[rows, at], clarity[rows, at] = read_cue(finding.cue.reader, block, labels)

    records, n_hidden = [], 0
    by_cue = {attribute.cue: attribute for attribute in attributes}
    for at, finding in enumerate(findings):
        cue = finding.cue
        if attribute := by_cue.get(cue):
            is_given = (attribute.known != UNKNOWN) | (not attribute.is_inferred)
            values[is_given, at] = attribute.known[is_given]
        read, values[sampled, at] = values[:, at].copy(), cue.values
        clarity[read != values[:, at], at] = 0
        n_hidden += not cue.name
        records.append(
            CueRecord(
                cue.name or f"hidden cue {n_hidden}",
                cue.kind,
                cue.description,
                cue.levels,
                cue.agrees,
                cue.reader,
                finding.evidence,
                np.stack([_by_cell(finding, each > 0) for each in (finding.plain, finding.refit)]),
                None if sites is None else _by_site(finding, y, values[:, at], sites),
            )
        )
    return Recorded(records, values, clarity)


def _by_cell(finding: Finding, right: np.ndarray) -> np.ndarray:
    cue, sample = finding.cue, finding.cue.sample
    totals, hits = (
        count_cells(sample.y, cue.values, weights, cue.agrees.shape)
        for weights in (sample.weights, sample.weights * right)
    )
    return np.divide(hits, totals, out=np.full(totals.shape, np.nan), where=totals > 0)


def _by_site(
    finding: Finding, y: np.ndarray, values: np.ndarray, sites: Environments
) -> np.ndarray:
    size, excess = len(sites.names), finding.sites.excess if finding.sites else np.zeros(0)
    known = np.bincount(sites.codes, (values != UNKNOWN) & (y != UNKNOWN), size)
    holding = np.bincount(sites.codes, where_it_holds(finding.cue.agrees, y, values), size)
    return np.stack([known, holding, np.pad(excess, (0, size - len(excess)))])
