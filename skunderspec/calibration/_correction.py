"""Corrections of a model's logits, from none to a free one, weighed by held-out likelihood.

With z the model's centred log-probabilities and x the features, a correction has the logits
``slope * z + intercepts + x @ coefficients``. Normal priors centre it on the model as it is.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

_N_FOLDS = 5
_LOWEST_LOG_PROBABILITY = -12
# Folds share most of their training rows, so their likelihood overstates what a few labels know.
_TRUST = 0.6
# Added to the probability of a held-out label, so that one stray row cannot veto a correction.
_STRAY = 0.02
# The loss's curvature in a typical row, which puts the parameters on one scale for the optimiser.
_CURVATURE = 0.05


class Prior(NamedTuple):
    """How far a correction may move, as standard deviations, and its log-odds before any label."""

    step: str
    slope: float
    intercept: float
    coefficient: float
    log_odds: float


PRIORS = (
    Prior("none", 0, 0, 0, 0),
    Prior("intercept and slope", 0.2, 0.35, 0, 0),
    Prior("intercept and slope", 0.6, 1, 0, -1),
    Prior("features", 0.2, 0.35, 1, -0.5),
    Prior("features", 0.8, 1, 3.5, -2),
    Prior("features", 0.8, 1, 9, -2.5),
    Prior("features", 0.8, 1, 50, -2.75),
)


class Corrections(NamedTuple):
    """The first axis of each runs over the priors. Without features, theirs are left out."""

    weights: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray  # (n_priors, n_classes)
    coefficients: np.ndarray  # (n_priors, n_features, n_classes)

    def predict(self, probabilities: np.ndarray, features: np.ndarray) -> np.ndarray:
        logits = self.slopes[:, None, None] * _centred_logs(probabilities)
        logits += self.intercepts[:, None] + features @ self.coefficients
        return np.einsum("p,pnk->nk", self.weights, softmax(logits, axis=2)).clip(0, 1)


class _Cases(NamedTuple):
    """The distinct rows, so that the copies of a row cannot vouch for each other across folds."""

    z: np.ndarray  # (n_cases, n_classes)
    features: np.ndarray  # (n_cases, n_features)
    counts: np.ndarray  # (n_cases, n_classes): how often each label was seen


def fit_corrections(
    probabilities: np.ndarray, features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> Corrections:
    """Fit a correction under each prior, and weigh it by its likelihood on held-out rows."""
    z, features, counts = _distinct_cases(_centred_logs(probabilities), features, labels, weights)
    held_out = _folds(counts.sum(axis=1))
    training = np.vstack([1 - held_out, np.ones(len(z))])  # the last fit sees all rows
    axes = _principal_axes(features)
    design = np.column_stack([np.ones(len(z)), features @ axes])

    evidence, parameters = [], []
    changes = np.zeros((len(training), 1 + design.shape[1] * z.shape[1]))
    for prior in PRIORS:
        if prior.coefficient and not axes.size:
            break
        if prior.slope:
            width = design.shape[1] if prior.coefficient else 1
            used = changes[:, : 1 + width * z.shape[1]]
            used[:] = _fit(z, design[:, :width], counts, training, prior, start=used)
        logs = np.logaddexp(_log_proba(changes[:-1], z, design), np.log(_STRAY))
        likelihood = np.vdot(held_out[:, None] * counts.T, logs)
        evidence.append(prior.log_odds + _TRUST * likelihood)
        parameters.append(changes[-1].copy())

    slopes, rest = np.split(np.array(parameters), [1], axis=1)
    rest = rest.reshape(len(rest), -1, z.shape[1])
    return Corrections(softmax(evidence), 1 + slopes[:, 0], rest[:, 0], axes @ rest[:, 1:])


def _centred_logs(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(probabilities.clip(np.exp(_LOWEST_LOG_PROBABILITY)))
    return logs - logs.mean(axis=1, keepdims=True)


def _distinct_cases(
    z: np.ndarray, features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> _Cases:
    """They come in an order that neither the order of the rows nor the classes' names affect."""
    fingerprints = features @ np.random.default_rng(0).normal(size=features.shape[1])
    keys = pd.DataFrame(np.column_stack([fingerprints.round(6), z.round(4)]) + 0.0)
    case_of = keys.groupby(list(keys)).ngroup().to_numpy()
    sums = csr_array((weights, (case_of, np.arange(len(z)))))
    counts = sums @ (labels[:, None] == np.arange(z.shape[1]))
    totals = counts.sum(axis=1, keepdims=True)
    cases = _Cases(sums @ z / totals, sums @ features / totals, counts)
    # Dealt out in order of the model's error, the folds get like shares of its mistakes.
    errors = (counts / totals * log_softmax(cases.z, axis=1)).sum(axis=1)
    order = np.lexsort([cases.z.max(axis=1), sums @ fingerprints / totals[:, 0], errors.round(4)])
    return _Cases(*(part[order] for part in cases))


