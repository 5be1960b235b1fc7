"""Codes that are swapped at one site, as shown without labels.

A code goes with certain values of the other columns, and has its usual share of the rows. If a
site's codes do so only after a swap, then they probably mean something else there.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import factorial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

from skunderspec._evidence import Gain, paired_gain
from skunderspec.inspection._cells import MISSING, Column, has_few_codes

_MOST_FEATURES, _RIDGE = 400, 0.1
_OPPOSED = 2  # the loss of log likelihood at which the other columns overrule the shares
_MOST = 0.75  # of the other sites
_FEWEST_SITES, _LEAST_SPREAD = 4, 0.1  # that show how much the shares vary, in their roots


class Swap(NamedTuple):
    """``meant[code]`` is what the code seems to stand for at the site."""

    site: int
    position: int
    meant: np.ndarray
    gain: float  # in log likelihood, per row


def find_swaps(
    columns: Iterable[tuple[int, Column]],
    rows: list[np.ndarray],
    units: list[np.ndarray],
    n_known: int,
    level: float,
) -> list[Swap]:
    """At most one for each site, since a swapped column makes its companions look odd too.

    ``rows`` are positions in the columns' codes, and ``units`` go with them. The sites from
    ``n_known`` on are new, and so are nobody's reference.
    """
    blocks, coded, width = [], [], 0
    for position, column in columns:
        if column.kind == "text" or (column.kind == "category" and not has_few_codes(column)):
            continue
        blocks.append([_features(column, each) for each in rows])
        own = slice(width, width := width + blocks[-1][0].shape[1])
        if has_few_codes(column):
            coded.append((position, own, [column.codes[each] for each in rows]))
        if width >= _MOST_FEATURES:
            break
    if not coded:
        return []
    features = [np.hstack(site) for site in zip(*blocks, strict=True)]
    known = np.vstack(features[:n_known])
    gram = known.T @ known / len(known)
    swaps = [
        Swap(site, position, meant, gain)
        for position, own, codes in coded
        for site, meant, gain in _Profiles(features, gram, own, codes, units).swaps(n_known, level)
    ]
    return list({swap.site: swap for swap in sorted(swaps, key=lambda each: each.gain)}.values())


def _features(column: Column, rows: np.ndarray) -> np.ndarray:
    """Centred within the site, and ranked, so that neither its cases nor its units matter."""
    codes = column.codes[rows]
    is_present = codes != MISSING
    if has_few_codes(column):
        values = (codes[is_present, None] == np.arange(len(column.levels))).astype(float)
    else:
        values = rankdata(codes[is_present])[:, None] / max(is_present.sum(), 1)
    features = np.zeros((len(rows), values.shape[1]))
    if is_present.any():
        features[is_present] = values - values.mean(axis=0)
    return features


class _Profiles:
    """The mean of the other columns under each code of one, as in discriminant analysis."""

    def __init__(
        self,
        features: list[np.ndarray],
        gram: np.ndarray,
        own: slice,
        codes: list[np.ndarray],
        units: list[np.ndarray],
    ) -> None:
        self.features, self.own, self.codes, self.units = features, own, codes, units
        self.n_codes = own.stop - own.start
        self.counts = np.array(
            [np.bincount(each + 1, None, self.n_codes + 1)[1:] for each in codes]
        )
        self.products = np.array([each[:, own].T @ each for each in features])
        variances = np.array([np.einsum("ij,ij->j", each, each) / len(each) for each in features])
        self.variation = (variances / np.diag(gram).clip(1e-9)).clip(max=1)
        # Distances are measured against what varies under one code.
        is_varied = np.diag(gram) > 1e-9
        is_varied[own] = False
        others = np.flatnonzero(is_varied)
        explained = gram[others, own] @ np.linalg.pinv(gram[own, own], 1e-9) @ gram[own, others]
        within = gram[np.ix_(others, others)] - explained + _RIDGE * np.diag(gram[others, others])
        self.whiten = np.zeros((len(gram), len(others)))
        self.whiten[others] = np.linalg.inv(np.linalg.cholesky(within)).T

    def swaps(self, n_known: int, level: float) -> Iterator[tuple[int, np.ndarray, float]]:
        """The clearest first. It then leaves the reference, which it would bend for the rest."""
        # Codes that no other known site has get their own words, and are no reference.
        is_own = self.counts[:n_known].sum(axis=0) == self.counts
        is_own[n_known:] = ~self.counts[:n_known].any(axis=0)
        is_own[:n_known] &= n_known > 1
        n_own = (self.counts * is_own).sum(axis=1)
        pending = np.flatnonzero(n_own < self.counts.sum(axis=1) / 10).tolist()
        while True:
            found = []
            for site in pending:
                others = [other for other in pending if other != site and other < n_known]
                # Of two known sites that disagree, either may be right.
                if len(others) >= 1 + (site < n_known):
                    found += [(site, *each) for each in self._test(site, others, level)]
            if not found:
                return
            site, meant, gain = max(found, key=lambda each: each[2].mean * each[2].n_units)
            yield site, meant, gain.mean
            pending.remove(site)

    def _test(
        self, site: int, others: list[int], level: float
    ) -> Iterator[tuple[np.ndarray, Gain]]:
        units = pd.factorize(self.units[site][self.codes[site] != MISSING])[0]
        fit, kept = self._fit(site, others), np.arange(self.n_codes)
        if (meant := _matching_shares(self.counts, site, others, units.max() + 1)) is not None:
            gain = paired_gain(fit(meant) - fit(kept), units)
            if gain.mean * gain.n_units > -_OPPOSED:
                yield meant, gain
                return
        is_seen = self.counts[others].sum(axis=0) > 0
        meant = fit.best_swap(is_seen)
        gain = paired_gain(fit(meant) - fit(kept), units)
        if (
            gain.mean > max(fit.expected_gain(meant) / 2, 1e-9)
            and gain.p_value < level / factorial(is_seen.sum())  # the best of so many swaps
            and self._agree(others)
        ):
            yield meant, gain

    def _agree(self, sites: list[int]) -> bool:
        """Whether the codes have one meaning to depart from. A month's changes every year."""
        varied = [site for site in sites if np.count_nonzero(self.counts[site]) > 1]
        if len(varied) < 2:
            return True
        fits = (self._fit(site, [each for each in sites if each != site]) for site in varied)
        return bool(np.mean([fit(np.arange(self.n_codes)).sum() > 0 for fit in fits]) >= _MOST)

    def _fit(self, site: int, others: list[int]) -> _Fit:
        products, counts = self.products[others].sum(axis=0), self.counts[others].sum(axis=0)
        inverse = np.linalg.pinv(products[:, self.own], 1e-9, hermitian=True)
        centre = np.eye(self.n_codes) - counts / counts.sum()
        # A column that is missing or constant at the site cannot follow its codes.
        means = (centre @ inverse @ products * self.variation[site]) @ self.whiten
        # The mean under a rare code is mostly noise, so it is shrunk (James-Stein).
        noise = self.whiten.shape[1] * np.diag(centre @ inverse @ centre.T)
        means *= (1 - noise / (means**2).sum(axis=1).clip(1e-12)).clip(0)[:, None]
        is_present = self.codes[site] != MISSING
        scores = (self.features[site] @ (self.whiten @ means.T))[is_present]
        shares = self.counts[site] / is_present.sum()
        return _Fit(self.codes[site][is_present], shares, scores - scores.mean(axis=0), means)


