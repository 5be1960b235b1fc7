"""Keeping unlabeled rows out of training, and recognising later which ones were not kept out.

Members that are trained to disagree on some rows do so there whatever the data holds.
"""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import numpy as np
import pandas as pd
import torch

from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.module_inputs import tensors_of
from skunderspec._warn import warn

_MAX_RESERVED, _MAX_FITTED = 1_000, 60_000


@dataclass(frozen=True)
class Unlabeled:
    X: Matrix
    reserved: np.ndarray  # positions in X, in random order
    fitted: np.ndarray

    @classmethod
    def split(cls, X: Matrix, generator: torch.Generator, seen: np.ndarray) -> Self:
        """A warm start reserves rows that are not among those ``seen`` in earlier fits."""
        order = torch.randperm(X.shape[0], generator=generator).numpy()
        order = order[np.argsort(~_is_unseen(X, seen)[order], kind="stable")]
        reserved, fitted = np.split(order, [min(len(order) // 5, _MAX_RESERVED)])
        return cls(X, reserved, fitted[:_MAX_FITTED])

    def fingerprints_after(self, seen: np.ndarray) -> np.ndarray:
        """Those of all the rows fitted so far."""
        prints = _fingerprints(self.X, self.fitted)
        return np.concatenate([seen, prints[_is_new(prints, seen)]])


def unseen_rows(X: Matrix, seen: np.ndarray) -> np.ndarray:
    """Which rows the members were not fitted on; all of them, with a warning, if none is left."""
    if (is_unseen := _is_unseen(X, seen)).any():
        return is_unseen
    warn(
        "The members were trained to disagree on every row of X_unlabeled, so the degree may be "
        "too high. Pass all the rows that fit was given, of which it kept some back, or new ones."
    )
    return ~is_unseen


def _is_unseen(X: Matrix, seen: np.ndarray) -> np.ndarray:
    if not len(seen):
        return np.ones(X.shape[0], dtype=bool)
    return _is_new(_fingerprints(X, np.arange(X.shape[0])), seen)


def _is_new(prints: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Of equal rows, only as many are old as were fitted."""
    series = pd.Series(prints)
    times_seen = series.map(pd.Series(seen).value_counts()).fillna(0)
    return (series.groupby(prints).cumcount() >= times_seen).to_numpy()


def _fingerprints(X: Matrix, index: np.ndarray) -> np.ndarray:
    """A hash of each row's values in single precision, whatever the container."""
    digests = []
    for batch in Rows(X, index, single_pass=True).chunks():
        parts = [part.reshape(len(part), -1).float() for part in tensors_of(batch["x"])]
        digests += [blake2b(row, digest_size=8).digest() for row in torch.cat(parts, 1).numpy()]
    return np.frombuffer(b"".join(digests), dtype="<i8").copy()
