"""Trying each way to find cues, and keeping the one that held-out rows support best."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from skunderspec._evidence import Check, assign_folds, count_evidence, find_units
from skunderspec.diversity._cues._components import find_component_groups
from skunderspec.diversity._cues._groups import Grouping, find_groups
from skunderspec.diversity._cues._removal import Removal
from skunderspec.diversity._cues._report import Cues
from skunderspec.diversity._cues._span import compress
from skunderspec.diversity._request import MAX_FEATURES, MAX_MEMBERS, Request
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._task import MemberTask, unconstrained
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.diversity._unmixing import Unmixing
from skunderspec.shortcuts._comparison import Comparison, strengths
from skunderspec.shortcuts._recombination import CueReader, recombine
from skunderspec.shortcuts._ridge import Ridge

_MIN_UNITS, _MAX_HELD_OUT, _MAX_PLAIN_ROWS = 50, 5_000, 1_000
_MARGIN = 0.08  # separations closer than this are a tie
_FLATTERY = 0.05


@dataclass(frozen=True)
class Finding:
    """One search's cues: groups of inputs, a reader of them, or those of a `Removal`."""

    source: str | None = None
    strengths: np.ndarray = field(default_factory=lambda: np.zeros(0))  # 0 for what is no cue
    n_distinct: float = np.nan  # of cues that disagree more on the unlabeled rows, if there are any
    separation: float = np.nan
    grouping: Grouping | None = None
    unmixing: Unmixing | None = None  # the inputs that are grouped, if not the columns of X
    reader: CueReader | None = None
    # Positions in the sample, and the class that each cue shows in those rows when held out.
    held_out: tuple[np.ndarray, np.ndarray] | None = None
    stable_cue: int | None = None  # the one that does without a shortcut that is shown
    checks: tuple[Check, ...] = ()

    @property
    def n_cues(self) -> int:
        return int(np.count_nonzero(self.strengths))

    def with_evidence(self, excess: np.ndarray) -> "Finding":
        """From the excess of disagreement between every two distinct cues."""
        n_cues = max(1, self.n_cues, len(excess))
        return replace(self, n_distinct=len(excess), separation=excess.sum() / n_cues)


def find_cues(
    request: Request,
    task: MemberTask,
    sample: RowSample | None,
    unlabeled: Unlabeled | None,
    feature_groups: np.ndarray | None,
    removal: Removal | None,
) -> tuple[Finding, Cues]:
    """The finding to build on, and the report."""
    if sample is None:
        return Finding(), Cues(None, np.zeros(0), np.nan, None, [])
    may_reweight = request.independence in ("auto", "reweighting")
    reweighted = _reweighted(removal) if may_reweight else None
    is_shown = removal is not None and removal.shown_by is not None
    plain, columns, tried = Finding(), None, list[Finding]()
    # Without unlabeled rows, nothing could speak for other cues against a shortcut that is shown.
    if request.independence != "reweighting" and not (reweighted and is_shown and not unlabeled):
        plain, columns, tried = _separate_cues(request, task, sample, unlabeled, feature_groups)

    best = _best(tried)
    if best and removal and is_shown:
        best = _with_stable_cue(best, removal)
    if reweighted:
        tried.append(reweighted)
        suits = (
            request.n_estimators in ("auto", reweighted.n_cues) or request.independence != "auto"
        )
        is_needed = is_shown and not (best and best.stable_cue is not None and best.n_distinct > 1)
        if is_needed or (suits and not best):
            best = replace(reweighted, checks=best.checks if best else ())
    has_columns = best is not None and best.source == plain.source
    report = _report(best, tried, columns if has_columns else None, sample, removal)
    return best or replace(plain, source=None), report


def _separate_cues(
    request: Request,
    task: MemberTask,
    sample: RowSample,
    unlabeled: Unlabeled | None,
    given: np.ndarray | None,
) -> tuple[Finding, Grouping | None, list[Finding]]:
    """The finding for the columns as they are, their groups, and all that was tried."""
    independence, tried = request.independence, []
    found = Finding(grouping=None if given is None else Grouping(given))
    if independence in ("auto", "support") and (groups := found.grouping or _by_columns(sample)):
        found = Finding("columns" if given is None else "feature_groups", grouping=groups)
    columns = found.grouping
    # A user's module expects the features themselves.
    may_unmix = task.settings.module is None and given is None and not request.keeps_columns
    if may_unmix and independence != "prediction" and (span := compress(sample, columns)):
        found = replace(found, unmixing=span[0], grouping=span[1])
    if found.source:
        tried.append(found := _screen(task, found, sample, unlabeled))
    if independence in ("auto", "prediction"):
        tried += _recombined(sample)
    # Unmixing is slow, and would fill sparse rows.
    may_unmix = may_unmix and columns is not None and not sparse.issparse(sample.X)
    if may_unmix and _best(tried) is not found and (components := find_component_groups(sample)):
        unmixed = Finding("components", unmixing=components[0], grouping=components[1])
        tried.append(_screen(task, unmixed, sample, unlabeled))
    return found, columns, tried


