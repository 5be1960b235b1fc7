"""Cues that no column holds, inferred from the rows and their labels.

A row is modelled as an offset for its class, plus an offset for the value of a hidden cue, plus
Gaussian noise. Each *cell*, or pair of class and value, has a share of its own, so the cue may
agree with the label in most rows. Expectation-maximisation infers each row's value.

With hundreds of features a row could confirm any guess about itself. So each round first reduces
the rows to a few scores, by ridge regressions of the label and the cue that leave the row out.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import gen_batches
from sklearn.utils.extmath import randomized_svd

from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._saving import stored
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._weights import UNKNOWN, balance_classes, removal_weights

_N_ROUNDS, _N_EARLY_ROUNDS, _SETTLED = 30, 2, 5e-4
_CLEAR = 0.95


@stored("hidden cue reader")
@dataclass(frozen=True)
class HiddenReader:
    """The fitted model, as a linear read-out of scaled rows.

    With ``s = X @ projection - origin``, the log-probability of class k and value v is
    ``s @ class_slopes[:, k] + s @ value_slopes[:, v] + offsets[k, v]``, up to a constant.
    """

    projection: np.ndarray  # (n_features, n_scores)
    origin: np.ndarray  # (n_scores,)
    class_slopes: np.ndarray  # (n_scores, n_classes)
    value_slopes: np.ndarray  # (n_scores, n_values)
    offsets: np.ndarray  # (n_classes, n_values)

    def scores(self, X: Matrix) -> np.ndarray:
        return X @ self.projection - self.origin

    def cells(self, X: Matrix) -> np.ndarray:
        """The probability of each class and value, (n_rows, n_classes, n_values)."""
        scores = self.scores(X)
        logits = (scores @ self.class_slopes)[:, :, None] + (scores @ self.value_slopes)[:, None]
        return softmax(logits + self.offsets, axis=(1, 2))

    def logits(self, X: Matrix, y: np.ndarray | None = None) -> np.ndarray:
        """The log-probability of each value, up to a constant, with or without the labels."""
        if y is not None:
            return self.scores(X) @ self.value_slopes + self.offsets[y]
        batches = gen_batches(X.shape[0], CHUNK_CELLS // self.offsets.size)
        return np.log(np.vstack([self.cells(X[rows]).sum(axis=1) for rows in batches]) + 1e-300)


class HiddenCue(NamedTuple):
    reader: HiddenReader
    logits: np.ndarray  # (n_rows, n_values), given the labels, with each row left out
    is_clear: bool = True  # if not, it may be just the label without its noise

    @property
    def values(self) -> np.ndarray:
        return self.logits.argmax(axis=1)


class Effects(NamedTuple):
    """Scores as the offset of a class plus that of a value. The first value's offset is 0."""

    classes: np.ndarray  # (n_classes, n_scores)
    values: np.ndarray  # (n_values, n_scores)
    noise: np.ndarray  # (n_scores, n_scores), the covariance of what is left
    counts: np.ndarray  # (n_classes, n_values)


def fit_effects(scores: np.ndarray, classes: np.ndarray, values: np.ndarray) -> Effects:
    """Least squares, from each row's one-hot class and its probability of each value."""
    counts, n_classes = classes.T @ values, classes.shape[1]
    moments = np.diag(np.r_[counts.sum(axis=1), counts.sum(axis=0)[1:]] + 1e-6)
    moments[:n_classes, n_classes:] = counts[:, 1:]
    moments[n_classes:, :n_classes] = counts[:, 1:].T
    sums = np.vstack([classes.T @ scores, values[:, 1:].T @ scores])
    effects = np.linalg.solve(moments, sums)
    noise = (scores.T @ scores - effects.T @ sums) / len(scores) + 1e-5 * np.eye(scores.shape[1])
    by_value = np.vstack([np.zeros(scores.shape[1]), effects[n_classes:]])
    return Effects(effects[:n_classes], by_value, noise, counts)


