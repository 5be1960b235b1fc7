"""The penalties that CLOvE is compared with: IRMv1, V-REx, GroupDRO and CORAL."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from skunderspec._parameters import BOOLEAN, check_parameter, integer, number
from skunderspec._validation import MAX_ENVIRONMENTS
from skunderspec.losses._batch import EnvironmentLoss, per_row
from skunderspec.losses._penalties import (
    Partition,
    coral_penalty,
    irm_penalty,
    log_losses,
    vrex_penalty,
)


class IRMv1Loss(EnvironmentLoss):
    """The squared slope of each environment's log loss in the scale of the logits.

    Call it as ``(logits, y, groups)``. It is from Arjovsky et al., "Invariant Risk Minimization",
    who sum over the environments. This is their mean, as in DomainBed, so with E environments of
    one size it is 1 / E of the paper's. Unequal ones are weighted by their shares of the batch.

    Parameters
    ----------
    unbiased : bool, default=False
        Leave out each row's product with itself, which is sampling noise. That suits minibatches,
        and the penalty may then fall below 0. DomainBed multiplies the slopes of two halves of
        the batch to the same end; for m rows in an environment, this is (m - 1) / m of that on
        average.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import IRMv1Loss
    >>> logits, y = torch.tensor([2.0, 2.0, 2.0, 2.0]), torch.tensor([1, 1, 1, 0])
    >>> print(f"{IRMv1Loss()(logits, y, ['a', 'a', 'b', 'b']):.3f}")
    0.318
    """

    def __init__(self, *, unbiased: bool = False) -> None:
        super().__init__()
        check_parameter("unbiased", unbiased, BOOLEAN)
        self.unbiased = unbiased

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        return irm_penalty(outputs, y, rows, unbiased=self.unbiased)


class VRExLoss(EnvironmentLoss):
    """The variance of the environments' log losses, called as ``(logits, y, groups)``.

    It is from Krueger et al., "Out-of-Distribution Generalization via Risk Extrapolation". With
    environments of one size it equals DomainBed's, which divides by their number. Unequal ones
    are weighted by their shares of the batch. The paper adds it to the *sum* of E environments'
    losses, so its weight is E times the one that goes with their mean.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import VRExLoss
    >>> logits, y = torch.tensor([2.0, 2.0, 2.0, 2.0]), torch.tensor([1, 1, 1, 0])
    >>> print(f"{VRExLoss()(logits, y, ['a', 'a', 'b', 'b']):.3f}")
    0.250
    """

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        return vrex_penalty(rows.means(log_losses(outputs, y)), rows)


class GroupDROLoss(EnvironmentLoss):
    """What weighting the environments towards the worst adds to the mean log loss.

    Call it as ``(logits, y, groups)``, with environments numbered from 0, and add it to the mean
    log loss with a weight of 1. The sum is the objective of Sagawa et al., "Distributionally
    Robust Neural Networks for Group Shifts". The environments start with equal weights, whatever
    their sizes. Each call in training mode multiplies each weight by ``exp(step_size * loss)``.
    Those in the batch share the weight that they had between them, so an absent one loses none;
    in the authors' code it does.

    Parameters
    ----------
    n_environments : int
        How many environments there are, in a batch or not.
    step_size : float, default=0.01
        How fast the weights move.

    Attributes
    ----------
    weights : Tensor of shape (n_environments,)
        The environments' weights, which sum to 1. ``state_dict`` holds their logarithms.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import GroupDROLoss
    >>> logits, y = torch.tensor([2.0, 2.0, 2.0, 2.0]), torch.tensor([1, 1, 1, 0])
    >>> penalty = GroupDROLoss(2, step_size=1.0)
    >>> print(f"{penalty(logits, y, torch.tensor([0, 0, 1, 1])):.3f}", penalty.weights)
    0.231 tensor([0.2689, 0.7311])
    """

    log_weights: Tensor

    def __init__(self, n_environments: int, *, step_size: float = 0.01) -> None:
        super().__init__()
        check_parameter("n_environments", n_environments, integer(1, MAX_ENVIRONMENTS))
        check_parameter("step_size", step_size, number(0))
        self.step_size = step_size
        self.register_buffer("log_weights", torch.zeros(n_environments))

    @property
    def weights(self) -> Tensor:
        return self.log_weights.softmax(dim=0)

    def _codes(self, groups: Any, outputs: Tensor) -> tuple[Tensor, int]:
        n_environments = len(self.log_weights)
        if isinstance(groups, Tensor) or np.asarray(groups).dtype.kind in "biuf":
            given = per_row(groups, "groups", outputs)
            codes = given.long()
            if ((codes == given) & (codes >= 0) & (codes < n_environments)).all():
                return codes, n_environments
        raise ValueError(
            "GroupDROLoss keeps a weight for each environment, so groups must hold integers from "
            f"0 to {n_environments - 1}. Number the environments so, or raise n_environments."
        )

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        risks, absent = rows.means(log_losses(outputs, y)), rows.shares == 0
        stored = self.log_weights.to(risks)
        present = stored.masked_fill(absent, -torch.inf)
        if self.training:
            moved = present + self.step_size * risks.detach()
            present = moved.log_softmax(dim=0) + present.logsumexp(dim=0)
            # The stored weights sit out a batch that overflowed, as a gradient scaler does.
            self.log_weights = torch.where(present.isfinite(), present, stored)
        return (present.softmax(dim=0) - rows.shares) @ risks


class CORALLoss(EnvironmentLoss):
    """Differences between environments in the features' means and covariances.

    Call it as ``(features, groups)``. After Sun and Saenko, "Deep CORAL", and like DomainBed, it
    takes the mean squared difference between two environments' means, plus that between their
    covariances. It averages over all ordered pairs, an environment with itself included, so with
    E environments of one size it is (E - 1) / E of DomainBed's. Unequal ones are weighted by
    their shares of the batch. Covariances divide by the number of rows, where DomainBed's divide
    by one less. The paper has no term for the means, and a quarter of that for the covariances.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import CORALLoss
    >>> features = torch.tensor([[0.0], [2.0], [3.0], [5.0]])
    >>> print(f"{CORALLoss()(features, ['a', 'a', 'b', 'b']):.1f}")
    4.5
    """

    def forward(  # type: ignore[override]
        self, features: Tensor, groups: Any, *, sample_weight: Tensor | None = None
    ) -> Tensor:
        """Compute the penalty of a batch, in at least single precision.

        Parameters
        ----------
        features : Tensor of shape (n_rows, n_features)
            Usually the input of the model's last layer.
        groups : Tensor or sequence of shape (n_rows,)
            Each row's environment, in any order. Only those in the batch count.
        sample_weight : Tensor of shape (n_rows,), default=None
            The rows' weights.

        Returns
        -------
        penalty : Tensor of shape ()
            Multiply it by a weight, and add it to the ordinary loss.
        """
        return self._evaluate(features, None, groups, sample_weight)

    def _targets(self, y: None, outputs: Tensor) -> None:
        return None

    def _penalty(self, outputs: Tensor, y: None, rows: Partition) -> Tensor:
        return coral_penalty(outputs, rows)
