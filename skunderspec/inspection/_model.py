"""A fitted classifier or regressor, or its scores, as a function from rows to predictions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator

from skunderspec._parameters import check_parameter, one_of
from skunderspec._score_columns import class_of_single_column, read_scores
from skunderspec._validation import check_labels, quote
from skunderspec.calibration import IdentityCalibrator, ModelAdapter
from skunderspec.calibration._libraries import check_feature_order
from skunderspec.calibration._sources import freeze, model_probabilities
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._numeric import check_column, is_numeric_target


@dataclass(frozen=True)
class Model:
    """Predictions have one column, unless there are three or more classes and no positive one."""

    predict: Callable[[Any], np.ndarray]
    fitted: Any = None  # None where X holds the predictions
    classes: np.ndarray | None = None  # None for a numeric target
    positive: int | None = None  # a position in classes

    def unfrozen(self) -> Any:
        """The user's own estimator, if it is one that can be cloned and trained."""
        model = self.fitted
        while isinstance(model, FrozenEstimator | ModelAdapter):
            model = model.estimator if isinstance(model, FrozenEstimator) else model.model
        return model if hasattr(model, "get_params") and hasattr(model, "fit") else None


def read_model(estimator: Any, X: Any, y: Any, n_rows: int, pos_label: Any, owner: str) -> Model:
    """Never trains or changes the estimator."""
    if isinstance(estimator, str) or estimator is None:
        check_parameter("estimator, if it is no fitted model,", estimator, one_of("precomputed"))
        if pos_label is None and is_numeric_target(y, X):
            return Model(_as_column)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EnvironmentWarning)  # the reader is given no sites
            return _read_scores(X, check_labels(y, n_rows), pos_label)
    if not hasattr(estimator, "fit"):
        raise TypeError(
            f"{owner} needs a scikit-learn model, and this {type(estimator).__name__} is not one. "
            "Wrap a classifier in skunderspec.calibration.ModelAdapter, or pass the predictions "
            'as X with estimator="precomputed".'
        )
    fitted = freeze(estimator, owner)
    if not is_regressor(fitted):
        classes = np.asarray(fitted.classes_)
        positive = _position(pos_label, classes)
        predict = partial(_probabilities, partial(model_probabilities, fitted), positive)
        return Model(predict, fitted, classes, positive)
    if pos_label is not None:
        raise ValueError(f"A regressor has no classes, but pos_label is {pos_label!r}. Omit it.")
    return Model(partial(_numbers, fitted), fitted)


def _probabilities(predict_proba: Callable, positive: int | None, X: Any) -> np.ndarray:
    p = predict_proba(X)
    return p if positive is None else p[:, [positive]]


def _numbers(regressor: Any, X: Any) -> np.ndarray:
    check_feature_order(regressor, X)
    return _as_column(regressor.predict(X))


def _as_column(predictions: Any) -> np.ndarray:
    return check_column(predictions, "The prediction")[:, None]


def _read_scores(X: Any, labels: np.ndarray, pos_label: Any) -> Model:
    """As in the metrics, a single column is for ``pos_label``, or the class that it names."""
    classes, scores = np.unique(labels), read_scores(X, name="X")
    pos_label = class_of_single_column(X, classes) if pos_label is None else pos_label
    reader, one_site = IdentityCalibrator("precomputed"), np.zeros(len(labels))
    if pos_label is not None and scores[0].size == 1:
        positive = _position(pos_label, classes)
        reader.fit(scores, labels == classes[positive], groups=one_site)
        return Model(lambda X: reader.predict_proba(read_scores(X))[:, 1:], None, classes, positive)
    classes = reader.fit(X, labels, groups=one_site).classes_
    positive = _position(pos_label, classes)
    return Model(partial(_probabilities, reader.predict_proba, positive), None, classes, positive)


def _position(pos_label: Any, classes: np.ndarray) -> int | None:
    if pos_label is None:
        return 1 if len(classes) == 2 else None
    if pos_label not in classes.tolist():
        raise ValueError(
            f"pos_label must be one of the classes {quote(classes, 20)}; got {pos_label!r}."
        )
    return classes.tolist().index(pos_label)
