"""One network with its batches and its plan, which a method trains in stages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from skunderspec._nn import probing
from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import CHUNK_CELLS, row_size
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.rare_classes import rare_class_shifts
from skunderspec._nn.schedule import Schedule
from skunderspec._nn.training import Trainer
from skunderspec._nn.user_modules import load_weights, module_dtype, rescale_layer, set_training
from skunderspec._warn import warn
from skunderspec.invariance._batches import EnvironmentBatches, fits_in_one_batch, validation_batch
from skunderspec.invariance._differences import Outcomes
from skunderspec.invariance._forward import BuiltInNetwork, Forward
from skunderspec.invariance._last_layer import (
    guess_bias,
    output_layer,
    stretch_last_layer,
)
from skunderspec.invariance._plan import continuing, plan_built_in, plan_module
from skunderspec.invariance._row_weights import columns_of, effective_rows, merge_repeated_rows
from skunderspec.invariance._tasks import Classification, Regression, Task

# Gives the weighted loss terms by name, from the outputs (n_outputs, n_rows) and their batch.
Loss = Callable[[Tensor, Batch], dict[str, Tensor]]

# A constant is invariant. Starting next to one, a network never leans on a spurious feature that
# it would then have to unlearn.
_START_GAIN = 0.01
# A module counts as untrained if it removes less than this share of a constant's loss.
_UNTRAINED_GAIN = 0.01
_ROWS_PER_PASS = 4096


@dataclass(frozen=True)
class Problem:
    """What a network is to learn.

    Rows have the columns "y", "weight", "repeats", "environment" and "cluster".
    """

    rows: Rows
    task: Task
    validation: Rows | None = None  # the user's own
    start: dict[str, Tensor] | None = None  # weights to continue from
    schedule: Schedule | None = None  # of the fit that they come from
    allow_lbfgs: bool = True


class Learner:
    """Create and use it inside `Trainer.isolated`.

    ``penalised`` asks for batches large enough to measure each environment. ``name`` goes before
    the stages in the history.
    """

    penalty_weight = 0.0  # of the final fit

    def __init__(
        self, trainer: Trainer, problem: Problem, *, penalised: bool = True, name: str = ""
    ) -> None:
        settings, generator = trainer.settings, trainer.generator
        self.trainer, self.device, self.is_built_in = trainer, trainer.device, not settings.module
        self.network = _build_network(trainer, problem)
        rows, validation = problem.rows, problem.validation
        if validation is None and settings.needs_validation:
            fraction, clusters = settings.validation_fraction, rows.columns["cluster"]
            rows, validation = rows.split(fraction, generator, "environment", clusters)
        # The default alpha is a prior, which counts rows whatever the weights' scale.
        n_rows = len(rows) if settings.alpha == "auto" else rows.columns["weight"][rows.index].sum()
        if self.is_built_in and settings.batch_size == "auto":
            rows = merge_repeated_rows(rows)

        self.plan = self._make_plan(problem, rows, penalised)
        if self.is_built_in and self.plan.solver == "lbfgs":
            self.network.double()
        if problem.start is not None:
            load_weights(self.network, problem.start)
        set_training(self.network.to(self.device), True)
        self.forward = Forward(
            self.network,
            len(problem.task.constant),
            trainer.n_classes == 2,
            settings.mixed_precision,
            self.plan.chunk_size,
        )

        dtype = module_dtype(self.network)
        self.rows = rows = replace(rows, dtype=dtype)
        self.batches = EnvironmentBatches(rows, self.plan.batch_size, generator)
        # The effective number, on which the sampling noise of a penalty depends.
        self.n_batch_rows = effective_rows(rows) * sum(self.batches.counts) / len(rows)
        if self.batches.sampled:
            self.n_batch_rows = min(self.n_batch_rows, sum(self.batches.counts))
        self.l2_factor = self.plan.alpha / (2 * float(n_rows))
        self._prefix, self.ran_out_of_steps = name and f"{name}: ", False
        self._held_out = []
        if validation is not None:
            self._held_out = [validation_batch(replace(validation, dtype=dtype), generator)]

        # A module trains on the standardised target too, where its last layer allows.
        self.task, self._units = problem.task, None
        if isinstance(task := problem.task, Regression) and (found := self._output_layer()):
            self.task, self._units = Regression(), (found[0], task.scale, task.offset)
            rescale_layer(found[0], 1 / task.scale, -task.offset / task.scale)

    def release(self) -> nn.Module:
        """End the training, and give the network with its outputs in the problem's units."""
        if self._units is not None:
            rescale_layer(*self._units)
        self.leave_unused(None)
        return self.network

    @torch.no_grad()
    def leave_unused(self, directions: np.ndarray | None) -> None:
        """From now on, hold a linear model's weights at 0 along these orthonormal columns."""
        if isinstance(network := self.network, BuiltInNetwork):
            weights = network.weights[-1].copy_(network.last_weights())
            network.unused = None if directions is None else weights.new_tensor(directions)

    def halve_steps(self) -> None:
        self.plan = replace(self.plan, max_iter=-(-self.plan.max_iter // 2))

    def start(self, warm_up: int) -> None:
        """What comes before any penalty, for a network that no earlier fit has trained."""
        self._restart_if_untrained()
        if warm_up:
            self.run("warm-up", self.task.loss, steps=warm_up)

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

        steps, steps_before = steps or self.plan.max_iter, self.trainer.n_steps
        self.trainer.run(
            self.network,
            objective,
            self.batches,
            stage=self._prefix + stage,
            steps=steps,
            solver=self.plan.solver,
            learning_rate=self.plan.learning_rate_init,
            validation=self._held_out.copy if self._held_out else None,
            output_units=self._units,
        )
        self.ran_out_of_steps = self.trainer.n_steps - steps_before >= steps

    @torch.no_grad()
    def _restart_if_untrained(self) -> None:
        """Start a module that has learnt nothing next to the best constant, like a built-in one.

        With rare events, Adam would otherwise spend all its steps on the way there.
        """
        if self.is_built_in:
            return
        batch = next(self.batches)
        if (gain := self.task.gain(self.forward(batch["x"])[0], batch)) >= _UNTRAINED_GAIN:
            return
        if found := self._output_layer():
            layer, outputs = found
            factor = _START_GAIN / outputs.std(dim=0).nan_to_num().max().clamp(min=1)
            rescale_layer(layer, factor, -factor * outputs.mean(dim=0))
        if (bias := self._output_bias()) is not None:
            before, outputs = bias.clone(), self.forward(batch["x"])[0]
            bias[-len(outputs) :] += outputs.new_tensor(self.task.constant) - outputs.mean(dim=1)
            if not found and self.task.gain(self.forward(batch["x"])[0], batch) < gain:
                bias.copy_(before)

    def stretch(self, loss: Loss) -> None:
        """Rescale the outputs to the lowest ``loss``, wherever along the scale that lies."""
        batch = next(self.batches)

        def objective() -> Tensor:
            return sum(loss(self.forward(batch["x"])[0], batch).values(), self._l2())

        x = batch["x"] if self.is_built_in else self.forward.first_chunk(batch["x"])
        stretch_last_layer(self.network, x, objective)

    @torch.no_grad()
    def match_rare_classes(self) -> None:
        """After Adam, shift the logits until a rare class has its frequency on average."""
        if not isinstance(self.task, Classification) or self.plan.solver != "adam":
            return
        affordable = min(20_000, self.plan.max_iter * sum(self.batches.counts) // 5)
        n_classes, rows = len(self.task.prior), self.rows

        def find_shifts() -> np.ndarray | None:
            return rare_class_shifts(
                lambda index: self.outputs(replace(rows, index=index)), rows, n_classes, affordable
            )

        if (shifts := find_shifts()) is None:
            return
        if (bias := self._output_bias()) is not None:
            before = bias.clone()
            bias[-len(shifts) :] += bias.new_tensor(shifts)
            if self.is_built_in or self._output_layer():
                return
            if np.abs(np.asarray(find_shifts())).max() < np.abs(shifts).max():
                return
            bias.copy_(before)
        if np.abs(shifts).max() > 0.2:
            warn(
                "The mean probability of a rare class is still off its frequency by a factor of "
                f"{np.exp(np.abs(shifts).max()):.2g}. Give the module's last layer a trainable "
                "bias, or raise max_iter or batch_size.",
                ConvergenceWarning,
            )

    @torch.no_grad()
    def outputs(self, rows: Rows) -> np.ndarray:
        """The logits or standardised predictions, (n_rows, n_outputs)."""
        rows = replace(rows, dtype=self.rows.dtype, single_pass=True)
        hidden_units = sum(self.trainer.settings.hidden_layer_sizes)
        if self.is_built_in and fits_in_one_batch(rows, hidden_units):
            batches: Iterable[Batch] = [rows.whole()]
        else:
            batches = rows.chunks(CHUNK_CELLS // (self.plan.chunk_size or _ROWS_PER_PASS))
        outputs = torch.cat([self.forward(batch["x"])[0] for batch in batches], dim=1)
        return to_numpy(self.task.standardised(outputs).T)

    def outcomes(self, rows: Rows) -> Outcomes:
        return Outcomes(
            self.outputs(rows), *columns_of(rows, "y", "weight", "repeats", "environment")
        )

    def _output_bias(self) -> Tensor | None:
        """What shifts the outputs. For a module that does not end in a linear layer, a guess."""
        if isinstance(self.network, BuiltInNetwork):
            return self.network.biases[-1]
        found = self._output_layer()
        return found[0].bias if found else guess_bias(self.network, self.forward.n_outputs)

    def _output_layer(self) -> tuple[nn.Linear, Tensor] | None:
        """The layer through which a user's module can be rescaled, and its outputs on a batch."""
        if self.is_built_in:
            return None
        return output_layer(self.network, self.forward.first_chunk(next(self.batches)["x"]))

    def _make_plan(self, problem: Problem, rows: Rows, penalised: bool) -> Schedule:
        settings, network, earlier = self.trainer.settings, self.network, problem.schedule
        if self.is_built_in:
            lbfgs = problem.allow_lbfgs and (earlier is None or earlier.solver == "lbfgs")
            n_outputs = len(problem.task.constant)
            plan = plan_built_in(settings, network, rows, n_outputs, allow_lbfgs=lbfgs)
        else:
            plan = plan_module(settings, network.to(self.device), rows, penalised=penalised)
            task, targets = problem.task, None
            if isinstance(task, Regression):
                targets = task.offset + task.scale * columns_of(rows, "y")[0]
            probing.refuse_squashed(network, probing.first_rows(network, rows), targets)
        return continuing(plan, earlier).overruled_by(settings)

    def _l2(self) -> Tensor:
        weights = [p for p in self.network.parameters() if p.ndim > 1 and p.requires_grad]
        zero = next(self.network.parameters()).new_zeros(())
        return self.l2_factor * sum((w.square().sum() for w in weights), zero)


def _build_network(trainer: Trainer, problem: Problem) -> nn.Module:
    settings = trainer.settings
    if settings.module is not None:
        return settings.module()
    sizes = [row_size(problem.rows.X), *settings.hidden_layer_sizes, len(problem.task.constant)]
    network = BuiltInNetwork(sizes, trainer.generator, output_gain=_START_GAIN)
    with torch.no_grad():
        network.biases[-1].add_(torch.from_numpy(problem.task.constant))
    return network
