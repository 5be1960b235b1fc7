"""What each "auto" among the training settings comes to."""

from dataclasses import dataclass, fields, replace
from typing import Literal, Self

from torch import nn

from skunderspec._nn import probing
from skunderspec._nn.batching import Rows
from skunderspec._nn.settings import Settings, resolve
from skunderspec._saving import stored

MIN_BATCH_SIZE = 32
# Activations of one batch, and of one pass through a module, which take 4 bytes each and are
# kept for the backward pass.
_BATCH_CELLS, _PASS_CELLS = 2**25, 2**27
# Fine-tuning is known to work near 1e-4 for 20 million weights, and near 2e-5 for 110 million.
_RATE_TIMES_WEIGHTS, _MIN_RATE = 2e3, 2e-5
# A module that affords fewer rows a batch is taken to be pretrained, and gets one pass over them.
_COSTLY_BATCH, _COSTLY_MIN_STEPS, _COSTLY_MAX_STEPS = 128, 100, 2000


@stored("training plan")
@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A method states its defaults, limits them by the module, and lets the user overrule them."""

    batch_size: int | None  # None: all the rows
    max_iter: int
    learning_rate_init: float
    alpha: float
    solver: Literal["adam", "lbfgs"] = "adam"
    chunk_size: int | None = None  # rows in one pass through a module

    def limited_by(
        self,
        module: nn.Module,
        rows: Rows,
        settings: Settings,
        *,
        min_batch_size: int = MIN_BATCH_SIZE,
        large_batches: bool = False,
    ) -> Self:
        """Lower these defaults to what a user's module affords. It must be on the rows' device.

        ``large_batches`` is for a penalty that needs as many rows as one pass can hold.
        """
        activations = probing.activations_per_row(module, probing.first_rows(module, rows))
        per_batch, per_pass = _BATCH_CELLS // activations, _PASS_CELLS // activations
        n_weights = max(1, sum(weight.numel() for weight in probing.trainable(module)))
        rate = min(self.learning_rate_init, max(_MIN_RATE, _RATE_TIMES_WEIGHTS / n_weights))
        limited = replace(self, learning_rate_init=rate, chunk_size=max(per_pass, MIN_BATCH_SIZE))
        if self.batch_size is None:
            return limited
        size = max(min_batch_size, min(self.batch_size, per_pass if large_batches else per_batch))
        if per_batch >= _COSTLY_BATCH:
            return replace(limited, batch_size=size)
        steps = len(rows) // resolve(settings.batch_size, size)
        steps = min(max(steps, _COSTLY_MIN_STEPS), _COSTLY_MAX_STEPS)
        # Under weight decay, Adam would erase every pretrained weight that the rows do not use.
        return replace(limited, batch_size=size, max_iter=steps, alpha=0.0)

    def overruled_by(self, settings: Settings) -> Self:
        """With each setting that is not "auto". A warm start calls this on the earlier schedule."""
        names = [entry.name for entry in fields(self) if entry.name != "solver"]
        return replace(self, **{n: resolve(getattr(settings, n), getattr(self, n)) for n in names})