class AdditiveModel:
    """The model for one set of labelled rows, to be fitted from several starts."""

    def __init__(self, ridge: Ridge, y: np.ndarray, n_classes: int) -> None:
        self.ridge, self.y, self.n_classes = ridge, y, n_classes
        self.classes = np.eye(n_classes)[y]
        self.label_coef, self.label_scores = ridge.fit(self.classes[:, 1:])

    def search(self, seed: int) -> Iterator[HiddenCue]:
        """A cue for each start. Several starts may lead to the same one."""
        X, equal = self.ridge.centred, np.ones(len(self.y))
        first = self._late_and_early(self._nearest_mean(X, equal))
        # A cut of a smooth predictor also settles, as a blurred cue with an inflated gain.
        needed = min(self._clarity(first[0]), _CLEAR)
        for cue, *early in chain([first], self._others(first[0], seed)):
            if self._clarity(cue) >= needed:
                yield cue
                yield from (each._replace(is_clear=self._clarity(each) >= needed) for each in early)

    def _late_and_early(self, start: np.ndarray) -> list[HiddenCue]:
        """A cue that seldom fails may go on to take in a neighbouring cluster.

        It is then offered as it was early on too.
        """
        early = self.fit(start, _N_EARLY_ROUNDS)
        late = self._climb(softmax(early.logits, axis=1), None, _N_ROUNDS)
        has_grown = np.sum(late.values != self.y) > 1.5 * np.sum(early.values != self.y)
        return [late, early] if has_grown else [late]

    def _others(self, first: HiddenCue, seed: int) -> Iterator[list[HiddenCue]]:
        X, equal = self.ridge.centred, np.ones(len(self.y))
        # What a lightly regularised model predicts.
        predictions = np.column_stack([-self.label_scores.sum(axis=1), self.label_scores])
        yield self._late_and_early(self._closest_class(predictions))
        # What a model would lean on next.
        yield [self.fit(self._nearest_mean(X, removal_weights(self.y, [first.values], equal)))]
        # The clusters within the classes.
        within = X - self._class_means(X, equal)[self.y]
        n_axes = min(max(self.n_classes - 1, 2), *X.shape)
        axes = randomized_svd(within, n_axes, n_oversamples=4, n_iter=2, random_state=seed)[2]
        positions = X @ axes.T
        yield [self.fit(1 * (positions[:, 0] > 0))]
        if self.n_classes == 2:
            yield [self.fit(1 * (positions[:, -1] > 0))]
        else:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                kmeans = KMeans(self.n_classes, n_init=3, random_state=seed).fit(positions)
            yield [self.fit(kmeans.labels_.astype(np.intp))]

    def _clarity(self, cue: HiddenCue) -> float:
        """How sure the model is of a row's value, with the rare cells counting as much as any."""
        weights = removal_weights(
            self.y, [cue.values], balance_classes(self.y, np.ones(len(self.y)))
        )
        return float(np.average(softmax(cue.logits, axis=1).max(axis=1), weights=weights))

    def fit(self, start: np.ndarray, n_rounds: int = _N_ROUNDS) -> HiddenCue:
        """Expectation-maximisation from a guess of each row's value."""
        return self._climb(np.eye(max(start.max() + 1, 2))[start], None, n_rounds)

    def complete(self, known: np.ndarray, n_values: int, hints: list[HiddenCue]) -> HiddenCue:
        """The cue that best fits an attribute, which is ``UNKNOWN`` in some rows.

        A few known rows give a rough direction, which the other rows may sharpen or lead astray.
        So the known rows choose among the rough cue, the sharpened one, and those that start from
        the ``hints``.
        """
        is_known = known != UNKNOWN
        targets = np.eye(n_values)[known] * is_known[:, None]
        if is_known.all():
            return self._climb(targets, None, 1)
        shares = targets.sum(axis=0) / is_known.sum()
        scores = self.ridge.fit((targets - shares * is_known[:, None])[:, 1:])[1]
        scores = np.hstack([self.label_scores, scores / max(scores.std(), 1e-12)])
        effects = fit_effects(scores[is_known], self.classes[is_known], targets[is_known])
        _, slopes, offsets = _discriminants(effects)
        rough = softmax(scores @ slopes + offsets[self.y], axis=1)
        found = [self._climb(rough, known, n_rounds) for n_rounds in (1, _N_ROUNDS)]
        for hint in hints:
            shown = np.eye(hint.logits.shape[1])[hint.values]
            table = shown.T @ targets + 0.1
            start = shown @ (table / table.sum(axis=1, keepdims=True))
            found.append(self._climb(start, known, _N_ROUNDS))
        return max(found, key=lambda cue: np.sum(softmax(cue.logits, axis=1) * targets))

    def _climb(self, posterior: np.ndarray, known: np.ndarray | None, n_rounds: int) -> HiddenCue:
        for _ in range(n_rounds):
            before = posterior
            if known is not None:
                given = np.eye(posterior.shape[1])[known]
                posterior = np.where((known == UNKNOWN)[:, None], posterior, given)
            coef, cue_scores = self.ridge.fit(posterior[:, 1:])
            scores = np.hstack([self.label_scores, cue_scores])
            class_slopes, slopes, offsets = _discriminants(
                fit_effects(scores, self.classes, posterior)
            )
            # NumPy reduces a short last axis slowly, so the values come first here.
            logits = slopes.T @ scores.T + offsets.T @ self.classes.T
            posterior = softmax(logits, axis=0).T
            if np.abs(posterior - before).mean() < _SETTLED:
                break
        projection = self.ridge.basis @ np.hstack([self.label_coef, coef])
        origin = self.ridge.mean @ projection
        return HiddenCue(HiddenReader(projection, origin, class_slopes, slopes, offsets), logits.T)

    def _class_means(self, X: np.ndarray, weights: np.ndarray) -> np.ndarray:
        shares = self.classes * weights[:, None]
        return (shares / shares.sum(axis=0)).astype(X.dtype).T @ X

    def _nearest_mean(self, X: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """What a very heavily regularised model predicts: it follows the most visible cue."""
        means = self._class_means(X, weights)
        return self._closest_class(X @ (means - means.mean(axis=0)).T)

    def _closest_class(self, scores: np.ndarray) -> np.ndarray:
        """The class with the highest score, measured from halfway between its own and others'."""
        pairs = zip(scores.T, self.classes.T > 0, strict=True)
        cuts = [(np.median(score[own]) + np.median(score[~own])) / 2 for score, own in pairs]
        return (scores - cuts).argmax(axis=1)


def _discriminants(effects: Effects) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slopes and offsets of a `HiddenReader`."""
    class_slopes = np.linalg.solve(effects.noise, effects.classes.T)
    value_slopes = np.linalg.solve(effects.noise, effects.values.T)
    squares = (
        np.sum(effects.classes.T * class_slopes, axis=0)[:, None]
        + 2 * effects.classes @ value_slopes
        + np.sum(effects.values.T * value_slopes, axis=0)
    )
    return class_slopes, value_slopes, np.log(effects.counts + 0.5) - squares / 2
