"""The rows, the kind of network and the schedule with which every stage of one fit trains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from skunderspec._nn import probing
from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.scaling import Scaling
from skunderspec._nn.settings import Settings, resolve
from skunderspec._nn.training import Objective, Trainer
from skunderspec._nn.user_modules import module_dtype
from skunderspec._saving import stored
from skunderspec.diversity._members import Members
from skunderspec.diversity._stacks import ModuleStack, Networks, StackedMLP, set_apart
from skunderspec.diversity._unmixing import Unmixing

_BATCH_SIZE, _PASSES, _MIN_STEPS, _MAX_STEPS, _ALPHA = 256, 30, 300, 2000, 1e-3
# A module that affords fewer rows a batch is taken to be pretrained, and gets one pass over them.
# It gets no weight decay, under which Adam would erase every weight that the rows do not use.
_COSTLY_BATCH, _COSTLY_MIN_STEPS = 128, 100


@stored("member schedule")
@dataclass(frozen=True)
class Schedule:
    batch_size: int
    learning_rate: float
    steps: int
    alpha: float

    @classmethod
    def suited_to(cls, settings: Settings, rows: Rows, module: torch.nn.Module | None) -> Self:
        # A single layer needs large weights, which small steps would take long to reach.
        size, rate = _BATCH_SIZE, 0.02 if is_linear(settings) else 0.005
        if module is not None:
            activations = probing.activations_per_row(module, probing.first_rows(module, rows))
            size = min(size, probing.rows_per_batch(activations))
            rate = probing.rate_for(module, rate)
        passes, least, alpha = _PASSES, _MIN_STEPS, _ALPHA
        if size < _COSTLY_BATCH:
            passes, least, alpha = 1, _COSTLY_MIN_STEPS, 0.0
        steps = passes * len(rows) // resolve(settings.batch_size, size)
        return cls(size, rate, min(max(steps, least), _MAX_STEPS), alpha)

    def overruled_by(self, settings: Settings) -> "Schedule":
        return Schedule(
            resolve(settings.batch_size, self.batch_size),
            resolve(settings.learning_rate_init, self.learning_rate),
            resolve(settings.max_iter, self.steps),
            resolve(settings.alpha, self.alpha),
        )


@dataclass(frozen=True)
class MemberTask:
    trainer: Trainer
    rows: Rows  # with the columns "y" and "weight"
    validation: Rows | None
    schedule: Schedule
    # The columns' means and scales. A user's module gets X as it is, but the analyses need them.
    # None for token ids, mappings and Datasets.
    statistics: Scaling | None

    @classmethod
    def prepare(
        cls,
        trainer: Trainer,
        X: Matrix,
        codes: np.ndarray,
        weights: np.ndarray,
        statistics: Scaling | None,
        *,
        validation: tuple[Matrix, np.ndarray] | None = None,
        earlier: Schedule | None = None,
    ) -> Self:
        """Call this, and use the result, inside ``trainer.isolated()``."""
        settings, used = trainer.settings, np.flatnonzero(weights)
        columns = {"y": codes, "weight": weights / weights[used].mean()}
        rows, module = Rows(X, used, columns, statistics, trainer.device), None
        if settings.module is not None:
            module = _build(trainer).to(trainer.device)
            rows = replace(rows, scaling=None, dtype=module_dtype(module))
            probing.warn_if_squashed(module, probing.first_rows(module, rows))
        held_out = None
        if validation is not None:
            X, y = validation
            columns = {"y": y, "weight": np.ones(len(y))}
            held_out = replace(rows, X=X, index=np.arange(len(y)), columns=columns)
        elif settings.needs_validation:
            rows, held_out = rows.split(settings.validation_fraction, trainer.generator, "y")
        schedule = earlier or Schedule.suited_to(settings, rows, module)
        return cls(trainer, rows, held_out, schedule.overruled_by(settings), statistics)

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def n_classes(self) -> int:
        return self.trainer.n_classes

    def trial(self) -> Self:
        """For networks that may be thrown away, which callbacks do not see."""
        return replace(self, trainer=self.trainer.trial())

    def with_scaling(self, scaling: Scaling | None) -> Self:
        """The same rows, reaching the networks through another map."""
        if scaling is self.rows.scaling:
            return self
        validation = None if self.validation is None else replace(self.validation, scaling=scaling)
        return replace(self, rows=replace(self.rows, scaling=scaling), validation=validation)

    def batches(self, rows: Rows) -> Iterator[Batch]:
        return rows.shuffled(self.schedule.batch_size, self.trainer.generator)

    def place(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=self.rows.dtype, device=self.rows.device)

    def new_networks(self, n_members: int, mask: np.ndarray | None = None) -> Networks:
        settings, n_outputs = self.settings, 1 if self.n_classes == 2 else self.n_classes
        networks: Networks
        if settings.module is None:
            sizes = (*self.rows.row_shape, *settings.hidden_layer_sizes, n_outputs)
            networks = StackedMLP.random(n_members, sizes, self.trainer.generator)
        else:
            modules = [_build(self.trainer) for _ in range(n_members)]
            for module in modules[1:]:
                set_apart(module)
            means = self.statistics.mean.reshape(self.rows.row_shape) if self.statistics else None
            networks = ModuleStack(modules, means, n_outputs, settings.mixed_precision)
        networks.restrict(mask)
        return networks

    def train(self, networks: Networks, objective: Objective, stage: str, share: float = 1) -> None:
        """Train for a ``share`` of the usual number of steps."""
        batches, held_out = self.batches(self.rows), None
        if isinstance(scaling := self.rows.scaling, Unmixing) and scaling.noise:
            batches = map(partial(self._with_noise, scaling.noise), batches)
        if self.validation is not None:
            held_out = partial(self.validation.chunks, CHUNK_CELLS // self.schedule.batch_size)
        self.trainer.run(
            networks,
            objective,
            batches,
            stage=stage,
            steps=max(1, int(share * self.schedule.steps)),
            learning_rate=self.schedule.learning_rate,
            # The loss is a mean over members, so each one's share of the decay shrinks with it.
            weight_decay=self.schedule.alpha / len(networks),
            validation=held_out,
        )

    def _with_noise(self, size: float, batch: Batch) -> Batch:
        noise = torch.randn(batch["x"].shape, generator=self.trainer.generator)
        noise = noise.to(self.rows.device, non_blocking=True)
        return {**batch, "x": batch["x"].add(noise, alpha=size)}

    def store(self, networks: Networks) -> Members:
        return Members.store(networks, self.rows.scaling)


def _build(trainer: Trainer) -> torch.nn.Module:
    """With a seed of its own, so that no copy depends on how another was made."""
    assert trainer.settings.module is not None
    with trainer.isolated():
        return trainer.settings.module()


def is_linear(settings: Settings) -> bool:
    return settings.module is None and not len(settings.hidden_layer_sizes)


def flatten_rows(X: Matrix) -> Matrix:
    return X if X.ndim == 2 else X.reshape(len(X), -1)
