"""Which inputs belong to which member (Eq. 5), and training on those inputs alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.scaling import Scaling
from skunderspec._saving import stored
from skunderspec.diversity._members import Members
from skunderspec.diversity._objective import fit_terms, unconstrained
from skunderspec.diversity._plan import MemberPlan
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import MemberTask
from skunderspec.losses._member_penalties import group_sums

# A group on which even its keenest member spends less than this is left to nobody.
_MIN_SHARE = 0.2
_N_BATCHES = 8


@stored("fixed masks")
@dataclass(frozen=True)
class FixedMasks:
    """The same inputs in every row. A member cannot see the others at all, even in prediction."""

    owned: np.ndarray  # (n_members, n_inputs)
    scaling: Scaling | None

    def train(
        self, task: MemberTask, networks: Networks, teams: Sequence[Sequence[int]], stage: str
    ) -> None:
        """Train network i on the inputs that belong to any member of ``teams[i]``."""
        networks.restrict(np.stack([self.owned[list(team)].any(axis=0) for team in teams]))
        task.train(networks, unconstrained, stage)


@stored("row masks")
@dataclass(frozen=True)
class RowMasks:
    """In each row, an input belongs to the member with the largest gradient there.

    The masks are worked out batch by batch, from the members as they were before fine-tuning.
    """

    source: Members
    labels: np.ndarray  # each input's group, or -1 if all members share it

    @property
    def scaling(self) -> Scaling | None:
        return self.source.scaling

    def train(
        self, task: MemberTask, networks: Networks, teams: Sequence[Sequence[int]], stage: str
    ) -> None:
        """Train network i on the inputs of ``teams[i]``, with other rows' values elsewhere."""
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
    """Give each group of inputs to the member that relies on it most, on average or by row."""
    n_inputs = int(np.prod(task.rows.row_shape))
    labels = np.arange(n_inputs) if plan.groups is None else plan.groups
    if per_row:
        copies = task.store(networks).restore(task.new_networks(len(networks)))
        return RowMasks(task.store(copies), labels)

    reliance = np.zeros((len(networks), n_inputs))
    for batch in islice(task.batches(task.rows), _N_BATCHES):
        gradients = networks.with_gradients(networks.read(batch))[1].dense()
        reliance += to_numpy(gradients.abs().sum(dim=1))
    shares = np.stack([np.bincount(labels[labels >= 0], row[labels >= 0]) for row in reliance])
    shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    owned = shares == shares.max(axis=0)
    if plan.independence == "support":
        owned &= shares > _MIN_SHARE
    # No member goes without, even if it must share its favourite group.
    without = np.flatnonzero(~owned.any(axis=1))
    owned[without, shares[without].argmax(axis=1)] = True
    return FixedMasks(owned[:, labels] | (labels < 0), task.rows.scaling)
