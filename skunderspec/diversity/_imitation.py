"""Members whose predictions are independent on unlabeled rows, and that imitate the cues found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import MemberTask
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.losses import PredictionIndependenceLoss
from skunderspec.losses._diversity import log_probabilities
from skunderspec.shortcuts._recombination import CueReader

# The labels pull a member from a weak cue back to the shortcut, so the cue must outweigh them.
_IMITATION_WEIGHT = 3


@dataclass(frozen=True)
class PredictionIndependence:
    batches: Iterator[Batch]  # of unlabeled rows
    penalty: PredictionIndependenceLoss
    # From the networks' inputs to each cue's probabilities, (n_cues, B, K), for the first members.
    cues: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def on(cls, task: MemberTask, unlabeled: Unlabeled, reader: CueReader | None) -> Self:
        rows = task.rows
        totals = np.bincount(rows.columns["y"], rows.columns["weight"], task.n_classes) + 1e-9
        batches = task.batches(replace(rows, X=unlabeled.X, index=unlabeled.fitted, columns={}))
        penalty = PredictionIndependenceLoss(totals).to(rows.device)
        return cls(batches, penalty, _placed(reader, task) if reader else None)

    def __call__(self, networks: Networks, batch: Batch, logits: Tensor) -> Tensor:
        unlabeled = networks.read(next(self.batches))
        outside = networks(unlabeled)
        if self.cues is None:
            return self.penalty(outside)
        inside = _cross_entropy(logits, self.cues(networks.read(batch))) * batch["weight"]
        mismatch = inside.mean() + _cross_entropy(outside, self.cues(unlabeled)).mean()
        return self.penalty(outside) + _IMITATION_WEIGHT * mismatch


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    n_guided = min(len(logits), len(targets))
    products = targets[:n_guided] * log_probabilities(logits[:n_guided])
    return -products.sum(dim=(0, 2)) / len(logits)


def _placed(reader: CueReader, task: MemberTask) -> Callable[[Tensor], Tensor]:
    """`CueReader.probabilities` for the networks' inputs, which a module gets unscaled."""
    projection, mean = reader.projection, np.zeros(1)
    if task.rows.scaling is None and task.statistics is not None:
        projection, mean = projection * task.statistics.gain[:, None], task.statistics.mean
    arrays = mean, projection, reader.coef, reader.intercept, reader.cells.swapaxes(0, 1)
    centre, first, second, intercept, cells = map(task.place, arrays)
    return lambda x: torch.addmm(intercept, (x - centre) @ first, second).softmax(dim=1) @ cells
