"""Which of a report's cues an estimator removes, and with what weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.shortcuts._report import ShortcutReport
from skunderspec.shortcuts._verdict import MIN_FAILING, Evidence
from skunderspec.shortcuts._weights import subsample

Remove = str | int | Sequence[str]


class Removal(NamedTuple):
    names: list[str]
    method: str | None
    weights: np.ndarray
    failing: np.ndarray  # whether any of the cues fails in each row
    strong_sites: np.ndarray  # the codes of those where the first cue is stronger than in all
    has_shortcut: bool
    checks: dict[str, list[float]]  # for the report's first cue: value, limit, and 1 if passed


def plan_removal(
    report: ShortcutReport,
    remove: Remove,
    class_weight: str | Mapping | None,
    rng: np.random.RandomState,
) -> Removal:
    cues, chosen = report._cues, _choose(report, remove)
    weights, strong = report.weights(chosen, class_weight), np.zeros(0, dtype=np.intp)
    if chosen and report._method == "subsample":
        used, original = weights > 0, report.weights([], class_weight)
        lots = rng.permutation(used.sum())
        weights[used] = subsample(report._y[used], weights[used], original[used], lots)
    if chosen and (first := cues[chosen[0]]).evidence.differs_by_site:
        assert first.by_site is not None
        strong = np.flatnonzero(first.by_site[2] > 0)

    evidence = cues[0].evidence if cues else Evidence(len(report.classes), 0)
    proof = evidence.target if evidence.shown_by == "target" else evidence.sites
    return Removal(
        [cues[at].name for at in chosen],
        report._method if chosen else None,
        weights,
        report.fails[:, chosen].sum(axis=1) > 0,
        strong,
        evidence.verdict == "shortcut",
        {
            name: [float(limit.value), float(limit.limit), float(limit.passed)]
            for name, limit in (proof | evidence.reliance).items()
        },
    )


def _choose(report: ShortcutReport, remove: Remove) -> list[int]:
    cues = list(enumerate(report._cues))
    if isinstance(remove, str):
        chosen = [at for at, c in cues if c.evidence.verdict == "shortcut" or c.kind == "attribute"]
    elif isinstance(remove, Sequence):
        chosen = sorted({report._position(name) for name in remove})
    else:
        if stuck := [
            cue.name
            for _, cue in cues[:remove]
            if not cue.evidence.is_removable and cue.evidence.verdict == "suspect"
        ]:
            warn(f"{_never_fails(stuck)} It is passed over. If it is a shortcut, drop it from X.")
        return [at for at, cue in cues if cue.evidence.is_removable][:remove]
    # What the user asks for needs rows to weigh, and no evidence.
    n_failing = report.fails.sum(axis=0)
    if stuck := [cue.name for at, cue in cues if at in chosen and n_failing[at] < MIN_FAILING]:
        raise ValueError(
            f"{_never_fails(stuck)} Add rows in which it disagrees with the label, or drop it "
            "from X if it is a column."
        )
    return chosen


def _never_fails(names: list[str]) -> str:
    return f"The cue {quote(names)} hardly ever fails in these rows, so no weights can remove it."
