"""Batches that hold the same number of rows from every environment."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from torch.utils.data import Sampler

from skunderspec._parameters import NONE, RANDOM_STATE, check_parameter, integer
from skunderspec._rows import count_rows
from skunderspec._validation import encode_groups


class EnvironmentBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` for a DataLoader, which draws equally from every environment.

    Each environment's rows are shuffled and used up before any comes again, across epochs too. A
    small environment therefore repeats more often, and counts as much in the loss as a large one.

    Parameters
    ----------
    groups : array-like of shape (n_samples,)
        The environment of each item of the Dataset.
    batch_size : int
        Rows in a batch, rounded down to the same number from each environment, at least 2. An
        environment that has fewer rows gives all of them, once.
    n_batches : int or None, default=None
        Batches in an epoch. By default they hold about as many rows as the Dataset.
    random_state : int, RandomState or None, default=None
        Seeds the order, which differs from one epoch to the next.

    Examples
    --------
    >>> from torch.utils.data import DataLoader
    >>> from skunderspec.losses import EnvironmentBatchSampler
    >>> groups = ["large"] * 10 + ["small"] * 2
    >>> sampler = EnvironmentBatchSampler(groups, batch_size=4, random_state=0)
    >>> next(iter(DataLoader(groups, batch_sampler=sampler)))
    ['large', 'large', 'small', 'small']
    """

    def __init__(
        self,
        groups: Any,
        batch_size: int,
        *,
        n_batches: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        check_parameter("n_batches", n_batches, NONE | integer(1))
        check_parameter("random_state", random_state, RANDOM_STATE)
        names, codes = encode_groups(groups, count_rows(groups))
        check_parameter(
            f"For {len(names)} environments, batch_size", batch_size, integer(2 * len(names))
        )
        self._rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        self._sizes = [min(len(rows), batch_size // len(names)) for rows in self._rows]
        self._unused = [rows[:0] for rows in self._rows]
        self._rng = np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))
        self.n_batches = n_batches or len(codes) // sum(self._sizes)

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.n_batches):
            yield np.concatenate([self._draw(e) for e in range(len(self._rows))]).tolist()

    def _draw(self, environment: int) -> np.ndarray:
        unused, size = self._unused[environment], self._sizes[environment]
        if len(unused) < size:
            # The leftover rows go first, and must not meet themselves in this batch.
            others = self._rng.permutation(np.setdiff1d(self._rows[environment], unused))
            needed, later = np.split(others, [size - len(unused)])
            unused = np.concatenate([unused, needed, self._rng.permutation(np.r_[later, unused])])
        self._unused[environment] = unused[size:]
        return unused[:size]
