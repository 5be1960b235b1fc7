"""What the search for shortcuts found, as the user sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from skunderspec._evidence import Check, checks_table
from skunderspec._parameters import NONE, Rule, check_parameter, integer, number, one_of
from skunderspec._rows import count_rows
from skunderspec._saving import Saved
from skunderspec._validation import quote
from skunderspec.shortcuts._features import Features, as_rows
from skunderspec.shortcuts._record import CueRecord, read_cue, where_it_holds
from skunderspec.shortcuts._weights import (
    UNKNOWN,
    balance_classes,
    count_cells,
    removal_weights,
    shrink,
    within_sites,
)
from skunderspec.shortcuts._words import CHECK_NAMES, explain

CLASS_WEIGHT = (
    NONE
    | one_of("balanced")
    | Rule(
        "a dict from class to a positive weight",
        lambda value: (
            isinstance(value, Mapping) and all(map(number(0, strict=True).accepts, value.values()))
        ),
    )
)
_NUMBERS = ["agreement", "accuracy_holds", "accuracy_fails", "gain"]


@dataclass(frozen=True, repr=False, eq=False)
class ShortcutReport(Saved):
    """The cues that :func:`find_shortcuts` found. Print it for a summary.

    A cue takes one of a few values in each row. It *holds* in a row if that value is more common
    in the row's class than in the classes on average, and otherwise it *fails*. Each method takes
    a cue by its name, or by its position in ``table``.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_cues)
        What each cue shows in each row, as a position in :meth:`levels`, or -1 where it is unknown.
    classes : ndarray
        The sorted labels.
    environments : ndarray or None
        The sorted sites, if there were at least two.
    """

    classes: np.ndarray
    environments: np.ndarray | None
    values: np.ndarray
    _cues: list[CueRecord]
    _features: Features | None
    _y: np.ndarray  # UNKNOWN in rows of weight 0
    _weights: np.ndarray
    _sites: np.ndarray | None
    _clarity: np.ndarray
    _method: str  # how the estimator is best reweighted
    _has_target: bool

    @property
    def table(self) -> pd.DataFrame:
        """A row for each cue: the shortcuts, the suspects and the rest, the most harmful first.

        Accuracies are cross-validated, with the classes given equal weight.

        - ``name``: the column, word or attribute that the cue follows, or "hidden cue 1".
        - ``agreement``: the share of the rows in which it holds.
        - ``accuracy_holds``, ``accuracy_fails``: the model's accuracy in those and in the others.
        - ``gain``, ``gain_error``: how much removing the cue raises the accuracy among rows where
          it is independent of the label, and the standard error. NaN if it hardly ever fails.
          A further unstable cue is measured with the first shortcut removed.
        - ``verdict``: "shortcut" if the model leans on it and it is shown to be unstable,
          "suspect" if the model leans on it and its removal may gain, and otherwise "harmless".
        - ``p_value``: of the hypothesis that its odds ratio with the label is the same at all
          sites.
        - ``left_in_target``: the share of its tie to the label that is left in ``X_unlabeled``.
          It is 0 if the cue tells nothing there, and negative if it is reversed.
        - ``kind``: "column", "hidden" or "attribute".
        - ``description``: the cue in words, such as "lactate is missing".
        """
        known = self._weights @ (self.values != UNKNOWN)
        agreements = self._weights @ self.holds / np.where(known > 0, known, np.nan)
        rows = [
            {
                "name": cue.name,
                "agreement": agreement,
                "accuracy_holds": cue.evidence.holds,
                "accuracy_fails": cue.evidence.fails,
                "gain": cue.evidence.gain,
                "verdict": cue.evidence.verdict,
                "gain_error": cue.evidence.gain_error,
                "p_value": cue.evidence.p_value,
                "left_in_target": cue.evidence.left,
                "kind": cue.kind,
                "description": cue.description,
            }
            for cue, agreement in zip(self._cues, agreements, strict=True)
        ]
        more = ["gain_error", "p_value", "left_in_target"]
        columns = ["name", *_NUMBERS, "verdict", *more, "kind", "description"]
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(_NUMBERS + more, float))

    @property
    def holds(self) -> np.ndarray:
        """Whether each cue holds in each row, of shape (n_samples, n_cues)."""
        holds = np.zeros(self.values.shape, dtype=bool)
        for at, cue in enumerate(self._cues):
            holds[:, at] = where_it_holds(cue.agrees, self._y, self.values[:, at])
        return holds

    @property
    def fails(self) -> np.ndarray:
        """Whether each cue fails in each row. Where its value is unknown, it does neither."""
        return ~self.holds & (self.values != UNKNOWN) & (self._y != UNKNOWN)[:, None]

    def levels(self, cue: int | str) -> list[str]:
        """The words for each of a cue's values."""
        return list(self._cues[self._position(cue)].levels)

    def cells(self, cue: int | str) -> pd.DataFrame:
        """A row for each class and value of a cue.

        It has the number of ``rows``, whether the cue ``holds`` there, and the held-out accuracy
        of the plain model and of the one with the cue removed.
        """
        at, used = self._position(cue), self._y != UNKNOWN
        record = self._cues[at]
        counts = count_cells(self._y[used], self.values[used, at], None, record.agrees.shape)
        columns = {
            "rows": counts,
            "holds": record.agrees,
            "accuracy": record.accuracies[0],
            "accuracy_removed": record.accuracies[1],
        }
        index = pd.MultiIndex.from_product([self.classes, record.levels], names=["class", "value"])
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, index)

    def by_environment(self, cue: int | str) -> pd.DataFrame:
        """For each site, the ``rows`` in which a cue is known and its ``agreement`` in them."""
        by_site = self._cues[self._position(cue)].by_site
        if by_site is None:
            raise ValueError("The search had no sites. Pass groups with at least two.")
        rows, holding, _ = by_site
        columns = {"rows": rows.astype(int), "agreement": holding / np.where(rows, rows, np.nan)}
        return pd.DataFrame(columns, pd.Index(self.environments, name="environment"))

    def checks(self, cue: int | str) -> pd.DataFrame:
        """The conditions behind a cue's verdict, and whether each passed."""
        record, checks = self._cues[self._position(cue)], []
        evidence = record.evidence
        for limits, is_given in (
            (evidence.reliance, True),
            (evidence.sites, self._sites is not None),
            (evidence.target, self._has_target),
        ):
            for key, limit in limits.items():
                make = Check.at_most if limit.is_upper else Check.at_least
                checks.append(
                    make(CHECK_NAMES[key], limit.value, limit.limit, record.name)
                    if is_given and not np.isnan(limit.value + limit.limit)
                    else Check.not_reached(CHECK_NAMES[key], record.name)
                )
        return checks_table(checks)

    def top_rows(
        self,
        cue: int | str,
        n: int = 10,
        *,
        value: int | str | None = None,
        label: Any = None,
        holds: bool | None = None,
    ) -> np.ndarray:
        """The positions of the rows that show a cue most clearly. Look at them to name it.

        Parameters
        ----------
        cue : int or str
        n : int, default=10
            The most rows to give.
        value : int or str, default=None
            Which value they show, as in ``values`` or :meth:`levels`. None is the last, unless
            ``holds`` is given.
        label : default=None
            Only rows of this class.
        holds : bool, default=None
            Only rows in which the cue holds, or only those in which it fails.

        Returns
        -------
        rows : ndarray of shape (at most n,)
        """
        check_parameter("n", n, integer(1))
        at, chosen = self._position(cue), self._y != UNKNOWN
        levels = self._cues[at].levels
        if holds is not None:
            chosen &= (self.holds if holds else self.fails)[:, at]
        if value is not None or holds is None:
            code = len(levels) - 1 if value is None else _find(value, levels, "value")
            chosen &= self.values[:, at] == code
        if label is not None:
            if label not in self.classes.tolist():
                raise ValueError(f"label must be one of {quote(self.classes, 20)}; got {label!r}.")
            chosen &= self._y == self.classes.tolist().index(label)
        rows = np.flatnonzero(chosen)
        return rows[np.argsort(-self._clarity[rows, at], kind="stable")[:n]]

    def transform(self, X: Any) -> np.ndarray:
        """What each cue shows in other rows, of shape (n_samples, n_cues).

        Hidden cues and attributes are inferred from ``X`` alone. ``values`` also had the labels,
        so the two may differ in doubtful rows.
        """
        X = as_rows(X)
        values = np.zeros((count_rows(X), len(self._cues)), dtype=np.intp)
        if self._features is not None:
            for rows, block in self._features.blocks(X, np.arange(len(values))):
                values[rows] = np.column_stack([read_cue(c.reader, block)[0] for c in self._cues])
        return values

    def weights(
        self, cues: int | str | Sequence[int | str], class_weight: str | Mapping | None = None
    ) -> np.ndarray:
        """Row weights under which these cues are independent of the label, for any training loop.

        They include ``sample_weight``. Each class keeps its share, unless ``class_weight`` is
        "balanced" or a dict from class to weight. Unequal weights carry less information, so their
        sum falls with the effective number of rows.
        """
        check_parameter("class_weight", class_weight, CLASS_WEIGHT)
        cues = [cues] if isinstance(cues, str | Integral) else cues
        positions, used = [self._position(cue) for cue in cues], self._y != UNKNOWN  # type: ignore
        y, original = self._y[used], self._weights[used]
        weights = self._weigh_classes(y, original, class_weight)
        if positions:
            values = [self.values[used, at] for at in positions]
            start = np.ones(len(y))
            for at, column in zip(positions, values, strict=True):
                if self._sites is not None and self._cues[at].evidence.differs_by_site:
                    start *= within_sites(y, column, self._sites[used], original)
            weights = shrink(removal_weights(y, values, weights, start), original)
        result = np.zeros(len(used))
        result[used] = weights
        return result

    def _weigh_classes(
        self, y: np.ndarray, weights: np.ndarray, class_weight: str | Mapping | None
    ) -> np.ndarray:
        if not isinstance(class_weight, Mapping):
            return weights if class_weight is None else balance_classes(y, weights)
        classes = self.classes.tolist()
        unknown = [label for label in class_weight if label not in classes]
        if unknown and not all(label in class_weight for label in classes):
            raise ValueError(
                f"class_weight names {quote(unknown)}, but the classes are {quote(classes, 20)}."
            )
        return weights * np.array([class_weight.get(label, 1) for label in classes])[y]

    def _position(self, cue: int | str) -> int:
        return _find(cue, [record.name for record in self._cues], "cue")

    def __repr__(self) -> str:
        if not self._cues:
            return "Found no cue that agrees with the label often enough to judge."
        table = self.table
        shown = table[["name", *_NUMBERS, "verdict"]].to_string(float_format="{:z.2f}".format)
        notes = [
            fill(text, 88, subsequent_indent="  ", break_on_hyphens=False)
            for text in explain(self._cues, self.environments, self._has_target)
        ]
        return "\n".join([shown, "", *notes])


def _find(key: Any, names: list[str], what: str) -> int:
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, Integral) and 0 <= int(key) < len(names):
        return int(key)
    raise ValueError(
        f"There is no {what} {key!r}. Give one of the {len(names)} by its position, or by its "
        f"name: {quote(names, 20) or 'none was found'}."
    )
