"""Corrections of a model's logits, from none to a free one, weighed by held-out likelihood.

With z the model's centred log-probabilities and x the features, a correction has the logits
``slope * z + intercepts + x @ coefficients``. Normal priors centre it on the model as it is.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

from skunderspec._evidence import Gain, assign_folds, count_evidence, evidence_weights, paired_gain
from skunderspec.calibration._copies import join_neighbours, join_repeats

_N_FOLDS = 5
# A model's certainty beyond this says little, and keeps only enough slope to rank the rows.
_LOWEST_LOG_PROBABILITY, _TAIL_SLOPE = -12, 0.01
# Folds share most of their training rows, so their likelihood overstates what a few labels know.
_TRUST = 0.5
# A held-out label is taken to be random this often, so that one stray row cannot veto a correction.
_STRAY = 0.05
# The loss's curvature in a typical row, which puts the parameters on one scale for the optimiser.
_CURVATURE = 0.1


class Prior(NamedTuple):
    """How far a correction may move, as standard deviations, and its log-odds before any label."""

    step: str
    slope: float
    intercept: float
    coefficient: float
    log_odds: float


PRIORS = (
    Prior("none", 0, 0, 0, 0),
    Prior("intercept and slope", 0.2, 0.35, 0, -1.5),
    Prior("intercept and slope", 0.6, 1, 0, -1.5),
    Prior("features", 0.2, 0.35, 1, -2.5),
    Prior("features", 0.8, 1, 3.5, -2.5),
    Prior("features", 0.8, 1, 9, -2.5),
    Prior("features", 0.8, 1, 50, -2.5),
)


class Corrections(NamedTuple):
    """The first axis of each runs over the priors. Without features, theirs are left out."""

    weights: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray  # (n_priors, n_classes)
    coefficients: np.ndarray  # (n_priors, n_features, n_classes)
    tail_slope: float

    def predict(self, logs: np.ndarray, features: Any, offsets: np.ndarray) -> np.ndarray:
        """From the model's log-probabilities. The rows' features are ``features + offsets``."""
        z, mixture = _centred(logs, self.tail_slope), np.zeros_like(logs)
        for weight, slope, intercepts, coefficients in zip(*self[:4], strict=True):
            logits = slope * z + intercepts
            if coefficients.any():
                logits += features @ coefficients + offsets @ coefficients
            mixture += weight * softmax(logits, axis=1)
        return mixture.clip(0, 1)


class _Cases(NamedTuple):
    """The distinct rows of each unit, with weights that sum to the evidence."""

    z: np.ndarray  # (n_cases, n_classes)
    features: np.ndarray  # (n_cases, n_features)
    counts: np.ndarray  # (n_cases, n_classes): the weight of each label
    units: np.ndarray  # in the order of the model's error
    of_rows: np.ndarray  # (n_samples,): each row's case


def fit_corrections(
    logs: np.ndarray,
    features: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    unadapted: np.ndarray,
) -> tuple[Corrections, Gain]:
    """Fit a correction under each prior, and weigh it by its likelihood on held-out units.

    The gain is the held-out fall in the Brier score from the probabilities ``unadapted``.
    """
    z = _centred(logs, _TAIL_SLOPE)
    cases = _distinct_cases(z, features, labels, weights, units)
    corrections, adapted = _fit_cases(cases)
    residuals = cases.counts / cases.counts.sum(axis=1, keepdims=True) - adapted
    if (joined := join_neighbours(cases.units, cases.features, residuals)) is not None:
        cases = _distinct_cases(z, features, labels, weights, joined[cases.of_rows])
        corrections, adapted = _fit_cases(cases)
    units, adapted = cases.units[cases.of_rows], adapted[cases.of_rows]
    return corrections, _brier_gain(unadapted, adapted, labels, units, weights)


def _brier_gain(
    old: np.ndarray, new: np.ndarray, labels: np.ndarray, units: np.ndarray, weights: np.ndarray
) -> Gain:
    """On the scale of scikit-learn's ``brier_score_loss``, which halves it for two classes.

    A few labels that happen to agree look precise. So the error is at least what it would be with
    the truth half way between the two predictions, where there is no gain.
    """
    by_label = (old**2 - new**2).sum(axis=1, keepdims=True) + 2 * (new - old)
    by_label /= 2 if old.shape[1] == 2 else 1
    gain = paired_gain(by_label[np.arange(len(labels)), labels], units, weights)
    variance = np.average(((old + new) / 2 * by_label**2).sum(axis=1), weights=weights)
    n_rows = count_evidence(np.arange(len(labels)), weights)
    return replace(gain, error=max(gain.error, float(np.sqrt(variance / n_rows))))


def _fit_cases(cases: _Cases) -> tuple[Corrections, np.ndarray]:
    """The corrections, and each case's held-out probabilities."""
    z, counts = cases.z, cases.counts
    # Units that are neighbours in error go to different folds, which so get like shares of it.
    folds = assign_folds(cases.units, _N_FOLDS, strata=cases.units // _N_FOLDS, random_state=0)
    training = folds != np.arange(_N_FOLDS + 1)[:, None]  # the last fit sees all rows
    axes = _principal_axes(cases.features)
    design = np.column_stack([np.ones(len(z)), cases.features @ axes])
    priors = [prior for prior in PRIORS if axes.size or not prior.coefficient]

    held_out, parameters = [], []
    changes = np.zeros((len(training), 1 + design.shape[1] * z.shape[1]))
    for prior in priors:
        if prior.slope:
            width = design.shape[1] if prior.coefficient else 1
            used = changes[:, : 1 + width * z.shape[1]]
            used[:] = _fit(z, design[:, :width], counts, training, prior, start=used)
        held_out.append(np.exp(_log_proba(changes[:-1], z, design)[folds, :, np.arange(len(z))]))
        parameters.append(changes[-1].copy())

    # Each unit has one say in the choice, however many cases it has.
    says = evidence_weights(counts.sum(axis=1) / np.bincount(cases.units)[cases.units], cases.units)
    votes = counts * (says / counts.sum(axis=1))[:, None]
    likelihoods = _fold_likelihoods(np.array(held_out), votes, folds)
    log_odds = np.array([prior.log_odds for prior in priors]) + _TRUST * likelihoods.sum(axis=0)
    # Each fold is judged under weights that its own labels did not help to choose.
    fold_weights = softmax(log_odds - _TRUST * likelihoods, axis=1)
    adapted = np.einsum("np,pnk->nk", fold_weights[folds], held_out)

    slopes, rest = np.split(np.array(parameters), [1], axis=1)
    rest = rest.reshape(len(rest), -1, z.shape[1])
    fitted = 1 + slopes[:, 0], rest[:, 0], axes @ rest[:, 1:]
    return Corrections(softmax(log_odds), *fitted, _TAIL_SLOPE), adapted


def _fold_likelihoods(held_out: np.ndarray, counts: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The log-likelihood of each fold under each prior, (n_folds, n_priors).

    Stray labels follow the classes' frequencies. A floor that was the same for all classes would
    exceed a rare one's risks, and so reward whatever made those lowest.
    """
    frequencies = (counts.sum(axis=0) + 0.5) / (counts.sum() + counts.shape[1] / 2)
    by_case = (counts * np.log((1 - _STRAY) * held_out + _STRAY * frequencies)).sum(axis=2)
    return (folds == np.arange(_N_FOLDS)[:, None]) @ by_case.T


def _centred(logs: np.ndarray, tail_slope: float) -> np.ndarray:
    excess = (logs - _LOWEST_LOG_PROBABILITY).clip(-1000, 0)
    logs = logs.clip(_LOWEST_LOG_PROBABILITY) + tail_slope * excess
    return logs - logs.mean(axis=1, keepdims=True)


def _distinct_cases(
    z: np.ndarray, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> _Cases:
    """Neither the order of the rows nor the classes' names affect which units come first."""
    fingerprints = features @ np.random.default_rng(0).normal(size=features.shape[1])
    inputs = _number_rows(fingerprints.round(6), z.round(6))
    units = pd.factorize(join_repeats(units, inputs, labels))[0]
    errors = log_softmax(z, axis=1)[np.arange(len(z)), labels]
    keys = [
        np.bincount(units, weights * key) / np.bincount(units, weights)
        for key in (z.max(axis=1), fingerprints, errors)
    ]
    units = np.argsort(np.lexsort([*keys[:2], keys[2].round(4)]))[units]

    of_rows = _number_rows(units, inputs)
    first = np.unique(of_rows, return_index=True)[1]
    sums = csr_array((evidence_weights(weights, units), (of_rows, np.arange(len(z)))))
    counts = sums @ (labels[:, None] == np.arange(z.shape[1]))
    return _Cases(z[first], features[first], counts, units[first], of_rows)


def _number_rows(*columns: np.ndarray) -> np.ndarray:
    """Equal rows get one number, in sorted order."""
    return np.unique(np.column_stack(columns) + 0.0, axis=0, return_inverse=True)[1].ravel()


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
    units = 1 / np.sqrt(precisions + _CURVATURE / n_classes * spreads)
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
