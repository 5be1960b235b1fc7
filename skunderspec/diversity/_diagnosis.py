"""The report of how many ways the data can be explained."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from skunderspec._saving import Saved

_N_NAMED, _N_PRINTED = 3, 12


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Saved):
    """What an ensemble's :meth:`~skunderspec.DiverseEnsembleClassifier.diagnose` finds.

    Print it for a summary.

    Attributes
    ----------
    rivals : tuple of int
        The largest set of members that all fit the validation rows, yet disagree with one
        another out of domain.
    scores : ndarray of shape (n_members,)
        Each member's accuracy on the validation rows.
    baseline_score : float
        That of the network trained with no constraint.
    disagreement_in_domain : ndarray of shape (n_members, n_members)
        The share of validation rows on which two members predict different labels.
    disagreement_unlabeled : ndarray of shape (n_members, n_members)
        The same on the unlabeled rows.
    gradient_overlap : ndarray of shape (n_members, n_members)
        The mean squared cosine between two members' input gradients on the validation rows,
        with the features on a common scale.
    importances : ndarray of shape (n_members, n_names)
        The share of each member's gradient that falls on each feature, or on each group of
        ``feature_groups``.
    feature_names : list of str
        The names of those features or groups.

    Examples
    --------
    >>> from skunderspec import DiverseEnsembleClassifier
    >>> from skunderspec.datasets import make_redundant_cues
    >>> data = make_redundant_cues(500, n_cues=2, as_frame=True, random_state=0)
    >>> ensemble = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    >>> report = ensemble.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled)
    >>> report.degree, sorted(names[0][:4] for names in report.top_features())
    (2, ['cue0', 'cue1'])
    """

    rivals: tuple[int, ...]
    scores: np.ndarray
    baseline_score: float
    disagreement_in_domain: np.ndarray
    disagreement_unlabeled: np.ndarray
    gradient_overlap: np.ndarray
    importances: np.ndarray
    feature_names: list[str]

    @property
    def degree(self) -> int:
        """The number of rivals. It is at least 1, since the baseline is one explanation."""
        return max(1, len(self.rivals))

    @property
    def table(self) -> pd.DataFrame:
        """One row per member, with its mean disagreement with the other members."""
        n_others = max(1, len(self.scores) - 1)
        columns = {
            "score": self.scores,
            "rival": np.isin(range(len(self.scores)), self.rivals) & (self.degree > 1),
            "disagrees in domain": self.disagreement_in_domain.sum(axis=1) / n_others,
            "on unlabeled": self.disagreement_unlabeled.sum(axis=1) / n_others,
            "relies on": [", ".join(names) for names in self.top_features()],
        }
        return pd.DataFrame(columns).rename_axis("member")

    def top_features(self, n_features: int = _N_NAMED) -> list[list[str]]:
        """For each member, the names of up to ``n_features`` that it relies on, strongest first."""
        return [
            [self.feature_names[i] for i in np.argsort(-shares)[:n_features] if shares[i] > 0]
            for shares in self.importances
        ]

    def __repr__(self) -> str:
        verdict = "no two members both fit the validation rows and disagree out of domain"
        if self.degree > 1:
            verdict = f"{self.degree} members fit the validation rows but disagree out of domain"
        elif not self.rivals:
            verdict = (
                "no member is as accurate as the baseline, so the count says little. If the "
                "members hold only parts of cues, pass X_unlabeled to fit, or feature_groups"
            )
        table = self.table.sort_values(["rival", "score"], ascending=False)[:_N_PRINTED]
        overlaps = self.gradient_overlap[np.triu_indices(len(self.scores), k=1)]
        lines = [
            f"Degree of underspecification {self.degree}: {verdict}.",
            table.sort_index().reset_index().to_string(index=False, float_format="{:.3f}".format),
            f"Baseline score {self.baseline_score:.3f}. "
            f"Largest gradient overlap {overlaps.max(initial=0):.3f}.",
        ]
        if len(table) < len(self.scores):
            lines.append(f"See .table for all {len(self.scores)} members.")
        return "\n".join(lines)


def largest_rival_set(fits: np.ndarray, distinct: np.ndarray) -> tuple[int, ...]:
    """The most members among those that fit, of which every pair is distinct: a maximum clique."""
    members = np.flatnonzero(fits)
    alike = [
        pair for pair in combinations(range(len(members)), 2) if not distinct[*members[[*pair]]]
    ]
    if alike:
        pairs = np.repeat(np.arange(len(alike)), 2)
        one_of_each = sparse.csr_array(
            (np.ones(len(pairs)), (pairs, np.ravel(alike))), shape=(len(alike), len(members))
        )
        chosen = milp(
            -np.ones(len(members)),
            integrality=1,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(one_of_each, ub=1),
        ).x
        members = members[chosen > 0.5]
    return tuple(members.tolist())
