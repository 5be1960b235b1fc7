"""The paper's objective and its gradient in one pass, for the default members and two classes.

It equals `DiversityObjective` with the cosine and a soft PCA constraint. At these sizes autograd
spends more time on bookkeeping and temporary arrays than on arithmetic.

Member m has first layer W (H, D) and last layer v (H,). With s the activation's slopes in a row,
its input gradient is (s * v) @ W. So every penalty needs only the overlaps W @ W.T, and W @ axes.T.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from skunderspec._nn.batching import Batch
from skunderspec.diversity._stacks import StackedMLP, slopes_of
from skunderspec.losses._member_penalties import cosines_and_derivative

_CACHE_CELLS = 2**17


class _WithGradients(torch.autograd.Function):
    """Attaches gradients that are already known to a loss, whose own gradient must be 1."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None  # so that they are not copied
        return None, None, *gradients


@dataclass(frozen=True)
class FusedCosineObjective:
    independence_weight: float
    manifold_weight: float
    axes: Tensor  # (n_components, D), orthonormal

    def __call__(self, networks: StackedMLP, batch: Batch) -> dict[str, Tensor]:
        """The first term carries the gradient of their sum."""
        weights, biases = networks.layers()
        with torch.no_grad():
            terms, gradients = self._evaluate(batch, *weights, *biases)
        terms["prediction"] = _WithGradients.apply(
            terms["prediction"], gradients, *weights, *biases
        )
        return terms

    def _evaluate(
        self, batch: Batch, first: Tensor, last: Tensor, *biases: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        x, (n_members, width, _) = batch["x"], first.shape
        shares = batch["weight"] / (len(x) * n_members)
        W, v = first.flatten(0, 1), last.view(-1, 1)

        hidden = torch.addmm(biases[0].view(-1, 1), W, x.T).view(n_members, width, -1)
        slopes = slopes_of(hidden)
        logits = torch.baddbmm(biases[1], last, hidden.mul_(slopes))
        y = batch["y"].to(x.dtype).expand_as(logits)
        loss = functional.binary_cross_entropy_with_logits(logits, y, shares, reduction="sum")
        to_logits = logits.sigmoid().sub_(y).mul_(shares)
        to_hidden = (slopes * to_logits).view(len(W), -1).mul_(v)

        overlaps, along = W @ W.T, W @ self.axes.T
        on_axes = (along * v).view(n_members, width, -1)
        gram = _gram((overlaps * v).mul_(v.T), slopes)
        cosines, to_gram = cosines_and_derivative(gram)
        to_gram.mul_(shares * (4 * self.independence_weight / n_members))
        # What leaves the manifold is the gradient's squared length, less that of its projection.
        to_gram.diagonal().add_(shares[:, None], alpha=2 * self.manifold_weight)
        pulled = (slopes * shares) @ slopes.mT @ on_axes
        strays = gram.diagonal().sum(dim=1) @ shares - pulled.flatten() @ on_axes.flatten()
        to_on_axes = pulled.view(len(W), -1).mul_(-2 * self.manifold_weight)

        to_overlaps = _gram_backward(to_gram, slopes).mul_(v.T)
        to_last = overlaps.mul_(to_overlaps).sum(dim=1) + along.mul_(to_on_axes).sum(dim=1)
        to_first = (to_hidden @ x).addmm_(to_overlaps.mul_(v), W).addmm_(to_on_axes * v, self.axes)
        terms = {
            "prediction": loss,
            "outputs": logits.mean(dim=0).T,
            "manifold": self.manifold_weight * strays,
            "independence": cosines @ shares * (self.independence_weight / n_members),
        }
        return terms, [
            to_first.view_as(first),
            torch.baddbmm(to_last.view_as(last), to_logits, hidden.mT),
            to_hidden.sum(dim=1).view_as(biases[0]),
            to_logits.sum(dim=2, keepdim=True),
        ]


def _blocks(slopes: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few members at a time, with room for their products with the members up to themselves.

    That halves the work, and keeps it in the cache.
    """
    size = min(len(slopes), max(1, _CACHE_CELLS // slopes.numel()))
    room = slopes.new_empty(size * slopes.numel())
    for start in range(0, len(slopes), size):
        stop = min(start + size, len(slopes))
        shape = (stop - start, stop, *slopes.shape[1:])
        yield slice(start, stop), room[: math.prod(shape)].view(shape)


def _gram(overlaps: Tensor, slopes: Tensor) -> Tensor:
    """``s_m @ overlaps[m, n] @ s_n`` as (M, M, B), from slopes (M, H, B)."""
    n_members, width, n_rows = slopes.shape
    gram = slopes.new_empty(n_members, n_members, n_rows)
    by_member = overlaps.view(n_members, width, -1)
    for block, carried in _blocks(slopes):
        start, stop = block.start, block.stop
        torch.bmm(by_member[block, :, : stop * width].mT, slopes[block], out=carried.flatten(1, 2))
        gram[block, :stop] = carried.mul_(slopes[:stop]).sum(dim=2)
        gram[:start, block] = gram[block, :start].transpose(0, 1)
    return gram


def _gram_backward(upstream: Tensor, slopes: Tensor) -> Tensor:
    """The gradient of the overlaps, for a symmetric one of `_gram`."""
    n_members, width, _ = slopes.shape
    to_overlaps = slopes.new_empty(n_members * width, n_members * width)
    for block, weighted in _blocks(slopes):
        start, stop = block.start * width, block.stop * width
        torch.mul(upstream[block, : block.stop, None], slopes[: block.stop], out=weighted)
        to_overlaps[start:stop, :stop] = (slopes[block] @ weighted.flatten(1, 2).mT).flatten(0, 1)
        to_overlaps[:start, start:stop] = to_overlaps[start:stop, :start].T
    return to_overlaps
