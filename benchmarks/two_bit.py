"""CLOvE finds the invariant predictor of the two-bit environments, also where IRMv1 does not.

A fit succeeds if its probabilities for all four inputs are within 0.03 of the invariant ones.
Target: at least 9 successes in 10 seeds, in both settings, for a linear model and an MLP.
"""

import warnings
from itertools import product

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import log_loss

from benchmarks._report import show
from skunderspec import CLOvEClassifier, MultiEnvironmentClassifier
from skunderspec.datasets import make_two_bit
from skunderspec.exceptions import CollapseWarning

SEEDS = range(100, 110)
SETTINGS = {
    "first": {"invariant_noise": 0.25, "spurious_noise": (0.1, 0.2)},
    "second": {"invariant_noise": 0.1, "spurious_noise": (0.2, 0.25)},
}
NETWORKS = {"linear": (), "MLP": (16, 16)}
METHODS = {
    "ERM": CLOvEClassifier(penalty_weight=0),
    "IRMv1, weight 100": MultiEnvironmentClassifier("irm", penalty_weight=100),
    "IRMv1, weight 10,000": MultiEnvironmentClassifier("irm", penalty_weight=10_000),
    "CLOvE, Laplacian, weight 10,000": CLOvEClassifier(kernel="laplacian", penalty_weight=10_000),
    "CLOvE": CLOvEClassifier(),
}


def measure(setting: str, seed: int) -> list[dict]:
    data = make_two_bit(100_000, **SETTINGS[setting], random_state=seed)
    records = []
    for network, method in product(NETWORKS, METHODS):
        model = clone(METHODS[method])
        model.set_params(hidden_layer_sizes=NETWORKS[network], random_state=seed)
        model.fit(data.X, data.y, groups=data.groups)
        errors = model.predict_proba(data.patterns)[:, 1] - data.invariant_proba
        records.append(
            {
                "network": network,
                "method": method,
                "error": np.abs(errors).max(),
                "accuracy": model.score(data.X_test, data.y_test),
                "log_loss": log_loss(data.y_test, model.predict_proba(data.X_test)),
            }
        )
    return records


def main() -> None:
    warnings.simplefilter("ignore", CollapseWarning)  # a collapse counts as a failure
    for setting, noise in SETTINGS.items():
        runs = pd.DataFrame([record for seed in SEEDS for record in measure(setting, seed)])
        table = runs.groupby(["network", "method"], sort=False).agg(
            successes=("error", lambda errors: (errors <= 0.03).sum()),
            largest_error=("error", "max"),
            test_accuracy=("accuracy", "mean"),
            test_log_loss=("log_loss", "mean"),
        )
        flips = noise["invariant_noise"]
        best = -flips * np.log(flips) - (1 - flips) * np.log(1 - flips)
        show(f"{noise}, {len(SEEDS)} seeds; the invariant log loss is {best:.3f}", table)


if __name__ == "__main__":
    main()
