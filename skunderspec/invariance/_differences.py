"""Whether a model's outputs mean different things in different environments.

Each environment gets its own intercept, so that prevalence does not count, and all share one
calibration curve. A score test then asks whether a curve for each would fit better. Its statistic
is Cochran's Q for the curves' coefficients, and needs no fit to a single environment, which fails
where one is small or separable. Rows run along the last axis, which is faster.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.sparse.linalg import LinearOperator, lsqr
from scipy.special import entr, log_softmax
from scipy.stats import chi2

# A ridge on the curve's slope, bump and wave, and on a second model. Without it, the bump and the
# wave would read a discrete feature from the slightest trace of weight on it.
_DAMPING = np.diag([1e-4, 0.3, 0.3, 1e-4])
_MAX_ENVIRONMENTS = 500
_MAX_LOGIT = 15.0
# Noisy labels make no class as unlikely as a model's tails say.
_LEAST_PROBA = 0.01
_TINY = 1e-12


class Outcomes(NamedTuple):
    """A model's outputs and the truth. ``y`` holds class codes, or floats."""

    outputs: np.ndarray  # (n_rows, n_outputs)
    y: np.ndarray
    weights: np.ndarray
    draws: np.ndarray  # how many independent draws each row stands for
    environments: np.ndarray


@dataclass(frozen=True)
class Differences:
    statistic: float = 0.0
    # The statistic's mean and variance if the environments share a curve.
    expected: float = 0.0
    variance: float = 0.0
    explained: float = 0.0  # the deviance that the shared curve saves over the intercepts alone
    # The rest needs a second model. This is the part of the differences that noise cannot explain.
    beyond_noise: "Differences | None" = None
    # For a numeric target, the first model divides the second's squared error by a factor in each
    # environment. This is the standard deviation of its logarithm.
    gain_spread: float = 0.0

    @property
    def p_value(self) -> float:
        """By Satterthwaite's approximation."""
        if min(self.expected, self.variance) < _TINY:
            return 1.0
        scale = self.variance / (2 * self.expected)
        return float(chi2.sf(self.statistic / scale, self.expected / scale))

    @property
    def excess(self) -> float:
        return max(self.statistic - self.expected, 0.0)

    def size(self, standard_errors: float = 0.0) -> float:
        """The excess as a share of the explained deviance: a weak model hides its differences."""
        error = np.sqrt(max(self.variance, 0.0) + 4 * self.excess)
        return float((self.excess + standard_errors * error) / max(self.explained, _TINY))


class _Scores(NamedTuple):
    """For the curve's coefficients in each environment, with its intercepts profiled out."""

    gradient: np.ndarray  # (n_environments, n_terms)
    information: np.ndarray  # (n_environments, n_terms, n_terms)
    variance: np.ndarray  # of the gradient
    unit: np.ndarray  # (n_environments,), that variance for a term of variance 1


class _Rows:
    """Rows in order of environment, and sums over each environment."""

    def __init__(self, outcomes: Outcomes, parts: list[np.ndarray]) -> None:
        order, self.sizes = np.concatenate(parts), np.array([len(part) for part in parts])
        self.y, self.weights = outcomes.y[order], outcomes.weights[order]
        self.weights = self.weights / self.weights.mean()
        self.squared_weights = self.weights**2 / outcomes.draws[order]
        self.slices = [slice(*ends) for ends in pairwise([0, *self.sizes.cumsum()])]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(..., n_rows) to (..., n_environments)."""
        return np.add.reduceat(values, [part.start for part in self.slices], axis=-1)

    def expand(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.sizes, axis=-1)

    def grams(self, terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(n_environments, n_terms, n_terms), summed over every axis of ``terms`` but the first."""
        scaled = terms * np.sqrt(weights)
        parts = (scaled[..., part].reshape(len(terms), -1) for part in self.slices)
        return np.array([part @ part.T for part in parts])


