"""How a model does on held-out rows, when it is trained with given row weights.

A trial gives each row's *margin*: the score of its class less the highest other score.
"""

import warnings
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.parallel import Parallel, delayed

from skunderspec._evidence import split_folds
from skunderspec._rows import take_rows
from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._weights import draw_rows

Folds = list[tuple[np.ndarray, np.ndarray]]
# The prior variance of the default model's log odds, which all features share.
PRIOR_VARIANCE = 5
_N_FOLDS = 4


def make_folds(sample: Sample, cue: Cue | None, seed: int) -> Folds:
    """Each gets its share of the cue's few failing rows, or the others' weights would be off."""
    strata = sample.y if cue is None else 2 * sample.y + cue.fails
    return split_folds(sample.units, _N_FOLDS, strata=strata, random_state=seed)


class LinearTrial:
    """A ridge classifier that shrinks as the default logistic regression does.

    It costs one product of the rows for all folds, so it can screen many cues.
    """

    def __init__(self, X: np.ndarray, sample: Sample, seed: int) -> None:
        self.X = np.column_stack([X, np.ones(len(X), X.dtype)])
        self.sample, self.seed = sample, seed
        self.targets = np.eye(sample.n_classes, dtype=X.dtype)[sample.y]
        # The logistic loss curves a quarter as much as the squared one.
        self.penalty = 4 * np.einsum("ij,ij->", X, X, dtype=float) / len(X) / PRIOR_VARIANCE + 1e-3

    def __call__(self, weights: np.ndarray, cue: Cue | None = None) -> np.ndarray:
        tests = [test for _, test in make_folds(self.sample, cue, self.seed)]
        scatters, products = [], []
        for test in tests:
            roots = np.sqrt(weights[test, None]).astype(self.X.dtype)
            weighted = self.X[test] * roots
            scatters.append((weighted.T @ weighted).astype(np.float64))
            products.append(weighted.T @ (roots * self.targets[test]))
        penalty = np.diag(np.append(np.full(self.X.shape[1] - 1, self.penalty), 1e-6))
        scatter, product = sum(scatters) + penalty, sum(products)
        scores = np.zeros(self.targets.shape)
        for test, own_scatter, own_product in zip(tests, scatters, products, strict=True):
            factor = cho_factor(scatter - own_scatter, overwrite_a=True, check_finite=False)
            coef = cho_solve(factor, product - own_product, check_finite=False)
            scores[test] = self.X[test] @ coef.astype(self.X.dtype)
        return _margins(scores, self.sample.y)


@dataclass(frozen=True)
class ModelTrial:
    """The user's classifier. The earlier steps of a Pipeline are fitted once in each fold."""

    model: Any
    X: Any
    sample: Sample
    classes: np.ndarray
    folds: Folds
    lots: np.ndarray
    n_jobs: int | None

    def __call__(self, weightings: list[np.ndarray]) -> list[np.ndarray]:
        """For each weighting, the margins."""
        jobs = (delayed(self._fold)(train, test, weightings) for train, test in self.folds)
        scores = np.zeros((len(weightings), len(self.sample.y), len(self.classes)), np.float32)
        for (_, test), found in zip(self.folds, Parallel(self.n_jobs)(jobs), strict=True):
            scores[:, test] = found
        # A forest, or a model with class weights of its own, does not follow the classes' weights.
        # Comparing each probability with its mean undoes that.
        return [
            _margins(score / (weights @ score / weights.sum() + 1e-12), self.sample.y)
            for score, weights in zip(scores, weightings, strict=True)
        ]

    def _fold(
        self, train: np.ndarray, test: np.ndarray, weightings: list[np.ndarray]
    ) -> np.ndarray:
        y, model = self.sample.y[train], _tolerating_new_categories(clone(self.model))
        X, X_test = take_rows(self.X, train), take_rows(self.X, test)
        scores = np.zeros((len(weightings), len(test), len(self.classes)), np.float32)
        if len(np.unique(y)) < 2:
            return scores
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found unknown categories")
            if not resamples(model):
                X = fit_first_steps(model, X, self.classes[y], self.sample.weights[train])
                X_test, model = apply_first_steps(model, X_test), last_step(model)
            for score, weights in zip(scores, weightings, strict=True):
                self._answer(clone(model), X, train, weights[train], X_test, score)
        return scores

    def _answer(
        self,
        model: Any,
        X: Any,
        train: np.ndarray,
        weights: np.ndarray,
        X_test: Any,
        out: np.ndarray,
    ) -> None:
        y, is_weighted = self.sample.y[train], takes_weights(model)
        if not is_weighted:
            chances = np.minimum(weights / np.quantile(weights[weights > 0], 0.98), 1)
            weights = draw_rows(y, chances, self.lots[train])
        rows = np.flatnonzero(weights)
        seen, names = np.unique(y[rows]), self.classes
        if len(seen) < 2:
            return
        if names.dtype.kind in "iu" and np.array_equal(names, np.arange(len(names))):
            names = np.full(len(names), -1)  # XGBoost refuses a gap in such labels
            names[seen] = np.arange(len(seen))
        options = {"sample_weight": weights[rows]} if is_weighted else {}
        model.fit(X if len(rows) == len(y) else take_rows(X, rows), names[y[rows]], **options)
        if hasattr(model, "predict_proba"):
            out[:, seen] = model.predict_proba(X_test)
        else:
            out[:, seen] = np.ravel(model.predict(X_test))[:, None] == names[seen]


