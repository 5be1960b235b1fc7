"""Trying each way to find cues, and keeping the one that held-out rows support best."""

from dataclasses import dataclass, field, replace
from itertools import count, takewhile

import numpy as np
from scipy import sparse
from sklearn.metrics import roc_auc_score

from skunderspec._evidence import assign_folds, count_evidence, find_units
from skunderspec._nn.inputs import Matrix
from skunderspec.diversity._comparison import Comparison, strengths
from skunderspec.diversity._cues._additive import MAX_CELLS, AdditiveModel, CueReader, Ridge
from skunderspec.diversity._cues._components import find_component_groups
from skunderspec.diversity._cues._groups import MAX_FEATURES, Grouping, find_groups
from skunderspec.diversity._cues._report import Cues
from skunderspec.diversity._cues._span import compress
from skunderspec.diversity._sample import RowSample, stack_rows
from skunderspec.diversity._task import MemberTask, unconstrained
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.diversity._unmixing import Unmixing

MAX_MEMBERS = 256
_MIN_UNITS, _MAX_HELD_OUT, _MAX_LINEAR_ROWS, _MAX_PLAIN_ROWS = 50, 5_000, 4_000, 1_000
_MIN_EXCESS, _MIN_KEPT_STRENGTH = 0.08, 0.95
_MARGIN = 0.08  # separations closer than this are a tie
# Recombined rows include some like the training rows. Drifted ones can all be told from those.
_MAX_DRIFT_AUC = 0.97


@dataclass(frozen=True)
class Finding:
    """One search's cues, as groups of inputs or as a reader of them."""

    source: str | None = None
    strengths: np.ndarray = field(default_factory=lambda: np.zeros(0))  # 0 for what is no cue
    n_rivals: float = np.nan  # unknown without unlabeled rows
    separation: float = np.nan
    grouping: Grouping | None = None
    unmixing: Unmixing | None = None  # the inputs that are grouped, if not the columns of X
    reader: CueReader | None = None

    @property
    def n_cues(self) -> int:
        return int(np.count_nonzero(self.strengths))

    def with_evidence(self, excess: np.ndarray) -> "Finding":
        """From the excess of disagreement between every two rivals."""
        n_cues = max(1, self.n_cues, len(excess))
        return replace(self, n_rivals=len(excess), separation=excess.sum() / n_cues)


def find_cues(
    task: MemberTask,
    sample: RowSample | None,
    unlabeled: Unlabeled | None,
    independence: str,
    feature_groups: np.ndarray | None,
    keep_columns: bool,
) -> tuple[Finding, Cues]:
    """The finding to build on, and the report. ``keep_columns`` rules out a change of basis."""
    if sample is None:
        return Finding(), Cues(None, np.zeros(0), np.nan, None, [])
    given = None if feature_groups is None else Grouping(feature_groups)
    # A user's module expects the features themselves.
    may_unmix = task.settings.module is None and given is None and not keep_columns
    wants_groups, tried = independence in ("auto", "support"), []
    found = Finding(grouping=given)
    if wants_groups and (grouping := given or _column_groups(sample)):
        found = Finding("columns" if given is None else "feature_groups", grouping=grouping)
    columns = found.grouping
    if may_unmix and independence != "prediction" and (span := compress(sample, columns)):
        found = replace(found, unmixing=span[0], grouping=span[1])
    if found.source:
        tried.append(found := _screen(task, found, sample, unlabeled))
    if independence in ("auto", "prediction") and unlabeled is not None:
        tried += _recombine(sample, task.n_classes)
    best = _best(tried)
    # Unmixing is slow, and would fill sparse rows.
    may_unmix = may_unmix and columns is not None and not sparse.issparse(sample.X)
    if may_unmix and best is not found and (components := find_component_groups(sample)):
        unmixed = Finding("components", unmixing=components[0], grouping=components[1])
        tried.append(_screen(task, unmixed, sample, unlabeled))
        best = _best(tried)
    report = _report(best, tried, columns if best is found else None, sample, task.n_classes)
    return best or replace(found, source=None), report


def _best(tried: list[Finding]) -> Finding | None:
    best = None
    for finding in sorted(tried, key=lambda finding: finding.reader is not None):
        if finding.n_cues > 1 and (best is None or _displaces(finding, best)):
            best = finding
    return best


def _displaces(later: Finding, groups: Finding) -> bool:
    """Groups keep a close contest, since a member that cannot see the other cues is the purest.

    But if they count other rivals than recombination does, they are probably parts of its cues.
    """
    are_parts = later.reader is not None and later.n_rivals != groups.n_rivals
    return later.separation - groups.separation > (-_MARGIN if are_parts else _MARGIN)


def _column_groups(sample: RowSample) -> Grouping | None:
    is_too_wide = sample.X.shape[1] > MAX_FEATURES
    return None if is_too_wide else find_groups(sample.X, sample.y, sample.unlabeled)


