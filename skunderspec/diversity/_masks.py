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
from skunderspec.diversity._networks import Networks
from skunderspec.diversity._objective import log_loss, unconstrained
from skunderspec.diversity._penalties import group_sums
from skunderspec.diversity._start import Start
from skunderspec.diversity._trainer import Trainer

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
        self, trainer: Trainer, networks: Networks, teams: Sequence[Sequence[int]], stage: str
    ) -> None:
        """Train network i on the inputs that belong to any member of ``teams[i]``."""
        networks.restrict(np.stack([self.owned[list(team)].any(axis=0) for team in teams]))
        trainer.run(networks, unconstrained, stage)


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
        self, trainer: Trainer, networks: Networks, teams: Sequence[Sequence[int]], stage: str
    ) -> None:
        """Train network i on the inputs of ``teams[i]``, with other rows' values elsewhere."""
        device, n_groups = trainer.rows.device, int(self.labels.max()) + 1
        source = self.source.load(device, trainer.rows.dtype)
        # Shared inputs form one last group, whose owner is one last member that is in every team.
        labels = torch.tensor(self.labels % (n_groups + 1), dtype=torch.int64, device=device)
        in_team = [np.isin(range(len(source) + 1), [*team, len(source)]) for team in teams]
        membership = torch.tensor(np.array(in_team), device=device)
        is_grouped = not np.array_equal(self.labels, np.arange(len(self.labels)))

        def objective(networks: Networks, batch: Batch) -> dict[str, Tensor]:
            x = batch["x"].flatten(1)
            reliance = source.with_gradients(x)[1].dense().detach().abs()
            if is_grouped:
                owners = group_sums(reliance, labels, n_groups + 1).max(dim=0).indices
                owners = owners[:, labels].masked_fill(labels == n_groups, len(source))
            else:
                owners = reliance.max(dim=0).indices
            # Batches are shuffled, so the previous row is a random one.
            masked = torch.where(membership[:, owners], x, x.roll(1, dims=0))
            return {"prediction": log_loss(networks(masked), batch)}

        trainer.run(networks, objective, stage)


Masks = FixedMasks | RowMasks


def find_masks(start: Start) -> Masks:
    """Give each group of inputs to the member that relies on it most, on average or by row."""
    trainer, networks = start.trainer, start.networks
    n_inputs = int(np.prod(trainer.rows.row_shape))
    labels = np.arange(n_inputs) if start.grouping is None else start.grouping.labels
    if trainer.settings.per_row_masks:
        return RowMasks(trainer.store(networks), labels)

    reliance = np.zeros((len(networks), n_inputs))
    for batch in islice(trainer.rows.shuffled(trainer.batch_size, trainer.generator), _N_BATCHES):
        gradients = networks.with_gradients(batch["x"].flatten(1))[1].dense()
        reliance += to_numpy(gradients.abs().sum(dim=1))
    shares = np.stack([np.bincount(labels[labels >= 0], row[labels >= 0]) for row in reliance])
    shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    owned = shares == shares.max(axis=0)
    if start.independence == "support":
        owned &= shares > _MIN_SHARE
    # No member goes without, even if it must share its favourite group.
    without = np.flatnonzero(~owned.any(axis=1))
    owned[without, shares[without].argmax(axis=1)] = True
    return FixedMasks(owned[:, labels] | (labels < 0), trainer.rows.scaling)
