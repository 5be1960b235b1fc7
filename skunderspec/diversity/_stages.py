"""The stages of a fit, in their order: find cues, plan, train the members, assess them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skunderspec._nn.inputs import Matrix
from skunderspec._saving import stored
from skunderspec.diversity._combination import Combination, fit_combination
from skunderspec.diversity._constraints import build_objective
from skunderspec.diversity._cues import Cues, RowSample, find_cues
from skunderspec.diversity._features import Features
from skunderspec.diversity._fitting import fit_baseline, fit_members
from skunderspec.diversity._masks import Masks
from skunderspec.diversity._members import Members, to_probabilities
from skunderspec.diversity._plan import MemberPlan, Request, make_plan
from skunderspec.diversity._task import MemberTask, Schedule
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


def run_stages(
    request: Request,
    task: MemberTask,
    features: Features | None,
    X_unlabeled: Matrix | None,
    device: Any,
    earlier: tuple[Fit, Members, Cues | None] | None,
) -> tuple[Fit, Members, Cues | None]:
    """The fit, the baseline and the cues. A warm start continues those of an ``earlier`` call."""
    last, baseline, cues = earlier or (None, None, None)
    seen, unlabeled = last.seen if last else np.zeros(0, dtype=np.int64), None
    if X_unlabeled is not None:
        unlabeled = Unlabeled.split(X_unlabeled, task.trainer.generator, seen)
    sample = RowSample.draw(task, unlabeled, features.statistics) if features else None
    baseline = fit_baseline(task, baseline)

    if last is None:
        groups = features.group_labels if features else None
        found, cues = find_cues(
            task, sample, unlabeled, request.independence, groups, request.keeps_columns
        )
        plan = make_plan(request, task, sample, found)
    else:
        plan = last.plan.continued(request)

    task = task.with_scaling(plan.scaling)
    objective = build_objective(request, plan, task, sample, unlabeled)
    start = (last.members, last.masks) if last else (None, None)
    members, masks = fit_members(request, plan, task, objective, *start)
    if plan.independence == "prediction" and unlabeled is not None:
        seen = unlabeled.fingerprints_after(seen)

    rows = task.rows
    index = rows.index[:: -(-len(rows) // (_MAX_ROWS if features else _MAX_COSTLY_ROWS))]
    y, weights = rows.columns["y"][index], rows.columns["weight"][index]
    own, plain = (networks.logits(rows.X[index], device) for networks in (members, baseline))
    warn_if_untrained(to_probabilities(own), to_probabilities(plain), y, weights, cues)
    combination = fit_combination(own, plain[0], y, weights)
    return Fit(plan, task.schedule, members, masks, combination, seen), baseline, cues
