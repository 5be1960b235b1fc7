"""Penalties that make the members of an ensemble rely on different cues."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from skunderspec.losses._member_penalties import (
    DenseGradients,
    FactoredGradients,
    Gradients,
    cosine_penalty,
    manifold_penalty,
    prediction_penalty,
    support_penalty,
)

PerMember = Tensor | Sequence[Tensor]


class GradientLoss(nn.Module):
    """Reads the members' input gradients for a subclass's ``_per_row``."""

    def forward(
        self, gradients: PerMember | Gradients, *, sample_weight: Tensor | None = None
    ) -> Tensor:
        """Compute the penalty of a batch, in at least single precision.

        Parameters
        ----------
        gradients : Tensor of shape (n_members, n_rows, ...), or one tensor for each member
            The gradient of each member's logit with respect to each row, as
            ``torch.autograd.grad(logits.sum(), x, create_graph=True)`` gives it.
        sample_weight : Tensor of shape (n_rows,), default=None
            Multiplies each row's penalty, before the mean over the rows.

        Returns
        -------
        penalty : Tensor of shape ()
            Multiply it by a weight, and add it to the mean of the members' losses.
        """
        if not isinstance(gradients, DenseGradients | FactoredGradients):
            gradients = DenseGradients(_stacked(gradients, "gradients", 3).flatten(2))
        with _without_autocast(gradients[0]):
            values = self._per_row(gradients)
        if sample_weight is not None and sample_weight.shape != values.shape:
            raise ValueError(
                f"sample_weight has shape {tuple(sample_weight.shape)}, but the batch has "
                f"{len(values)} rows. Pass one weight for each row."
            )
        return (values if sample_weight is None else values * sample_weight).mean()

    def _per_row(self, gradients: Gradients) -> Tensor:
        raise NotImplementedError


class GradientCosineLoss(GradientLoss):
    """The squared cosines between M members' input gradients, summed over pairs and divided by M².

    This is the local independence of Teney, Peyrard and Abbasnejad, "Predicting is not
    Understanding", and ``independence="cosine"`` of the ensemble. Each pair counts twice.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import GradientCosineLoss
    >>> x = torch.ones(5, 2, requires_grad=True)
    >>> logits = [x[:, 0], x[:, 0] + x[:, 1]]
    >>> gradients = [torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in logits]
    >>> print(f"{GradientCosineLoss()(gradients):.2f}")
    0.25
    """

    def _per_row(self, gradients: Gradients) -> Tensor:
        return cosine_penalty(gradients)


class GradientSupportLoss(GradientLoss):
    """:class:`GradientCosineLoss` of the absolute gradients, summed within groups of inputs.

    It is 0 only if no two members rely on the same group. This is ``independence="support"``.

    Parameters
    ----------
    feature_groups : array-like of int
        Each input's group, numbered from 0, in the shape of one row.

    Examples
    --------
    Two members whose gradients are orthogonal, but lie in the same group:

    >>> import torch
    >>> from skunderspec.losses import GradientSupportLoss
    >>> gradients = torch.tensor([[[1.0, 1, 0]], [[1, -1, 0]]])
    >>> print(f"{GradientSupportLoss([0, 0, 1])(gradients):.2f}")
    0.50
    """

    groups: Tensor

    def __init__(self, feature_groups: Any) -> None:
        super().__init__()
        groups = torch.as_tensor(feature_groups).flatten()
        if groups.is_floating_point() or groups.min() < 0:
            raise ValueError("feature_groups must hold integers from 0, one for each input.")
        self.n_groups = int(groups.max()) + 1
        self.register_buffer("groups", groups.long())

    def _per_row(self, gradients: Gradients) -> Tensor:
        if gradients[-1].shape[-1] != len(self.groups):
            raise ValueError(
                f"feature_groups has {len(self.groups)} entries, but a row has "
                f"{gradients[-1].shape[-1]} inputs. Give one group for each input."
            )
        return support_penalty(gradients, self.groups.to(gradients[0].device), self.n_groups)


class GradientManifoldLoss(GradientLoss):
    """The mean squared length of the part of a member's gradient that leaves the data's manifold.

    This is the on-manifold term of Teney, Peyrard and Abbasnejad.

    Parameters
    ----------
    project : callable
        Projects flat gradients, (n_members, n_rows, n_features), onto the manifold.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import GradientManifoldLoss
    >>> axes = torch.tensor([[1.0, 0]])
    >>> penalty = GradientManifoldLoss(lambda vectors: vectors @ axes.T @ axes)
    >>> print(f"{penalty(torch.tensor([[[5.0, 3]]])):.0f}")
    9
    """

    def __init__(self, project: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.project = project

    def _per_row(self, gradients: Gradients) -> Tensor:
        return manifold_penalty(gradients, self.project)


class PredictionIndependenceLoss(nn.Module):
    """The mutual information between members' predictions on unlabeled rows.

    It is summed over the pairs of M members, each twice, and divided by M². To that is added the
    mean Kullback-Leibler divergence of a member's mean prediction from ``prior``, which stops it
    from predicting one class. The idea is from Lee, Yao and Finn, "Diversify and Disambiguate".
    This is ``independence="prediction"``.

    Parameters
    ----------
    prior : array-like of shape (n_classes,), default=None
        Each class's share of the rows. By default they are equal.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.losses import PredictionIndependenceLoss
    >>> first, second = torch.tensor([[20.0, 20, -20, -20], [20, -20, 20, -20]])
    >>> penalty = PredictionIndependenceLoss()
    >>> print(f"{penalty([first, first]):.2f} {penalty([first, second]):.2f}")
    0.35 0.00
    """

    prior: Tensor | None

    def __init__(self, prior: Any = None) -> None:
        super().__init__()
        if prior is not None:
            prior = torch.as_tensor(prior, dtype=torch.float64)
            if prior.ndim != 1 or not (prior.isfinite() & (prior > 0)).all():
                raise ValueError("prior must hold a positive share for each class.")
            prior = prior / prior.sum()
        self.register_buffer("prior", prior)

    def forward(self, logits: PerMember) -> Tensor:
        """Compute the penalty of a batch, in at least single precision.

        Parameters
        ----------
        logits : Tensor of shape (n_members, n_rows, n_classes), or one tensor for each member
            For two classes, a single logit in each row will do.

        Returns
        -------
        penalty : Tensor of shape ()
            Multiply it by a weight, and add it to the mean of the members' losses.
        """
        logits = _stacked(logits, "logits", 2)
        logits = logits.reshape(*logits.shape[:2], -1)
        n_classes = max(2, logits.shape[2])
        if self.prior is not None and len(self.prior) != n_classes:
            raise ValueError(f"prior has {len(self.prior)} classes, and the logits {n_classes}.")
        prior = logits.new_full((n_classes,), 1 / n_classes) if self.prior is None else self.prior
        with _without_autocast(logits):
            return prediction_penalty(log_probabilities(logits).exp(), prior.to(logits))


def log_probabilities(logits: Tensor) -> Tensor:
    """(M, B, K) from logits (M, B, C), where a single logit stands for two classes."""
    if logits.shape[-1] == 1:
        return nn.functional.logsigmoid(torch.cat([-logits, logits], dim=-1))
    return logits.mT.log_softmax(dim=1).mT  # a short last axis is slow


def _stacked(values: PerMember, name: str, min_axes: int) -> Tensor:
    stacked = values if isinstance(values, Tensor) else torch.stack(list(values))
    if stacked.ndim < min_axes or not stacked.numel():
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}. Pass those of every member, with the "
            "members on the first axis and the rows on the second."
        )
    return stacked.to(torch.promote_types(stacked.dtype, torch.float32))


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()
