"""With a user's module and no penalty, a step costs at most 1.1 times plain skorch's.

A step's time is the difference between a long fit and a short one, which cancels the setting up.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from skorch import NeuralNetClassifier
from torch import nn

from benchmarks._report import show
from skunderspec import CLOvEClassifier

STEPS_PER_PASS = 25


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))


def convolutions() -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 14 * 14, 2))


def step_times(module: Callable[[], nn.Module], shape: tuple[int, ...], batch: int) -> list[float]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((STEPS_PER_PASS * batch, *shape), dtype=np.float32)
    y, groups = rng.integers(2, size=len(X)), np.arange(len(X)) % 2

    def ours(n_passes: int) -> None:
        settings = {"batch_size": batch, "max_iter": n_passes * STEPS_PER_PASS}
        CLOvEClassifier(module=module, penalty_weight=0, **settings).fit(X, y, groups=groups)

    def plain(n_passes: int) -> None:
        NeuralNetClassifier(
            module(),
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            batch_size=batch,
            max_epochs=n_passes,
            train_split=None,
            iterator_train__shuffle=True,
            verbose=0,
        ).fit(X, y)

    def cpu_seconds(job: Callable[[], None]) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start

    jobs = [partial(fit, n_passes) for fit in (ours, plain) for n_passes in (1, 7)]
    short, long = np.min([list(map(cpu_seconds, jobs)) for _ in range(4)], axis=0).reshape(2, 2).T
    return (1000 * (long - short) / (6 * STEPS_PER_PASS)).tolist()


def main() -> None:
    settings = {
        "perceptron, batch 32": (perceptron, (64,), 32),
        "perceptron, batch 512": (perceptron, (64,), 512),
        "convolutions, batch 32": (convolutions, (3, 32, 32), 32),
    }
    times = {name: step_times(*setting) for name, setting in settings.items()}
    table = pd.DataFrame(times, index=["ours, ms", "skorch, ms"]).T
    table["ratio (target: at most 1.1)"] = table["ours, ms"] / table["skorch, ms"]
    show("One step with a module of the user's", table)


if __name__ == "__main__":
    main()
