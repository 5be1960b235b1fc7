"""The rows, loss, kind of network and schedule with which every stage of one fit trains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skunderspec._nn import probing
from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.rare_classes import rare_class_shifts
from skunderspec._nn.runtime import move
from skunderspec._nn.scaling import Scaling
from skunderspec._nn.schedule import Schedule
from skunderspec._nn.settings import Settings, resolve
from skunderspec._nn.training import Objective, Trainer
from skunderspec._nn.user_modules import module_dtype
from skunderspec.diversity._members import Members
from skunderspec.diversity._stacks import ModuleStack, Networks, StackedMLP, set_apart
from skunderspec.diversity._unmixing import Unmixing

_MIN_STEPS = 300


def fit_terms(logits: Tensor, batch: Batch) -> dict[str, Tensor]:
    """The log loss of logits (M, B, C), and their mean over members for scoring callbacks.

    A batch with "targets" (B, M) has a label of its own for each member.
    """
    labels = batch["targets"].T if "targets" in batch else batch["y"].expand(len(logits), -1)
    weights = batch["weight"]
    if logits.shape[-1] == 1:
        targets = labels.to(logits.dtype)
        loss = functional.binary_cross_entropy_with_logits(logits.squeeze(-1), targets, weights)
    else:
        loss = (functional.cross_entropy(logits.mT, labels, reduction="none") * weights).mean()
    return {"prediction": loss, "outputs": logits.detach().mean(dim=0)}


def unconstrained(networks: Networks, batch: Batch) -> dict[str, Tensor]:
    return fit_terms(networks(networks.read(batch)), batch)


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
        clusters: np.ndarray | None = None,
        earlier: Schedule | None = None,
    ) -> Self:
        """Call this, and use the result, inside ``trainer.isolated()``."""
        settings, used = trainer.settings, np.flatnonzero(weights)
        columns = {"y": codes, "weight": weights / weights[used].mean()}
        rows, module = Rows(X, used, columns, statistics, trainer.device), None
        if settings.module is not None:
            module = _build(trainer).to(trainer.device)
            rows = replace(rows, scaling=None, dtype=module_dtype(module))
            probing.refuse_squashed(module, probing.first_rows(module, rows))
        held_out = None
        if validation is not None:
            X, y = validation
            columns = {"y": y, "weight": np.ones(len(y))}
            held_out = replace(rows, X=X, index=np.arange(len(y)), columns=columns)
        elif settings.needs_validation:
            rows, held_out = rows.split(
                settings.validation_fraction, trainer.generator, "y", clusters
            )
        schedule = earlier or _default_schedule(settings, rows, module)
        return cls(trainer, rows, held_out, schedule.overruled_by(settings), statistics)

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def n_classes(self) -> int:
        return self.trainer.n_classes

    @property
    def batch_size(self) -> int:
        return self.schedule.batch_size or len(self.rows)

    def trial(self) -> Self:
        """For networks that may be thrown away, which callbacks do not see."""
        return replace(self, trainer=self.trainer.trial())

    def shortened(self) -> Self:
        """With half the default number of steps, if that is above the least."""
        steps = self.schedule.max_iter
        steps = resolve(self.settings.max_iter, min(steps, max(steps // 2, _MIN_STEPS)))
        return replace(self, schedule=replace(self.schedule, max_iter=steps))

    def with_scaling(self, scaling: Scaling | None) -> Self:
        """The same rows, reaching the networks through another map."""
        if scaling is self.rows.scaling:
            return self
        validation = None if self.validation is None else replace(self.validation, scaling=scaling)
        return replace(self, rows=replace(self.rows, scaling=scaling), validation=validation)

    def batches(self, rows: Rows) -> Iterator[Batch]:
        return rows.shuffled(self.batch_size, self.trainer.generator)

    def place(self, values: np.ndarray) -> Tensor:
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
            held_out = partial(self.validation.chunks, CHUNK_CELLS // self.batch_size)
        self.trainer.run(
            networks,
            objective,
            batches,
            stage=stage,
            steps=max(1, int(share * self.schedule.max_iter)),
            learning_rate=self.schedule.learning_rate_init,
            # The loss is a mean over members, so each one's share of the decay shrinks with it.
            weight_decay=self.schedule.alpha / len(networks),
            validation=held_out,
        )

    def _with_noise(self, size: float, batch: Batch) -> Batch:
        noise = torch.randn(batch["x"].shape, generator=self.trainer.generator)
        return {**batch, "x": batch["x"].add(move(noise, self.rows.device), alpha=size)}

    def store(self, networks: Networks) -> Members:
        return Members.store(networks, self.rows.scaling)

    def finish(self, networks: Networks) -> Members:
        """Store the networks. If a class is rare, first shift their logits to predict its rate."""

        def logits_at(index: np.ndarray) -> np.ndarray:
            return self.store(networks).logits(self.rows.X[index], self.rows.device)

        n_rows = 100_000
        if self.settings.module is not None:  # reading should cost less than training did
            n_rows = min(n_rows, max(self.schedule.max_iter * self.batch_size // 5, 1000))
        if (shifts := rare_class_shifts(logits_at, self.rows, self.n_classes, n_rows)) is not None:
            if (targets := self.rows.columns.get("targets")) is not None:
                shifts *= (targets == targets[:, :1]).all(axis=0)[:, None]  # a cue is not so rare
            networks.shift(shifts)
        return self.store(networks)


def _default_schedule(settings: Settings, rows: Rows, module: torch.nn.Module | None) -> Schedule:
    """30 passes over the rows, in 300 to 2,000 steps."""
    steps = 30 * len(rows) // resolve(settings.batch_size, 256)
    schedule = Schedule(
        batch_size=256,
        max_iter=min(max(steps, _MIN_STEPS), 2000),
        # A single layer needs large weights, which small steps would take long to reach.
        learning_rate_init=0.02 if is_linear(settings) else 0.005,
        alpha=1e-3,
    )
    return schedule if module is None else schedule.limited_by(module, rows, settings)


def _build(trainer: Trainer) -> torch.nn.Module:
    """With a seed of its own, so that no copy depends on how another was made."""
    assert trainer.settings.module is not None
    with trainer.isolated():
        return trainer.settings.module()


def is_linear(settings: Settings) -> bool:
    return settings.module is None and not len(settings.hidden_layer_sizes)


def flatten_rows(X: Matrix) -> Matrix:
    return X if X.ndim == 2 else X.reshape(len(X), -1)
