"""Which rows are one piece of evidence, also where there are only scores to tell by."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_consistent_length

from skunderspec._evidence import count_evidence, find_units
from skunderspec._rows import count_rows
from skunderspec._validation import encode_groups

_MOST_COPIES = 20


def units_of_rows(X: Any, clusters: Any, labels: np.ndarray) -> np.ndarray:
    """A code for each row, shared within a cluster and by near copies, if X shows any."""
    if hasattr(X, "shape") or hasattr(X, "__len__"):  # XGBoost's DMatrix cannot be read
        check_consistent_length(range(count_rows(X)), labels)
        return find_units(X, clusters, y=pd.factorize(labels)[0])
    if clusters is None:
        return np.arange(len(labels))
    return encode_groups(clusters, len(labels), "clusters").codes


def join_repeats(units: np.ndarray, values: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Put repeated rows in one unit, so that they count as one row with their summed weight does.

    Rows with equal ``values`` are repeats if such rows nearly always have one outcome too. With
    coarse values they do not, and are different patients.
    """
    ordered = np.sort(values)
    n_values = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    if n_values == len(values) or n_values < 8:
        return units
    _, first, ties, sizes = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    is_mixed = np.bincount(ties, outcomes != outcomes[first][ties]) > 0
    if is_mixed.sum() > 0.1 * np.count_nonzero(sizes > 1):
        return units
    is_repeat = (~is_mixed & (sizes <= _MOST_COPIES))[ties]
    renamed = np.arange(units.max() + 1)
    np.minimum.at(renamed, units[is_repeat], units[first][ties][is_repeat])
    return renamed[units]


def refuse_counts(
    scores: np.ndarray, labels: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> None:
    """Refuse a short table that has one row for each score and label, and their count as weight."""
    if weights.mean() < 10 or (weights % 1).any() or not np.ptp(weights):
        return
    cells = pd.DataFrame(np.column_stack([scores, codes, labels]))
    is_paired = cells.iloc[:, :-1].duplicated(keep=False).mean() > 0.5
    n_rows = count_evidence(np.arange(len(weights)), weights)
    if is_paired and not cells.duplicated().any() and n_rows < 1000:
        raise ValueError(
            f"These {len(weights):,} rows look like a table of counts, but a weight says how much "
            f"a row matters, not how much evidence it is, so they would count as {n_rows:.0f} "
            "observations. Repeat each row by its count, as in np.repeat(X, counts, axis=0)."
        )
