"""In the linear-Gaussian models, CLOvE gives the spurious features next to no weight.

The ratio is the norm of the spurious weights over that of the invariant ones. Targets: a median
ratio of at most 0.1; a test accuracy of at least 0.83 with two classes, and within 0.02 of the
oracle's with five; in regression, a test MSE within 10% of the oracle's.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.utils import Bunch

from benchmarks._report import mean_and_error, show
from skunderspec import CLOvEClassifier, CLOvERegressor, MultiEnvironmentClassifier
from skunderspec.datasets import (
    make_linear_gaussian_classification,
    make_linear_gaussian_regression,
)
from skunderspec.exceptions import CollapseWarning

SEEDS = range(100, 110)
SETTINGS = [
    ({"spread": 0.5}, SEEDS),
    ({"spread": 1.0}, SEEDS),
    ({"n_classes": 3}, SEEDS[:5]),
    ({"n_classes": 5}, SEEDS[:5]),
    ({"n_environments": 3}, SEEDS),
    ({"n_per_environment": 1500}, SEEDS),
]
CLASSIFIERS = {
    "ERM": CLOvEClassifier(penalty_weight=0),
    "IRMv1": MultiEnvironmentClassifier("irm"),
    "V-REx, weight 1,000": MultiEnvironmentClassifier("vrex", penalty_weight=1000),
    "CLOvE": CLOvEClassifier(),
}
REGRESSORS = {"ERM": CLOvERegressor(penalty_weight=0), "CLOvE": CLOvERegressor()}


def spurious_ratio(coef: np.ndarray, spurious: np.ndarray) -> float:
    if coef.ndim == 2 and len(coef) > 1:
        coef = coef - coef.mean(axis=0)  # a softmax ignores what all classes share
    return np.linalg.norm(coef[..., spurious]) / np.linalg.norm(coef[..., ~spurious])


def measure(model: Any, data: Bunch, seed: int, *, oracle: bool = False) -> tuple[float, ...]:
    """The ratio, the test accuracy or MSE, and 1 if a shortcut was found.

    The oracle sees only the invariant columns.
    """
    kept = ~data.spurious | (not oracle)
    model = clone(model).set_params(random_state=seed)
    model.fit(data.X * kept, data.y, groups=data.groups)
    predictions = model.predict(data.X_test * kept)
    scores = (
        predictions == data.y_test if is_classifier(model) else (predictions - data.y_test) ** 2
    )
    found = bool(getattr(model, "shortcut_found_", None))
    return spurious_ratio(model.coef_, data.spurious), scores.mean(), found


def compare(make_data: Callable[..., Bunch], models: dict[str, Any], seeds: range) -> pd.DataFrame:
    jobs = {name: partial(measure, model) for name, model in models.items()}
    jobs["oracle"] = partial(measure, models["ERM"], oracle=True)
    table = {}
    for name, job in jobs.items():
        ratios, scores, found = np.transpose(
            [job(make_data(random_state=seed), seed) for seed in seeds]
        )
        table[name] = {
            "median ratio": np.median(ratios),
            "largest ratio": ratios.max(),
            "test score": mean_and_error(scores, 3),
            "shortcuts found": f"{found.sum():.0f} of {len(seeds)}",
        }
    return pd.DataFrame.from_dict(table, orient="index")


def main() -> None:
    warnings.simplefilter("ignore", CollapseWarning)  # a collapse shows in the scores
    for setting, seeds in SETTINGS:
        make_data = partial(make_linear_gaussian_classification, **setting)
        models = dict(CLASSIFIERS)
        if "n_per_environment" in setting:
            models["CLOvE, weight 1,800"] = CLOvEClassifier(penalty_weight=1800)
        show(f"{setting}: accuracy", compare(make_data, models, seeds))
    table = compare(make_linear_gaussian_regression, REGRESSORS, SEEDS)
    show("Regression: mean squared error", table)


if __name__ == "__main__":
    main()
