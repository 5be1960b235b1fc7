"""Cues that the label ties together in training, and that come apart in the unlabeled rows.

A row is modelled as a mean, plus one offset for the class that each cue shows, plus noise. In a
training row every cue shows the label. In an unlabeled row the cues are independent, and
expectation-maximisation infers which *cell*, or combination of classes, it is in.

With hundreds of features a row could confirm any guess about itself. So each round first reduces
the rows to a few scores by a ridge regression that leaves the row itself out.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax, xlogy
from sklearn.utils.extmath import randomized_svd

from skunderspec._nn.inputs import Matrix
from skunderspec._saving import stored

MAX_CELLS = 1024
_MAX_FEATURES, _N_COMPONENTS = 1024, 512
_RIDGE = 3  # times the total variance over the number of rows
_N_ROUNDS, _N_BALANCINGS = 30, 3
# Each restart mixes a plain model's predictions, in one of these shares, with random guesses.
_PLAIN_SHARES = (1, 0.2, 0.1, 0.05)
# Restarts whose log-likelihood per row is within about this of the best are averaged.
_NEAR_BEST = 0.05


@stored("cue reader")
@dataclass(frozen=True)
class CueReader:
    """Gives the class that each cue shows in a scaled row."""

    projection: np.ndarray  # (n_features, n_scores)
    coef: np.ndarray  # (n_scores, n_cells)
    intercept: np.ndarray  # (n_cells,)
    cells: np.ndarray  # (n_cells, n_cues, n_classes), one-hot

    def probabilities(self, X: Matrix) -> np.ndarray:
        """(n_cues, n_rows, n_classes)"""
        posterior = softmax(X @ self.projection @ self.coef + self.intercept, axis=1)
        return posterior @ self.cells.swapaxes(0, 1)

    def rearranged(self, cues: np.ndarray, origin: np.ndarray) -> "CueReader":
        """With the cues in this order, for rows from which ``origin`` has been subtracted."""
        intercept = self.intercept + origin @ self.projection @ self.coef
        return replace(self, intercept=intercept, cells=self.cells[:, cues])


class Ridge:
    """Ridge regressions on the same rows, with predictions that leave each row out."""

    def __init__(self, X: Matrix, seed: int) -> None:
        axes = None
        if X.shape[1] > _MAX_FEATURES:
            n_axes = min(_N_COMPONENTS, X.shape[0])
            axes = randomized_svd(X, n_axes, n_iter=1, random_state=seed)[2].T
        self.mean = np.asarray(X.mean(axis=0))
        rows = np.asarray(X - self.mean if axes is None else X @ axes - self.mean @ axes)
        scatter = (rows.T @ rows).astype(np.float64)
        scatter[np.diag_indices_from(scatter)] += _RIDGE * np.trace(scatter) / len(rows) + 1e-6
        whitening = solve_triangular(cholesky(scatter), np.eye(len(scatter))).astype(np.float32)
        self.rows = rows @ whitening
        self.basis = whitening if axes is None else axes @ whitening
        self.leverage = np.einsum("ij,ij->i", self.rows, self.rows)[:, None]

    def fit(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients on the whitened rows, and the leave-one-out predictions."""
        targets = (targets - targets.mean(axis=0)).astype(np.float32)
        coef = self.rows.T @ targets
        scores = (self.rows @ coef - self.leverage * targets) / (1 - self.leverage)
        return coef, scores.astype(np.float64)


class _Round(NamedTuple):
    coef: np.ndarray  # of the ridge regression
    scores: np.ndarray  # (n_rows, n_scores)
    slopes: np.ndarray  # with the offsets, from scores to each cell's log-likelihood
    offsets: np.ndarray
    gain: float  # the log-likelihood per row that knowing its cell adds


