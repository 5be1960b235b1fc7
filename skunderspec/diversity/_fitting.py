"""The third stage of a fit: training the baseline, and the members as the plan says."""

import numpy as np

from skunderspec._nn.training import Objective
from skunderspec.diversity._cues import Grouping
from skunderspec.diversity._masks import Masks, find_masks
from skunderspec.diversity._members import Members, offsets_towards
from skunderspec.diversity._objective import unconstrained
from skunderspec.diversity._plan import MemberPlan, Request
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import MemberTask

_WARM_UP_SHARE = 0.25
# A class is rare below this share of the rows. Its rate is then read from so many of them.
_RARE, _MAX_ROWS_FOR_RATES = 0.05, 100_000


def fit_baseline(task: MemberTask, earlier: Members | None) -> Members:
    network = task.new_networks(1)
    task.train(network if earlier is None else earlier.restore(network), unconstrained, "baseline")
    return finish(task, network)


def fit_members(
    request: Request,
    plan: MemberPlan,
    task: MemberTask,
    objective: Objective,
    earlier: Members | None,
    earlier_masks: Masks | None,
) -> tuple[Members, Masks | None]:
    """Algorithm 1 of the paper. A fit that continues repeats only its last stage."""
    networks, share = task.new_networks(plan.n_members), 1.0
    if earlier is not None:
        earlier.restore(networks)
    elif plan.first_groups is not None and plan.groups is not None:
        networks.restrict(Grouping(plan.groups).masks(plan.first_groups))
        task.train(networks, unconstrained, "warm-up", share := _WARM_UP_SHARE)
        networks.restrict(None)

    fine_tunes = request.fine_tune and plan.independence != "prediction"
    masks = earlier_masks if fine_tunes else None
    if masks is None:
        task.train(networks, objective, "diversity", share)
    if masks is None and task.statistics is not None:
        masks = find_masks(plan, task, networks, request.per_row_masks)
    if masks is not None and fine_tunes:
        masks.train(task, networks, [[member] for member in range(len(networks))], "fine-tuning")
    return finish(task, networks), masks


def finish(task: MemberTask, networks: Networks) -> Members:
    """Store the networks. If a class is rare, first shift their logits to predict its rate.

    The intercept must travel far for a rare class, and weight decay stops it short.
    """
    rows = task.rows
    index = rows.index[:: -(-len(rows) // _MAX_ROWS_FOR_RATES)]
    weights = rows.columns["weight"][index] / rows.columns["weight"][index].sum()
    rates = np.bincount(rows.columns["y"][index], weights, task.n_classes)
    if 0 < rates.min() < _RARE * 2 / task.n_classes:
        logits = task.store(networks).logits(rows.X[index], rows.device)
        networks.shift(offsets_towards(rates, logits, weights))
    return task.store(networks)
