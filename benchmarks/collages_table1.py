"""Table 1 of Teney et al.: the best of 8 members on each test set, which is oracle selection.

All rows share the ensemble's training loop. Those of the paper's method run the stages of
``fit`` one by one, so that each can be scored.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Bunch

from benchmarks import _rival_objectives as rivals
from benchmarks._collages import accuracies, cosine_objective, real_collages, task_for, upper_bound
from benchmarks._report import mean_and_error, show
from skunderspec import ManifoldProjector
from skunderspec.diversity._algorithm import DiversityObjective, find_masks
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import MemberTask, unconstrained

SEEDS, N_MEMBERS, N_COMPONENTS, N_MERGES = range(100, 103), 8, 24, 3
TRAINING = {"max_iter": 1500, "batch_size": 128}
SHORT_TRAINING = {"max_iter": 700, "batch_size": 64}
# Each weight is the best of a few on seed 0.
RIVALS = {
    "baseline": unconstrained,
    "spectral decoupling": partial(rivals.spectral_decoupling, weight=0.3),
    "gradient L1": partial(rivals.gradient_norm, weight=0.001, power=1),
    "gradient L2": partial(rivals.gradient_norm, weight=1, power=2),
    "input dropout": partial(rivals.input_dropout, ratio=0.9),
    "cosine": DiversityObjective(100),
    "dot product": partial(rivals.dot_products, weight=100),
}
Rows = Iterator[tuple[str, np.ndarray]]


def scores(task: MemberTask, networks: Networks, data: Bunch) -> np.ndarray:
    return accuracies(task.store(networks), data.X_test, data.y_test)


def rival_rows(data: Bunch, seed: int) -> Rows:
    torch.manual_seed(seed)
    runs = [(name, objective, N_MEMBERS, TRAINING) for name, objective in RIVALS.items()]
    runs.append(("dot product, 128 members", RIVALS["dot product"], 128, SHORT_TRAINING))
    for name, objective, n_members, training in runs:
        task = task_for(data, seed, **training)
        networks = task.new_networks(n_members)
        task.train(networks, objective, name)
        yield name, scores(task, networks, data).max(axis=0)


def paper_rows(data: Bunch, seed: int, method: str) -> Rows:
    projector = ManifoldProjector(N_COMPONENTS, method=method)
    task = task_for(data, seed, **TRAINING)
    plan, objective = cosine_objective(
        task, data.X_unlabeled, n_estimators=N_MEMBERS, manifold=projector
    )
    members = task.new_networks(N_MEMBERS)
    task.train(members, objective, "diversity")
    yield f"cosine + {method}", scores(task, members, data).max(axis=0)

    for name, per_row in ("masks per row", True), ("fixed masks", False):
        networks = copy.deepcopy(members)
        masks = find_masks(plan, task, networks, per_row)
        masks.train(task, networks, [[m] for m in range(N_MEMBERS)], "fine-tuning")
        tuned = scores(task, networks, data)
        yield f"{method} + fine-tuning, {name}", tuned.max(axis=0)

    # For each test set, merge its best members, one more in each round, and keep what gains.
    ranking, best = np.argsort(-tuned, axis=0).T, tuned.max(axis=0)
    for n_merges in range(1, N_MERGES + 1):
        merged = task.new_networks(len(ranking))
        masks.train(task, merged, ranking[:, : n_merges + 1], "distillation")
        best = np.maximum(best, scores(task, merged, data).diagonal())
        yield f"{method} + fine-tuning + {n_merges} merges", best


def table(seed: int) -> pd.DataFrame:
    data = real_collages(seed)
    rows = {"upper bound": upper_bound(data, seed)} | dict(rival_rows(data, seed))
    for method in "pca", "vae":
        rows |= paper_rows(data, seed, method)
    return pd.DataFrame.from_dict(rows, orient="index", columns=data.cue_names)


def many_members(seed: int, n_members: int, device: str) -> pd.DataFrame:
    """The dot-product row, trained for as long as the others."""
    data, start = real_collages(seed), time.perf_counter()
    task = task_for(data, seed, device, **TRAINING)
    networks = task.new_networks(n_members)
    task.train(networks, RIVALS["dot product"], "dot product")
    best, name = scores(task, networks, data).max(axis=0), f"dot product, {n_members} members"
    print(f"Seed {seed}: {time.perf_counter() - start:.1f} s on {device}", flush=True)
    return pd.DataFrame([best], index=[name], columns=data.cue_names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, help="run only the dot-product row, to its end")
    parser.add_argument("--device", default="cpu", help="where that row trains")
    options = parser.parse_args()
    if options.members:
        runs = pd.concat(many_members(seed, options.members, options.device) for seed in SEEDS)
    else:
        runs = pd.concat(map(table, SEEDS))
    means = runs.groupby(level=0, sort=False).mean().round(1)
    means["average"] = runs.mean(axis=1).groupby(level=0).agg(mean_and_error)
    show(f"Accuracy of the best member, over {len(SEEDS)} seeds", means)