@dataclass(frozen=True)
class AdditiveModel:
    ridge: Ridge  # of the training rows, followed by the unlabeled ones
    y: np.ndarray
    n_classes: int
    n_cues: int

    def fit(self, rng: np.random.Generator) -> tuple[CueReader, np.ndarray]:
        """The reader, and its probabilities for the training rows, each left out in turn."""
        n_unlabeled, n_cells = len(self.ridge.rows) - len(self.y), len(self.cells)
        plain, runs = self._plain_start(), []
        for share in _PLAIN_SHARES:
            for pinned in False, True:
                guesses = np.eye(n_cells)[rng.integers(n_cells, size=n_unlabeled)]
                runs.append(self._climb(share * plain + (1 - share) * guesses, pinned))
        posteriors, likelihoods = zip(*runs, strict=True)
        best, shares = (
            posteriors[np.argmax(likelihoods)],
            softmax(np.divide(likelihoods, _NEAR_BEST)),
        )
        aligned = np.stack([self._aligned(posterior, best) for posterior in posteriors])
        last = self._maximise(np.tensordot(shares, aligned, 1))
        projection = self.ridge.basis @ last.coef
        offsets = last.offsets + np.log(self._independent(self._prior))
        reader = CueReader(
            projection,
            last.slopes,
            offsets - self.ridge.mean @ projection @ last.slopes,
            self.cells,
        )
        left_out = softmax(last.scores[: len(self.y)] @ last.slopes + offsets, axis=1)
        return reader, left_out @ self.cells.swapaxes(0, 1)

    @cached_property
    def cells(self) -> np.ndarray:
        return np.eye(self.n_classes)[list(product(range(self.n_classes), repeat=self.n_cues))]

    @cached_property
    def _prior(self) -> np.ndarray:
        """Each cue's share of each class in training, (n_cues, n_classes)."""
        counts = np.bincount(self.y, minlength=self.n_classes) + 0.5
        return np.tile(counts / counts.sum(), (self.n_cues, 1))

    @cached_property
    def _designs(self) -> tuple[np.ndarray, np.ndarray]:
        """A constant and the cues' indicators, for each cell and for each training row."""
        design = np.column_stack([np.ones(len(self.cells)), *self.cells[..., 1:].swapaxes(0, 1)])
        return design, design[np.ravel_multi_index([self.y] * self.n_cues, self._shape)]

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.n_classes,) * self.n_cues

    def _plain_start(self) -> np.ndarray:
        """The first cue is what a plain model predicts, and the others are unknown."""
        targets = np.zeros((len(self.ridge.rows), self.n_classes))
        targets[: len(self.y)] = np.eye(self.n_classes)[self.y] - self._prior[0]
        scores = self.ridge.fit(targets)[1][len(self.y) :]
        start = self.cells[:, 0].T[scores.argmax(axis=1)]
        return start / start.sum(axis=1, keepdims=True)

    def _climb(self, posterior: np.ndarray, pinned: bool) -> tuple[np.ndarray, float]:
        """Each unlabeled row's posterior over the cells, and the log-likelihood per row.

        Left alone, the cues drift towards whichever clusters are easiest to see. So the cells are
        reweighted until the cues are independent, and if ``pinned`` also have the class shares
        of the training rows.
        """
        weights = self._independent(self._prior)
        for _ in range(_N_ROUNDS):
            fitted = self._maximise(posterior)
            scores = fitted.scores[len(self.y) :]
            likelihood = softmax(scores @ fitted.slopes + fitted.offsets, axis=1) + 1e-12
            for _ in range(_N_BALANCINGS):
                support = (1 / (likelihood @ weights)) @ likelihood / len(scores)
                shares = self._prior if pinned else np.tensordot(support * weights, self.cells, 1)
                wanted = self._independent(shares)
                weights = wanted / support
            posterior = likelihood * weights
            posterior /= posterior.sum(axis=1, keepdims=True)
        surprise = np.sum(xlogy(posterior, posterior)) - posterior.sum(axis=0) @ np.log(wanted)
        return posterior, fitted.gain - surprise / len(fitted.scores)

    def _maximise(self, posterior: np.ndarray) -> _Round:
        design, labelled = self._designs
        expected = np.vstack([labelled, posterior @ design])
        coef, scores = self.ridge.fit(expected[:, 1:])
        moments = labelled.T @ labelled + (design.T * posterior.sum(axis=0)) @ design
        effects = np.linalg.solve(moments + 1e-6 * np.eye(len(moments)), expected.T @ scores)
        total = scores.T @ scores + 1e-6 * len(scores) * np.eye(scores.shape[1])
        noise, means = total - effects.T @ moments @ effects, design @ effects
        slopes = np.linalg.solve(noise / len(scores), means.T)
        gain = (np.linalg.slogdet(total)[1] - np.linalg.slogdet(noise)[1]) / 2
        return _Round(coef, scores, slopes, -np.sum(means.T * slopes, axis=0) / 2, gain)

    def _independent(self, shares: np.ndarray) -> np.ndarray:
        """The cells' shares, if cues with these class shares are independent."""
        return np.exp(np.tensordot(self.cells, np.log(shares + 1e-9), 2))

    def _aligned(self, posterior: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Number the cues of one restart like those of another."""
        own, other = (np.tensordot(p, self.cells, 1) for p in (posterior, reference))
        order = linear_sum_assignment(np.einsum("imk,ink->mn", other, own), maximize=True)[1]
        return posterior.reshape(-1, *self._shape).transpose(0, *order + 1).reshape(posterior.shape)