def _folds(totals: np.ndarray) -> np.ndarray:
    """The share of each case that each fold holds out, (n_folds, n_cases)."""
    shares = np.arange(len(totals)) % _N_FOLDS == np.arange(_N_FOLDS)[:, None]
    # A value that makes up much of the sample, such as one of a rule's few scores, will recur.
    is_common = totals > max(totals.sum() / (2 * _N_FOLDS), _N_FOLDS)
    return np.where(is_common, 1 / _N_FOLDS, shares)


def _principal_axes(features: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the rows, so that few rows make a small problem."""
    if not features.size:
        return np.empty((0, 0))
    is_wide = features.shape[1] > len(features)
    variances, axes = eigh(features @ features.T if is_wide else features.T @ features)
    kept = variances > 1e-10 * variances.max()
    return features.T @ (axes[:, kept] / np.sqrt(variances[kept])) if is_wide else axes[:, kept]


def _log_proba(changes: np.ndarray, z: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(n_fits, n_classes, n_cases). A fit is its slope less 1, then a row per column of design."""
    n_fits, n_classes = len(changes), z.shape[1]
    rest = changes[:, 1:].reshape(n_fits, -1, n_classes).swapaxes(1, 2)
    logits = (rest.reshape(n_fits * n_classes, -1) @ design.T).reshape(n_fits, n_classes, -1)
    logits += (1 + changes[:, :1, None]) * z.T
    return log_softmax(logits, axis=1)


def _fit(
    z: np.ndarray,
    design: np.ndarray,
    counts: np.ndarray,
    training: np.ndarray,
    prior: Prior,
    start: np.ndarray,
) -> np.ndarray:
    """The most probable correction for each row of ``training``, all in one call."""
    n_fits, n_classes, totals = len(training), z.shape[1], counts.sum(axis=1)
    deviations = np.r_[prior.intercept, np.full(design.shape[1] - 1, prior.coefficient)]
    precisions = np.r_[prior.slope, deviations.repeat(n_classes)] ** -2.0
    spreads = np.r_[totals @ (z**2).sum(axis=1), (totals @ design**2).repeat(n_classes)]
    units = 1 / np.sqrt(precisions + _CURVATURE * spreads)
    targets, masses = training[:, None] * counts.T, (training * totals)[:, None]

    def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        changes = units * scaled.reshape(n_fits, -1)
        logs = _log_proba(changes, z, design)
        errors = masses * np.exp(logs) - targets
        by_column = (errors.reshape(-1, len(z)) @ design).reshape(n_fits, n_classes, -1)
        gradients = np.column_stack(
            [np.einsum("fkn,nk->f", errors, z), by_column.swapaxes(1, 2).reshape(n_fits, -1)]
        )
        value = (precisions * changes**2).sum() / 2 - np.vdot(targets, logs)
        return value, (units * (gradients + precisions * changes)).ravel()

    options = {"ftol": 1e-8, "maxcor": 6}
    result = minimize(loss, (start / units).ravel(), jac=True, method="L-BFGS-B", options=options)
    return units * result.x.reshape(n_fits, -1)
