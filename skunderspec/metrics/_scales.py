"""The scale on which each measure is pooled, and the sites' likelihoods on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from skunderspec.metrics._decisions import odds
from skunderspec.metrics._likelihoods import Counts, Likelihood, Normal
from skunderspec.metrics._measures import PROPORTIONS

_BORROWED_UNITS = 10


class Estimate(NamedTuple):
    """One measure at one site. For a count, ``size`` is the trials or the exposure."""

    value: float = np.nan
    variance: float = np.nan  # as the site's own rows show it; NaN if they cannot
    size: float = np.nan  # what the variance is inversely proportional to
    n_telling: float = 0  # the independent units behind that variance, such as the events
    offset: float = 0  # link(value) = loading * (what is pooled) + offset
    loading: float = 1
    spread: float = np.nan  # variance * size for independent rows, if the value does not give it
    tau_factor: float = 1  # how much more the true value varies here than where it is forecast


class Scale(NamedTuple):
    """How a measure's errors are distributed, where its true values are normal, and its range."""

    family: str  # "binomial", "poisson" or "normal"
    link: str = "identity"  # or "logit", "log", or "log_shortfall": -log(1 - value)
    low: float = -np.inf
    high: float = np.inf

    def apply(self, values: Any) -> Any:
        if self.link == "logit":
            return logit(values / self.high)
        if self.link == "identity":
            return values
        return np.log(values) if self.link == "log" else -np.log1p(-values)

    def undo(self, values: Any) -> np.ndarray:
        if self.link == "identity":
            return np.clip(values, self.low, self.high)
        if self.link == "logit":
            return self.high * expit(values)
        with np.errstate(over="ignore"):
            return np.exp(values) if self.link == "log" else -np.expm1(-values)

    def slope(self, values: Any) -> Any:
        """How fast the measure changes with its link."""
        if self.link == "logit":
            return values * (1 - values / self.high)
        if self.link == "identity":
            return np.ones_like(values)
        return values if self.link == "log" else 1 - values


NUMERIC_SCALES = {
    **dict.fromkeys(["rmse", "mae"], Scale("normal", "log")),
    **dict.fromkeys(["bias", "slope"], Scale("normal")),
    "r2": Scale("normal", "log_shortfall"),
}


def class_scales(is_binary: bool, threshold: float | None) -> dict[str, Scale]:
    return {
        **dict.fromkeys(["observed_expected", "log_loss"], Scale("poisson", "log")),
        **dict.fromkeys(["auc", *PROPORTIONS], Scale("binomial", "logit", 0, 1)),
        **dict.fromkeys(["ece", "ece_beyond_noise"], Scale("normal", "identity", 0, 1)),
        # These two are themselves coefficients in the log odds of a share.
        **dict.fromkeys(["slope", "intercept"], Scale("binomial")),
        "brier": Scale("binomial", "logit", 0, 1 if is_binary else 2),
        "net_benefit": Scale("normal", "identity", -odds(threshold or 0), 1),
    }


def likelihood(estimates: Sequence[Estimate], scale: Scale) -> Likelihood:
    """The likelihood of the sites that determine the measure.

    A count is divided by its dispersion, which is 1 for a share of independent, unweighted rows.
    """
    table = np.array(estimates, dtype=float)
    known = table[np.isfinite(table[:, 0])]
    values, variances, sizes, n_telling, offsets, loadings, spreads, factors = known.T
    if scale.family == "normal":
        if scale.link != "identity":
            values = _short_of_perfect(values, scale)
            values, variances = scale.apply(values), variances / scale.slope(values) ** 2
        variances = _steadied_variances(variances, sizes, n_telling)
        usable = np.isfinite(variances)
        return Normal((values - offsets)[usable], variances[usable], factors[usable])
    is_binomial = scale.family == "binomial"
    if scale.link == "logit":
        values, variances = values / scale.high, variances / scale.high**2
    if is_binomial:  # rounding must not turn no miss into a sliver of one
        at_edge = np.minimum(values, 1 - values) < 1e-12
        values = np.where(at_edge, values.round(), values)
        variances = np.where(at_edge & np.isnan(spreads), 0, variances)
    # value * (1 - value) falls short of its true counterpart by the variance.
    usual = values * (1 - values) + variances if is_binomial else values
    spreads = np.where(np.isnan(spreads), usual, spreads)
    sizes = sizes / _dispersions(variances * sizes, spreads, sizes, n_telling)
    return Counts(values * sizes, sizes, offsets, loadings, is_binomial, factors)


def _short_of_perfect(values: np.ndarray, scale: Scale) -> np.ndarray:
    """An error of 0 has no logarithm, so it counts as half of the least other one."""
    errors = scale.slope(values)
    least = errors[errors > 0].min() / 2 if errors.any() else 1e-15
    return np.maximum(values, least) if scale.link == "log" else np.minimum(values, 1 - least)


def _dispersions(
    variances: np.ndarray, spreads: np.ndarray, sizes: np.ndarray, n_telling: np.ndarray
) -> np.ndarray:
    """Each site's own where it has many events, and that of all sites where it has few.

    A site's weight then does not depend on its own luck, which would bias the mean.
    """
    shown = (variances > 0) & (spreads > 0)
    if not n_telling[shown].any():
        return np.ones(len(sizes))
    common = sizes[shown] @ variances[shown] / (sizes[shown] @ spreads[shown])
    own = np.divide(variances, spreads, out=np.full(len(sizes), common), where=shown)
    # Scores that were sure and never wrong show no noise, so half a row is taken to be wrong.
    return np.maximum(_blend(own, common, n_telling), 0.5 / (sizes[shown] @ spreads[shown] + 0.5))


def _steadied_variances(
    variances: np.ndarray, sizes: np.ndarray, n_telling: np.ndarray
) -> np.ndarray:
    """Borrow from the other sites, since a few rows that happen to agree look precise."""
    shown = np.isfinite(variances)
    if not shown.any():
        return variances
    typical = np.median((variances * sizes)[shown]) / sizes
    steadied = np.fmax(variances, _blend(np.where(shown, variances, typical), typical, n_telling))
    return np.maximum(steadied, 1e-12 * steadied.max() or 1e-24)


def _blend(own: np.ndarray, common: Any, n_telling: np.ndarray) -> np.ndarray:
    return (n_telling * own + _BORROWED_UNITS * common) / (n_telling + _BORROWED_UNITS)
