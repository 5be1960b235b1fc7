"""Published ways to train without a shortcut, for a linear model on fixed, standardised features.

JTT, AFR and XRM need no attribute labels to train, and DFR has them for its validation rows. All
use the logistic regression that ReweightedClassifier does by default, and its scaling of weights.
A method with settings yields one model for each, and the caller chooses.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight


class Linear(NamedTuple):
    coef: np.ndarray  # (n_features, n_classes)
    intercept: np.ndarray

    def logits(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef + self.intercept

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.logits(X).argmax(axis=1)


def logistic(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None, penalty: float = 1.0
) -> Linear:
    """Weights are scaled to sum to their effective number of rows. y holds column numbers."""
    weights = None if weights is None else weights * weights.sum() / (weights @ weights)
    model = LogisticRegression(C=5 / X.shape[1] / penalty, max_iter=300).fit(X, y, weights)
    coef, intercept = model.coef_.T, model.intercept_
    if len(intercept) == 1:
        coef, intercept = np.hstack([-coef, coef]) / 2, np.r_[-intercept, intercept] / 2
    return Linear(coef, intercept)


def balanced(*labels: np.ndarray) -> np.ndarray:
    """Weights under which each combination of the labels counts equally."""
    cells = np.unique(np.column_stack(labels), axis=0, return_inverse=True)[1]
    return compute_sample_weight("balanced", cells.ravel())


def jtt(X: np.ndarray, y: np.ndarray) -> Iterator[Linear]:
    """Liu et al., "Just Train Twice": upweight the rows that a weak first model gets wrong.

    A heavy penalty stands for the first model's early stop. The classes are balanced in both.
    """
    for penalty in (100, 10_000):
        wrong = logistic(X, y, balanced(y), penalty).predict(X) != y
        for factor in (3, 10, 50):
            weights = np.where(wrong, factor, 1.0)
            yield logistic(X, y, weights / np.bincount(y, weights)[y])


def afr(X: np.ndarray, y: np.ndarray, seed: int) -> Iterator[Linear]:
    """Qiu, Potapczynski, Izmailov and Wilson, "Simple and Fast Group Robustness by Automatic
    Feature Reweighting": refit on a held-out fifth, weighted by exp(-gamma * p(label)) and by
    class, with a penalty on the distance from the first model.
    """
    X_first, X_held, y_first, y_held = train_test_split(
        X, y, test_size=0.2, stratify=y, random_state=seed
    )
    first = logistic(X_first, y_first)
    confidence = softmax(first.logits(X_held), axis=1)[np.arange(len(y_held)), y_held]
    for gamma, penalty in product((1, 2, 4, 8), (0.1, 1, 10)):
        weights = balanced(y_held) * np.exp(-gamma * confidence)
        yield _refit(first, X_held, y_held, weights / weights.sum(), penalty)


def _refit(
    start: Linear, X: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: float
) -> Linear:
    offset, targets = start.logits(X), np.eye(len(start.intercept))[y]
    design = np.column_stack([X, np.ones(len(X))])

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        step = flat.reshape(design.shape[1], -1)
        log_p = log_softmax(offset + design @ step, axis=1)
        value = -weights @ (targets * log_p).sum(axis=1) + penalty * np.square(step[:-1]).sum()
        gradient = design.T @ (weights[:, None] * (np.exp(log_p) - targets))
        gradient[:-1] += 2 * penalty * step[:-1]
        return value, gradient.ravel()

    zero = np.zeros(design.shape[1] * targets.shape[1])
    step = minimize(loss, zero, jac=True, method="L-BFGS-B").x.reshape(design.shape[1], -1)
    return Linear(start.coef + step[:-1], start.intercept + step[-1])


def xrm(X: np.ndarray, y: np.ndarray, seed: int) -> Linear:
    """Pezeshki et al., "Discovering Environments with XRM": twins learn from one half of the rows
    each, and imitate each other's confident mistakes on them. Rows that either gets wrong form a
    second environment, and the cells of class and environment are then balanced.

    The learning rate is the one that flips the most labels.
    """
    runs = [_twins(X, y, rate, np.random.default_rng(seed)) for rate in (0.001, 0.01, 0.1)]
    _, wrong = max(runs, key=lambda run: run[0])
    return logistic(X, y, balanced(y, wrong))


def _twins(
    X: np.ndarray, y: np.ndarray, rate: float, rng: np.random.Generator, n_steps: int = 200
) -> tuple[int, np.ndarray]:
    n_classes, rows, owner = y.max() + 1, np.arange(len(y)), rng.integers(2, size=len(y))
    design = np.column_stack([X, np.ones(len(X))]).astype(np.float32)
    coef = np.zeros((design.shape[1], 2 * n_classes), dtype=np.float32)
    labels, velocity = y.copy(), np.zeros_like(coef)
    for _ in range(n_steps):
        p = softmax((design @ coef).reshape(len(y), 2, n_classes), axis=2)
        held_out = p[rows, 1 - owner]
        flipped = rng.random(len(y)) < (n_classes * held_out.max(axis=1) - 1) / (n_classes - 1)
        labels = np.where(flipped, held_out.argmax(axis=1), labels)
        cells = owner * n_classes + labels
        residuals = np.zeros_like(p)
        residuals[rows, owner] = p[rows, owner] - np.eye(n_classes)[labels]
        residuals /= n_classes * np.bincount(cells)[cells, None, None]
        velocity = 0.9 * velocity + design.T @ residuals.reshape(len(y), -1)
        coef -= rate * velocity
    return np.count_nonzero(labels != y), (p.argmax(axis=2) != y[:, None]).any(axis=1)


def dfr(X_val: np.ndarray, y_val: np.ndarray, attribute: np.ndarray, seed: int) -> Linear:
    """Kirichenko, Izmailov and Wilson, "Last Layer Re-Training is Sufficient for Robustness to
    Spurious Correlations": the mean of 20 models, each on validation rows with equal cells.
    """
    rng, cells = np.random.default_rng(seed), y_val * (attribute.max() + 1) + attribute
    members = [np.flatnonzero(cells == cell) for cell in np.unique(cells)]
    size = min(map(len, members))
    draws = (
        np.concatenate([rng.choice(rows, size, replace=False) for rows in members])
        for _ in range(20)
    )
    models = [logistic(X_val[rows], y_val[rows]) for rows in draws]
    return Linear(*(np.mean(parts, axis=0) for parts in zip(*models, strict=True)))
