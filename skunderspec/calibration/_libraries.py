"""How the models of other libraries predict, where a plain call would give something else."""

import json
import re
import sys
from inspect import signature
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator

from skunderspec._columns import frame_columns
from skunderspec._validation import quote


def decision_function(model: Any, X: Any) -> Any:
    """One score per class, which a one-against-one SVC does not give."""
    last = _inner(model, step=-1)
    if getattr(last, "decision_function_shape", None) == "ovo" and len(last.classes_) > 2:
        raise ValueError(
            f'This {type(last).__name__} has decision_function_shape="ovo", so it scores pairs of '
            'classes. Set decision_function_shape="ovr" on it; it need not be trained again.'
        )
    return model.decision_function(X)


def check_feature_order(model: Any, X: Any) -> None:
    """LightGBM keeps the names of its features, but reads a frame by position."""
    expected = _lightgbm_features(model)
    if expected is None or all(re.fullmatch(r"Column_\d+", name) for name in expected):
        return
    names = [name for name, _ in frame_columns(X)]
    given = [name.replace(" ", "_") for name in names if isinstance(name, str)]
    if given and given != expected:
        raise ValueError(
            f"The feature names should match those that the model was trained on, in order: "
            f"{quote(expected, 20)}. X has {quote(names, 20)}. Select the model's columns."
        )


def columns_of_classes(model: Any, classes: np.ndarray) -> list[int] | None:
    """The model's column for each class, if it has the same labels in another order."""
    by_column = getattr(getattr(model, "config", None), "id2label", None)  # transformers
    own = [by_column[k] for k in sorted(by_column)] if by_column else getattr(model, "classes_", [])
    own, wanted = np.asarray(own).tolist(), classes.tolist()
    return list(map(own.index, wanted)) if own != wanted and set(own) == set(wanted) else None


def is_keras(model: Any) -> bool:
    """With torch as its backend, a Keras model is a torch module too."""
    return isinstance(getattr(model, "layers", None), list) and hasattr(model, "predict")


def predict_keras(model: Any, X: Any, batch_size: int) -> np.ndarray:
    options = {"batch_size": batch_size, "verbose": 0}
    takes_options = "verbose" in signature(model.predict).parameters
    return np.asarray(model.predict(X, **options if takes_options else {}), dtype=np.float64)


def keras_gives_probabilities(model: Any) -> bool:
    last = model
    while getattr(last, "layers", None):
        last = last.layers[-1]
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__)
    return name.lower() in ("sigmoid", "softmax")


def is_xgboost_booster(model: Any) -> bool:
    return hasattr(model, "inplace_predict")


def predict_xgboost(booster: Any, X: Any) -> np.ndarray:
    """What ``XGBClassifier.predict_proba`` makes of the same Booster."""
    learner = json.loads(booster.save_config())["learner"]
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    gives_labels = learner["objective"]["name"] == "multi:softmax"
    best = None if is_linear else booster.attr("best_iteration")
    trees = (0, 0 if best is None else int(best) + 1)
    if is_linear or hasattr(X, "num_row"):
        matrix = X if hasattr(X, "num_row") else sys.modules["xgboost"].DMatrix(X)
        scores = booster.predict(matrix, iteration_range=trees, output_margin=gives_labels)
    else:
        kind = "margin" if gives_labels else "value"
        scores = booster.inplace_predict(X, iteration_range=trees, predict_type=kind)
    return softmax(scores, axis=1) if gives_labels else scores


def _lightgbm_features(model: Any) -> list[str] | None:
    first = _inner(model, step=0)
    booster = getattr(first, "booster_", first)
    return booster.feature_name() if hasattr(booster, "feature_name") else None


def _inner(model: Any, step: int) -> Any:
    """The first or the last estimator that X meets, inside any wrappers."""
    if isinstance(model, FrozenEstimator):
        return _inner(model.estimator, step)
    if hasattr(model, "best_estimator_"):
        return _inner(model.best_estimator_, step)
    return _inner(model.steps[step][1], step) if hasattr(model, "steps") else model