def measure_differences(outcomes: Outcomes, other: np.ndarray | None = None) -> Differences:
    """With ``other``, a second model's outputs, the curve also blends the two models.

    Noise in y weakens every predictor alike, so it leaves the best blend the same everywhere.
    """
    codes, y = outcomes.environments, outcomes.y
    parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    parts = sorted((p for p in parts if len(p) and np.ptp(y[p])), key=len, reverse=True)
    parts, models = (
        parts[:_MAX_ENVIRONMENTS],
        [outcomes.outputs, *([] if other is None else [other])],
    )
    if len(parts) < 2 or not np.isfinite(models).all():
        return Differences(beyond_noise=Differences())
    rows, order, is_numeric = _Rows(outcomes, parts), np.concatenate(parts), y.dtype.kind == "f"
    describe = _value_terms if is_numeric else _class_terms
    terms, *others = (describe(outputs[order].T.copy(), rows.weights) for outputs in models)
    terms = np.concatenate([terms, *(second[:1] - terms[:1] for second in others)])
    return (_value_differences if is_numeric else _class_differences)(terms, rows)


def _curves(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """A slope, a bump and a wave in the standardised values, along a new axis; and their scale."""
    centred = values - np.average(values, weights=weights)
    scale = np.sqrt(np.average(centred**2, weights=weights)) + _TINY
    slope = centred / scale
    bump = 2 * np.exp(-(slope**2) / 2)
    return np.stack([slope, bump, slope * bump]), scale


def _value_terms(predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _curves(predictions[0], weights)[0]


def _class_terms(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(3, n_classes, n_rows). The curves bend where the model is in doubt."""
    if len(logits) == 1:
        log_odds = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
        terms = _curves(log_odds, weights / np.cosh(log_odds / 2) ** 2)[0]
        return np.concatenate([np.zeros_like(terms), terms], axis=1)
    logs = log_softmax(logits, axis=0).clip(-_MAX_LOGIT, -np.exp(-_MAX_LOGIT))
    log_odds = logs - np.log(-np.expm1(logs))
    terms, scale = _curves(log_odds, weights / np.cosh(log_odds / 2) ** 2)
    terms[0] = logs / scale  # so that the slope alone is a temperature
    return terms


def _class_differences(terms: np.ndarray, rows: _Rows) -> Differences:
    """Fit the shared curve by Newton's method, and test it."""
    labels = rows.y == np.arange(terms.shape[1])[:, None]
    counts = rows.sums(labels * rows.weights)
    shares = counts / counts.sum(axis=0)
    ridge = _DAMPING[: len(terms), : len(terms)] * ((counts * (1 - shares)).sum() / 2 + _TINY)
    row_weight = rows.squared_weights.sum() / rows.weights.sum()

    def evaluate(intercepts: np.ndarray, curve: np.ndarray) -> tuple[np.ndarray, float]:
        logs = log_softmax(np.tensordot(curve, terms, 1) + rows.expand(intercepts), axis=0)
        return np.exp(logs), curve @ ridge @ curve / 2 - (logs * labels).sum(axis=0) @ rows.weights

    intercepts, curve = np.log(shares + _TINY), np.zeros(len(terms))
    proba, loss = evaluate(intercepts, curve)
    for _ in range(25):
        scores, moves, links = _class_scores(terms, proba, labels, rows)
        gradient = scores.gradient.sum(axis=0) - ridge @ curve
        step = np.linalg.solve(scores.information.sum(axis=0) + ridge, gradient)
        move = (moves - links @ step).T
        for rate in 0.5 ** np.arange(12):
            proba, lower = evaluate(intercepts + rate * move, curve + rate * step)
            if lower <= loss:
                break
        if loss - lower < 0.01 * row_weight:
            break
        intercepts, curve, loss = intercepts + rate * move, curve + rate * step, lower
    loss_of_intercepts = counts.sum(axis=0) @ entr(shares).sum(axis=0)
    found = _compare(scores, 2 * (loss_of_intercepts - loss) / row_weight)
    if len(terms) < len(_DAMPING):
        return found
    # Noise in the outcome's causes scales the logits, with or without the curve's bends, and
    # flipped labels scale the probabilities.
    floored = proba.clip(_LEAST_PROBA)
    with_noise = np.stack([terms[-1], terms[0], np.tensordot(curve, terms, 1), 1 / floored])
    rests = _beyond_each_noise(_class_scores(with_noise, proba, labels, rows)[0])
    if len(proba) > 2:
        # Either may strike some classes alone, so a matrix takes the place of the scale.
        logits = np.vstack([terms[0] - terms[0].mean(axis=0), np.ones(len(rows.y))])
        for inputs, factors in (logits, np.ones_like(proba)), (proba, 1 / floored):
            arrays = terms[-1], inputs, factors, floored * rows.weights
            rest = np.hstack([_residual(*(a[:, part] for a in arrays)) for part in rows.slices])
            rests.append(_compare(_class_scores(rest[None], proba, labels, rows)[0], 0.0))
    return replace(found, beyond_noise=_least(rests))


def _residual(
    term: np.ndarray, inputs: np.ndarray, factors: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """What ``factors * (matrix @ inputs)`` leaves of a term in the logits, for the best matrix.

    A ridge keeps the matrix from reading a feature out of the slightest trace of it. The little
    that it leaves of a term that lies wholly in the inputs counts as nothing.
    """
    roots, shares = np.sqrt(weights), weights / weights.sum(axis=0)
    norms = np.sqrt((weights * factors**2) @ inputs.T**2) + _TINY

    def centred(values: np.ndarray) -> np.ndarray:
        return (roots * (values - (shares * values).sum(axis=0))).ravel()

    def forward(matrix: np.ndarray) -> np.ndarray:
        return centred(factors * ((matrix.reshape(norms.shape) / norms) @ inputs))

    def backward(errors: np.ndarray) -> np.ndarray:
        errors = roots * errors.reshape(term.shape)
        return ((factors * (errors - shares * errors.sum(axis=0))) @ inputs.T / norms).ravel()

    imitation = LinearOperator((term.size, norms.size), forward, backward, dtype=float)
    target = centred(term)
    rest = target - forward(lsqr(imitation, target, damp=0.05, iter_lim=20)[0])
    return (rest @ rest > 0.01 * target @ target) * rest.reshape(term.shape) / roots


def _class_scores(
    terms: np.ndarray, proba: np.ndarray, labels: np.ndarray, rows: _Rows
) -> tuple[_Scores, np.ndarray, np.ndarray]:
    """Also the intercepts' Newton steps, and how a step of the curve changes them."""

    def centre(values: np.ndarray) -> np.ndarray:
        return values - np.einsum("jki,ki->ji", values, proba)[:, None]

    weighted, spread = rows.weights * proba, rows.squared_weights * proba
    totals = rows.sums(weighted).T
    diagonal = np.eye(len(proba)) * (totals + 1e-9 * totals.sum(axis=1, keepdims=True))[:, None]
    inverse = np.linalg.inv(diagonal - rows.grams(proba, rows.weights))
    links = inverse @ rows.sums(centre(terms) * weighted).T
    own = centre(terms - rows.expand(links.T))
    observed = np.einsum("jki,ki->ji", own, labels)
    scores = _Scores(
        rows.sums(observed * rows.weights).T,
        rows.grams(own, weighted),
        # The mean of what the curve expects and what was seen: either alone can be far too small.
        (rows.grams(own, spread) + rows.grams(observed, rows.squared_weights)) / 2,
        rows.sums(spread * (1 - proba)).sum(axis=0) / 2,
    )
    surplus = rows.sums(labels * rows.weights).T - totals
    return scores, (inverse @ surplus[..., None])[..., 0], links


def _value_differences(terms: np.ndarray, rows: _Rows) -> Differences:
    """The errors' size may differ between environments."""
    weights, totals = rows.weights, rows.sums(rows.weights)
    terms, y = (v - rows.expand(rows.sums(v * weights) / totals) for v in (terms, rows.y))
    ridge = _DAMPING[: len(terms), : len(terms)] * totals.sum()
    curve = np.linalg.solve((terms * weights) @ terms.T + ridge, terms @ (weights * y))
    errors = y - curve @ terms
    before, after = (np.average(values**2, weights=weights) + _TINY for values in (y, errors))

    def own_squares(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The squared errors of a curve for each environment, and their means there."""
        inverse = np.linalg.pinv(rows.grams(terms, weights), rcond=1e-10, hermitian=True)
        curves = (inverse @ rows.sums(terms * weights * y).T[..., None])[..., 0]
        squares = (y - (rows.expand(curves.T) * terms).sum(axis=0)) ** 2
        return squares, rows.sums(squares * weights) / totals + _TINY

    # A few rows can underestimate their own noise, so it is drawn towards the pooled one.
    (squares, means), draws = own_squares(terms), totals**2 / rows.sums(rows.squared_weights)
    own_share = rows.expand(draws / (draws + 20))
    noise = own_share * (squares + rows.expand(means)) / 2 + 1.25 * (1 - own_share) * after
    noise *= rows.squared_weights

    def scores(terms: np.ndarray) -> _Scores:
        gradient = rows.sums(terms * weights * errors).T
        information, variance = rows.grams(terms, weights), rows.grams(terms, noise)
        return _Scores(gradient, information, variance, rows.sums(noise))

    explained = totals.sum() ** 2 / rows.squared_weights.sum() * np.log(before / after)
    found = _compare(scores(terms), explained)
    if len(terms) < len(_DAMPING):
        return found
    gains = np.log(own_squares(terms[:1] + terms[-1:])[1] / own_squares(terms[[0, -1]])[1])
    chance = 4 * -np.expm1(-gains) / draws
    variance = np.average((gains - np.average(gains, weights=draws)) ** 2 - chance, weights=draws)
    beyond_noise = _least(_beyond_each_noise(scores(np.stack([terms[-1], curve @ terms]))))
    return replace(found, beyond_noise=beyond_noise, gain_spread=float(np.sqrt(max(variance, 0))))


def _beyond_each_noise(scores: _Scores) -> list[Differences]:
    """Differences in the first term, given each of the others in turn."""
    gradient, information, variance, unit = scores
    found = []
    for term in range(1, gradient.shape[1]):
        contrast = np.zeros_like(information[:, :1])
        contrast[:, 0, 0] = 1
        contrast[:, 0, term] = -information[:, 0, term] / (information[:, term, term] + _TINY)
        matrices = [contrast @ m @ contrast.transpose(0, 2, 1) for m in (information, variance)]
        left = (contrast @ gradient[..., None])[..., 0]
        found.append(_compare(_Scores(left, matrices[0], matrices[1], unit), 0.0))
    return found


def _least(found: list[Differences]) -> Differences:
    return max(found, key=lambda differences: (differences.p_value, -differences.excess))


def _compare(scores: _Scores, explained: float) -> Differences:
    """What remains of the whitened gradients after the best shared step, and its moments."""
    gradient, information, variance, unit = scores
    ridge = _DAMPING[: gradient.shape[1], : gradient.shape[1]]
    damping = (unit + 1e-6 * unit.sum() + _TINY)[:, None, None] * ridge
    whiten = np.linalg.inv(np.linalg.cholesky(variance + damping))
    gradient, noise = whiten @ gradient[..., None], whiten @ variance @ whiten.transpose(0, 2, 1)
    # Outputs with few distinct values span fewer curves.
    shared = orth(np.concatenate(whiten @ information), rcond=1e-6)
    shared = shared.reshape(*information.shape[:2], shared.shape[1])
    statistic = np.square(gradient).sum() - np.square((shared * gradient).sum(axis=(0, 1))).sum()
    shared_noise = np.einsum("eji,ejk->ik", shared, noise @ shared)
    expected = np.einsum("ejj->", noise) - np.trace(shared_noise)
    squares = [np.square(matrix).sum() for matrix in (noise, noise @ shared, shared_noise)]
    variance = 2 * (squares[0] - 2 * squares[1] + squares[2])
    return Differences(max(float(statistic), 0.0), float(expected), float(variance), explained)
