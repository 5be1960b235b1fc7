"""The report of how many ways the data can be explained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from skunderspec._evidence import Check, checks_table
from skunderspec._parameters import check_parameter, integer
from skunderspec._saving import Saved
from skunderspec.diversity._features import Features
from skunderspec.shortcuts._comparison import Comparison

_N_NAMED, _N_PRINTED, _N_EXAMPLES = 3, 12, 12


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Saved):
    """What an ensemble's :meth:`~skunderspec.DiverseEnsembleClassifier.diagnose` finds.

    Print it for a summary.

    Attributes
    ----------
    rivals : tuple of int
        The largest set of members that all fit the validation rows, yet disagree with one
        another on the unlabeled rows.
    scores : ndarray of shape (n_members,)
        Each member's accuracy on the validation rows.
    baseline_score : float
        That of the network trained with no constraint.
    disagreement_in_domain : ndarray of shape (n_members, n_members)
        The share of validation rows on which two members predict different labels.
    disagreement_unlabeled : ndarray of shape (n_members, n_members)
        The same on the unlabeled rows that the members were not fitted on.
    gradient_overlap : ndarray of shape (n_members, n_members)
        The mean squared cosine between two members' input gradients on the validation rows,
        with the features on a common scale.
    importances : ndarray of shape (n_members, n_names)
        The share of each member's ``attributions`` that falls on each feature, or on each group
        of ``feature_groups``. Token ids, mappings and Datasets have none.
    feature_names : list of str
        The names of those features or groups.
    beats_chance : ndarray of shape (n_members,)
        Whether a member's mean recall over the classes is clearly above that of a guess.
    majority_rate : float
        The share of the most frequent class among the validation rows.
    judged : ndarray of shape (n_unlabeled,)
        Whether each unlabeled row was counted, as one that the members were not fitted on.
    classes : list
        The labels.
    examples : ndarray of shape (n_members, n_classes, n_rows)
        The positions that :meth:`top_rows` gives, up to 12 for each member and class.
    shortcuts : sequence of str
        The cues of the ensemble's ``cues_.shortcuts`` that its fit showed to be shortcuts. A weak
        one need not raise the degree.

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
    # Reports that were saved before these existed do without them.
    beats_chance: np.ndarray | None = None
    majority_rate: float = np.nan
    judged: np.ndarray | None = None
    classes: Sequence[Any] = ()
    examples: np.ndarray | None = None
    shortcuts: Sequence[str] = ()
    _checks: Sequence[Check] = ()

    @property
    def degree(self) -> int:
        """How many members are in ``rivals``, or 1, since the baseline is one explanation."""
        return max(1, len(self.rivals))

    @property
    def table(self) -> pd.DataFrame:
        """One row per member: its gap to the best score, and its mean disagreement with others."""
        n_others = max(1, len(self.scores) - 1)
        columns = {
            "score": self.scores,
            "gap": max(self.baseline_score, self.scores.max()) - self.scores,
            "rival": np.isin(range(len(self.scores)), self.rivals) & (self.degree > 1),
            "disagrees in domain": self.disagreement_in_domain.sum(axis=1) / n_others,
            "on unlabeled": self.disagreement_unlabeled.sum(axis=1) / n_others,
            "relies on": [", ".join(names) for names in self.top_features()],
        }
        return pd.DataFrame(columns).rename_axis("member")

    @property
    def checks(self) -> pd.DataFrame:
        """What each member had to show to be counted, and whether it did."""
        return checks_table(self._checks)

    def top_features(self, n_features: int = _N_NAMED) -> list[list[str]]:
        """For each member, the names of up to ``n_features`` that it relies on, strongest first."""
        return [
            [self.feature_names[i] for i in np.argsort(-shares)[:n_features] if shares[i] > 0]
            for shares in self.importances
        ]

    def top_rows(self, n_rows: int = 5) -> np.ndarray:
        """The unlabeled rows that best show each member's cue, for features without names.

        The member is sure of one class on all of them, while the other members disagree on one
        and agree on the next. So what they all share is this member's cue.
        :class:`~skunderspec.plotting.MemberExampleDisplay` draws them.

        Parameters
        ----------
        n_rows : int, default=5
            The most rows for each member and class, up to 12.

        Returns
        -------
        positions : ndarray of shape (n_members, n_classes, n_rows)
            Positions in ``X_unlabeled``.
        """
        check_parameter("n_rows", n_rows, integer(1, _N_EXAMPLES))
        if self.examples is None:
            return np.empty((len(self.scores), 0, 0), dtype=np.intp)
        return self.examples[..., :n_rows].copy()

    def __repr__(self) -> str:
        table = self.table.sort_values(["rival", "score"], ascending=False)[:_N_PRINTED]
        facts = f"Baseline score {self.baseline_score:.3f}."
        if not np.isnan(self.majority_rate):
            facts += f" Majority rate {self.majority_rate:.3f}."
        if self.feature_names:
            overlaps = self.gradient_overlap[np.triu_indices(len(self.scores), k=1)]
            facts += f" Largest gradient overlap {overlaps.max(initial=0):.3f}."
        lines = [
            f"Degree of underspecification {self.degree}: {self._verdict()}.",
            table.sort_index().reset_index().to_string(index=False, float_format="{:.3f}".format),
            facts,
        ]
        if self.shortcuts:
            lines.insert(1, f"Shown to be a shortcut in the fit: {', '.join(self.shortcuts)}.")
        if len(table) < len(self.scores):
            lines.append(f"See .table for all {len(self.scores)} members.")
        if self.degree > 1 and self.examples is not None:
            lines.append("See .top_rows() for the rows that show each member's cue.")
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.beats_chance is not None and not self.beats_chance.any():
            return "no member beats chance on the validation rows, so the count says nothing"
        if self.degree > 1:
            return f"{self.degree} members fit the validation rows but disagree out of domain"
        if self.rivals:
            return "no two members both fit the validation rows and disagree out of domain"
        return (
            "no member is accurate enough, so the count says little. If the "
            "members hold only parts of cues, pass X_unlabeled to fit, or feature_groups"
        )


