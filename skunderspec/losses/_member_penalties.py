"""The terms of the ensemble's objective, as pure functions of tensors.

M is the number of members, B of rows and D of features. A penalty on gradients gives one value
per row, so that the caller can weight the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]  # acts on the last axis
_TINY = 1e-12


class DenseGradients(NamedTuple):
    """Each member's input gradient at each row."""

    values: Tensor  # (M, B, D)

    def dense(self) -> Tensor:
        return self.values

    def map(self, linear_map: LinearMap) -> "DenseGradients":
        return DenseGradients(linear_map(self.values))

    def squared_norms(self) -> Tensor:
        return self.values.square().sum(dim=-1)

    def gram(self) -> Tensor:
        """Every two members' inner products, (M, M, B)."""
        return _Gram.apply(self.values.transpose(0, 1)).permute(1, 2, 0).contiguous()


class FactoredGradients(NamedTuple):
    """A perceptron's gradients, ``sensitivity @ weight``, which most penalties need not form."""

    sensitivity: Tensor  # (M, B, H), for the first layer's H outputs
    weight: Tensor  # (M, H, D), the same in every row

    def dense(self) -> Tensor:
        return self.sensitivity @ self.weight

    def map(self, linear_map: LinearMap) -> "FactoredGradients":
        return FactoredGradients(self.sensitivity, linear_map(self.weight))

    def squared_norms(self) -> Tensor:
        return (self.sensitivity @ _Gram.apply(self.weight) * self.sensitivity).sum(dim=-1)

    def gram(self) -> Tensor:
        n_members, width, n_features = self.weight.shape
        if n_members * width > 2 * n_features:
            return DenseGradients(self.dense()).gram()
        # Every two members meet through their first layers' overlaps, which all rows share.
        overlaps = _Gram.apply(self.weight.flatten(0, 1)).view(n_members, width, -1)
        sensitivity = self.sensitivity.mT
        return ((overlaps.mT @ sensitivity).unflatten(1, (-1, width)) * sensitivity).sum(dim=2)


Gradients = DenseGradients | FactoredGradients


class _Gram(torch.autograd.Function):
    """``v @ v.mT``, whose backward pass needs one product where autograd would take two."""

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> Tensor:
        context.save_for_backward(vectors)
        return vectors @ vectors.mT

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensor:
        return (upstream[0] + upstream[0].mT) @ context.saved_tensors[0]


def squared_cosines(gram: Tensor) -> Tensor:
    """cos² between every two vectors, from their inner products (M, M, B)."""
    inverse = (gram.diagonal().T.contiguous() + _TINY).reciprocal()
    return gram.square() * inverse * inverse.unsqueeze(1)


class _SumOfSquaredCosines(torch.autograd.Function):
    """Over the pairs m ≠ n. Autograd would make ten arrays of (M, M, B), and this makes three."""

    @staticmethod
    def forward(context: Any, gram: Tensor) -> Tensor:
        inverse = (gram.diagonal().T.contiguous() + _TINY).reciprocal_()
        half_derivative = (gram * inverse).mul_(inverse.unsqueeze(1))
        half_derivative.diagonal().zero_()
        per_member = (half_derivative * gram).sum(dim=1)
        half_derivative.diagonal().sub_((per_member * inverse).T)
        context.save_for_backward(half_derivative)
        return per_member.sum(dim=0)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensor:
        return context.saved_tensors[0] * (2 * upstream[0])


def cosine_penalty(gradients: Gradients) -> Tensor:
    """(1/M²) Σ_{m≠n} cos²(g_m, g_n): Eq. 1 and 3 of Teney et al."""
    gram = gradients.gram()
    return _SumOfSquaredCosines.apply(gram) / len(gram) ** 2


def support_penalty(gradients: Gradients, groups: Tensor, n_groups: int) -> Tensor:
    """The cosine penalty on how much each member relies on each group of features."""
    return cosine_penalty(DenseGradients(group_sums(gradients.dense().abs(), groups, n_groups)))


def group_sums(values: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """Sum the last axis within groups, where ``groups`` (D,) holds 0 to ``n_groups - 1``."""
    if n_groups > 64:
        return values.new_zeros(*values.shape[:-1], n_groups).index_add(-1, groups, values)
    membership = groups.unsqueeze(1) == torch.arange(n_groups, device=groups.device)
    return values @ membership.to(values.dtype)


def manifold_penalty(gradients: Gradients, project: LinearMap) -> Tensor:
    """mean_m ‖proj(g_m) − g_m‖²: Eq. 2 and 3 of Teney et al."""
    return gradients.map(lambda vectors: project(vectors) - vectors).squared_norms().mean(dim=0)


def prediction_penalty(probabilities: Tensor, prior: Tensor) -> Tensor:
    """(1/M²) Σ_{m≠n} I(f_m; f_n) + mean_m KL(mean f_m ‖ prior), for probabilities (M, B, K).

    The second term stops a member from becoming independent by predicting one class.
    """
    n_members, n_rows, n_classes = probabilities.shape
    columns = probabilities.mT.reshape(1, -1, n_rows)
    joint = (_Gram.apply(columns) / n_rows).view(n_members, n_classes, n_members, n_classes)
    marginal = probabilities.mean(dim=1)
    log_marginal = (marginal + _TINY).log()
    pointwise = (joint + _TINY).log() - log_marginal[:, :, None, None] - log_marginal
    pairs = (joint * pointwise).sum(dim=(1, 3))
    information = 2 * pairs.triu(diagonal=1).sum() / n_members**2
    return information + (marginal * (log_marginal - prior.log())).sum(dim=1).mean()
