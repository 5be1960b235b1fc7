"""A last stage for a linear classifier, which undoes the harm that sampling noise does to CLOvE.

With more environments than spurious features, most of what the penalty sees is noise, and it
bends the invariant weights to cancel that. The penalty's slope term is the variance over
environments of ``weights @ gradient``, where each has its own gradient of the log loss. So this
finds the directions in which those gradients differ beyond chance, holds the weights at 0 along
them, and fits the rest by the log loss alone.
"""

import copy
import math

import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.invariance._forward import BuiltInNetwork
from skunderspec.invariance._learner import Learner
from skunderspec.invariance._tasks import Classification
from skunderspec.losses._penalties import class_residuals

_MAX_FEATURES, _MAX_CELLS = 256, 2**25
# Beyond the largest singular value to expect of noise, in standard deviations.
_MARGIN = 3.0
# Gradients are taken at the present weights, so a second round corrects the first.
_ROUNDS = 2
# The refit is undone if the environments then differ at this level.
_LEVEL = 0.001


def refit_outside_the_shortcut(learner: Learner) -> None:
    network = learner.network
    if not (isinstance(network, BuiltInNetwork) and isinstance(learner.task, Classification)):
        return
    weights, batch = network.weights[0], next(learner.batches)
    is_small = len(weights) <= _MAX_FEATURES and len(weights) * len(batch["y"]) <= _MAX_CELLS
    if len(network.weights) > 1 or learner.plan.solver != "lbfgs" or not is_small:
        return
    identity = torch.eye(len(weights)).to(weights)
    x, before = batch["x"] @ identity, None  # dense, even if X is sparse
    for _ in range(_ROUNDS):
        with torch.no_grad():
            if (directions := _differing_directions(x, network(x).T, batch)) is None:
                break
            before = before or copy.deepcopy(network.state_dict())
            projection = identity - directions @ directions.T
            weights.copy_(projection @ weights)
        with weights.register_hook(projection.matmul):
            learner.run("refit", learner.task.loss)
    if before and learner.differences(learner.rows).p_value < _LEVEL:
        network.load_state_dict(before)


def _differing_directions(x: Tensor, logits: Tensor, batch: Batch) -> Tensor | None:
    """An orthonormal basis, (n_features, n_directions). None if no contrast is mere noise."""
    rows, errors = batch["rows"], class_residuals(logits, batch["y"]).errors
    errors = errors - rows.means(errors)[:, rows.codes]
    errors = _whitener((errors * rows.pooled) @ errors.T).T @ errors
    if not len(errors):
        return None
    noise = errors.square().mean(dim=0) * rows.within.square() / rows.repeats
    gradients, variances, covariance = [], [], x.new_zeros(x.shape[1], x.shape[1])
    parts = (values.split(batch["counts"], dim=-1) for values in (x.T, errors * rows.within, noise))
    for share, inputs, own_errors, own_noise in zip(rows.shares, *parts, strict=True):
        variances.append(own_noise.sum() + torch.finfo(x.dtype).tiny)
        inputs = inputs - (inputs @ own_noise / variances[-1])[:, None]
        gradients.append(own_errors @ inputs.T)
        covariance += share * (inputs * own_noise) @ inputs.T / variances[-1]

    precisions, stacked = 1 / torch.stack(variances), torch.stack(gradients)
    shared = torch.tensordot(precisions, stacked, 1) / precisions.sum()
    whitener = _whitener(covariance)
    contrasts = ((stacked - shared) * precisions.sqrt()[:, None, None]).flatten(0, 1) @ whitener
    _, sizes, vectors = torch.linalg.svd(contrasts, full_matrices=False)
    n_contrasts = (len(stacked) - 1) * len(errors)
    vectors = vectors[sizes > math.sqrt(n_contrasts) + math.sqrt(whitener.shape[1]) + _MARGIN]
    if not 0 < len(vectors) < n_contrasts:
        return None
    return torch.linalg.qr(covariance @ whitener @ vectors.T).Q


def _whitener(covariance: Tensor) -> Tensor:
    """(n, rank): it turns the covariance into an identity."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = values > 1e-9 * values.max().clamp(min=0)
    return vectors[:, kept] / values[kept].sqrt()
