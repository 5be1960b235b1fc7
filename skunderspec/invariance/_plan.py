"""The defaults of the training settings, for one network and its rows."""

from dataclasses import replace
from typing import Literal

from torch import nn

from skunderspec._nn import probing
from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import row_size
from skunderspec._nn.schedule import MIN_BATCH_SIZE, Schedule
from skunderspec._nn.settings import Settings
from skunderspec.invariance._batches import environment_counts, fits_in_one_batch, minibatch_size

_STEPS = {"lbfgs": 100, "adam": 500}
_RATE = 1e-2
# L-BFGS keeps 40 vectors as long as the weights.
_LBFGS_MAX_WEIGHTS = 2**21
# What the penalties hold for each row and output, in the units of a hidden activation.
_PENALTY_CELLS = 10


def plan_built_in(
    settings: Settings, network: nn.Module, rows: Rows, n_outputs: int, *, allow_lbfgs: bool
) -> Schedule:
    """``alpha`` is a prior under which a linear model's logit has a variance of 10."""
    cells = _PENALTY_CELLS * n_outputs + sum(settings.hidden_layer_sizes)
    fits = fits_in_one_batch(rows, cells)
    is_small = sum(weight.numel() for weight in network.parameters()) <= _LBFGS_MAX_WEIGHTS
    solver = _solver(settings, prefer_lbfgs=allow_lbfgs and fits and is_small)
    return Schedule(
        solver=solver,
        batch_size=None if fits or solver == "lbfgs" else minibatch_size(rows, cells),
        max_iter=_STEPS[solver],
        learning_rate_init=_RATE,
        alpha=rows.scaling.total_variance / 10 if rows.scaling else 0.0,
    )


def plan_module(settings: Settings, module: nn.Module, rows: Rows, *, penalised: bool) -> Schedule:
    """A penalty needs many rows from each environment."""
    solver = _solver(settings, prefer_lbfgs=False)
    ample = minibatch_size(rows, _PENALTY_CELLS + 3 * row_size(rows.X))
    # Adam moves every weight alike, so a unit's output moves in proportion to its inputs.
    rate = min(max(0.3 / probing.widest_input(module), _RATE / 10), _RATE)
    plan = Schedule(
        solver=solver,
        batch_size=None if solver == "lbfgs" else ample,
        max_iter=_STEPS[solver],
        learning_rate_init=rate,
        alpha=0.0,
    )
    fewest = MIN_BATCH_SIZE * (len(environment_counts(rows)) if penalised else 1)
    return plan.limited_by(module, rows, settings, min_batch_size=fewest, large_batches=penalised)


def continuing(plan: Schedule, earlier: Schedule | None) -> Schedule:
    """A warm start keeps what the earlier fit resolved, as far as it suits the solver."""
    if earlier is None:
        return plan
    return earlier if earlier.solver == plan.solver else replace(plan, alpha=earlier.alpha)


def _solver(settings: Settings, *, prefer_lbfgs: bool) -> Literal["adam", "lbfgs"]:
    if settings.solver != "lbfgs":
        is_plain = not (settings.has_own_optimizer or settings.callbacks)
        is_free = settings.solver == "auto" and settings.batch_size == "auto" and is_plain
        return "lbfgs" if is_free and prefer_lbfgs else "adam"
    if settings.batch_size != "auto":
        raise ValueError(
            f"solver='lbfgs' uses all rows at every step, but batch_size={settings.batch_size}. "
            "Leave batch_size at 'auto', or use solver='adam'."
        )
    if settings.has_own_optimizer:
        raise ValueError("solver='lbfgs' leaves no part for your optimizer. Use solver='auto'.")
    return "lbfgs"
