"""The cues of `find_shortcuts`, and the rows and weights that train a member without them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.utils import check_random_state

from skunderspec._evidence import Gain, paired_gain, sample_rows
from skunderspec._nn.inputs import Matrix, read_rows
from skunderspec._nn.module_inputs import ModuleInputs
from skunderspec._validation import Environments
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._side_inputs import SideInputs
from skunderspec.diversity._task import MemberTask, flatten_rows
from skunderspec.shortcuts import ShortcutReport
from skunderspec.shortcuts._find import MAX_CLASSES, MAX_DENSE_CELLS, search_rows
from skunderspec.shortcuts._trials import PRIOR_VARIANCE
from skunderspec.shortcuts._weights import UNKNOWN, balance_classes


@dataclass(frozen=True)
class Removal:
    """The shortcuts in a sample, or if none is shown, the cue that a model leans on most."""

    report: ShortcutReport
    cues: list[int]  # positions in the report
    sample: RowSample
    positions: np.ndarray  # of the sample's rows in the report

    @classmethod
    def search(cls, task: MemberTask, sample: RowSample, side: SideInputs) -> Self | None:
        """None beyond the limits of the search."""
        n_classes = len(np.unique(sample.y))
        if not task.n_classes == n_classes <= MAX_CLASSES or sample.X.size > MAX_DENSE_CELLS:
            return None
        # In their own order and units, so that `find_shortcuts` gives the same report.
        index, sites = np.sort(sample.index), side.sites
        X: Matrix = task.rows.X if len(index) == task.rows.X.shape[0] else task.rows.X[index]
        others = side.X_unlabeled
        if isinstance(others, ModuleInputs):
            others = read_rows(others, sample_rows(others.shape[0], len(index)))
        report = search_rows(
            flatten_rows(X),
            task.rows.columns["y"][index],
            task.rows.columns["weight"][index],
            sites and Environments(sites.names, sites.codes[index]),
            rng=check_random_state(side.random_state),
            X_unlabeled=None if others is None else flatten_rows(others),
            clusters=None if side.clusters is None else side.clusters[index],
            feature_names=side.feature_names,
            verbose=task.settings.verbose,
        )
        evidence = [cue.evidence for cue in report._cues]
        cues = [at for at, found in enumerate(evidence) if found.shown_by]
        cues = cues or [at for at, found in enumerate(evidence) if found.is_leant_on][:1]
        return cls(report, cues, sample, np.searchsorted(index, sample.index))

    @property
    def shown_by(self) -> str | None:
        """What shows a shortcut: "sites", or else "target" for the unlabeled rows."""
        shown = {self.report._cues[at].evidence.shown_by for at in self.cues}
        return next((source for source in ("sites", "target") if source in shown), None)

    @property
    def is_reversed(self) -> bool:
        return any(self.report._cues[at].evidence.is_reversed for at in self.cues)

    @property
    def targets(self) -> np.ndarray:
        """For each row of the sample: its label, and the class that each cue points to."""
        targets, values = [self.sample.y], self.report.values[self.positions]
        for at in self.cues:
            points_to = self.report._cues[at].agrees.argmax(axis=0)
            targets.append(np.where(values[:, at] == UNKNOWN, targets[0], points_to[values[:, at]]))
        return np.column_stack(targets)

    @property
    def expected_hits(self) -> np.ndarray:
        """For each row, the held-out accuracy in its cell of a linear model without the cue."""
        by_cell = self.report._cues[self.cues[0]].accuracies[1]
        return np.nan_to_num(by_cell)[
            self.sample.y, self.report.values[self.positions, self.cues[0]]
        ]

    def gain_of(self, predictions: np.ndarray, rows: np.ndarray) -> Gain:
        """Of predictions for these held-out rows over that model, where the cues tell nothing."""
        y, weights = self.sample.y[rows], self.report.weights(self.cues)[self.positions[rows]]
        gains = (predictions == y) - self.expected_hits[rows]
        return paired_gain(gains, self.sample.units[rows], balance_classes(y, weights))

    def reweighted(self, task: MemberTask, n_members: int) -> MemberTask:
        """The cues are made independent of the label. Member 0 learns it, and the others a cue."""
        rows, index, schedule = task.rows, self.sample.index, task.schedule
        weights, targets = np.zeros(rows.X.shape[0]), np.zeros((rows.X.shape[0], n_members), int)
        weights[index] = self.report.weights(self.cues)[self.positions]
        weights /= weights[index].mean()
        targets[index] = self.targets[:, np.arange(n_members) % (1 + len(self.cues))]
        if task.settings.module is None and task.settings.alpha == "auto":
            # A network that can memorise the few heavy rows ignores their weights. So it shrinks
            # like the search's linear model, but never so far that it would learn nothing.
            ratio = self.sample.scaling.total_variance * np.mean(weights[index] ** 2) / len(index)
            alpha = min(ratio / 2, np.sqrt(ratio)) / PRIOR_VARIANCE
            schedule = replace(schedule, alpha=max(float(alpha), schedule.alpha))
        columns = {"y": rows.columns["y"], "weight": weights, "targets": targets}
        rows = replace(rows, index=np.sort(index), columns=columns)
        return replace(task, rows=rows, schedule=schedule)
