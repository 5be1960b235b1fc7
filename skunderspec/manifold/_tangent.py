"""Orthogonal projection onto a fitted manifold's tangent space, in torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skunderspec._nn.mlp import NEGATIVE_SLOPE, leaky_relu
from skunderspec.manifold._vae import BentMap

# Maps points (batch, n_features) and vectors (batch, n_vectors, n_features) to projected vectors.
TangentProjection = Callable[[Tensor, Tensor], Tensor]


def tangent_projection(
    projector: Any, device: torch.device, dtype: torch.dtype
) -> TangentProjection:
    """A fitted `ManifoldProjector`'s ``project``, differentiable in the vectors.

    Its tensors are placed once, and a call never waits for the device.
    """
    if hasattr(projector, "components_"):
        axes = torch.tensor(projector.components_, device=device, dtype=dtype)
        return lambda x, v: v @ axes.T @ axes
    encoder = _PlacedMap(projector.encoder_, device, dtype)
    decoder = _PlacedMap(projector.decoder_, device, dtype)
    return lambda x, v: _project_on_rows(decoder.jacobian(encoder(x.detach())), v)


class _PlacedMap:
    def __init__(self, fitted: BentMap, device: torch.device, dtype: torch.dtype) -> None:
        self.linear = torch.tensor(fitted.linear, device=device, dtype=dtype)
        *self.hidden, self.last = (
            [torch.tensor(array, device=device, dtype=dtype) for array in layer]
            for layer in zip(fitted.coefs, fitted.intercepts, strict=True)
        )
        bounds = fitted.scaling and fitted.scaling.bounds
        ends = (bounds.lower, bounds.upper) if bounds else ()
        self.bounds = [torch.tensor(end, device=device, dtype=dtype) for end in ends]

    def __call__(self, x: Tensor) -> Tensor:
        values = x = x.clamp(*self.bounds) if self.bounds else x
        for coef, intercept in self.hidden:
            values = leaky_relu(torch.addmm(intercept, values, coef))
        return torch.addmm(self.last[1], values, self.last[0]).addmm_(x, self.linear)

    def jacobian(self, z: Tensor) -> Tensor:
        """In closed form, with one row per input: (batch, n_inputs, n_outputs)."""
        values, partial = z, torch.eye(z.shape[1], device=z.device, dtype=z.dtype)
        for coef, intercept in self.hidden:
            values = leaky_relu(torch.addmm(intercept, values, coef))
            slopes = torch.ones_like(values).masked_fill_(values <= 0, NEGATIVE_SLOPE)
            partial = (partial @ coef) * slopes[:, None]
        return (partial @ self.last[0]).add_(self.linear).expand(len(z), -1, -1)


def _project_on_rows(basis: Tensor, v: Tensor) -> Tensor:
    """``v Bᵀ (B Bᵀ)⁻¹ B``, through a Cholesky factor, which is far quicker than a batched QR."""
    gram = basis @ basis.mT
    # A ridge of the size of the rounding error lets dependent or zero rows through.
    limits, diagonal = torch.finfo(gram.dtype), gram.diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + 8 * gram.shape[1] * limits.eps).add_(limits.tiny**0.5)
    factor = torch.linalg.cholesky_ex(gram).L
    identity = torch.eye(gram.shape[1], device=gram.device, dtype=gram.dtype)
    whitener = torch.linalg.solve_triangular(factor, identity, upper=False)
    return v @ basis.mT @ whitener.mT @ whitener @ basis
