"""A bounded sample of the rows, on which the structure of the data is studied."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse

from skunderspec._evidence import find_units
from skunderspec._nn.inputs import Matrix, chunk_slices, read_rows
from skunderspec._nn.runtime import draw_seed
from skunderspec._nn.scaling import Scaling
from skunderspec.diversity._side_inputs import SideInputs
from skunderspec.diversity._task import MemberTask, flatten_rows
from skunderspec.diversity._unlabeled import Unlabeled
from skunderspec.diversity._unmixing import Unmixing
from skunderspec.manifold import intrinsic_dimension

MAX_ROWS, MIN_ROWS, MAX_CELLS = 60_000, 1_000, 2**24


@dataclass(frozen=True)
class RowSample:
    """Flat, scaled float32 rows in random order. Sparse ones stay sparse, and are not centred."""

    X: Matrix
    y: np.ndarray
    n_classes: int
    units: np.ndarray  # shared by the rows of a cluster, and by near copies
    unlabeled: Matrix | None  # the reserved rows first
    n_reserved: int
    index: np.ndarray  # where the rows of X came from
    scaling: Scaling
    seed: int

    @classmethod
    def draw(cls, task: MemberTask, unlabeled: Unlabeled | None, side: SideInputs) -> Self | None:
        """None for token ids, mappings and Datasets."""
        rows, generator, scaling = task.rows, task.trainer.generator, task.statistics
        if scaling is None:
            return None
        size = min(MAX_ROWS, max(MIN_ROWS, MAX_CELLS // len(scaling.mean)))
        index = rows.index[torch.randperm(len(rows), generator=generator)[:size].numpy()]
        others, n_reserved, keep_sparse = None, 0, sparse.issparse(rows.X)
        if unlabeled is not None:
            chosen = np.concatenate([unlabeled.reserved, unlabeled.fitted[:size]])
            others = _scaled(unlabeled.X, chosen, scaling, keep_sparse)
            n_reserved = len(unlabeled.reserved)
        X, y = _scaled(rows.X, index, scaling, keep_sparse), rows.columns["y"][index]
        clusters = None if side.clusters is None else side.clusters[index]
        units = find_units(X, clusters, y=y, sites=side.sites and side.sites.codes[index])
        return cls(
            X, y, task.n_classes, units, others, n_reserved, index, scaling, draw_seed(generator)
        )

    @property
    def origin(self) -> np.ndarray:
        """Where the mean of X lies among the sampled rows."""
        return self.scaling.mean * self.scaling.gain * sparse.issparse(self.X)

    def unmixed(self, unmixing: Unmixing) -> Self:
        basis, origin = unmixing.basis.astype(np.float32), self.origin.astype(np.float32)
        X = self.X @ basis - origin @ basis
        others = None if self.unlabeled is None else self.unlabeled @ basis - origin @ basis
        scaling = Scaling(np.zeros(X.shape[1]), np.ones(X.shape[1]), float(X.var(axis=0).sum()))
        return replace(self, X=X, unlabeled=others, scaling=scaling)

    def pooled(self) -> Matrix:
        """Labelled and unlabeled rows together: the data whose manifold is learnt."""
        stack = sparse.vstack if sparse.issparse(self.X) else np.vstack
        return self.X if self.unlabeled is None else stack([self.X, self.unlabeled])

    @cached_property
    def dimension(self) -> int:
        """That manifold's intrinsic dimension."""
        if len(self.index) < 3:
            return 1
        return max(1, round(intrinsic_dimension(self.pooled(), random_state=self.seed)))


def _scaled(X: Matrix, index: np.ndarray, scaling: Scaling, keep_sparse: bool) -> Matrix:
    if keep_sparse:
        bounded = scaling.bound(sparse.csr_array(X[index]))
        return (bounded @ sparse.diags_array(scaling.gain)).astype(np.float32)
    scaled = np.empty((len(index), len(scaling.mean)), dtype=np.float32)
    for part in chunk_slices(*scaled.shape):
        scaled[part] = scaling.apply(flatten_rows(read_rows(X, index[part])))
    return scaled
