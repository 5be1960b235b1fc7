"""The stages of a fit, in their order: find cues, plan, train the members, assess them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skunderspec._evidence import sample_rows
from skunderspec._nn.schedule import Schedule
from skunderspec._saving import stored
from skunderspec.diversity._algorithm import Masks, make_objective, train_baseline, train_members
from skunderspec.diversity._combination import Combination, fit_combination
from skunderspec.diversity._cues import Cues, Removal, find_cues
from skunderspec.diversity._features import Features
from skunderspec.diversity._imitation import PredictionIndependence
from skunderspec.diversity._manifold import fit_manifold
from skunderspec.diversity._members import Members, class_probabilities
from skunderspec.diversity._plan import MemberPlan, make_plan
from skunderspec.diversity._request import Request
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._side_inputs import SideInputs
from skunderspec.diversity._task import MemberTask
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.diversity._warnings import warn_if_untrained

# The rows on which members are assessed: fewer where a module must read them.
_MAX_ROWS, _MAX_COSTLY_ROWS = 10_000, 1_000


@stored("ensemble fit")
@dataclass(frozen=True)
class Fit:
    plan: MemberPlan
    schedule: Schedule | None
    members: Members
    masks: Masks | None  # None if X has no features to divide
    combination: Combination
    seen: np.ndarray  # fingerprints of the unlabeled rows that the members were fitted on
    class_shares: np.ndarray | None = None
    shown_by: str | None = None  # what shows a shortcut: "sites" or "target"


def run_stages(
    request: Request,
    task: MemberTask,
    features: Features | None,
    side: SideInputs,
    device: Any,
    earlier: tuple[Fit, Members, Cues | None] | None,
) -> tuple[Fit, Members, Cues | None]:
    """The fit, the baseline and the cues. A warm start continues those of an ``earlier`` call."""
    last, baseline, cues = earlier or (None, None, None)
    seen, unlabeled = last.seen if last else np.zeros(0, dtype=np.int64), None
    if side.X_unlabeled is not None:
        unlabeled = Unlabeled.split(side.X_unlabeled, task.trainer.generator, seen)
    sample = RowSample.draw(task, unlabeled, side)
    is_searched = last is None or side.sites or last.plan.independence == "reweighting"
    removal = Removal.search(task, sample, side) if sample and is_searched else None
    if last is not None:
        _refuse_other_cues(last, removal)
    baseline = train_baseline(task, baseline)

    if last is None:
        groups = features.group_labels if features else None
        found, cues = find_cues(request, task, sample, unlabeled, groups, removal)
        plan = make_plan(request, task, sample, found)
        shown_by = removal.shown_by if removal else None
    else:
        plan, shown_by = last.plan.continued(request), last.shown_by

    rows, schedule, task = task.rows, task.schedule, task.with_scaling(plan.scaling)
    if plan.independence == "reweighting" and removal is not None:
        task = removal.reweighted(task, plan.n_members)
    elif plan.independence == "cosine" and request.independence == "auto":
        task = task.shortened()  # no cue was found that the many members could converge on
    of_predictions = None
    if plan.independence == "prediction" and unlabeled is not None:
        of_predictions = PredictionIndependence.on(task, unlabeled, plan.reader)
        seen = unlabeled.fingerprints_after(seen)
    objective = make_objective(
        plan, task, fit_manifold(request, plan, task, sample), of_predictions
    )
    start = (last.members, last.masks) if last else (None, None)
    members, masks = train_members(plan, task, objective, *start)

    index = rows.index[sample_rows(len(rows), _MAX_ROWS if features else _MAX_COSTLY_ROWS)]
    y, weights = rows.columns["y"][index], rows.columns["weight"][index]
    own, plain = (networks.logits(rows.X[index], device) for networks in (members, baseline))
    warn_if_untrained(class_probabilities(own), class_probabilities(plain), y, weights, cues)
    combination = fit_combination(own, plain[0], y, weights)
    class_shares = np.bincount(y, weights, task.n_classes) / weights.sum()
    return (
        Fit(plan, schedule, members, masks, combination, seen, class_shares, shown_by),
        baseline,
        cues,
    )


def _refuse_other_cues(last: Fit, removal: Removal | None) -> None:
    """A warm start keeps the members' cues, so the new rows must not call for others."""
    if removal and removal.shown_by == "sites" and not last.shown_by:
        change = "showed no shortcut, and these sites do"
    elif last.plan.independence == "reweighting" and not (removal and removal.cues):
        change = "reweighted its rows against a cue that these rows do not show"
    else:
        return
    raise ValueError(f"warm_start=True continues a fit that {change}. Set warm_start=False.")