def assess(
    comparison: Comparison,
    baseline_score: float,
    outside: np.ndarray,
    *,
    is_unseen: np.ndarray,
    tolerance: float | str,
    min_disagreement: float,
    reliance: tuple[np.ndarray, np.ndarray] | None,
    feature_names: list[str],
    classes: list[Any],
    shortcuts: list[str],
) -> Diagnosis:
    """``outside`` has the members' probabilities on all unlabeled rows, the fitted ones too."""
    scores, is_auto = comparison.scores, isinstance(tolerance, str)
    least = comparison.majority_rate if is_auto else max(baseline_score, *scores) - float(tolerance)
    checks = [[check] if is_auto else [] for check in comparison.against_chance]
    for member, own in enumerate(checks):
        own.append(Check.at_least("accuracy", scores[member], least, f"member {member}"))
    fits = np.array([all(check.passed for check in own) for own in checks])
    name = "excess disagreement with another such member"
    for member, own in enumerate(checks):
        excess, subject = comparison.excess[member, fits].max(initial=0), f"member {member}"
        reached = Check.at_least(name, excess, min_disagreement, subject)
        own.append(reached if fits[member] else Check.not_reached(name, subject))

    rivals, n_members = comparison.distinct_members(fits, min_disagreement), len(scores)
    importances, overlap = reliance or (np.zeros((n_members, 0)), np.full((n_members,) * 2, np.nan))
    return Diagnosis(
        rivals,
        scores,
        baseline_score,
        *comparison.disagreements,
        overlap,
        importances,
        feature_names,
        comparison.beats_chance,
        majority_rate=comparison.majority_rate,
        judged=is_unseen,
        classes=classes,
        examples=_clearest_rows(outside, rivals),
        shortcuts=shortcuts,
        _checks=[check for own in checks for check in own],
    )


def input_names(
    given: Sequence[str] | None, features: Features | None, columns: Any, row_shape: Any
) -> list[str]:
    if features is None:
        names = []
    elif features.group_names is not None:
        names = [f"group {name}" for name in features.group_names]
    elif columns is not None:
        names = columns.tolist()
    else:
        names = [f"x{'_'.join(map(str, place))}" for place in np.ndindex(row_shape)]
    if given is not None and np.shape(given) != (len(names),):
        raise ValueError(
            f"feature_names has shape {np.shape(given)}. Pass a list of {len(names)} names."
        )
    return names if given is None else [str(name) for name in given]


def _clearest_rows(probabilities: np.ndarray, rivals: tuple[int, ...]) -> np.ndarray:
    rows, compared = [], rivals if len(rivals) > 1 else range(len(probabilities))
    for member, own in enumerate(probabilities):
        others = probabilities[[other for other in compared if other != member]]
        others = others.sum(axis=0) / max(1, len(others))
        against, along = (np.argsort(-(own + sign * others).T, axis=1) for sign in (-0.5, 0.5))
        in_turn = np.stack([against, along], axis=2)[:, :_N_EXAMPLES].reshape(len(against), -1)
        rows.append([pd.unique(line)[:_N_EXAMPLES] for line in in_turn])
    return np.array(rows)
