"""The collages, and the scores that the benchmarks on them share."""

import numpy as np
from sklearn.utils import Bunch

from benchmarks._data import DATA
from skunderspec import DiverseEnsembleClassifier
from skunderspec._nn.runtime import make_generator, training_device
from skunderspec._nn.scaling import fit_scaling
from skunderspec._nn.settings import Settings
from skunderspec._nn.training import Objective, Trainer
from skunderspec.datasets import fetch_collages
from skunderspec.diversity._algorithm import make_objective
from skunderspec.diversity._cues import Finding
from skunderspec.diversity._manifold import fit_manifold
from skunderspec.diversity._members import Members
from skunderspec.diversity._plan import MemberPlan, make_plan
from skunderspec.diversity._request import Request
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._side_inputs import SideInputs
from skunderspec.diversity._task import MemberTask, unconstrained
from skunderspec.diversity._unlabeled import Unlabeled


def real_collages(seed: int, **options: object) -> Bunch:
    return fetch_collages(
        data_home=DATA / "tiles", download_if_missing=False, random_state=seed, **options
    )


def task_for(data: Bunch, seed: int, device: str = "cpu", **settings: object) -> MemberTask:
    """The ensemble's own training loop, so that rival methods differ only in their objective."""
    settings = Settings.of(DiverseEnsembleClassifier(**settings))
    trainer = Trainer(settings, make_generator(seed), training_device(device), n_classes=2)
    weights = np.ones(len(data.y))
    return MemberTask.prepare(trainer, data.X, data.y, weights, fit_scaling(data.X, weights))


def cosine_objective(
    task: MemberTask, X_unlabeled: np.ndarray | None, **settings: object
) -> tuple[MemberPlan, Objective]:
    """The paper's objective, as ``fit`` builds it."""
    request = Request.of(vars(DiverseEnsembleClassifier(independence="cosine", **settings)))
    unlabeled = None
    if X_unlabeled is not None:
        unlabeled = Unlabeled.split(X_unlabeled, task.trainer.generator, np.zeros(0))
    sample = RowSample.draw(task, unlabeled, SideInputs())
    plan = make_plan(request, task, sample, Finding())
    return plan, make_objective(plan, task, fit_manifold(request, plan, task, sample))


def accuracies(members: Members, X_sets: list, y_sets: list) -> np.ndarray:
    """In percent, of shape (n_members, n_sets)."""
    hits = [
        (members.logits(X, "cpu")[..., 0] > 0) == y for X, y in zip(X_sets, y_sets, strict=True)
    ]
    return 100 * np.mean(hits, axis=2).T


def upper_bound(data: Bunch, seed: int) -> np.ndarray:
    """Each test set's accuracy under a network that is shown only the right tile."""
    task, tiles = task_for(data, seed), np.arange(len(data.X_test))
    networks = task.new_networks(len(tiles), data.feature_cues == tiles[:, None])
    task.train(networks, unconstrained, "upper bound")
    return accuracies(task.store(networks), data.X_test, data.y_test).diagonal()
