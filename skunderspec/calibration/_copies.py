"""Which rows are one piece of evidence, also where there are only scores to tell by."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_consistent_length

from skunderspec._evidence import count_evidence, find_units, merge_units, sample_rows
from skunderspec._rows import count_rows
from skunderspec._validation import encode_groups

_MOST_COPIES, _MOST_ROWS_TO_COMPARE, _MOST_ROWS_TO_SORT = 20, 3000, 100_000
_MOST_NEIGHBOURS, _FEWEST_JOINED, _MOST_JOINED = 50, 10, 1000


def units_of_rows(
    X: Any, clusters: Any, labels: np.ndarray, sites: np.ndarray | None = None
) -> np.ndarray:
    """A code for each row, shared within a cluster and by near copies, if X shows any."""
    if hasattr(X, "shape") or hasattr(X, "__len__"):  # XGBoost's DMatrix cannot be read
        check_consistent_length(range(count_rows(X)), labels)
        return find_units(X, clusters, y=pd.factorize(labels)[0], sites=sites)
    if clusters is None:
        return np.arange(len(labels))
    return encode_groups(clusters, len(labels), "clusters").codes


def join_near_copies(units: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Look for near copies again, in the features that a row shares with its nearest neighbour.

    Among a few patients a rare flag may vary by noise alone, and scaled up it hides their copies.
    """
    standard = StandardScaler().fit_transform(features) if features.size else features
    if standard.size and 1 < len(standard) <= _MOST_ROWS_TO_COMPARE:
        search = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(standard)
        nearest = standard[search.kneighbors(return_distance=False)[:, 0]]
        # Unrelated rows differ by 2.
        standard = standard[:, np.square(standard - nearest).mean(axis=0) < 0.5]
    views = [view for view in (standard, _fixed_columns(features)) if view.size]
    return merge_units([units, *(find_units(view, y=labels) for view in views)])


def _fixed_columns(features: np.ndarray) -> np.ndarray:
    """The columns that a row shares exactly with the row most like it, as age and height are shared
    between a patient's visits while the readings vary.
    """
    if not 1 < len(features) <= _MOST_ROWS_TO_COMPARE:
        return features[:, :0]
    steps = np.diff(np.sort(features, axis=0), axis=0) > 0
    n_values, is_commonest = 1 + steps.sum(axis=0), features == np.median(features, axis=0)
    # A column of mostly one value is shared by chance.
    columns = features[:, (n_values <= 0.75 * len(features)) & (is_commonest.mean(axis=0) < 0.3)]
    if not columns.size:
        return columns
    probes = sample_rows(len(columns), 50)
    distances = cdist(columns[probes], columns, "hamming")
    distances[np.arange(len(probes)), probes] = np.inf
    shared = (columns[probes] == columns[distances.argmin(axis=1)]).mean(axis=0)
    return columns[:, shared >= max(0.9 * shared.max(), 0.6)]


def join_neighbours(
    units: np.ndarray, features: np.ndarray, residuals: np.ndarray
) -> np.ndarray | None:
    """Larger units if neighbours from different ones share their errors, and else None.

    Visits that differ too much to pass for copies still lie close, and are wrong together.
    """
    n_units = units.max() + 1
    if not features.size or not _FEWEST_JOINED < n_units <= _MOST_ROWS_TO_SORT:
        return None
    means = csr_array((1 / np.bincount(units)[units], (units, np.arange(len(units)))))
    features, residuals, probes = means @ features, means @ residuals, sample_rows(n_units, 1000)
    search = NearestNeighbors(n_neighbors=min(_MOST_NEIGHBOURS, n_units), algorithm="brute")
    nearest = search.fit(features).kneighbors(features[probes], return_distance=False)
    is_other = nearest != probes[:, None]
    is_other[is_other.all(axis=1), -1] = False  # among equal rows, a row may not find itself
    ranks = nearest[is_other].reshape(len(probes), -1).T
    products = np.array([np.sum(residuals[probes] * residuals[rank], axis=1) for rank in ranks])
    # Two standard errors, where a pair may be counted from both of its ends.
    if products[0].sum() <= 2 * np.sqrt(2) * np.linalg.norm(products[0]):
        return None
    correlations = products.sum(axis=1) / np.square(residuals[probes]).sum()
    design_effect = 1 + correlations[np.minimum.accumulate(correlations) > 0].sum()
    # Patients overlap, so a row's neighbours show only about half of its patient's rows.
    n_joined = max(int(n_units / (2 * design_effect)), _FEWEST_JOINED)
    if n_joined > _MOST_JOINED:  # that much evidence leaves little to overfit
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct rows than clusters
        return KMeans(n_joined, max_iter=10, random_state=0).fit_predict(features)[units]


def join_repeats(units: np.ndarray, values: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Put repeated rows in one unit, so that they count as one row with their summed weight does.

    Rows with equal ``values`` are repeats if such rows nearly always have one outcome too. With
    coarse values they do not, and are different patients.
    """
    if len(values) > _MOST_ROWS_TO_SORT:  # so many rows outweigh any prior, repeated or not
        return units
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
