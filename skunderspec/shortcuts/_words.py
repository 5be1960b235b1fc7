"""The verdicts in plain sentences."""

from collections.abc import Iterator

import numpy as np

from skunderspec.shortcuts._record import CueRecord
from skunderspec.shortcuts._tied import TiedReader

CHECK_NAMES = {
    "n_marked": "rows or clusters in which it fails",
    "plain_accuracy": "accuracy where it fails",
    "holding_accuracy": "accuracy where it holds",
    "gain": "gain from removing it",
    "p_value": "sites: p-value of a common odds ratio",
    "spread": "sites: spread of the log odds ratio",
    "loss": "sites: accuracy lost where it holds",
    "misled": "sites: accuracy where it fails, if X tells them apart",
    "nesting": "sites: share of its variance between them",
    "stake": "target: gain from removing it",
    "left": "target: share of its tie to the label that is left",
}


def explain(cues: list[CueRecord], sites: np.ndarray | None, has_target: bool) -> Iterator[str]:
    """A paragraph for each cue that is not harmless, and what would settle the suspects."""
    verdicts = [cue.evidence.verdict for cue in cues]
    for cue, verdict in zip(cues, verdicts, strict=True):
        if verdict != "harmless":
            is_named = cue.name in cue.description
            subject = cue.description if is_named else f"{cue.name} ({cue.description})"
            yield f"{verdict.capitalize()}: {subject}. {_reason(cue, sites)}".strip()
    if set(verdicts) == {"harmless"}:
        yield "The model leans on none of these cues enough for its removal to gain."
    elif "suspect" in verdicts:
        yield "A suspect may be a sound predictor. " + (
            "Pass groups or X_unlabeled to find out."
            if sites is None and not has_target
            else "These rows do not show it to be unstable."
        )


def _reason(cue: CueRecord, sites: np.ndarray | None) -> str:
    evidence = cue.evidence
    if isinstance(cue.reader, TiedReader):
        return "Only labels from there can say which of them holds."
    if not evidence.is_removable:
        return (
            "It hardly ever fails, so no weights can remove it. If it gives the label away, "
            "drop it from X."
        )
    if evidence.shown_by == "target":
        return "In X_unlabeled it " + (
            "is reversed."
            if evidence.is_reversed
            else f"keeps {max(evidence.left, 0):.0%} of its tie to the label."
        )
    if evidence.shown_by is None or cue.by_site is None or sites is None:
        return ""
    rows, holding, excess = cue.by_site
    first, last = (
        f"{holding[at] / rows[at]:.0%} of the rows of site {sites[at]}"
        for at in (excess.argmax(), excess.argmin())
    )
    return f"It agrees with the label in {first}, and in {last}."
