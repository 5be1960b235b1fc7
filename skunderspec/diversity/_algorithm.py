"""The method of Teney et al. for a resolved plan: Eq. 3, Eq. 5 and Algorithm 1.

With g_m the input gradient of member m, the M members minimise (Eq. 3)

    mean_m loss(y, f_m)  +  w_independence / M² Σ_{m≠n} cos²(g_m, g_n)
                         +  w_manifold mean_m ‖proj(x, g_m) − g_m‖²

Each input then goes to the member that relies on it most (Eq. 5). The members are fine-tuned on
their own inputs, and the best are merged into one network for as long as that gains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.scaling import Scaling
from skunderspec._nn.training import Objective
from skunderspec._saving import stored
from skunderspec.diversity._manifold import ManifoldConstraint
from skunderspec.diversity._members import Members
from skunderspec.diversity._plan import MemberPlan
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import MemberTask, fit_terms, unconstrained
from skunderspec.diversity._unmixing import Unmixing
from skunderspec.losses._member_penalties import (
    Gradients,
    LinearMap,
    cosine_penalty,
    group_sums,
    manifold_penalty,
    support_penalty,
)

Teams = Sequence[Sequence[int]]  # for each network, the members whose inputs it may see


@dataclass(frozen=True)
class DiversityObjective:
    """Eq. 3. The hard constraint drops its last term, and projects the gradients in the second."""

    independence_weight: float
    dependence: Callable[[Gradients], Tensor] = cosine_penalty  # of the members, in each row
    manifold: ManifoldConstraint | None = None
    constrained: LinearMap | None = None  # the part of a gradient that the penalties act on
    # Takes the place of `dependence`, for members that differ in their predictions instead.
    of_predictions: Callable[[Networks, Batch, Tensor], Tensor] | None = None

    def __call__(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        x, weights, manifold = networks.read(batch), batch["weight"], self.manifold
        compares_gradients = self.independence_weight and not self.of_predictions
        if compares_gradients or manifold:
            logits, gradients = networks.with_gradients(x, batch["y"])
            gradients = gradients.map(self.constrained) if self.constrained else gradients
        else:
            logits = networks(x)
        terms = fit_terms(logits, batch)

        if manifold:
            located, project = manifold.locate(gradients, x)
            if manifold.weight is None:
                gradients = located.map(project)
            else:
                strays = manifold_penalty(located, project)
                terms["manifold"] = manifold.weight * (strays * weights).mean()
        if compares_gradients:
            dependence = (self.dependence(gradients) * weights).mean()
            terms["independence"] = self.independence_weight * dependence
        elif self.independence_weight and self.of_predictions:
            dependence = self.of_predictions(networks, batch, logits)
            terms["independence"] = self.independence_weight * dependence
        return terms


def make_objective(
    plan: MemberPlan,
    task: MemberTask,
    manifold: ManifoldConstraint | None = None,
    of_predictions: Callable[[Networks, Batch, Tensor], Tensor] | None = None,
) -> DiversityObjective:
    device, dependence, constrained = task.rows.device, cosine_penalty, None
    if plan.independence == "support" and plan.groups is not None:
        groups = torch.tensor(plan.groups[plan.constrained], dtype=torch.int64, device=device)
        n_groups = int(plan.groups.max()) + 1

        def dependence(gradients: Gradients) -> Tensor:
            return support_penalty(gradients, groups, n_groups)

    # Along a constant input, gradients could differ without changing any prediction.
    varies = np.ones(np.prod(task.rows.row_shape), dtype=bool)
    if task.statistics is not None and not isinstance(plan.scaling, Unmixing):
        varies = task.statistics.gain > 0
    if len(kept := np.arange(len(varies))[plan.constrained]) < len(varies) or not varies.all():
        inputs, mask = torch.tensor(kept, device=device), task.place(varies[kept])

        def constrained(vectors: Tensor) -> Tensor:
            return vectors.index_select(-1, inputs) * mask

    weight = plan.independence_weight
    return DiversityObjective(weight, dependence, manifold, constrained, of_predictions)


@stored("fixed masks")
@dataclass(frozen=True)
class FixedMasks:
    """Eq. 5 on the mean gradient. A member cannot see the other inputs, even in prediction."""

    owned: np.ndarray  # (n_members, n_inputs)
    scaling: Scaling | None

    def train(self, task: MemberTask, networks: Networks, teams: Teams, stage: str) -> None:
        networks.restrict(np.stack([self.owned[list(team)].any(axis=0) for team in teams]))
        task.train(networks, unconstrained, stage)


@stored("row masks")
@dataclass(frozen=True)
class RowMasks:
    """Eq. 5 in each row, from the gradients of the members as they were before fine-tuning."""

    source: Members
    labels: np.ndarray  # each input's group, or -1 if all members share it

    @property
    def scaling(self) -> Scaling | None:
        return self.source.scaling

    def train(self, task: MemberTask, networks: Networks, teams: Teams, stage: str) -> None:
        """An input that a network may not see gets the value of another row."""
        device, n_groups = task.rows.device, int(self.labels.max()) + 1
        source = self.source.networks.load(device, task.rows.dtype)
        # Shared inputs form one last group, whose owner is one last member that is in every team.
        labels = torch.tensor(self.labels % (n_groups + 1), dtype=torch.int64, device=device)
        in_team = [np.isin(range(len(source) + 1), [*team, len(source)]) for team in teams]
        membership = torch.tensor(np.array(in_team), device=device)
        is_grouped = not np.array_equal(self.labels, np.arange(len(self.labels)))

        def objective(networks: Networks, batch: Batch) -> dict[str, Tensor]:
            x = networks.read(batch)
            reliance = source.with_gradients(x)[1].dense().detach().abs()
            if is_grouped:
                owners = group_sums(reliance, labels, n_groups + 1).max(dim=0).indices
                owners = owners[:, labels].masked_fill(labels == n_groups, len(source))
            else:
                owners = reliance.max(dim=0).indices
            # Batches are shuffled, so the previous row is a random one.
            masked = torch.where(membership[:, owners], x, x.roll(1, dims=0))
            return fit_terms(networks(masked), batch)

        task.train(networks, objective, stage)


Masks = FixedMasks | RowMasks


def find_masks(plan: MemberPlan, task: MemberTask, networks: Networks, per_row: bool) -> Masks:
    """Eq. 5: give each group of inputs to the member that relies on it most."""
    n_inputs = int(np.prod(task.rows.row_shape))
    labels = np.arange(n_inputs) if plan.groups is None else plan.groups
    if per_row:
        copies = task.store(networks).restore(task.new_networks(len(networks)))
        return RowMasks(task.store(copies), labels)

    reliance = np.zeros((len(networks), n_inputs))
    for batch in islice(task.batches(task.rows), 8):
        gradients = networks.with_gradients(networks.read(batch))[1].dense()
        reliance += to_numpy(gradients.abs().sum(dim=1))
    shares = np.stack([np.bincount(labels[labels >= 0], row[labels >= 0]) for row in reliance])
    shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    owned = shares == shares.max(axis=0)
    if plan.independence == "support":
        owned &= shares > 0.2  # a group that nobody relies on much is left to nobody
    # No member goes without, even if it must share its favourite group.
    without = np.flatnonzero(~owned.any(axis=1))
    owned[without, shares[without].argmax(axis=1)] = True
    return FixedMasks(owned[:, labels] | (labels < 0), task.rows.scaling)


def train_baseline(task: MemberTask, earlier: Members | None = None) -> Members:
    network = task.new_networks(1)
    task.train(network if earlier is None else earlier.restore(network), unconstrained, "baseline")
    return task.finish(network)


def train_members(
    plan: MemberPlan,
    task: MemberTask,
    objective: Objective,
    earlier: Members | None = None,
    earlier_masks: Masks | None = None,
) -> tuple[Members, Masks | None]:
    """Algorithm 1, up to the fine-tuned members. A warm start repeats only its last stage."""
    networks, share = task.new_networks(plan.n_members), 1.0
    if earlier is not None:
        earlier.restore(networks)
    elif plan.first_groups is not None and plan.groups is not None:
        # Each member starts on one group of inputs, and then needs fewer steps of Eq. 3.
        networks.restrict((plan.groups == plan.first_groups[:, None]) | (plan.groups < 0))
        task.train(networks, unconstrained, "warm-up", share := 0.25)
        networks.restrict(None)

    masks = earlier_masks if plan.fine_tune else None
    if masks is None:
        task.train(networks, objective, "diversity", share)
    if masks is None and task.statistics is not None and plan.independence != "reweighting":
        masks = find_masks(plan, task, networks, plan.per_row_masks)
    if masks is not None and plan.fine_tune:
        masks.train(task, networks, [[member] for member in range(len(networks))], "fine-tuning")
    return task.finish(networks), masks


def distill(
    members: Members, masks: Masks, task: MemberTask, score: Callable[[Members], tuple[float, ...]]
) -> tuple[Members, tuple[int, ...]]:
    """The end of Algorithm 1: merge the best network with the next member, while that gains.

    Returns the best network and the members that it stands for. A ``score`` is followed by
    whatever breaks its ties.
    """
    task = task.trial().with_scaling(masks.scaling)
    scores = [score(members.subset([member])) for member in range(len(members))]
    first, *others = sorted(range(len(members)), key=scores.__getitem__, reverse=True)
    best, best_score, team = members.subset([first]), scores[first][0], [first]
    for member in others:
        network = task.new_networks(1)
        masks.train(task, network, [[*team, member]], "distillation")
        merged = task.finish(network)
        if (merged_score := score(merged)[0]) <= best_score:
            break
        best, best_score, team = merged, merged_score, [*team, member]
    return best, tuple(sorted(team))
