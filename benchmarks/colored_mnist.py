"""Colored MNIST: a head trained with CLOvE reads the digit's shape, where ERM reads its colour.

A small convolutional network is trained by ERM and frozen, and every method fits a linear head on
its last hidden layer. Targets on the reversed test set, where the limit is 75%: at least 66% with
fixed settings, and at least 62% with settings that are selected without test data.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import sklearn
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn

from benchmarks._data import DATA
from benchmarks._report import mean_and_error, show
from skunderspec import CLOvEClassifier, MultiEnvironmentClassifier
from skunderspec.datasets import make_colored_digits
from skunderspec.exceptions import CollapseWarning
from skunderspec.metrics import make_environment_scorer
from skunderspec.model_selection import CalibrationRefit, WithinEnvironmentSplit

SEEDS = range(100, 105)
MIN_ACCURACY = 0.65
ALPHAS = [1000, 10_000]
# Each head with its fixed settings, and the penalty weights that its search tries.
HEADS = {
    "ERM": (CLOvEClassifier(penalty_weight=0, alpha=1000), [0]),
    "CORAL": (MultiEnvironmentClassifier("coral", penalty_weight=1e4, alpha=1000), [1, 100, 1e4]),
    "GroupDRO": (
        MultiEnvironmentClassifier("group_dro", penalty_weight=1, alpha=1000, max_iter=200),
        [0.01, 1],
    ),
    "IRMv1": (MultiEnvironmentClassifier("irm", penalty_weight=1e4, alpha=1000), [1, 100, 1e4]),
    "V-REx": (MultiEnvironmentClassifier("vrex", penalty_weight=1e4, alpha=1000), [1, 100, 1e4]),
    "CLOvE": (CLOvEClassifier(alpha=10_000), [1, 100, "auto"]),
}


def convolutional_network() -> nn.Sequential:
    return nn.Sequential(
        nn.Unflatten(1, (2, 14, 14)),
        nn.Conv2d(2, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 64),
        nn.ReLU(),
        nn.Linear(64, 1),
    )


@torch.no_grad()
def hidden_features(network: nn.Sequential, X: np.ndarray) -> np.ndarray:
    return torch.cat([network[:-1](rows) for rows in torch.from_numpy(X).split(2000)]).numpy()


def oracle_score(model, *_, X, y) -> float:
    """A scorer that the selection rule never reads. It gives the oracle's column."""
    return model.score(X, y)


def measure(seed: int) -> pd.DataFrame:
    data = make_colored_digits(source="mnist", data_home=DATA / "tiles", random_state=seed)
    splitter = WithinEnvironmentSplit(1, test_size=0.2, random_state=seed)
    [(train, validation)] = splitter.split(data.X, data.y, data.groups)
    pretrained = CLOvEClassifier(
        module=convolutional_network,
        penalty_weight=0,
        batch_size=256,
        max_iter=2000,
        learning_rate_init=0.003,
        random_state=seed,
    ).fit(data.X[train], data.y[train], groups=data.groups[train])
    X, X_test = (hidden_features(pretrained.module_, rows) for rows in (data.X, data.X_test))

    scoring = {
        "accuracy": "accuracy",
        "ece": make_environment_scorer("ece"),
        "test": partial(oracle_score, X=X_test, y=data.y_test),
    }
    table = {}
    for name, (head, weights) in HEADS.items():
        head = clone(head).set_params(random_state=seed)
        grid = {"penalty_weight": weights, "alpha": ALPHAS}
        search = GridSearchCV(head, grid, scoring=scoring, cv=[(train, validation)], refit=False)
        results = search.fit(X, data.y, groups=data.groups).cv_results_
        scores = 100 * results["mean_test_test"]
        fixed = results["params"].index({key: head.get_params()[key] for key in grid})
        table[name] = {
            "fixed settings": scores[fixed],
            "selected by calibration": scores[CalibrationRefit(MIN_ACCURACY)(results)],
            "selected by accuracy": scores[results["mean_test_accuracy"].argmax()],
            "oracle selection": scores.max(),
        }
    default = CLOvEClassifier(random_state=seed).fit(
        X[train], data.y[train], groups=data.groups[train]
    )
    table["CLOvE, defaults"] = {"fixed settings": 100 * default.score(X_test, data.y_test)}
    runs = pd.DataFrame.from_dict(table, orient="index")
    show(f"Seed {seed}", runs)
    return runs


def main() -> None:
    warnings.simplefilter("ignore", CollapseWarning)  # the accuracy threshold rejects those
    with sklearn.config_context(enable_metadata_routing=True):
        runs = pd.concat(map(measure, SEEDS)).groupby(level=0, sort=False)
    show(f"Accuracy on the reversed test set, %, {len(SEEDS)} seeds", runs.agg(mean_and_error))
    show("The lowest of those seeds", runs.min())


if __name__ == "__main__":
    main()
