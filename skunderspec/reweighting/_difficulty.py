"""Whether some environments are easier than others, class by class, so prevalence cannot count."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from skunderspec.reweighting._refitter import Answers

# A good model gets most rows right even where its shortcut fails, but is least sure of them.
_UNSURE_SHARE = 0.05
_N_DRAWS = 999


class Difficulty(NamedTuple):
    p_value: float  # of the hypothesis that all environments are equally hard
    easy: np.ndarray  # the codes of the easiest environments
    ratio: float  # of hard rows there to hard rows in the others, from 0 to 1


def find_hard_rows(answers: Answers, y: np.ndarray) -> np.ndarray:
    """The rows that the model gets wrong, and those of each class that it is least sure of."""
    cuts = pd.Series(answers.confidence).groupby(y).quantile(_UNSURE_SHARE).to_numpy()
    return ~answers.right | (answers.confidence < cuts[y])


def compare_difficulty(
    hard: np.ndarray,
    y: np.ndarray,
    environments: np.ndarray,
    weights: np.ndarray,
    rng: np.random.RandomState,
) -> Difficulty:
    # In order of appearance, so that the draws and ties do not depend on anyone's name.
    y, (environments, codes) = pd.factorize(y)[0], pd.factorize(environments)

    def by_cell(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((y.max() + 1, len(codes)))
        np.add.at(sums, (y, environments), values)
        return sums

    # Each cell counts for as many rows as its weights are worth.
    weights = weights / weights.max()
    totals, squares = by_cell(weights), by_cell(weights**2)
    filled = squares > 0
    sizes = np.rint(totals**2 / np.where(filled, squares, np.inf)).astype(int)
    counts = sizes * by_cell(weights * hard) / np.where(filled, totals, np.inf)

    rates = counts.sum(axis=1) / sizes.sum(axis=1)
    expected, variance = rates @ sizes, (rates * (1 - rates)) @ sizes + 1e-9
    observed = counts.sum(axis=0)
    # Small environments have too few hard rows for the chi-squared distribution.
    simulated = sum(_draw_excess(*cell, rng) for cell in zip(sizes, rates, strict=True))
    statistic = np.sum((observed - expected) ** 2 / variance)
    n_larger = np.sum(np.sum(simulated**2 / variance, axis=1) >= statistic - 1e-9)

    easy = _easiest(observed - expected, variance, sizes)
    shares = [observed[side].sum() / (expected[side].sum() + 1e-9) for side in (easy, ~easy)]
    ratio = shares[0] / shares[1] if shares[0] < shares[1] else 1
    return Difficulty((1 + n_larger) / (1 + _N_DRAWS), np.sort(codes[easy]), ratio)


def _draw_excess(sizes: np.ndarray, rate: float, rng: np.random.RandomState) -> np.ndarray:
    """One class's hard rows beyond those expected, if all environments have this rate."""
    counts = rng.binomial(sizes, min(rate, 1), size=(_N_DRAWS, len(sizes)))
    return counts - counts.sum(axis=1, keepdims=True) * sizes / sizes.sum()


def _easiest(excess: np.ndarray, variance: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Mask of the easiest environments, cut where they differ most clearly from the rest.

    Unless it is one environment, that is at most half of the rows, which leaves enough to mark.
    """
    one_sided = np.count_nonzero(sizes, axis=0) < 2  # no model can be learned there
    order = np.lexsort((np.round(excess / variance, 9), one_sided))
    excess, spread, size = (np.cumsum(v[order])[:-1] for v in (excess, variance, sizes.sum(axis=0)))
    clarity = -excess / np.sqrt(spread * (variance.sum() - spread))
    n_easy = 1 + np.argmax(np.where(size <= sizes.sum() / 2, clarity, -np.inf))
    return np.isin(np.arange(len(order)), order[:n_easy])
