"""Base models for the calibration benchmarks, and their scores with one environment left out."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from benchmarks._data import ENVIRONMENT_SETS, load_environments
from benchmarks._report import OUTPUT

MODELS = ("logistic", "boosted")
PEER_METHODS = ("isotonic", "sigmoid", "temperature")
WIDE_SETS = ("amazon_sentiment", "pacs_resnet18")


class Scored(NamedTuple):
    """Rows that the base model was not trained on."""

    scores: np.ndarray  # (n_samples, n_classes)
    y: np.ndarray  # column numbers
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "Scored":
        return Scored(*(column[rows] for column in self))


class Fold(NamedTuple):
    data_set: str
    model: str
    seen: Scored  # the other half of the training environments
    held_out: Scored
    peers: dict[str, np.ndarray]  # the held-out rows under CalibratedClassifierCV, by its method


def leave_one_out_folds(seed: int) -> Iterator[Fold]:
    """Every data set, model and held-out environment. Scores are cached in the output folder."""
    score = Memory(OUTPUT / "cache", verbose=0).cache(_score_folds)
    for data_set, model in product(ENVIRONMENT_SETS, MODELS):
        yield from score(data_set, model, seed)


def _score_folds(data_set: str, model: str, seed: int) -> list[Fold]:
    X, labels, groups, preprocessor = load_environments(data_set)
    y = np.unique(labels, return_inverse=True)[1]
    folds = []
    for left_out in np.unique(groups):
        others = np.flatnonzero(groups != left_out)
        train, seen = train_test_split(
            others, test_size=0.5, stratify=groups[others], random_state=seed
        )
        pipeline = make_pipeline(preprocessor, *model_steps(data_set, model, seed))
        pipeline.fit(X.take(train, axis=0), y[train])
        features, frozen = pipeline[:-1].transform(X), FrozenEstimator(pipeline[-1])
        scored, held_out = Scored(frozen.predict_proba(features), y, groups), groups == left_out
        peers = {
            method: CalibratedClassifierCV(frozen, method=method, cv=2)
            .fit(features[seen], y[seen])
            .predict_proba(features[held_out])
            for method in PEER_METHODS
        }
        folds.append(Fold(data_set, model, scored.take(seen), scored.take(held_out), peers))
    return folds


def model_steps(data_set: str, model: str, seed: int) -> list[Any]:
    if model == "logistic":
        return [LogisticRegression(max_iter=1000)]
    reduction = [TruncatedSVD(64, random_state=seed)] if data_set in WIDE_SETS else []
    return [*reduction, HistGradientBoostingClassifier(random_state=seed)]
