"""Base models for the adaptation benchmark, each trained with one environment left out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from benchmarks._base_scores import model_steps
from benchmarks._data import ENVIRONMENT_SETS, load_environments
from benchmarks._report import OUTPUT

PENALTIES = np.logspace(-3, 2, 6)


class Site(NamedTuple):
    data_set: str
    name: str
    features: Any  # as the base model gets them: numbers, dense or sparse
    y: np.ndarray  # column numbers
    scores: np.ndarray  # the base model's probabilities


def left_out_sites(model: str) -> Iterator[Site]:
    """Every environment of every data set. They are cached in the output folder."""
    score = Memory(OUTPUT / "cache", verbose=0).cache(_score_sites)
    for data_set in ENVIRONMENT_SETS:
        yield from score(data_set, model)


def _score_sites(data_set: str, model: str) -> list[Site]:
    X, labels, groups, preprocessor = load_environments(data_set)
    y = np.unique(labels, return_inverse=True)[1]
    sites = []
    for name in np.unique(groups):
        known, new = np.flatnonzero(groups != name), np.flatnonzero(groups == name)
        train = preprocessor.fit_transform(X.take(known, axis=0))
        if model == "logistic":
            fitted = _tuned_logistic(train, y[known])
        else:
            fitted = make_pipeline(*model_steps(data_set, model, seed=0)).fit(train, y[known])
        features = preprocessor.transform(X.take(new, axis=0))
        sites.append(Site(data_set, str(name), features, y[new], fitted.predict_proba(features)))
    return sites


def _tuned_logistic(X: Any, y: np.ndarray) -> LogisticRegression:
    """C has the lowest log loss on a quarter of the rows; the model then trains on all of them."""
    X_fit, X_held, y_fit, y_held = train_test_split(X, y, stratify=y, random_state=0)
    model = LogisticRegression(max_iter=300, warm_start=True)
    losses = [
        log_loss(y_held, model.set_params(C=C).fit(X_fit, y_fit).predict_proba(X_held))
        for C in PENALTIES
    ]
    return LogisticRegression(C=PENALTIES[np.argmin(losses)], max_iter=1000).fit(X, y)
