"""The cost of find_shortcuts: against one logistic regression, and as the rows or columns grow."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._data import DATA
from benchmarks._report import show
from skunderspec.shortcuts import find_shortcuts

SHAPES = [(10_000, 100), (100_000, 100), (1_000_000, 100), (3000, 500), (3000, 1000), (3000, 5000)]


def cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def celeba() -> None:
    faces = np.load(DATA / "shortcuts" / "celeba_dinov2.npz")
    train = faces["split"] == "train"
    X, y = faces["X"][train].astype(np.float32), faces["y"][train]
    scaled, linear = StandardScaler().fit_transform(X), LogisticRegression(C=0.01)
    jobs = {
        "logistic regression": lambda: linear.fit(scaled, y),
        "with its scaler": lambda: make_pipeline(StandardScaler(), linear).fit(X, y),
        "find_shortcuts": lambda: find_shortcuts(X, y, random_state=0),
    }
    times = pd.DataFrame([{name: cpu_seconds(job) for name, job in jobs.items()} for _ in range(3)])
    best = times.min()
    show("CelebA, best of 3", pd.DataFrame({"seconds": best, "ratio": best.iloc[-1] / best}))


def growth() -> None:
    """A tenth of the columns share a cue that agrees with the label in 90% of the rows."""
    table = {}
    for n_rows, n_columns in SHAPES:
        rng = np.random.default_rng(0)
        X, y = rng.standard_normal((n_rows, n_columns), np.float32), rng.integers(2, size=n_rows)
        cue, width = y ^ (rng.random(n_rows) < 0.1), n_columns // 10
        X[:, :width] += (8 / width**0.5 * cue[:, None]).astype(np.float32)
        X[:, -width:] += (3 / width**0.5 * y[:, None]).astype(np.float32)
        search = partial(find_shortcuts, X, y, random_state=0)
        seconds = cpu_seconds(search)  # tracing the memory would slow it
        tracemalloc.start()
        report = search()
        table[f"{n_rows:,} x {n_columns:,}"] = {
            "seconds": seconds,
            "added MB": tracemalloc.get_traced_memory()[1] / 1e6,
            "MB of X": X.nbytes / 1e6,
            "cue read right": np.mean(report.values[:, 0] == cue),
        }
        tracemalloc.stop()
    show("Growth", pd.DataFrame(table).T)


if __name__ == "__main__":
    celeba()
    growth()
