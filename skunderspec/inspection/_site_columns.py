"""Whether one column tells which site a row is from."""

from __future__ import annotations

import numpy as np
import pandas as pd

from skunderspec.inspection._cells import MISSING, Column
from skunderspec.inspection._study import Study

_NEARLY_ALWAYS = 0.8  # of the way from guessing to always being right


def names_the_site(
    column: Column, study: Study, rows: np.ndarray, rng: np.random.Generator
) -> bool:
    """Look up the site of each value in half of the units, and try that on the other half."""
    codes, sites, n_sites = column.codes[rows], study.sites[rows], len(study.names)
    if n_sites == 1:
        return False
    if n_sites == 2 and (len(np.unique(codes)) > 2 or (codes == MISSING).any()):
        return False  # any column that is faulty at one of two sites tells them apart
    if column.kind == "ordered" and len(np.unique(codes)) > len(rows) / 10:
        edges = np.quantile(codes, np.linspace(0, 1, 10 * n_sites, endpoint=False))
        codes = np.searchsorted(edges, codes, side="right")
    # A patient's id names the site too, but only for that patient.
    is_known = (rng.uniform(size=study.units.max() + 1) < 0.5)[study.units[rows]]
    pairs, counts = np.unique(codes[is_known] * n_sites + sites[is_known], return_counts=True)
    pairs = pairs[np.argsort(-counts / np.bincount(sites)[pairs % n_sites], kind="stable")]
    values, likeliest = np.unique(pairs // n_sites, return_index=True)
    guesses = pd.Series(pairs[likeliest] % n_sites, values).reindex(codes[~is_known]).to_numpy()
    accuracy = pd.Series(guesses == sites[~is_known]).groupby(sites[~is_known]).mean().mean()
    is_enough = len(np.unique(study.units[rows][~is_known])) >= 10 + 3 * n_sites
    return bool(is_enough and accuracy - 1 / n_sites >= _NEARLY_ALWAYS * (1 - 1 / n_sites))
