"""The user's classifier as a function of row weights, and the steps that come before it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.parallel import Parallel, delayed

from skunderspec._rows import take_rows


class Answers(NamedTuple):
    """How a model did on each of some rows."""

    right: np.ndarray
    confidence: np.ndarray  # the probability of the row's class; 0 or 1 if the model gives none


@dataclass(frozen=True)
class Refitter:
    """An unfitted classifier, and the rows that copies of it are fitted on."""

    classifier: Any
    X: Any
    y: np.ndarray  # positions in classes
    classes: np.ndarray
    n_jobs: int | None

    def answer(self, weights: np.ndarray, train: np.ndarray, test: np.ndarray) -> Answers:
        """Fit a copy on one mask of rows, and try it on another."""
        train, test = np.flatnonzero(train & (weights > 0)), np.flatnonzero(test)
        seen, y = np.unique(self.y[train]), self.y[test]
        known = np.isin(y, seen)
        if len(seen) < 2:
            return Answers(known, known.astype(float))
        names = self.classes
        if names.dtype.kind in "iu" and np.array_equal(names, np.arange(len(names))):
            names = np.full(len(names), -1)  # XGBoost refuses a gap in such labels
            names[seen] = np.arange(len(seen))
        model, X_test = clone(self.classifier), take_rows(self.X, test)
        model.fit(take_rows(self.X, train), names[self.y[train]], sample_weight=weights[train])
        right = np.ravel(model.predict(X_test)) == names[y]
        if not hasattr(model, "predict_proba"):
            return Answers(right, right.astype(float))
        columns = np.where(known, np.searchsorted(seen, y), 0)
        return Answers(right, known * model.predict_proba(X_test)[np.arange(len(y)), columns])

    def answer_held_out(self, weights: np.ndarray, folds: np.ndarray) -> Answers:
        """Try each row on a copy that was fitted on the other folds."""
        tests = [folds == fold for fold in np.unique(folds)]
        parts = Parallel(self.n_jobs)(delayed(self.answer)(weights, ~test, test) for test in tests)
        position = np.argsort(np.argsort(folds, kind="stable"))
        return Answers(*(np.concatenate(column)[position] for column in zip(*parts, strict=True)))


def last_step(model: Any) -> Any:
    return last_step(model.steps[-1][1]) if isinstance(model, Pipeline) and model.steps else model


def fit_first_steps(model: Any, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Any:
    """Fit all steps of a Pipeline but the last, in place, and return what the last is given.

    They are fitted once, on all rows, so that an encoder knows every environment's categories.
    """
    if not isinstance(model, Pipeline):
        return X
    if len(model) > 1:
        head = model[:-1]
        asks = weights is not None and _asks_for_weights(head)
        X = head.fit_transform(X, y, **({"sample_weight": weights} if asks else {}))
        model.steps = [*head.steps, model.steps[-1]]  # with memory=, the head holds copies
    return fit_first_steps(model[-1], X, y, weights)


def _asks_for_weights(steps: Pipeline) -> bool:
    if not get_config()["enable_metadata_routing"]:
        return False
    return bool(get_routing_for_object(steps).consumes("fit_transform", ["sample_weight"]))
