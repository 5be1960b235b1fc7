"""Fitting the data's manifold, and projecting the members' gradients onto it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skunderspec._parameters import Rule, one_of
from skunderspec.diversity._plan import MemberPlan, Request
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._task import MemberTask
from skunderspec.diversity._unmixing import Unmixing
from skunderspec.losses._member_penalties import DenseGradients, Gradients, LinearMap
from skunderspec.manifold import ManifoldProjector
from skunderspec.manifold._tangent import tangent_projection

MANIFOLD = one_of("pca", "vae", None) | Rule(
    "a ManifoldProjector, alone or fitted and inside a FrozenEstimator",
    lambda value: isinstance(
        value.estimator if isinstance(value, FrozenEstimator) else value, ManifoldProjector
    ),
)


@dataclass(frozen=True)
class ManifoldConstraint:
    """A projection, in coordinates of its own, and the weight of straying from it."""

    # From the networks' inputs (B, D) to the projection of vectors attached there.
    projection_at: Callable[[Tensor], LinearMap]
    # Multiplies a gradient to give it the projection's coordinates, free of the units of X.
    gradient_units: Tensor
    is_flat: bool  # one projection serves every row, so it can act on the weights
    weight: float | None  # None is the hard constraint

    def locate(self, gradients: Gradients, x: Tensor) -> tuple[Gradients, LinearMap]:
        gradients = gradients.map(lambda vectors: vectors * self.gradient_units)
        if not self.is_flat:
            gradients = DenseGradients(gradients.dense())
        return gradients, self.projection_at(x)


def fit_manifold(
    request: Request, plan: MemberPlan, task: MemberTask, sample: RowSample | None
) -> ManifoldConstraint | None:
    is_hard, features = request.manifold_constraint == "hard", plan.constrained
    if sample is None or request.manifold is None or not (plan.manifold_weight or is_hard):
        return None
    if isinstance(plan.scaling, Unmixing):
        sample = sample.unmixed(plan.scaling)

    # Inputs u = (x - mean) * gain: those of the networks, then those of the projector.
    rows, mean, gain = task.rows, sample.scaling.mean[features], sample.scaling.gain[features]
    unscaled = np.zeros_like(mean), np.ones_like(gain)
    network_mean, network_gain = unscaled if rows.scaling is None else (mean, gain)
    if isinstance(request.manifold, FrozenEstimator):
        projector = _check_width(request.manifold.estimator, len(mean))
        projector_mean, projector_gain = unscaled
    else:
        projector = _new_projector(request.manifold, plan, task, sample, len(mean))
        projector.fit(sample.pooled()[:, features])
        projector_mean, projector_gain = mean - _ratio(sample.origin[features], gain), gain

    stretch = task.place(_ratio(projector_gain, network_gain))
    shift = task.place((network_mean - projector_mean) * projector_gain)
    project = tangent_projection(projector, rows.device, rows.dtype)
    is_flat = projector.method == "pca"
    inputs = torch.tensor(np.arange(sample.X.shape[1])[features], device=rows.device)

    def projection_at(x: Tensor) -> LinearMap:
        if is_flat:
            return partial(project, x)
        points = x.index_select(1, inputs) * stretch + shift
        return lambda vectors: project(points, vectors.transpose(0, 1)).transpose(0, 1)

    # Gradients count per typical spread of an input, so that one weight suits any units.
    spread = np.sqrt(np.mean(_ratio(projector_gain, gain) ** 2))
    units = spread * _ratio(network_gain, projector_gain)
    weight = None if is_hard else plan.manifold_weight
    return ManifoldConstraint(projection_at, task.place(units), is_flat, weight)


def _new_projector(
    manifold: Any, plan: MemberPlan, task: MemberTask, sample: RowSample, n_features: int
) -> ManifoldProjector:
    if isinstance(manifold, str):
        # With fewer dimensions than logits, the members could not be orthogonal on the manifold.
        n_logits = plan.n_members * (task.n_classes - 1)
        return ManifoldProjector(
            min(max(sample.dimension, n_logits), n_features, len(sample.index) - 1),
            method=manifold,
            device=task.rows.device,
            random_state=sample.seed,
            verbose=task.settings.verbose,
        )
    projector = clone(manifold)
    is_seeded = projector.random_state is not None
    return projector if is_seeded else projector.set_params(random_state=sample.seed)


def _check_width(projector: ManifoldProjector, n_features: int) -> ManifoldProjector:
    check_is_fitted(projector)
    if projector.n_features_in_ != n_features:
        raise ValueError(
            f"The frozen manifold was fitted on {projector.n_features_in_} features, but the "
            f"constraints act on {n_features}. Fit it on those same columns, flattened."
        )
    return projector


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Zero for a constant column, whose gain is zero."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
