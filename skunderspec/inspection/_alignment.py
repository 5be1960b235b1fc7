"""Mapping a column's values at one site onto their distribution at the other sites.

Each function works on a column's codes, and returns for each of the site's rows a position in
``reference``: the row whose cell it should take.
"""

from __future__ import annotations

import numpy as np

from skunderspec.inspection._cells import MISSING


def align_ordered(site: np.ndarray, reference: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Match quantiles, after opening or filling just enough gaps to match their share."""
    order = np.argsort(reference)
    n_gaps = np.count_nonzero(reference == MISSING)
    is_gap = site == MISSING
    wanted = round(len(site) * n_gaps / len(reference))
    becomes_gap = _ranks(~is_gap, rng) < wanted
    quantiles = rng.uniform(size=len(site))
    kept = ~is_gap & ~becomes_gap
    quantiles[kept] = (_ranks(site[kept], rng) + 0.5) / np.count_nonzero(kept)
    places = n_gaps + (quantiles * (len(reference) - n_gaps)).astype(int)
    return order[np.where(becomes_gap, 0, places)]


def align_categories(
    site: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Change as few rows as will match the shares. The commonest surplus fills the largest lack."""
    levels, donors, counts = np.unique(reference, return_index=True, return_counts=True)
    wanted = np.diff(np.round(np.cumsum(counts) * len(site) / len(reference)), prepend=0)
    places = np.searchsorted(levels, site).clip(max=len(levels) - 1)
    _, level_of, sizes = np.unique(site, return_inverse=True, return_counts=True)
    turn = _ranks(site, rng) - (np.cumsum(sizes) - sizes)[level_of]
    stays = (levels[places] == site) & (turn < wanted[places])

    lack = wanted.astype(int) - np.bincount(places[stays], minlength=len(levels))
    surplus = np.bincount(level_of[~stays], minlength=len(sizes))[level_of]
    moved = np.flatnonzero(~stays)
    moved = moved[np.lexsort([site[moved], -surplus[moved]])]
    neediest = np.argsort(-lack, kind="stable")
    places[moved] = np.repeat(neediest, lack[neediest])
    return donors[places]


def _ranks(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From 0, with ties in a random order."""
    shuffled = rng.permutation(len(values))
    ranks = np.empty(len(values), dtype=int)
    ranks[shuffled[np.argsort(values[shuffled], kind="stable")]] = np.arange(len(values))
    return ranks
