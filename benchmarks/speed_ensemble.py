"""A default fit beside one network, and the stacked members beside one network for each."""

import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import repeat

import numpy as np
import pandas as pd
import torch
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Bunch
from skorch import NeuralNetClassifier
from torch import Tensor, nn

from benchmarks._collages import cosine_objective, task_for
from benchmarks._report import best_times, show
from benchmarks._shortcut_tasks import load_task
from skunderspec import DiverseEnsembleClassifier, ManifoldProjector

BATCH_SIZE, WIDTH, N_STEPS, N_COMPONENTS = 256, 16, 50, 24


def random_task(n_rows: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(0).standard_normal((n_rows, n_features), dtype=np.float32)
    return X, (X[:, :8].sum(axis=1) > 0).astype(np.int64)


class Network(nn.Sequential):
    def __init__(self, n_features: int, n_outputs: int) -> None:
        super().__init__(nn.Linear(n_features, WIDTH), nn.LeakyReLU(), nn.Linear(WIDTH, n_outputs))


def our_steps(X: np.ndarray, y: np.ndarray, n_members: int) -> Callable[[], object]:
    """Steps of the real training loop, with the objective that ``fit`` builds."""
    task, manifold = task_for(Bunch(X=X, y=y), seed=0), ManifoldProjector(N_COMPONENTS)
    objective = cosine_objective(task, None, n_estimators=n_members, manifold=manifold)[1]
    networks, batches = task.new_networks(n_members), repeat(task.rows.whole())
    return partial(task.trainer.run, networks, objective, batches, stage="step", steps=N_STEPS)


def autograd_steps(X: Tensor, y: Tensor, n_members: int) -> Callable[[], None]:
    """The same objective, with each input gradient from autograd and the penalties vectorised."""
    members = nn.ModuleList(Network(X.shape[1], 1) for _ in range(n_members))
    optimizer = torch.optim.Adam(members.parameters())
    axes = torch.linalg.qr(torch.randn(X.shape[1], N_COMPONENTS)).Q
    pairs = 1 - torch.eye(n_members)

    def steps() -> None:
        for _ in range(N_STEPS):
            x = X.clone().requires_grad_()
            logits = [member(x)[:, 0] for member in members]
            slopes = [torch.autograd.grad(logit.sum(), x, create_graph=True)[0] for logit in logits]
            gradients = torch.stack(slopes, dim=1)
            units = nn.functional.normalize(gradients, dim=2)
            loss = (
                nn.functional.binary_cross_entropy_with_logits(
                    torch.stack(logits), y.expand(n_members, -1)
                )
                + 10 * ((units @ units.mT).square() * pairs).mean()
                + (gradients @ axes @ axes.T - gradients).square().sum(dim=2).mean()
            )
            optimizer.zero_grad()
            loss.backward(inputs=list(members.parameters()))
            optimizer.step()

    return steps


def time_steps(n_members: int, n_features: int) -> dict[str, float]:
    X, y = random_task(BATCH_SIZE, n_features)
    ours, theirs = best_times(
        our_steps(X, y, n_members),
        autograd_steps(torch.tensor(X), torch.tensor(y).float(), n_members),
    )
    return {
        "ours, ms": 1000 * ours / N_STEPS,
        "autograd, ms": 1000 * theirs / N_STEPS,
        "times faster": theirs / ours,
    }


def time_fits(n_members: int = 8, n_epochs: int = 10) -> pd.DataFrame:
    """Whole fits. Ours includes the input checks, the baseline and the combination."""
    from torchensemble import VotingClassifier  # which only `make bench` installs

    X, y = random_task(40 * BATCH_SIZE, 256)
    ensemble = DiverseEnsembleClassifier(
        n_members,
        independence="cosine",
        independence_weight=0,
        manifold=None,
        fine_tune=False,
        max_iter=40 * n_epochs,
    )

    def skorch_nets() -> None:
        for _ in range(n_members):
            NeuralNetClassifier(
                Network(256, 2),
                criterion=nn.CrossEntropyLoss,
                optimizer=torch.optim.Adam,
                max_epochs=n_epochs,
                batch_size=BATCH_SIZE,
                iterator_train__shuffle=True,
                train_split=None,
                verbose=0,
            ).fit(X, y)

    def voting() -> None:
        peer = VotingClassifier(estimator=Network(256, 2), n_estimators=n_members, cuda=False)
        peer.set_optimizer("Adam")
        rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
        loader = torch.utils.data.DataLoader(rows, BATCH_SIZE, shuffle=True)
        with redirect_stdout(None):
            peer.fit(loader, epochs=n_epochs, save_model=False)

    seconds = np.array(best_times(lambda: ensemble.fit(X, y), skorch_nets, voting, repeats=2))
    return pd.DataFrame(
        {"seconds": seconds, "times ours": seconds / seconds[0]},
        index=["ours", "skorch", "torchensemble"],
    )


def time_wide_fit() -> None:
    X, y = random_task(200, 20_000)
    start = time.process_time()
    kind = DiverseEnsembleClassifier(random_state=0).fit(X, y).independence_
    print(f"\n200 rows of 20,000 features, under {kind!r}: {time.process_time() - start:.1f} s")


def time_default_fit(seed: int) -> dict[str, object]:
    """On the four PACS animals, standardised."""
    X, y, _ = load_task("four-animals")
    X, seconds = StandardScaler().fit_transform(X), {}
    ensemble = DiverseEnsembleClassifier(random_state=seed)
    for name, model in {"ours": ensemble, "MLP": MLPClassifier((16,), random_state=seed)}.items():
        start = time.process_time()
        model.fit(X, y)
        seconds[name] = time.process_time() - start
    return seconds | {"ratio": seconds["ours"] / seconds["MLP"], "kind": ensemble.independence_}


if __name__ == "__main__":
    show(
        "A default fit beside MLPClassifier((16,))",
        pd.DataFrame(map(time_default_fit, range(100, 103))),
    )
    sizes = [(8, 256), (24, 256), (12, 1024)]
    steps = pd.DataFrame([time_steps(*size) for size in sizes], index=map(str, sizes))
    show("A step with both penalties, by (members, features)", steps)
    show("8 members without penalties, 10 passes over 10,240 × 256", time_fits())
    time_wide_fit()
