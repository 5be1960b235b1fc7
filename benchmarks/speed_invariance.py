"""A CLOvE step costs at most 1.5 plain steps, and is linear in the rows and the environments.

The network has two hidden layers of 128. A step is the estimator's own: drawing the batch, the
forward and backward passes, and Adam's update. Its time is the difference between a long fit and a
short one, which cancels the cost of setting up. A default fit, trials included, costs at most
twice a fit with a given weight, and less than that where the plain model shows no shortcut.
"""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._report import best_times, show
from skunderspec import CLOvEClassifier, CLOvERegressor, datasets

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


def cost_of_the_trials() -> pd.DataFrame:
    tasks = {
        "two-bit": (CLOvEClassifier, datasets.make_two_bit),
        "two-bit, large": (CLOvEClassifier, partial(datasets.make_two_bit, 100_000)),
        "linear-Gaussian": (CLOvEClassifier, datasets.make_linear_gaussian_classification),
        "regression": (CLOvERegressor, datasets.make_linear_gaussian_regression),
    }
    table = {}
    for name, (kind, make_data) in tasks.items():
        data = make_data(random_state=100)
        shuffled = np.random.default_rng(100).permutation(data.groups)
        for title, groups in [("shortcut", data.groups), ("shuffled environments", shuffled)]:
            models = kind(penalty_weight=len(groups) / 10, random_state=0), kind(random_state=0)
            jobs = (partial(model.fit, data.X, data.y, groups=groups) for model in models)
            given, default = best_times(*jobs, repeats=2)
            table[name, title] = {"given weight, s": given, "default / given": default / given}
    return pd.DataFrame(table).T


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # some fits are too short to learn anything
    show("A whole fit", cost_of_the_trials())
    show(f"One step, 2 environments of {ROWS:,} rows", against_a_plain_step())
    show(
        "A CLOvE step at ten times the size (target: the same cost per row)", with_larger_batches()
    )


if __name__ == "__main__":
    main()
