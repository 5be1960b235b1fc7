"""Base models for the adaptation benchmark, each trained with one environment left out."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._base_scores import model_steps
from benchmarks._data import DATA, ENVIRONMENT_SETS, FURTHER_SETS, RealData, load_environments
from benchmarks._report import OUTPUT

PENALTIES = np.logspace(-3, 2, 6)
UNTUNED_SETS = (*FURTHER_SETS, "actions")
# These keep the cost of the large untuned sets in bounds.
MOST_SITES, MOST_ROWS = 12, 10_000


class Site(NamedTuple):
    data_set: str
    name: str
    features: Any  # as the base model gets them: numbers, dense or sparse
    y: np.ndarray  # column numbers
    model: Any


def left_out_sites(data_set: str, model: str) -> list[Site]:
    """The environments of a data set, each with its base model. They are cached."""
    return Memory(OUTPUT / "cache", verbose=0).cache(_train_models)(data_set, model)


def _train_models(data_set: str, model: str) -> list[Site]:
    X, labels, groups, preprocessor = _load(data_set)
    y = np.unique(labels, return_inverse=True)[1]
    rng, is_whole = np.random.default_rng(0), data_set in ENVIRONMENT_SETS

    def sample(values: np.ndarray, size: int) -> np.ndarray:
        return values if is_whole else np.sort(rng.permutation(values)[:size])

    sites = []
    for name in ["test"] if data_set == "actions" else sample(np.unique(groups), MOST_SITES):
        known, new = (
            sample(np.flatnonzero(at), MOST_ROWS) for at in (groups != name, groups == name)
        )
        train = preprocessor.fit_transform(X.take(known, axis=0))
        if model == "logistic":
            fitted = _tuned_logistic(train, y[known])
        else:
            steps = model_steps(data_set, model, seed=0)
            if len(steps) == 1 and train.shape[1] > 200:
                steps.insert(0, TruncatedSVD(64, random_state=0))
            fitted = make_pipeline(*steps).fit(train, y[known])
        features = preprocessor.transform(X.take(new, axis=0))
        sites.append(Site(data_set, str(name), features, y[new], fitted))
    return sites


def _load(data_set: str) -> RealData:
    if data_set != "actions":
        data = load_environments(data_set)
        if data_set in FURTHER_SETS and isinstance(data.X, pd.DataFrame):
            # Diagnosis codes would become thousands of one-hot columns.
            n_values = data.X.select_dtypes(exclude="number").nunique()
            return data._replace(X=data.X.drop(columns=n_values.index[n_values > 100]))
        return data
    arrays = np.load(DATA / "shortcuts" / "actions_dinov2.npz")
    return RealData(arrays["X"].astype(np.float32), arrays["y"], arrays["split"], StandardScaler())


def _tuned_logistic(X: Any, y: np.ndarray) -> LogisticRegression:
    """C has the lowest log loss on a quarter of the rows; the model then trains on all of them."""
    X_fit, X_held, y_fit, y_held = train_test_split(X, y, stratify=y, random_state=0)
    model = LogisticRegression(max_iter=300, warm_start=True)
    losses = [
        log_loss(y_held, model.set_params(C=C).fit(X_fit, y_fit).predict_proba(X_held))
        for C in PENALTIES
    ]
    return LogisticRegression(C=PENALTIES[np.argmin(losses)], max_iter=1000).fit(X, y)
