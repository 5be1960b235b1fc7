"""Each site's probabilities, from a LightGBM model that was not trained on that site.

They are cached in the folder that SKUNDERSPEC_CACHE names, or else in the system's temporary one.
"""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.model_selection import GroupKFold

from benchmarks._data import load_environments

DATA_SETS = ("weather_aus", "ist_stroke", "bank_marketing")
CACHE = Path(os.environ.get("SKUNDERSPEC_CACHE", Path(tempfile.gettempdir()) / "skunderspec"))
MAX_FOLDS = 17  # stroke and bank lose one site at a time, and weather about three


class SiteScores(NamedTuple):
    """In the order of the data set's rows."""

    y: np.ndarray  # 0 or 1
    y_prob: np.ndarray  # the probability of 1
    groups: np.ndarray


def left_out_scores(data_set: str, seed: int = 0) -> SiteScores:
    """The seed draws the half of the other sites' rows that each model is trained on."""
    path = CACHE / f"left_out_{data_set}_{seed}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(unfinished, **_score(data_set, seed)._asdict())
        unfinished.replace(path)
    return SiteScores(**np.load(path))


def _score(data_set: str, seed: int) -> SiteScores:
    X, labels, groups, _ = load_environments(data_set)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    y, y_prob = np.unique(labels, return_inverse=True)[1], np.empty(len(X))
    drawn = np.random.default_rng(seed).random(len(X)) < 0.5
    folds = GroupKFold(min(len(set(groups)), MAX_FOLDS), shuffle=True, random_state=seed)
    for others, test in folds.split(X, groups=groups):
        train = others[drawn[others]]
        model = LGBMClassifier(n_jobs=1, verbose=-1, random_state=seed)
        y_prob[test] = model.fit(X.iloc[train], y[train]).predict_proba(X.iloc[test])[:, 1]
    return SiteScores(y, y_prob, groups.astype(str))
