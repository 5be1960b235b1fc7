"""What the search for cues found, as the user sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from skunderspec._evidence import Check, checks_table
from skunderspec._saving import Saved

_DESCRIPTIONS = {
    "feature_groups": "among the groups that were given",
    "columns": "in separate groups of columns",
    "components": "in separate groups of independent components",
    "recombination": "that come apart in the unlabeled rows",
    "reweighting": "that come apart when the rows are reweighted",
}
_CHECKS = {
    "cues": "cues that predict held-out labels",
    "rivals": "cues that disagree more on the unlabeled rows",
}


@dataclass(frozen=True, repr=False, eq=False)
class Cues(Saved):
    """What an ensemble's search for cues found, and on what evidence: its ``cues_``.

    Print it for a summary.

    Attributes
    ----------
    source : {"columns", "components", "recombination", "reweighting", "feature_groups"} or None
        The search whose cues the members took, or None if none found two.
    strengths : ndarray of shape (n_cues,)
        The correlation of each of those cues with held-out labels, strongest first.
    plain_strength : float
        That of a linear model on all features. NaN if X has no features to study.
    feature_groups : ndarray of shape (n_features,) or None
        Each feature's cue, or -1 for none. None unless the cues are groups of features.
    searches : list of dict
        The rows of ``table``.
    shortcuts : DataFrame or None
        The table of :func:`~skunderspec.shortcuts.find_shortcuts` for the rows of the fit. None
        for token ids, mappings and Datasets, and for more than 200 classes.

    Examples
    --------
    >>> from skunderspec import DiverseEnsembleClassifier
    >>> from skunderspec.datasets import make_redundant_cues
    >>> data = make_redundant_cues(500, n_cues=2, n_noise_features=2, random_state=0)
    >>> cues = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y).cues_
    >>> cues.source, sorted((cues.feature_groups == cue).nonzero()[0].tolist() for cue in (0, 1))
    ('columns', [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]])
    """

    source: str | None
    strengths: np.ndarray
    plain_strength: float
    feature_groups: np.ndarray | None
    searches: list[dict[str, Any]]
    shortcuts: pd.DataFrame | None = None
    _checks: Sequence[Check] = ()

    @property
    def n_cues(self) -> int:
        """How many cues the members took: 0, or at least 2."""
        return len(self.strengths)

    @property
    def shows_no_shift(self) -> bool:
        """Whether unlabeled rows were searched, no cues came apart, and no shortcut is shown."""
        if self._names("shortcut"):
            return False
        rivals = {search["search"]: search["rivals"] for search in self.searches}
        return rivals.get("recombination", np.nan) < 2 and not any(n > 1 for n in rivals.values())

    @property
    def table(self) -> pd.DataFrame:
        """The evidence of each search that was tried.

        "cues" counts those that predict held-out labels. Given unlabeled rows, "rivals" counts
        those that also disagree with one another more there than on labelled rows. "separation"
        adds up that excess for each cue, and averages over the cues, so fragments of one cue score
        little.
        """
        columns = ["search", "cues", "rivals", "separation"]
        table = pd.DataFrame(self.searches, columns=columns).set_index("search")
        return table.assign(chosen=table.index == self.source)

    @property
    def checks(self) -> pd.DataFrame:
        """What each search had to show, and whether it passed, failed or was not reached."""
        tried, checks = {search["search"]: search for search in self.searches}, []
        for source in _DESCRIPTIONS:
            for key, name in _CHECKS.items():
                if np.isnan(count := tried.get(source, {}).get(key, np.nan)):
                    checks.append(Check.not_reached(name, source))
                else:
                    checks.append(Check.at_least(name, count, 2, source))
        return checks_table([*checks, *self._checks])

    def _names(self, verdict: str) -> list[str]:
        table = self.shortcuts
        return [] if table is None else table["name"][table["verdict"] == verdict].tolist()

    def __repr__(self) -> str:
        verdict = "Found no two separate cues."
        if self.source is not None:
            strengths = ", ".join(f"{value:.2f}" for value in self.strengths)
            verdict = (
                f"Found {self.n_cues} cues {_DESCRIPTIONS[self.source]}, of strength {strengths}."
            )
        if names := self._names("shortcut"):
            verdict += f" Shown to be a shortcut: {', '.join(names)}."
        if not self.searches:
            return f"{verdict} No search applied."
        table = self.table.dropna(axis=1, how="all").reset_index()
        return f"{verdict}\n{table.to_string(index=False, float_format='{:.2f}'.format)}"
