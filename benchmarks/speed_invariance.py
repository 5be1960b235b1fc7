"""A CLOvE step costs at most 1.5 plain steps, and is linear in the rows and the environments.

The network has two hidden layers of 128. A step is the estimator's own: drawing the batch, the
forward and backward passes, and Adam's update. Its time is the difference between a long fit and a
short one, which cancels the cost of setting up.

A whole default fit of a linear model that removes nothing, trials included, costs at most 4 times
scikit-learn's LogisticRegression on the four PACS animals, and 20 times on 30,000 rows of weather.
"""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks._data import load_environments
from benchmarks._report import best_times, show
from skunderspec import CLOvEClassifier

N_FEATURES = 32
ROWS = 4096


def step_seconds(
    settings: list[dict[str, Any]], rows: int = ROWS, n_environments: int = 2, n_classes: int = 2
) -> np.ndarray:
    """The time of a step under each of the settings, with ``rows`` from every environment."""
    rng = np.random.default_rng(0)
    batch_size = rows * n_environments
    y = rng.integers(n_classes, size=2 * batch_size)
    X = rng.standard_normal((len(y), N_FEATURES), dtype=np.float32)
    X[np.arange(len(y)), y] += 1
    groups = np.arange(len(y)) % n_environments

    def fit(n_steps: int, **changes: Any) -> None:
        model = CLOvEClassifier(
            hidden_layer_sizes=(128, 128),
            penalty_weight=batch_size / 10,
            shared_weight=0.0,  # a single stage, of the same cost a step
            batch_size=batch_size,
            max_iter=n_steps,
            random_state=0,
        )
        model.set_params(**changes).fit(X, y, groups=groups)

    extra_steps = max(4, 250_000 // batch_size)
    jobs = [partial(fit, n, **changes) for changes in settings for n in (1, 1 + extra_steps)]
    short, long = np.reshape(best_times(*jobs), (-1, 2)).T
    return (long - short) / extra_steps


def against_a_plain_step() -> pd.DataFrame:
    settings = [{"penalty_weight": 0}, {}, {"kernel": "laplacian"}]
    table = {}
    for n_classes in (2, 10):
        plain, gaussian, laplacian = step_seconds(settings, n_classes=n_classes)
        table[f"{n_classes} classes"] = {
            "plain, ms": 1000 * plain,
            "Gaussian / plain (target: at most 1.5)": gaussian / plain,
            "Laplacian / plain": laplacian / plain,
        }
    return pd.DataFrame(table).T


def with_larger_batches() -> pd.DataFrame:
    shapes = [(ROWS, 2), (10 * ROWS, 2), (ROWS, 20), (ROWS // 10, 200)]
    table = pd.DataFrame(shapes, columns=["rows per environment", "environments"])
    seconds = np.array([step_seconds([{}], *shape)[0] for shape in shapes])
    per_row = seconds / table.prod(axis=1)
    return table.assign(**{"ms": 1000 * seconds, "relative cost per row": per_row / per_row[0]})


def whole_fits() -> pd.DataFrame:
    """Processor time, as the best of two fits. The logistic regression runs until it converges."""
    table = {}
    for name in ("pacs_resnet18", "weather_aus"):
        X, y, sites, preprocessor = load_environments(name)
        if name == "pacs_resnet18":
            rows = np.isin(y, [0, 1, 2, 4])
        else:
            rows = np.random.default_rng(100).permutation(len(y)) < 30_000
        X, y, sites = preprocessor.fit_transform(X[rows]), y[rows], sites[rows]
        model, times = CLOvEClassifier(random_state=100), []
        jobs = [partial(LogisticRegression(max_iter=1000).fit), partial(model.fit, groups=sites)]
        for job in 2 * jobs:
            start = time.process_time()
            job(X, y)
            times.append(time.process_time() - start)
        theirs, ours = np.reshape(times, (2, 2)).min(axis=0)
        table[name] = {"outcome": model.outcome_, "seconds": ours, "ratio": ours / theirs}
    return pd.DataFrame(table).T


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # some fits are too short to learn anything
    show("A whole default fit, against LogisticRegression", whole_fits())
    show(f"One step, 2 environments of {ROWS:,} rows", against_a_plain_step())
    show(
        "A CLOvE step at ten times the size (target: the same cost per row)", with_larger_batches()
    )


if __name__ == "__main__":
    main()
