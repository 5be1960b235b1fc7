"""How the models of other libraries predict, where a plain call would give something else."""

import json
import re
import sys
from inspect import signature
from typing import Any, NoReturn

import numpy as np
from scipy.special import softmax
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator

from skunderspec._columns import frame_columns
from skunderspec._tensors import from_tensor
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
    """LightGBM reads any table by position, and XGBoost all but pandas', though both keep names."""
    if not (names := [str(name) for name, _ in frame_columns(X)]):
        return
    first = _inner(model, step=0)
    booster = getattr(first, "booster_", first)
    if hasattr(booster, "feature_name"):  # LightGBM, which replaces spaces
        expected, given = booster.feature_name(), [name.replace(" ", "_") for name in names]
        is_unnamed = all(re.fullmatch(r"Column_\d+", name) for name in expected)
    else:
        kept = getattr(first, "feature_names_in_", getattr(first, "feature_names", None))
        expected, given = [] if kept is None else list(map(str, kept)), names
        if not is_xgboost_booster(first) and not hasattr(first, "get_booster"):
            if not isinstance(first, ColumnTransformer):  # which finds its columns by name
                refuse_reordered(expected, X)
            return
        is_unnamed = not expected
    is_numbered = names == [*map(str, range(len(names)))] and set(names) != set(expected)
    if given != expected and not (is_unnamed or is_numbered):
        _refuse_names(expected, names)


def refuse_reordered(expected: list[str], X: Any) -> None:
    names = [str(name) for name, _ in frame_columns(X)] if expected else []
    if names != expected and sorted(names) == sorted(expected):
        _refuse_names(expected, names)


def _refuse_names(expected: list[str], names: list[str]) -> NoReturn:
    raise ValueError(
        f"The feature names should match those that were passed during fit, in order: "
        f"{quote(expected, 20)}. X has {quote(names, 20)}. Select the model's columns."
    )


def gives_only_labels(model: Any) -> bool:
    """Whether ``predict`` is a classifier's. CatBoost gives all its models ``classes_``."""
    return hasattr(model, "classes_") and not is_catboost(model)


def own_classes(model: Any) -> Any:
    """The model's ``classes_``, or None. Those of a CatBoost regressor are empty."""
    classes = getattr(model, "classes_", None)
    return classes if classes is not None and len(classes) else None


def is_catboost(model: Any) -> bool:
    return any(base.__module__.startswith("catboost.") for base in type(model).__mro__)


def is_raw_catboost_classifier(model: Any) -> bool:
    """A ``CatBoost`` that was trained on classes predicts logits."""
    return (
        is_catboost(model)
        and own_classes(model) is not None
        and not hasattr(model, "predict_proba")
    )


def is_one_vs_all(model: Any) -> bool:
    """Whether the model gives each class's probability against the rest, with any sum."""
    last = _inner(model, step=-1)
    booster = getattr(last, "booster_", last)
    if hasattr(booster, "feature_name"):
        return booster.params.get("objective") in ("multiclassova", "multiclass_ova", "ova", "ovr")
    return is_catboost(last) and last.get_all_params().get("loss_function") == "MultiClassOneVsAll"


def on_host(X: Any) -> Any:
    """A tensor that NumPy cannot read, as an array. Anything else stays as it is."""
    is_remote = getattr(getattr(X, "device", None), "type", "cpu") != "cpu"
    return from_tensor(X) if is_remote or getattr(X, "requires_grad", False) is True else X


def columns_of_classes(model: Any, classes: np.ndarray) -> list[int] | None:
    """The model's column for each class, if it has the same labels in another order."""
    by_column = getattr(getattr(model, "config", None), "id2label", None)  # transformers
    own = [by_column[k] for k in sorted(by_column)] if by_column else own_classes(model)
    own, wanted = np.asarray([] if own is None else own).tolist(), classes.tolist()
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


def _inner(model: Any, step: int) -> Any:
    """The first or the last estimator that X meets, inside any wrappers."""
    if isinstance(model, FrozenEstimator):
        return _inner(model.estimator, step)
    if hasattr(model, "best_estimator_"):
        return _inner(model.best_estimator_, step)
    return _inner(model.steps[step][1], step) if hasattr(model, "steps") else model
