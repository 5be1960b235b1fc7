"""How the rows of the environments reach the optimiser: all at once, or in balanced batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np
import torch
from scipy import sparse

from skunderspec._nn.batching import Batch, Rows
from skunderspec._nn.inputs import row_size
from skunderspec.losses._penalties import partition_rows

# Fewer rows estimate an environment's calibration too roughly for its gradient to lead anywhere.
ROWS_PER_ENVIRONMENT = 4096
_FULL_BATCH_CELLS = 2**25
_MINIBATCH_CELLS = 2**23
_VALIDATION_ACTIVATIONS = 256


def fits_in_one_batch(rows: Rows, activations_per_row: int) -> bool:
    inputs = rows.X.nnz if sparse.issparse(rows.X) else len(rows) * row_size(rows.X)
    return inputs + len(rows) * activations_per_row <= _FULL_BATCH_CELLS


def minibatch_size(rows: Rows, activations_per_row: int) -> int:
    """Enough rows to estimate each environment's penalty, as far as memory allows."""
    wanted = ROWS_PER_ENVIRONMENT * len(environment_counts(rows))
    return min(wanted, _MINIBATCH_CELLS // (row_size(rows.X) + activations_per_row))


def environment_counts(rows: Rows) -> np.ndarray:
    n_environments = rows.columns["environment"].max() + 1
    return np.bincount(rows.columns["environment"][rows.index], minlength=n_environments)


def validation_batch(rows: Rows, generator: torch.Generator) -> Batch:
    """The held-out rows, or a fixed sample of them if they would fill the memory."""
    fits = fits_in_one_batch(rows, _VALIDATION_ACTIVATIONS)
    size = None if fits else _FULL_BATCH_CELLS // (row_size(rows.X) + _VALIDATION_ACTIVATIONS)
    batches = EnvironmentBatches(rows, size, generator)
    return {**next(batches), "held_out": True}


class EnvironmentBatches:
    """Endless batches, in order of environment. ``batch_size=None`` means all the rows.

    Beside the rows' columns a batch has "rows", its `Partition`; "counts", the rows from each
    environment; and "sampled", which tells whether any row was left out.
    """

    def __init__(self, rows: Rows, batch_size: int | None, generator: torch.Generator) -> None:
        codes = rows.columns["environment"][rows.index]
        available = environment_counts(rows)
        # A penalty on pairs of rows needs two from each environment.
        per_environment = len(rows) if batch_size is None else max(2, batch_size // len(available))
        self.counts = np.minimum(available, per_environment).tolist()
        self.sampled = sum(self.counts) < len(rows)

        sizes = np.bincount(codes, rows.columns["weight"][rows.index], len(available))
        self._sizes = torch.tensor(sizes, dtype=rows.dtype, device=rows.device)
        self._batches: Iterator[Batch]
        if self.sampled:
            drawn = rows.balanced("environment", per_environment, generator)
            self._batches = map(self._describe, drawn)
        else:
            in_order = replace(rows, index=rows.index[np.argsort(codes, kind="stable")])
            self._batches = repeat(self._describe(in_order.whole()))

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def _describe(self, batch: Batch) -> Batch:
        partition = partition_rows(batch["environment"], batch["weight"], self._sizes)
        if not self.sampled:
            partition = partition._replace(repeats=batch["repeats"])
        return {**batch, "rows": partition, "counts": self.counts, "sampled": self.sampled}
