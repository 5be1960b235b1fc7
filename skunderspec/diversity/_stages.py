"""The stages of a fit, in their order: find cues, plan, train the members, assess them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skunderspec._evidence import sample_rows
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.schedule import Schedule
from skunderspec._saving import stored
from skunderspec.diversity._algorithm import Masks, make_objective, train_baseline, train_members
from skunderspec.diversity._combination import Combination, fit_combination
from skunderspec.diversity._cues import Cues, find_cues
from skunderspec.diversity._features import Features
from skunderspec.diversity._imitation import PredictionIndependence
from skunderspec.diversity._manifold import fit_manifold
from skunderspec.diversity._members import Members, class_probabilities
from skunderspec.diversity._plan import MemberPlan, Request, make_plan
from skunderspec.diversity._sample import RowSample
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


def run_stages(
    request: Request,
    task: MemberTask,
    features: Features | None,
    X_unlabeled: Matrix | None,
    clusters: np.ndarray | None,
    device: Any,
    earlier: tuple[Fit, Members, Cues | None] | None,
) -> tuple[Fit, Members, Cues | None]:
    """The fit, the baseline and the cues. A warm start continues those of an ``earlier`` call."""
    last, baseline, cues = earlier or (None, None, None)
    seen, unlabeled = last.seen if last else np.zeros(0, dtype=np.int64), None
    if X_unlabeled is not None:
        unlabeled = Unlabeled.split(X_unlabeled, task.trainer.generator, seen)
    sample = RowSample.draw(task, unlabeled, clusters)
    baseline = train_baseline(task, baseline)

    if last is None:
        groups = features.group_labels if features else None
        found, cues = find_cues(
            task, sample, unlabeled, request.independence, groups, request.keeps_columns
        )
        plan = make_plan(request, task, sample, found)
    else:
        plan = last.plan.continued(request)

    task = task.with_scaling(plan.scaling)
    of_predictions = None
    if plan.independence == "prediction" and unlabeled is not None:
        of_predictions = PredictionIndependence.on(task, unlabeled, plan.reader)
        seen = unlabeled.fingerprints_after(seen)
    objective = make_objective(
        plan, task, fit_manifold(request, plan, task, sample), of_predictions
    )
    start = (last.members, last.masks) if last else (None, None)
    members, masks = train_members(plan, task, objective, *start)

    rows = task.rows
    index = rows.index[sample_rows(len(rows), _MAX_ROWS if features else _MAX_COSTLY_ROWS)]
    y, weights = rows.columns["y"][index], rows.columns["weight"][index]
    own, plain = (networks.logits(rows.X[index], device) for networks in (members, baseline))
    warn_if_untrained(class_probabilities(own), class_probabilities(plain), y, weights, cues)
    combination = fit_combination(own, plain[0], y, weights)
    class_shares = np.bincount(y, weights, task.n_classes) / weights.sum()
    return Fit(plan, task.schedule, members, masks, combination, seen, class_shares), baseline, cues
