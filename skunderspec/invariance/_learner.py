"""One network with its batches and its plan, which a method trains in stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from skunderspec._nn import probing
from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import row_size
from skunderspec._nn.training import Trainer
from skunderspec._nn.user_modules import load_weights, module_dtype, set_training
from skunderspec.invariance._batches import (
    EnvironmentBatches,
    counted_rows,
    merge_repeated_rows,
    validation_batch,
)
from skunderspec.invariance._forward import BuiltInNetwork, Forward
from skunderspec.invariance._last_layer import output_layer, rescale_layer, stretch_last_layer
from skunderspec.invariance._plan import Plan, plan_built_in, plan_module

# Gives the weighted loss terms by name, from the outputs (n_outputs, n_rows) and their batch.
Loss = Callable[[Tensor, Batch], dict[str, Tensor]]

# A constant is invariant. Starting next to one, a network never leans on a spurious feature that
# it would then have to unlearn.
_START_GAIN = 0.01
# A module counts as untrained if it removes less than this share of a constant's loss.
_UNTRAINED_GAIN = 0.01


@dataclass(frozen=True)
class Problem:
    """What a network is to learn. Rows have the columns "y", "weight" and "environment"."""

    rows: Rows
    n_outputs: int
    binary: bool = False
    validation: Rows | None = None  # the user's own
    allow_lbfgs: bool = True


class Learner:
    """Create and use it inside `Trainer.isolated`.

    ``penalised`` asks for batches large enough to measure each environment. ``weights`` and
    ``earlier`` are the state and the plan of a fit to continue from.
    """

    def __init__(
        self,
        trainer: Trainer,
        problem: Problem,
        *,
        penalised: bool = True,
        weights: dict[str, Tensor] | None = None,
        earlier: Plan | None = None,
    ) -> None:
        settings, generator = trainer.settings, trainer.generator
        self.trainer, self.device, self.is_built_in = trainer, trainer.device, not settings.module
        self.network = _build_network(trainer, problem)
        rows, validation = problem.rows, problem.validation
        if validation is None and settings.needs_validation:
            rows, validation = rows.split(settings.validation_fraction, generator, "environment")
        self.n_rows = float(counted_rows(rows).sum())
        if self.is_built_in and settings.batch_size == "auto":
            rows = merge_repeated_rows(rows)

        self.plan = self._make_plan(problem, rows, penalised, earlier)
        if self.is_built_in and self.plan.solver == "lbfgs":
            self.network.double()
        if weights is not None:
            load_weights(self.network, weights)
        set_training(self.network.to(self.device), True)
        self.forward = Forward(
            self.network,
            problem.n_outputs,
            problem.binary,
            settings.mixed_precision,
            self.plan.chunk_size,
        )

        dtype = module_dtype(self.network)
        rows = replace(rows, dtype=dtype)
        self.batches = EnvironmentBatches(rows, self.n_rows, self.plan.batch_size, generator)
        self.n_batch_rows = sum(self.batches.counts) if self.batches.sampled else self.n_rows
        self._held_out = []
        if validation is not None:
            self._held_out = [validation_batch(replace(validation, dtype=dtype), generator)]

    def run(
        self, stage: str, loss: Loss, *, steps: int | None = None, with_features: bool = False
    ) -> None:
        """Continue from the present weights, with a fresh optimiser."""

        def objective(_: nn.Module, batch: Batch) -> dict[str, Tensor]:
            with torch.set_grad_enabled("held_out" not in batch):
                outputs, features = self.forward(batch["x"], with_features=with_features)
                terms = loss(outputs, {**batch, "features": features})
                terms |= {"l2": self._l2()} if self.plan.alpha else {}
            return {**terms, "outputs": outputs.T}

        self.trainer.run(
            self.network,
            objective,
            self.batches,
            stage=stage,
            steps=steps or self.plan.max_iter,
            solver=self.plan.solver,
            learning_rate=self.plan.learning_rate_init,
            validation=self._held_out.copy if self._held_out else None,
        )

    def restart_if_untrained(self, gain: Loss) -> None:
        """Start a module that has learnt nothing yet next to a constant, like a built-in one."""
        if (found := self.output_layer()) and self.measure(gain)["gain"] < _UNTRAINED_GAIN:
            layer, outputs = found
            factor = _START_GAIN / outputs.std(dim=0).max().clamp(min=1)
            rescale_layer(layer, factor, -factor * outputs.mean(dim=0))

    def output_layer(self) -> tuple[nn.Linear, Tensor] | None:
        """The layer through which a user's module can be rescaled, and its outputs on a batch."""
        if self.is_built_in:
            return None
        return output_layer(self.network, self.forward.first_chunk(next(self.batches)["x"]))

    def stretch(self, loss: Loss) -> None:
        """Rescale the outputs to the lowest ``loss``, wherever along the scale that lies."""
        batch = next(self.batches)

        def objective() -> Tensor:
            return sum(loss(self.forward(batch["x"])[0], batch).values(), self._l2())

        x = batch["x"] if self.is_built_in else self.forward.first_chunk(batch["x"])
        stretch_last_layer(self.network, x, objective)

    def measure(self, loss: Loss) -> dict[str, float]:
        """The terms of ``loss`` on one batch, at the present weights."""
        batch = next(self.batches)
        with torch.no_grad():
            terms = loss(self.forward(batch["x"])[0], batch)
        return {name: float(term) for name, term in terms.items()}

    def _make_plan(
        self, problem: Problem, rows: Rows, penalised: bool, earlier: Plan | None
    ) -> Plan:
        settings, network = self.trainer.settings, self.network
        if self.is_built_in:
            allow_lbfgs = problem.allow_lbfgs and (earlier is None or earlier.solver == "lbfgs")
            plan = plan_built_in(
                settings, network, rows, problem.n_outputs, allow_lbfgs=allow_lbfgs
            )
        else:
            x = probing.first_rows(network.to(self.device), rows)
            activations = probing.activations_per_row(network, x)
            plan = plan_module(settings, rows, network, activations, penalised=penalised)
        return plan if earlier is None else plan.continuing(earlier, settings)

    def _l2(self) -> Tensor:
        weights = [p for p in self.network.parameters() if p.ndim > 1 and p.requires_grad]
        zero = next(self.network.parameters()).new_zeros(())
        return self.plan.alpha / (2 * self.n_rows) * sum((w.square().sum() for w in weights), zero)


def _build_network(trainer: Trainer, problem: Problem) -> nn.Module:
    settings = trainer.settings
    if settings.module is not None:
        return settings.module()
    sizes = [row_size(problem.rows.X), *settings.hidden_layer_sizes, problem.n_outputs]
    return BuiltInNetwork(sizes, trainer.generator, output_gain=_START_GAIN)
