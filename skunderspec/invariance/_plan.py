"""What each "auto" among the training settings comes to, for one network and its rows."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from skunderspec._nn import probing
from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import row_size
from skunderspec._nn.settings import Settings, resolve
from skunderspec._saving import stored
from skunderspec.invariance._batches import environment_counts, fits_in_one_batch, minibatch_size

_STEPS = {"lbfgs": 100, "adam": 500}
_RATE = 1e-2
# L-BFGS keeps 40 vectors as long as the weights.
_LBFGS_MAX_WEIGHTS = 2**21
# What the penalties hold for each row and output, in the units of a hidden activation.
_PENALTY_CELLS = 10
# alpha="auto" is a prior under which a linear model's logit has this variance.
_PRIOR_LOGIT_VARIANCE = 10.0
# A module that affords fewer rows a batch is taken to be pretrained, and gets one pass over them.
_COSTLY_BATCH, _COSTLY_MIN_STEPS, _COSTLY_MAX_STEPS = 128, 100, 2000


@stored("training plan")
@dataclass(frozen=True)
class Plan:
    solver: Literal["adam", "lbfgs"]
    batch_size: int | None  # None: all the rows
    max_iter: int
    learning_rate_init: float
    alpha: float
    chunk_size: int | None = None  # rows in one pass through a module

    def continuing(self, earlier: "Plan", settings: Settings) -> "Plan":
        """This plan, with what an earlier fit resolved wherever the setting is still "auto"."""
        names = ["batch_size", "max_iter", "learning_rate_init", "chunk_size"]
        kept = ["alpha", *(names if earlier.solver == self.solver else [])]
        return replace(
            self, **{n: resolve(getattr(settings, n), getattr(earlier, n)) for n in kept}
        )


def plan_built_in(
    settings: Settings, network: nn.Module, rows: Rows, n_outputs: int, *, allow_lbfgs: bool
) -> Plan:
    cells = _PENALTY_CELLS * n_outputs + sum(settings.hidden_layer_sizes)
    fits = fits_in_one_batch(rows, cells)
    is_small = sum(weight.numel() for weight in network.parameters()) <= _LBFGS_MAX_WEIGHTS
    solver = _solver(settings, prefer_lbfgs=allow_lbfgs and fits and is_small)
    whole = fits or solver == "lbfgs"
    return Plan(
        solver,
        resolve(settings.batch_size, None if whole else minibatch_size(rows, cells)),
        resolve(settings.max_iter, _STEPS[solver]),
        resolve(settings.learning_rate_init, _RATE),
        _prior_alpha(rows) if settings.alpha == "auto" else settings.alpha,
    )


def plan_module(
    settings: Settings, rows: Rows, module: nn.Module, activations: int, *, penalised: bool
) -> Plan:
    """``activations`` is for one row. A penalty needs many rows from each environment."""
    solver, per_pass = _solver(settings, prefer_lbfgs=False), probing.rows_per_pass(activations)
    plain_size = probing.rows_per_batch(activations)
    floor = probing.MIN_BATCH_SIZE * (len(environment_counts(rows)) if penalised else 1)
    ample = minibatch_size(rows, _PENALTY_CELLS + 3 * row_size(rows.X))
    affordable = min(ample, per_pass if penalised else plain_size)
    batch_size = resolve(settings.batch_size, max(floor, affordable))
    steps = _STEPS[solver]
    if solver == "adam" and plain_size < _COSTLY_BATCH:
        steps = min(max(len(rows) // batch_size, _COSTLY_MIN_STEPS), _COSTLY_MAX_STEPS)
    # Adam moves every weight alike, so a unit's output moves in proportion to its inputs.
    small_rate = min(max(0.3 / probing.widest_input(module), _RATE / 10), _RATE)
    return Plan(
        solver,
        None if solver == "lbfgs" else batch_size,
        resolve(settings.max_iter, steps),
        resolve(settings.learning_rate_init, probing.rate_for(module, small_rate)),
        resolve(settings.alpha, 0.0),
        resolve(settings.chunk_size, max(per_pass, probing.MIN_BATCH_SIZE)),
    )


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


def _prior_alpha(rows: Rows) -> float:
    total = sum(float(b["weight"] @ b["x"].square().sum(dim=1)) for b in rows.chunks())
    return float(total / rows.columns["weight"][rows.index].sum() / _PRIOR_LOGIT_VARIANCE)
