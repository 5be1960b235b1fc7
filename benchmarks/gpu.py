"""Whole fits on a GPU against 8 cores of the CPU. 128 members should be at least 10 times faster.

``--device cpu --steps 5`` tries the script on a machine without a GPU.
"""

import argparse
import os
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning

from benchmarks._report import best_times, show
from skunderspec import CLOvEClassifier, DiverseEnsembleClassifier, ManifoldProjector
from skunderspec.datasets import make_collages
from skunderspec.exceptions import CollapseWarning

N_CORES = 8


def compare(device: str, n_steps: int) -> pd.DataFrame:
    data = make_collages(random_state=0)
    groups = np.arange(len(data.y)) % 4
    ensemble = partial(DiverseEnsembleClassifier, independence="cosine")
    clove = partial(CLOvEClassifier, hidden_layer_sizes=(128, 128), penalty_weight=100)
    models: dict[str, tuple[Any, dict[str, Any]]] = {
        "ensemble, 8 members": (partial(ensemble, 8), {}),
        "ensemble, 128 members": (partial(ensemble, 128), {}),
        "VAE": (partial(ManifoldProjector, method="vae"), {}),
        "CLOvE, Adam": (partial(clove, solver="adam"), {"groups": groups}),
        "CLOvE, L-BFGS": (partial(clove, solver="lbfgs"), {"groups": groups}),
    }
    times = {}
    for name, (make, options) in models.items():
        # A fit ends by reading its weights back, so the device has finished by then.
        fits = [
            partial(make(device=d, max_iter=n_steps, random_state=0).fit, data.X, data.y, **options)
            for d in ("cpu", device)
        ]
        times[name] = best_times(*fits, repeats=1, clock=time.perf_counter)
    table = pd.DataFrame(times, index=["CPU, s", "device, s"]).T
    return table.assign(**{"times faster": table["CPU, s"] / table["device, s"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    for category in (CollapseWarning, ConvergenceWarning):
        warnings.simplefilter("ignore", category)
    torch.set_num_threads(min(N_CORES, os.cpu_count() or 1))
    title = (
        f"{options.device} against {torch.get_num_threads()} cores, {options.steps} steps a stage"
    )
    show(title, compare(options.device, options.steps))


if __name__ == "__main__":
    main()
