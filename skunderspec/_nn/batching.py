"""Training rows, served as whole batches of tensors."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skunderspec._nn.inputs import Matrix, cached_slices, chunk_slices, read_rows, row_size
from skunderspec._nn.module_inputs import Input, ModuleInputs, map_input
from skunderspec._nn.runtime import CPU, move
from skunderspec._nn.scaling import Scaling

Batch = dict[str, Any]  # "x", and one tensor for each of the rows' columns
RESIDENT_BYTES = 2**28


@dataclass(frozen=True)
class SparseInputs:
    """Scaled sparse rows that stay sparse: the centring happens inside ``inputs @ weight``."""

    matrix: Tensor
    transposed: Tensor
    offset: Tensor

    def __len__(self) -> int:
        return len(self.matrix)

    def __matmul__(self, weight: Tensor) -> Tensor:
        return _SparseProduct.apply(self.matrix, self.transposed, weight) - self.offset @ weight


class _SparseProduct(torch.autograd.Function):
    """Torch's own backward pass would transpose the matrix again at every step."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, transposed: Tensor, weight: Tensor) -> Tensor:
        context.transposed = transposed
        return matrix @ weight

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed @ gradients[0].contiguous()


@dataclass(frozen=True)
class Rows:
    """Some rows of X, with per-row ``columns`` such as the label, weight and environment.

    Rows that fit are scaled once and stay on the device. Others are read from X a batch at a
    time, so a memory-mapped array is never copied and a Dataset never loaded.
    """

    X: Matrix
    index: np.ndarray  # the rows of X in use; each column is as long as X
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    scaling: Scaling | None = None
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    single_pass: bool = False  # rows that are read only once are not worth keeping

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row as a network sees it. Arrays by name count as one flat row."""
        first = self._read(self.index[:1])
        return tuple(first.shape[1:] if isinstance(first, Tensor) else self.X.shape[1:])

    def take(self, positions: Tensor) -> Batch:
        """The batch at these positions among the rows in use."""
        positions = move(positions, self._home)
        batch: Batch = {
            name: kept.index_select(0, positions) for name, kept in self._stored.items()
        }
        if not self._is_resident:
            batch["x"] = self._read(self.index[positions.numpy()])
        return {name: map_input(self._place, value) for name, value in batch.items()}

    def whole(self) -> Batch:
        """Every row at once. Scaled sparse X gives `SparseInputs`, which only `MLP` takes."""
        batch: Batch = {name: stored.to(self.device) for name, stored in self._stored.items()}
        if sparse.issparse(self.X) and self.scaling is not None:
            batch["x"] = self._sparse_inputs(self.scaling)
        elif isinstance(self.X, ModuleInputs):
            batch["x"] = map_input(self._place, self._read(self.index))
        elif not self._is_resident:
            batch["x"] = self._read_all(self.device)
        return batch

    def chunks(self, cells_per_row: int = 0) -> Iterator[Batch]:
        """Every row once, in order, in batches of bounded memory."""
        positions = torch.arange(len(self), device=self._home)
        for part in chunk_slices(len(self), max(cells_per_row, row_size(self.X))):
            yield self.take(positions[part])

    def shuffled(self, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
        """Endless random batches, all of one size."""
        return map(self.take, self._draws(torch.arange(len(self)), batch_size, generator))

    def balanced(self, column: str, per_value: int, generator: torch.Generator) -> Iterator[Batch]:
        """Endless batches with up to ``per_value`` rows for each value of ``column``, in order."""
        draws = [self._draws(torch.tensor(s), per_value, generator) for s in self._strata(column)]
        return (self.take(torch.cat(parts)) for parts in zip(*draws, strict=True))

    def split(
        self,
        fraction: float,
        generator: torch.Generator,
        stratify: str | None = None,
        units: np.ndarray | None = None,
    ) -> tuple["Rows", "Rows"]:
        """Hold out a fraction of each stratum: (training rows, validation rows).

        ``units`` is as long as X. A unit stays whole, and counts in the stratum of its first row.
        """
        codes = self.index if units is None else units[self.index]
        leaders = replace(self, index=self.index[np.sort(np.unique(codes, return_index=True)[1])])
        chosen = []
        for stratum in leaders._strata(stratify) if stratify else [np.arange(len(leaders))]:
            order = torch.randperm(len(stratum), generator=generator).numpy()
            chosen.append(leaders.index[stratum[order[: int(fraction * len(stratum))]]])
        first_rows = np.concatenate(chosen)
        held_out = np.isin(codes, first_rows if units is None else units[first_rows])
        if not held_out.any():
            raise ValueError(
                f"validation_fraction={fraction} holds out none of these {len(leaders)} rows "
                "or clusters. Raise it, or set early_stopping=False."
            )
        return replace(self, index=self.index[~held_out]), replace(self, index=self.index[held_out])

    def _strata(self, column: str) -> list[np.ndarray]:
        values = self.columns[column][self.index]
        order = np.argsort(values, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)

    def _draws(self, positions: Tensor, size: int, generator: torch.Generator) -> Iterator[Tensor]:
        size = min(size, len(positions))
        while True:
            # Drawn on the CPU, so that every device sees the same batches.
            order = positions[torch.randperm(len(positions), generator=generator)]
            order = move(order, self._home)
            for start in range(0, len(order) - size + 1, size):
                yield order[start : start + size]

    @cached_property
    def _is_resident(self) -> bool:
        on_gpu = self.device.type == "cuda"
        room = torch.cuda.mem_get_info(self.device)[0] // 2 if on_gpu else RESIDENT_BYTES
        needed = len(self) * row_size(self.X) * self.dtype.itemsize
        is_streamed = sparse.issparse(self.X) or isinstance(self.X, ModuleInputs)
        return needed <= room and not (self.single_pass or is_streamed)

    @cached_property
    def _home(self) -> torch.device:
        return self.device if self._is_resident else CPU

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        stored = {
            name: torch.tensor(
                column[self.index],
                dtype=self.dtype if column.dtype.kind == "f" else torch.int64,
                device=self._home,
            )
            for name, column in self.columns.items()
        }
        if self._is_resident:
            stored["x"] = self._read_all(self._home)
        return stored

    def _place(self, values: Tensor) -> Tensor:
        return move(values, self.device)

    def _read(self, rows: np.ndarray) -> Input:
        if isinstance(self.X, ModuleInputs):
            return self.X.read(rows, self.dtype)
        block = read_rows(self.X, rows)
        if self.scaling is not None:
            block = self.scaling.apply(block)
        return torch.from_numpy(block).to(self.dtype)

    def _read_all(self, device: torch.device) -> Tensor:
        inputs = torch.empty(len(self), *self.row_shape, dtype=self.dtype, device=device)
        slices = cached_slices if device == CPU else chunk_slices
        for part in slices(len(self), row_size(self.X)):
            inputs[part] = cast(Tensor, self._read(self.index[part]))
        return inputs

    def _sparse_inputs(self, scaling: Scaling) -> SparseInputs:
        scaled = sparse.csr_array(scaling.bound(self.X[self.index])) @ sparse.diags_array(
            scaling.gain
        )
        offset = torch.tensor(scaling.mean * scaling.gain, dtype=self.dtype, device=self.device)
        return SparseInputs(self._csr_tensor(scaled), self._csr_tensor(scaled.T), offset)

    def _csr_tensor(self, matrix: Matrix) -> Tensor:
        matrix = matrix.tocsr().sorted_indices()
        with warnings.catch_warnings():
            # Torch announces that CSR support is in beta, which users can do nothing about.
            warnings.simplefilter("ignore", UserWarning)
            return torch.sparse_csr_tensor(
                torch.from_numpy(matrix.indptr),
                torch.from_numpy(matrix.indices),
                torch.from_numpy(matrix.data),
                size=matrix.shape,
                dtype=self.dtype,
                device=self.device,
                check_invariants=False,
            )