def _margins(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    is_own = np.arange(scores.shape[1]) == y[:, None]
    return scores[is_own] - np.where(is_own, -np.inf, scores).max(axis=1)


def last_step(model: Any) -> Any:
    return last_step(model.steps[-1][1]) if isinstance(model, Pipeline) and model.steps else model


def resamples(model: Any) -> bool:
    return any(hasattr(step, "fit_resample") for _, step in getattr(model, "steps", []))


def is_trainable_classifier(model: Any) -> bool:
    last = last_step(model)
    if isinstance(last, type | FrozenEstimator) or not hasattr(last, "fit"):
        return False
    if isinstance(last, BaseEstimator):
        tags = get_tags(last)
        if tags.estimator_type == "regressor" or tags.input_tags.pairwise:
            return False
    return hasattr(last, "predict")


def takes_weights(model: Any) -> bool:
    return not resamples(model) and any(
        name == "sample_weight" or parameter.kind is Parameter.VAR_KEYWORD
        for name, parameter in signature(last_step(model).fit).parameters.items()
    )


def seeded_clone(model: Any, rng: np.random.RandomState) -> Any:
    """An unfitted copy, in which whatever has no seed of its own gets one."""
    model = clone(model)
    for name, value in model.get_params().items():
        if name.split("__")[-1] == "random_state" and value is None:
            model.set_params(**{name: rng.randint(2**31 - 1)})
    return model


def fit_first_steps(model: Any, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Any:
    """Fit all steps of a Pipeline but the last, in place, and return what the last is given."""
    if not isinstance(model, Pipeline):
        return X
    if len(model) > 1:
        head = model[:-1]
        asks = weights is not None and _asks_for_weights(head)
        X = head.fit_transform(X, y, **({"sample_weight": weights} if asks else {}))
        model.steps = [*head.steps, model.steps[-1]]  # with memory=, the head holds copies
    return fit_first_steps(model[-1], X, y, weights)


def apply_first_steps(model: Any, X: Any) -> Any:
    if not isinstance(model, Pipeline):
        return X
    for _, step in model.steps[:-1]:
        X = X if step is None or isinstance(step, str) else step.transform(X)
    return apply_first_steps(model[-1], X)


def _asks_for_weights(steps: Pipeline) -> bool:
    if not get_config()["enable_metadata_routing"]:
        return False
    return bool(get_routing_for_object(steps).consumes("fit_transform", ["sample_weight"]))


def _tolerating_new_categories(model: Any) -> Any:
    """A rare category may be in the held-out rows alone, though the final fit sees them all."""
    for part in model.get_params().values():
        if isinstance(part, OneHotEncoder) and part.handle_unknown == "error":
            part.set_params(handle_unknown="ignore")
        elif isinstance(part, OrdinalEncoder) and part.handle_unknown == "error":
            part.set_params(handle_unknown="use_encoded_value", unknown_value=-1)
    return model
