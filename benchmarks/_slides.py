"""The models in the table of Wald et al.: three ways to train, and three to mend the result."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skunderspec import CLOvEClassifier, MultiEnvironmentClassifier, RobustIsotonicCalibrator

ALGORITHMS = {
    "ERM": MultiEnvironmentClassifier(penalty_weight=0),
    "CORAL": MultiEnvironmentClassifier("coral"),
    "IRM": MultiEnvironmentClassifier("irm"),
}


def slides_models(
    X: Any, y: np.ndarray, groups: np.ndarray, held_out: np.ndarray, *, width: int, seed: int
) -> Iterator[tuple[str, str, Any]]:
    """Each cell of the table, as (algorithm, variant, fitted model).

    A network with one hidden layer trains on the rows outside the mask ``held_out``, and the
    calibrators on those inside. CLOvE trains a head on the frozen hidden layer, with all rows.
    """
    for algorithm in ALGORITHMS:
        network = _network(algorithm, width, seed)
        network.fit(X[~held_out], y[~held_out], groups=groups[~held_out])
        yield algorithm, "original", network

        for variant, objective in [("naive", "pooled"), ("robust", "brier")]:
            calibrator = RobustIsotonicCalibrator(FrozenEstimator(network), objective=objective)
            calibrator.fit(X[held_out], y[held_out], groups=groups[held_out])
            yield algorithm, variant, calibrator
        yield algorithm, "CLOvE", _with_head(network, X, y, groups)


def _network(algorithm: str, width: int, seed: int) -> MultiEnvironmentClassifier:
    return clone(ALGORITHMS[algorithm]).set_params(hidden_layer_sizes=(width,), random_state=seed)


def _with_head(network: Any, X: Any, y: np.ndarray, groups: np.ndarray) -> Pipeline:
    """Three layers, which stop early or would overfit features that have seen most of the rows."""
    frozen = FunctionTransformer(partial(_hidden_layer, network))
    head = CLOvEClassifier(
        hidden_layer_sizes=2 * network.hidden_layer_sizes,
        early_stopping=True,
        random_state=network.random_state,
    )
    return make_pipeline(frozen, head.fit(frozen.transform(X), y, groups=groups))


def _hidden_layer(network: MultiEnvironmentClassifier, X: Any) -> np.ndarray:
    values = X @ network.coefs_[0] + network.intercepts_[0]
    return np.maximum(values, 0.01 * values)
