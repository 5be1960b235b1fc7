"""Removing a shortcut from a linear model exactly, by holding its weights at 0 along directions.

The penalty asks every environment to agree. With many environments most of what it sees is noise,
and natural data never agree wholly, so it bends the sound weights too. Its slope term is the
variance over environments of ``weights @ gradient``, where each has its own gradient of the loss.
Weights that are 0 wherever those gradients differ satisfy that term, and the rest can be fitted by
the ordinary loss.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import row_size
from skunderspec._nn.mlp import to_numpy
from skunderspec.invariance._differences import measure_differences
from skunderspec.invariance._forward import BuiltInNetwork
from skunderspec.invariance._learner import Learner
from skunderspec.invariance._tasks import Classification
from skunderspec.losses._penalties import class_residuals

_MAX_FEATURES, _MAX_CELLS = 256, 2**25
# Beyond the largest singular value to expect of noise, in standard deviations.
_MARGIN = 1.5


class Directions(NamedTuple):
    """Where the environments' gradients differ beyond chance."""

    basis: np.ndarray  # orthonormal, (n_features, n_directions)
    # Contrasts between environments that show nothing more. Without one, more environments might
    # well show more directions.
    spare_contrasts: int


@dataclass(frozen=True)
class LinearModel:
    """A trained linear model, and what it takes to approximate it with fewer features."""

    weights: np.ndarray  # (n_features, n_outputs), for scaled rows
    bias: np.ndarray
    covariance: np.ndarray  # of the scaled rows
    unstable: Directions | None  # for a constant model, so those of the classes' means
    n_unstable_errors: int | None  # the directions for this model, which case mix does not add to

    @classmethod
    @torch.no_grad()
    def of(cls, learner: Learner) -> Self | None:
        """None unless the model is linear, and narrow enough."""
        if (found := _dense_batch(learner)) is None:
            return None
        network, x, batch = found
        unstable, count, shares = None, None, batch["rows"].pooled
        if isinstance(learner.task, Classification):
            constant = x.new_tensor(learner.task.constant)[:, None].expand(-1, len(x))
            unstable = _differing_directions(x, constant, batch)
            own = _differing_directions(x, network(x).T, batch)
            count = 0 if own is None else own.basis.shape[1]
        covariance = to_numpy((x.T * shares) @ x) + 1e-6 * np.eye(x.shape[1])
        weights, bias = to_numpy(network.weights[0]), to_numpy(network.biases[0])
        return cls(weights, bias, covariance, unstable, count)

    def main_columns(self) -> list[int]:
        """Up to three columns that give the outputs much variance which no others could give."""
        lost = np.square(self.weights).sum(axis=1) / np.linalg.inv(self.covariance).diagonal()
        total = np.sum(self.weights * (self.covariance @ self.weights))
        return [int(j) for j in np.argsort(-lost)[:3] if 0.02 * total < lost[j] < 0.99 * total]

    def outputs_without(self, directions: np.ndarray, rows: Rows) -> np.ndarray:
        """By least squares, the nearest outputs from weights that are 0 along the directions."""
        moves = np.linalg.solve(self.covariance, directions)
        along = np.linalg.solve(directions.T @ moves, directions.T @ self.weights)
        weights = self.weights - moves @ along
        return np.concatenate([to_numpy(b["x"]) @ weights for b in rows.chunks()]) + self.bias


def refit_outside_the_shortcut(learner: Learner) -> None:
    """A last stage for a linear classifier, which undoes the harm of the penalty's noise."""
    if learner.plan.solver != "lbfgs" or not isinstance(learner.task, Classification):
        return
    if (dense := _dense_batch(learner)) is None:
        return
    (network, x, batch), before = dense, None
    for _ in range(2):  # gradients are taken at the present weights, which the first round mends
        with torch.no_grad():
            found = _differing_directions(x, network(x).T, batch)
        if found is None or not found.spare_contrasts:
            break
        learner.leave_unused(found.basis)
        before = before or copy.deepcopy(network.state_dict())
        learner.run("refit", learner.task.loss)
    if before and measure_differences(learner.outcomes(learner.rows)).p_value < 0.001:
        learner.leave_unused(None)
        network.load_state_dict(before)


def _dense_batch(learner: Learner) -> tuple[BuiltInNetwork, Tensor, Batch] | None:
    network, width = learner.network, row_size(learner.rows.X)
    if not isinstance(network, BuiltInNetwork) or len(network.weights) > 1:
        return None
    if width > _MAX_FEATURES or width * sum(learner.batches.counts) > _MAX_CELLS:
        return None
    batch = next(learner.batches)
    x = batch["x"]
    return network, x if isinstance(x, Tensor) else x @ torch.eye(width).to(x.offset), batch


def _differing_directions(x: Tensor, logits: Tensor, batch: Batch) -> Directions | None:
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
    # Each direction that is found leaves one row and one column fewer to the noise.
    used = torch.arange(len(sizes)).to(sizes)
    chance = (n_contrasts - used).clamp(min=0).sqrt() + (whitener.shape[1] - used).sqrt()
    vectors = vectors[(sizes > chance + _MARGIN).cumprod(dim=0).bool()]
    if not len(vectors):
        return None
    basis = torch.linalg.qr(covariance @ whitener @ vectors.T).Q
    return Directions(to_numpy(basis), max(n_contrasts - len(vectors), 0))


def _whitener(covariance: Tensor) -> Tensor:
    """(n, rank): it turns the covariance into an identity."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = values > 1e-9 * values.max().clamp(min=0)
    return vectors[:, kept] / values[kept].sqrt()
