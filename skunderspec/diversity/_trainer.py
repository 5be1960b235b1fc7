"""One fit's rows and settings, which every stage of the method trains with."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.runtime import borrowed_global_generator, make_generator, training_device
from skunderspec._nn.scaling import Scaling, fit_scaling
from skunderspec._nn.settings import Settings
from skunderspec._nn.training import History, Objective
from skunderspec._nn.training import Trainer as Core
from skunderspec._nn.user_modules import copy_module, module_dtype
from skunderspec.diversity._members import Members
from skunderspec.diversity._networks import ModuleStack, Networks, StackedMLP
from skunderspec.diversity._unmixing import TRAINING_NOISE, Unmixing

if TYPE_CHECKING:
    from skunderspec.diversity._ensemble import DiverseEnsembleClassifier

AUTO_BATCH_SIZE = 256
AUTO_EPOCHS, AUTO_MIN_STEPS, AUTO_MAX_STEPS = 30, 300, 2000


def flatten_rows(X: Matrix) -> Matrix:
    return X if X.ndim == 2 else X.reshape(len(X), -1)


@dataclass(frozen=True)
class Trainer:
    settings: "DiverseEnsembleClassifier"
    rows: Rows  # with the columns "y" and "weight"
    validation: Rows | None
    n_classes: int
    # The columns' means and scales. A user's module gets X as it is, but the analyses need them.
    statistics: Scaling
    generator: torch.Generator
    history: History = field(default_factory=list)

    @classmethod
    def prepare(
        cls,
        settings: "DiverseEnsembleClassifier",
        X: Matrix,
        codes: np.ndarray,
        weights: np.ndarray,
        n_classes: int,
    ) -> Self:
        generator, device = make_generator(settings.random_state), training_device(settings.device)
        statistics, used = fit_scaling(flatten_rows(X), weights), np.flatnonzero(weights)
        columns = {"y": codes, "weight": weights / weights[used].mean()}
        if settings.module is None:
            rows = Rows(X, used, columns, statistics, device)
        else:
            with borrowed_global_generator(generator, device):
                rows = Rows(
                    X, used, columns, None, device, module_dtype(copy_module(settings.module))
                )
        validation = None
        if settings.early_stopping:
            rows, validation = rows.split(settings.validation_fraction, generator, stratify="y")
        return cls(settings, rows, validation, n_classes, statistics, generator)

    @property
    def batch_size(self) -> int:
        given = self.settings.batch_size
        return AUTO_BATCH_SIZE if isinstance(given, str) else given

    @property
    def is_linear(self) -> bool:
        return self.settings.module is None and not len(self.settings.hidden_layer_sizes)

    @property
    def learning_rate(self) -> float:
        if not isinstance(self.settings.learning_rate_init, str):
            return self.settings.learning_rate_init
        # A single layer needs large weights, which small steps would take long to reach.
        return 0.02 if self.is_linear else 0.005

    @property
    def max_steps(self) -> int:
        if not isinstance(self.settings.max_iter, str):
            return self.settings.max_iter
        steps = AUTO_EPOCHS * len(self.rows) // self.batch_size
        return min(max(steps, AUTO_MIN_STEPS), AUTO_MAX_STEPS)

    @property
    def steps_taken(self) -> int:
        steps = [0, *(record["step"] for record in self.history)]
        return sum(now - before if now > before else now for before, now in pairwise(steps))

    def seeded(self) -> AbstractContextManager[None]:
        if self.settings.module is None:
            return nullcontext()
        return borrowed_global_generator(self.generator, self.rows.device)

    def with_scaling(self, scaling: Scaling | None) -> Self:
        """The same rows, reaching the networks through another map."""
        if scaling is self.rows.scaling:
            return self
        validation = None if self.validation is None else replace(self.validation, scaling=scaling)
        return replace(self, rows=replace(self.rows, scaling=scaling), validation=validation)

    def batches_of(self, X: Matrix) -> Iterator[Batch]:
        """Random batches of other rows, prepared like the training rows."""
        rows = replace(self.rows, X=X, index=np.arange(X.shape[0]), columns={})
        return rows.shuffled(self.batch_size, self.generator)

    def new_networks(self, n_members: int, mask: np.ndarray | None = None) -> Networks:
        n_outputs, row_shape = (1 if self.n_classes == 2 else self.n_classes), self.rows.row_shape
        networks: Networks
        if self.settings.module is None:
            sizes = (*row_shape, *self.settings.hidden_layer_sizes, n_outputs)
            networks = StackedMLP.random(n_members, sizes, self.generator)
        else:
            means = torch.tensor(self.statistics.mean.reshape(row_shape))
            networks = ModuleStack.random(n_members, self.settings.module, means, n_outputs)
        networks.restrict(mask)
        return networks

    def run(self, networks: Networks, objective: Objective, stage: str, share: float = 1) -> None:
        """Train for a ``share`` of the usual number of steps."""
        settings, held_out = self.settings, None
        if self.validation is not None:
            held_out = partial(self.validation.chunks, CHUNK_CELLS // self.batch_size)
        batches = self.rows.shuffled(self.batch_size, self.generator)
        if isinstance(self.rows.scaling, Unmixing):
            batches = map(self._with_noise, batches)
        Core(Settings.of(settings), self.generator, self.rows.device, history=self.history).run(
            networks,
            objective,
            batches,
            steps=max(1, int(share * self.max_steps)),
            learning_rate=self.learning_rate,
            # The loss is a mean over members, so each one's share of the decay shrinks with it.
            weight_decay=settings.alpha / len(networks),
            validation=held_out,
            stage=stage,
        )

    def _with_noise(self, batch: Batch) -> Batch:
        noise = torch.randn(batch["x"].shape, generator=self.generator)
        noise = noise.to(self.rows.device, non_blocking=True)
        return {**batch, "x": batch["x"].add(noise, alpha=TRAINING_NOISE)}

    def store(self, networks: Networks) -> Members:
        return Members.store(networks, self.rows.scaling)