def _best(tried: list[Finding]) -> Finding | None:
    best = None
    for finding in sorted(tried, key=lambda finding: finding.reader is not None):
        if finding.n_cues > 1 and (best is None or _displaces(finding, best)):
            best = finding
    return best


def _displaces(later: Finding, groups: Finding) -> bool:
    """Groups keep a close contest, since a member that cannot see the other cues is the purest.

    But if they count other cues than recombination does, they are probably parts of its cues.
    """
    are_parts = later.reader is not None and later.n_distinct != groups.n_distinct
    return later.separation - groups.separation > (-_MARGIN if are_parts else _MARGIN)


def _with_stable_cue(found: Finding, removal: Removal) -> Finding:
    """Its best cue where the shortcut tells nothing, unless reweighting does better there."""
    assert found.held_out is not None
    rows, predictions = found.held_out
    gains = {
        cue: removal.gain_of(predictions[cue], rows) for cue in np.flatnonzero(found.strengths)
    }
    cue = max(gains, key=lambda cue: gains[cue].mean)
    least = -2 * gains[cue].error
    if found.reader and removal.shown_by == "target" and not removal.is_reversed:
        # Failing rows that are merely borderline flatter the reweighted model. The unlabeled rows
        # show where the cues really part, unless they are reversed and so tied again.
        least -= _FLATTERY
    name = "accuracy of its best cue, less that of reweighting"
    check = Check.at_least(name, gains[cue].mean, least, str(found.source))
    return replace(found, stable_cue=int(cue) if check.passed else None, checks=(check,))


def _by_columns(sample: RowSample) -> Grouping | None:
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
    correlations *= correlations > max(0.05, 3.5 / count_evidence(units) ** 0.5)
    found = replace(found, strengths=correlations, held_out=(held_out, inside.argmax(axis=2)))
    if unlabeled is None:
        return found
    others = unlabeled.X[np.concatenate([unlabeled.reserved, unlabeled.fitted])[:_MAX_HELD_OUT]]
    outside = members.probabilities(others, rows.device)
    comparison = Comparison(inside, y, outside, units, find_units(others))
    return found.with_evidence(comparison.excess_among_cues)


def _recombined(sample: RowSample) -> list[Finding]:
    if (unlabeled := sample.unlabeled) is None:
        return []
    reserved, fitted = unlabeled[: sample.n_reserved], unlabeled[sample.n_reserved :]
    cues = recombine(sample.X, sample.y, sample.units, fitted, reserved, sample.seed)
    if cues is None or cues.probabilities.shape[2] < sample.n_classes:
        return []
    shown = cues.probabilities.argmax(axis=2)
    found = Finding(
        "recombination",
        cues.strengths,
        reader=cues.reader and cues.reader.centred(sample.origin),
        held_out=(np.arange(shown.shape[1]), shown),
    )
    return [found if cues.excess is None else found.with_evidence(cues.excess)]


def _reweighted(removal: Removal | None) -> Finding | None:
    """The label as a model without the cues reads it, and then each of those cues."""
    if removal is None or not removal.cues:
        return None
    y, n_classes = removal.sample.y, removal.sample.n_classes
    recall = np.mean(np.bincount(y, removal.expected_hits) / np.bincount(y))
    own = (n_classes * recall - 1) / (n_classes - 1)
    found = np.append(own, strengths(np.eye(n_classes)[removal.targets.T[1:]], y))
    return Finding("reweighting", found.clip(1e-3), stable_cue=0 if removal.shown_by else None)


def _report(
    best: Finding | None,
    tried: list[Finding],
    columns: Grouping | None,
    sample: RowSample,
    removal: Removal | None,
) -> Cues:
    y = sample.y[:_MAX_PLAIN_ROWS]
    ridge = Ridge(sample.X[: len(y)], sample.seed)
    plain = float(strengths(ridge.fit(np.eye(y.max() + 1)[y])[1][None], y)[0])
    searches = [
        {
            "search": f.source,
            "cues": f.n_cues,
            "rivals": f.n_distinct,
            "separation": float(f.separation),
        }
        for f in tried
    ]
    table, checks = None, list(best.checks if best else ())
    if removal is not None:
        table = removal.report.table
        for at in removal.cues or range(len(table))[:1]:
            rows = removal.report.checks(at)[["check", "value", "needed", "outcome", "subject"]]
            checks += [Check(*row) for row in rows.itertuples(index=False)]
    if best is None:
        return Cues(None, np.zeros(0), plain, None, searches, table, checks)
    order = np.argsort(-best.strengths, kind="stable")[: best.n_cues]
    cue_of_group = np.full(len(best.strengths) + 1, -1)  # the last is for shared features
    cue_of_group[order] = np.arange(len(order))
    groups = None if columns is None else cue_of_group[columns.labels]
    return Cues(best.source, best.strengths[order], plain, groups, searches, table, checks)
