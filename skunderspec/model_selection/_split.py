"""Cross-validation that holds out rows of every environment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import type_of_target

from skunderspec._evidence import find_units
from skunderspec._parameters import NONE, RANDOM_STATE, check_parameter, integer, number
from skunderspec._rows import count_rows
from skunderspec._validation import check_groups, encode_groups, quote
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._resampling import make_rng


class WithinEnvironmentSplit(BaseCrossValidator):
    """Hold out the same share of every environment, and of each class within it.

    Every environment is then on both sides of each split, so a scorer can compare them. This
    measures how a model does in the known ones; ``LeaveOneGroupOut`` asks about a new one. Near
    copies of a row, such as one patient's visits, stay on one side and count as one row.

    Parameters
    ----------
    n_splits : int, default=5
        The number of splits. Their test sets never overlap.
    test_size : float, default=None
        The share of the rows in each test set, at most ``1 / n_splits``, which is the default.
        ``n_splits=1, test_size=0.25`` is a single validation set.
    random_state : int, RandomState or None, default=None
        Seeds the shuffling. Pass an integer to get the same splits from every call.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.model_selection import WithinEnvironmentSplit
    >>> groups = np.array(["A"] * 4 + ["B"] * 2)
    >>> for train, test in WithinEnvironmentSplit(2).split(np.zeros((6, 1)), groups=groups):
    ...     print(groups[test])
    ['A' 'A' 'B']
    ['A' 'A' 'B']
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(
        self,
        n_splits: int = 5,
        *,
        test_size: float | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        check_parameter("test_size", test_size, NONE | number(0, 1, strict=True))
        check_parameter("n_splits", n_splits, integer(2 if test_size is None else 1))
        check_parameter("random_state", random_state, RANDOM_STATE)
        if test_size is not None and n_splits * test_size > 1:
            raise ValueError(
                f"{n_splits} test sets of test_size={test_size} would overlap. Lower either, "
                "for example to n_splits=1."
            )
        self.n_splits = n_splits
        self.test_size = test_size
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return ``n_splits``; the arguments are ignored."""
        return self.n_splits

    def split(
        self, X: Any, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Generate the positions of the training and test rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
            The rows, which are read only to find near copies.
        y : array-like of shape (n_samples,), default=None
            Class labels to stratify by. Continuous targets are ignored.
        groups : array-like of shape (n_samples,), default=None
            Each row's environment.

        Yields
        ------
        train, test : ndarray
            Sorted positions.
        """
        n_samples = count_rows(X)
        check_consistent_length(range(n_samples), y)
        stride = self.n_splits if self.test_size is None else 1 / self.test_size
        names, codes = check_groups(groups, np.ones(n_samples))
        classes = _class_codes(y, n_samples)
        # Copies in two environments are two units, so that each environment keeps its share.
        _, rows, units = np.unique(
            find_units(X, y=classes, sites=codes) * len(names) + codes,
            return_index=True,
            return_inverse=True,
        )
        if (n_units := len(rows)) < max(stride, 2):
            raise ValueError(f"{n_units} rows are too few for {self!r}. Use fewer splits.")
        _warn_of_small(names[np.bincount(codes[rows]) < stride])

        # Every stride-th unit of this order is a fair share of each environment and class.
        shuffle = make_rng(self.random_state).permutation(n_units)
        order = np.lexsort((shuffle, *([] if classes is None else [classes[rows]]), codes[rows]))
        firsts = np.floor(np.arange(n_units / stride) * stride + 1e-9).astype(np.intp)
        for split in range(self.n_splits):
            held_out = np.isin(units, order[firsts[firsts + split < n_units] + split])
            yield np.flatnonzero(~held_out), np.flatnonzero(held_out)


def _class_codes(y: ArrayLike | None, n_samples: int) -> np.ndarray | None:
    if y is None or type_of_target(y) not in ("binary", "multiclass"):
        return None
    return encode_groups(y, n_samples, "y").codes


def _warn_of_small(names: np.ndarray) -> None:
    if len(names):
        warn(
            f"Environment {quote(names)} has too few rows to appear in every test set. Merge "
            "small ones, or hold out a larger share.",
            EnvironmentWarning,
        )