class _Fit(NamedTuple):
    """How well a site's rows fit the other sites' means, whatever its own mean."""

    codes: np.ndarray
    shares: np.ndarray
    scores: np.ndarray  # each row's product with each of the means
    means: np.ndarray

    def __call__(self, meant: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, against that of codes that mean nothing."""
        scores, sizes = self.scores[:, meant], self._sizes(self.means[meant])
        own = scores[np.arange(len(scores)), self.codes]
        return own - scores @ self.shares - sizes[self.codes] / 2

    def best_swap(self, is_allowed: np.ndarray) -> np.ndarray:
        """The site's mean and the best swap depend on each other, so alternate between them."""
        meant = np.arange(len(self.means))
        sums = (self.codes == meant[:, None]) @ self.scores / len(self.codes)
        for _ in range(3):
            sizes = ((self.means - self.shares @ self.means[meant]) ** 2).sum(axis=1)
            costs = np.outer(self.shares, np.where(is_allowed, sizes / 2, 1e9)) - sums
            meant = linear_sum_assignment(costs)[1]
        return meant

    def expected_gain(self, meant: np.ndarray) -> float:
        """If the swap were real."""
        return self.shares @ self._sizes(self.means[meant] - self.means) / 2

    def _sizes(self, means: np.ndarray) -> np.ndarray:
        return ((means - self.shares @ means) ** 2).sum(axis=1)


def _matching_shares(
    counts: np.ndarray, site: int, others: list[int], n_units: int
) -> np.ndarray | None:
    """The swap, if any, that turns shares unlike those of any other site into ordinary ones."""
    if len(others) < _FEWEST_SITES:
        return None
    roots = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1))
    usual = np.median(roots[others], axis=0)
    meant = np.empty(len(usual), dtype=int)
    meant[np.argsort(roots[site], kind="stable")] = np.argsort(usual, kind="stable")
    noise = np.sqrt(len(usual) / n_units)  # twice the usual distance of a sample
    spread = max(np.linalg.norm(roots[others] - usual, axis=1).max(), noise, _LEAST_SPREAD)
    far, near = (np.linalg.norm(roots[site] - each) for each in (usual, usual[meant]))
    return meant if near <= spread and far > 2 * spread else None
