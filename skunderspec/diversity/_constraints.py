"""Turning a plan into the objective that the members train under."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skunderspec._nn.training import Objective
from skunderspec._parameters import Rule, one_of
from skunderspec.diversity._cues import CueReader, RowSample
from skunderspec.diversity._fused import FusedCosineObjective
from skunderspec.diversity._objective import (
    DiversityObjective,
    ManifoldConstraint,
    PredictionIndependence,
)
from skunderspec.diversity._plan import MemberPlan, Request
from skunderspec.diversity._task import MemberTask
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.diversity._unmixing import Unmixing
from skunderspec.losses import GradientCosineLoss, GradientSupportLoss, PredictionIndependenceLoss
from skunderspec.losses._member_penalties import LinearMap
from skunderspec.manifold import ManifoldProjector
from skunderspec.manifold._tangent import tangent_projection

MANIFOLD = one_of("pca", "vae", None) | Rule(
    "a ManifoldProjector, alone or fitted and inside a FrozenEstimator",
    lambda value: isinstance(
        value.estimator if isinstance(value, FrozenEstimator) else value, ManifoldProjector
    ),
)


def build_objective(
    request: Request,
    plan: MemberPlan,
    task: MemberTask,
    sample: RowSample | None,
    unlabeled: Unlabeled | None,
) -> Objective:
    device = task.rows.device
    features: slice | np.ndarray = slice(None)
    if plan.groups is not None and plan.groups.min() < 0:
        features = np.flatnonzero(plan.groups >= 0)

    independence: Any = GradientCosineLoss()
    if plan.independence == "prediction" and unlabeled is not None:
        independence = _on_unlabeled(task, unlabeled, plan.reader)
    elif plan.independence == "support" and plan.groups is not None:
        independence = GradientSupportLoss(plan.groups[features]).to(device)
    if sample is None:
        return DiversityObjective(independence, plan.independence_weight)

    if isinstance(plan.scaling, Unmixing):
        sample = sample.unmixed(plan.scaling)
    varies = sample.scaling.gain > 0
    manifold = _manifold_constraint(request, plan, task, sample, features)
    is_plain = plan.independence == "cosine" and isinstance(features, slice) and task.n_classes == 2
    is_default = task.settings.module is None and len(task.settings.hidden_layer_sizes) == 1
    if is_plain and is_default and manifold and manifold.weight and manifold.axes is not None:
        return FusedCosineObjective(plan.independence_weight, manifold.weight, manifold.axes)
    return DiversityObjective(
        independence,
        plan.independence_weight,
        manifold,
        None if isinstance(features, slice) else torch.tensor(features, device=device),
        None if varies.all() else task.place(varies),
    )


def _on_unlabeled(
    task: MemberTask, unlabeled: Unlabeled, reader: CueReader | None
) -> PredictionIndependence:
    rows = task.rows
    totals = np.bincount(rows.columns["y"], rows.columns["weight"], task.n_classes) + 1e-9
    batches = task.batches(replace(rows, X=unlabeled.X, index=unlabeled.fitted, columns={}))
    penalty = PredictionIndependenceLoss(totals).to(rows.device)
    return PredictionIndependence(
        batches, penalty, _placed_reader(reader, task) if reader else None
    )


def _placed_reader(reader: CueReader, task: MemberTask) -> Callable[[Tensor], Tensor]:
    """`CueReader.probabilities` for the networks' inputs, which a module gets unscaled."""
    projection, mean = reader.projection, np.zeros(1)
    if task.rows.scaling is None and task.statistics is not None:
        projection, mean = projection * task.statistics.gain[:, None], task.statistics.mean
    arrays = mean, projection, reader.coef, reader.intercept, reader.cells.swapaxes(0, 1)
    centre, first, second, intercept, cells = map(task.place, arrays)
    return lambda x: torch.addmm(intercept, (x - centre) @ first, second).softmax(dim=1) @ cells


def _manifold_constraint(
    request: Request,
    plan: MemberPlan,
    task: MemberTask,
    sample: RowSample,
    features: slice | np.ndarray,
) -> ManifoldConstraint | None:
    is_hard = request.manifold_constraint == "hard"
    if request.manifold is None or not (plan.manifold_weight or is_hard):
        return None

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

    def projection_at(x: Tensor) -> LinearMap:
        if is_flat:
            return partial(project, x)
        points = x * stretch + shift
        return lambda vectors: project(points, vectors.transpose(0, 1)).transpose(0, 1)

    # Gradients count per typical spread of an input, so that one weight suits any units.
    spread = np.sqrt(np.mean(_ratio(projector_gain, gain) ** 2))
    units = spread * _ratio(network_gain, projector_gain)
    axes = (
        task.place(projector.components_)
        if is_flat and np.allclose(units, 1) and gain.all()
        else None
    )
    weight = None if is_hard else plan.manifold_weight
    return ManifoldConstraint(projection_at, task.place(units), is_flat, weight, axes)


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
