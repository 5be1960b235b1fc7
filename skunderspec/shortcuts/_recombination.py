"""Cues that the label ties together in training, and that come apart in the unlabeled rows.

A row is modelled as a mean, plus one offset for the class that each cue shows, plus noise. In a
training row every cue shows the label. In an unlabeled row the cues are independent, or mostly at
odds, and expectation-maximisation infers which *cell*, or combination of classes, it is in.

With hundreds of features a row could confirm any guess about itself. So each round first reduces
the rows to a few scores by a ridge regression that leaves the row itself out.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product, takewhile
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax, xlogy
from sklearn.metrics import roc_auc_score

from skunderspec._evidence import count_evidence, find_units
from skunderspec._nn.inputs import Matrix
from skunderspec._saving import stored
from skunderspec.shortcuts._comparison import Comparison, strengths
from skunderspec.shortcuts._ridge import Ridge

MAX_ROWS, _MIN_UNITS, _MAX_CELLS = 4_000, 50, 1024
# Recombined rows include some like the training rows. Drifted ones can all be told from those.
_MAX_DRIFT_AUC = 0.97
_N_ROUNDS, _N_BALANCINGS = 30, 3
# Each restart mixes a plain model's predictions, in one of these shares, with random guesses.
_PLAIN_SHARES = (1, 0.2, 0.1, 0.05)
# Restarts whose log-likelihood per row is within about this of the best are averaged.
_NEAR_BEST = 0.05
_SAME_FIT = 0.02  # as a share of the log-likelihood that the cells add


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

    def centred(self, origin: np.ndarray) -> "CueReader":
        """For rows from which ``origin`` has been subtracted."""
        return replace(self, intercept=self.intercept + origin @ self.projection @ self.coef)


class Recombination(NamedTuple):
    """The cues, strongest first. Without a ``reader``, fewer than two came apart."""

    reader: CueReader | None
    probabilities: np.ndarray  # (n_cues, n_rows, n_classes), with each labelled row left out
    strengths: np.ndarray
    excess: np.ndarray | None  # of disagreement on the reserved rows; None if the rows drifted


def recombine(
    X: Matrix, y: np.ndarray, units: np.ndarray, unlabeled: Matrix, reserved: Matrix, seed: int
) -> Recombination | None:
    """Add cues to the model for as long as the ``reserved`` unlabeled rows bear them out.

    The rows are scaled and in random order, and the first `MAX_ROWS` of each kind are used.
    Returns None if there are too few rows or too many classes.
    """
    n_classes, X, y, units = int(y.max()) + 1, X[:MAX_ROWS], y[:MAX_ROWS], units[:MAX_ROWS]
    n_unlabeled = unlabeled.shape[0] + reserved.shape[0]
    if min(count_evidence(units), n_unlabeled) < _MIN_UNITS or not 4 <= n_classes**2 <= _MAX_CELLS:
        return None
    stack = sparse.vstack if sparse.issparse(X) else np.vstack
    ridge, rng = Ridge(stack([X, unlabeled[:MAX_ROWS]]), seed), np.random.default_rng(seed)
    best = Recombination(None, np.zeros((0, len(y), n_classes)), np.zeros(0), None)
    is_unlabeled = np.arange(len(ridge.rows)) >= len(y)
    if roc_auc_score(is_unlabeled, ridge.fit(is_unlabeled[:, None])[1]) > _MAX_DRIFT_AUC:
        return best
    reserved_units = find_units(reserved)
    for n_cues in takewhile(lambda n: n_classes**n <= _MAX_CELLS, count(2)):
        reader, inside, is_reversed = RecombinationModel(ridge, y, n_classes, n_cues).fit(rng)
        outside, strength = reader.probabilities(reserved), strengths(inside, y)
        excess = Comparison(inside, y, outside, units, reserved_units).excess_among_cues
        # Two halves of one cue can pass as two cues, but they are weaker than the whole.
        if len(excess) < n_cues or (best.reader and strength.min() < 0.95 * best.strengths.min()):
            return best if best.reader else best._replace(excess=excess)
        order = np.argsort(-strength)
        reader = replace(reader, cells=reader.cells[:, order])
        best = Recombination(reader, inside[order], strength[order], excess)
        if is_reversed:  # three independent cues would only mimic that
            break
    return best


class _Round(NamedTuple):
    coef: np.ndarray  # of the ridge regression
    scores: np.ndarray  # (n_rows, n_scores)
    slopes: np.ndarray  # with the offsets, from scores to each cell's log-likelihood
    offsets: np.ndarray
    gain: float  # the log-likelihood per row that knowing its cell adds


@dataclass(frozen=True)
class RecombinationModel:
    ridge: Ridge  # of the training rows, followed by the unlabeled ones
    y: np.ndarray
    n_classes: int
    n_cues: int

    def fit(self, rng: np.random.Generator) -> tuple[CueReader, np.ndarray, bool]:
        """The reader, its probabilities for left-out training rows, and whether it is reversed."""
        n_unlabeled, n_cells = len(self.ridge.rows) - len(self.y), len(self.cells)
        plain, runs = self._plain_start(), []
        for share in _PLAIN_SHARES:
            for tie in "independent", "pinned":
                guesses = np.eye(n_cells)[rng.integers(n_cells, size=n_unlabeled)]
                runs.append(self._climb(share * plain + (1 - share) * guesses, tie))
        if self.n_cues == 2 and (reversed_run := self._reversal(plain, [run[1] for run in runs])):
            runs = [reversed_run]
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
        return reader, left_out @ self.cells.swapaxes(0, 1), len(runs) == 1

    def _reversal(self, plain: np.ndarray, rivals: list[float]) -> tuple[np.ndarray, float] | None:
        """The run with reversed cues, if it fits better than the independent and pinned ones."""
        at_odds = plain * ~self._are_tied
        posterior, own = run = self._climb(at_odds / at_odds.sum(axis=1, keepdims=True), "reversed")
        # Independent cues with skewed class shares can mimic a reversal, and read it badly.
        # They compete only if a plain model's predictions are skewed too.
        if np.abs(plain.mean(axis=0) @ self.cells[:, 0] - self._prior[0]).max() > 0.15:
            return run if own > max(rivals) else None
        lead = own - max(rivals[1::2])
        if -2 * _NEAR_BEST < lead <= 0:
            # A rival may be ahead by taking some other cluster for a cue. So ask whether these
            # same cues fit any better once they are independent.
            lead = own * (1 + _SAME_FIT) - self._climb(posterior, "pinned")[1]
        return run if lead > 0 else None

    @cached_property
    def cells(self) -> np.ndarray:
        return np.eye(self.n_classes)[list(product(range(self.n_classes), repeat=self.n_cues))]

    @cached_property
    def _are_tied(self) -> np.ndarray:
        """Whether all cues show the same class in each cell."""
        return (self.cells == self.cells[:, :1]).all(axis=(1, 2))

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

    def _climb(self, posterior: np.ndarray, tie: str) -> tuple[np.ndarray, float]:
        """Each unlabeled row's posterior over the cells, and the log-likelihood per row.

        Left alone, the cues drift towards whichever clusters are easiest to see. So the cells are
        reweighted until the cues are independent, with the class shares of the training rows if
        their ``tie`` is "pinned". If it is "reversed", they agree in hardly any row instead.
        """
        weights = self._independent(self._prior)
        for _ in range(_N_ROUNDS):
            fitted = self._maximise(posterior)
            scores = fitted.scores[len(self.y) :]
            likelihood = softmax(scores @ fitted.slopes + fitted.offsets, axis=1) + 1e-12
            for _ in range(_N_BALANCINGS):
                support = (1 / (likelihood @ weights)) @ likelihood / len(scores)
                wanted = self._constrained(support * weights, tie)
                weights = wanted / support
            posterior = likelihood * weights
            posterior /= posterior.sum(axis=1, keepdims=True)
        surprise = np.sum(xlogy(posterior, posterior)) - posterior.sum(axis=0) @ np.log(wanted)
        return posterior, fitted.gain - surprise / len(fitted.scores)

    def _constrained(self, found: np.ndarray, tie: str) -> np.ndarray:
        """The cells' shares that are closest to those ``found``, and have this ``tie``."""
        if tie == "reversed":
            at_odds = (found + 1e-9) * ~self._are_tied
            return 0.97 * at_odds / at_odds.sum() + 0.03 * self._are_tied / self.n_classes
        shares = self._prior if tie == "pinned" else np.tensordot(found, self.cells, 1)
        return self._independent(shares)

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