def _screen(
    task: MemberTask, found: Finding, sample: RowSample, unlabeled: Unlabeled | None
) -> Finding:
    """Train a network on each group alone, and see what it predicts for held-out rows."""
    assert found.grouping is not None
    groups = np.arange(found.grouping.n_groups)
    if not 1 < len(groups) <= MAX_MEMBERS or count_evidence(sample.units) < _MIN_UNITS:
        return replace(found, strengths=np.zeros(len(groups)))
    task = task.trial().with_scaling(found.unmixing or task.rows.scaling)
    is_held_out = assign_folds(sample.units, 4, strata=sample.y, random_state=sample.seed) == 0
    held_out = np.flatnonzero(is_held_out)[:_MAX_HELD_OUT]
    rows = replace(task.rows, index=np.sort(sample.index[~is_held_out]))
    networks = task.new_networks(len(groups), found.grouping.masks(groups))
    replace(task, rows=rows).train(networks, unconstrained, "screening", share=0.5)

    members, y, units = task.store(networks), sample.y[held_out], sample.units[held_out]
    inside = members.probabilities(rows.X[sample.index[held_out]], rows.device)
    correlations = strengths(inside, y)
    is_cue = correlations > max(0.05, 3.5 / count_evidence(units) ** 0.5)
    found = replace(found, strengths=np.where(is_cue, correlations, 0))
    if unlabeled is None:
        return found
    others = unlabeled.X[np.concatenate([unlabeled.reserved, unlabeled.fitted])[:_MAX_HELD_OUT]]
    outside = members.probabilities(others, rows.device)
    return found.with_evidence(
        _excess_among_distinct(Comparison(inside, y, outside, units, find_units(others)))
    )


def _recombine(sample: RowSample, n_classes: int) -> list[Finding]:
    """Add cues to the additive model for as long as the reserved rows bear them out."""
    unlabeled: Matrix = sample.unlabeled
    if min(len(sample.y), unlabeled.shape[0]) < _MIN_UNITS or n_classes**2 > MAX_CELLS:
        return []
    X, y = sample.X[:_MAX_LINEAR_ROWS], sample.y[:_MAX_LINEAR_ROWS]
    reserved, fitted = unlabeled[: sample.n_reserved], unlabeled[sample.n_reserved :]
    ridge = Ridge(stack_rows(X, fitted[:_MAX_LINEAR_ROWS]), sample.seed)
    rng, best = np.random.default_rng(sample.seed), Finding("recombination")
    is_unlabeled = np.arange(len(ridge.rows)) >= len(y)
    if roc_auc_score(is_unlabeled, ridge.fit(is_unlabeled[:, None])[1]) > _MAX_DRIFT_AUC:
        return [best]
    for n_cues in takewhile(lambda n: n_classes**n <= MAX_CELLS, count(2)):
        reader, inside = AdditiveModel(ridge, y, n_classes, n_cues).fit(rng)
        outside, units = reader.probabilities(reserved), sample.units[: len(y)]
        excess = _excess_among_distinct(Comparison(inside, y, outside, units, find_units(reserved)))
        strength = strengths(inside, y)
        # Two halves of one cue can pass as rivals, but they are weaker than the whole.
        is_split = best.n_cues and strength.min() < _MIN_KEPT_STRENGTH * best.strengths.min()
        if len(excess) < n_cues or is_split:
            return [best if best.reader else best.with_evidence(excess)]
        order = np.argsort(-strength)
        reader = reader.rearranged(order, sample.origin)
        best = replace(best, strengths=strength[order], reader=reader).with_evidence(excess)
    return [best]


def _linear_strength(ridge: Ridge, y: np.ndarray, n_classes: int) -> float:
    """That of a linear model on all features, for rows that it leaves out in turn."""
    return float(strengths(ridge.fit(np.eye(n_classes)[y])[1][None], y)[0])


def _excess_among_distinct(comparison: Comparison) -> np.ndarray:
    members = list(comparison.distinct_members(comparison.beats_chance, _MIN_EXCESS))
    return comparison.excess[members][:, members]


def _report(
    best: Finding | None,
    tried: list[Finding],
    columns: Grouping | None,
    sample: RowSample,
    n_classes: int,
) -> Cues:
    y = sample.y[:_MAX_PLAIN_ROWS]
    plain = _linear_strength(Ridge(sample.X[: len(y)], sample.seed), y, n_classes)
    searches = [
        {
            "search": f.source,
            "cues": f.n_cues,
            "rivals": f.n_rivals,
            "separation": float(f.separation),
        }
        for f in tried
    ]
    if best is None:
        return Cues(None, np.zeros(0), plain, None, searches)
    order = np.argsort(-best.strengths, kind="stable")[: best.n_cues]
    cue_of_group = np.full(len(best.strengths) + 1, -1)  # the last is for shared features
    cue_of_group[order] = np.arange(len(order))
    groups = None if columns is None else cue_of_group[columns.labels]
    return Cues(best.source, best.strengths[order], plain, groups, searches)
