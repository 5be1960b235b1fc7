"""Table 2 of Teney et al., on gas sensors and PACS: linear members, one environment left out.

The rows of the left-out environment, without labels, are the unlabeled rows. Name data sets on
the command line to run only those.
"""

import sys
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._data import load_environments
from benchmarks._report import mean_and_error, show
from skunderspec import DiverseEnsembleClassifier, ManifoldProjector
from skunderspec.exceptions import DataScaleWarning

SEED, N_LABELS, N_DRAWS = 100, 100, 5
# The ablation is shorter than a default fit, so that the table takes minutes.
ABLATION = {"n_estimators": 12, "independence": "cosine", "max_iter": 300, "batch_size": 64}
N_COMPONENTS, DISTILLED = 64, "+ hard PCA, fine-tuning, distillation"


def ablations(pooled: np.ndarray, seed: int) -> dict[str, dict]:
    pca, vae = (
        FrozenEstimator(
            ManifoldProjector(N_COMPONENTS, method=method, max_iter=200, random_state=seed).fit(
                pooled
            )
        )
        for method in ("pca", "vae")
    )
    plain = {**ABLATION, "fine_tune": False}
    hard = {"manifold_constraint": "hard"}
    return {
        "independence": {**plain, "manifold": None},
        "+ soft VAE": {**plain, "manifold": vae},
        "+ hard VAE": {**plain, **hard, "manifold": vae},
        "+ soft PCA": {**plain, "manifold": pca},
        "+ hard PCA": {**plain, **hard, "manifold": pca},
        DISTILLED: {**ABLATION, **hard, "manifold": pca},
        "defaults": {},
    }


def leave_out(name: str, seed: int) -> Iterator[dict]:
    data, rng = load_environments(name), np.random.default_rng(seed)
    for environment in np.unique(data.groups):
        seen = data.groups != environment
        scaled = StandardScaler().fit(data.X[seen]).transform(data.X)
        X, y, X_new, y_new = scaled[seen], data.y[seen], scaled[~seen], data.y[~seen]
        draws = [np.split(rng.permutation(len(y_new)), [N_LABELS]) for _ in range(N_DRAWS)]
        for row, settings in ablations(scaled, seed).items():
            # On 512 features the VAE's Jacobians take as long as all the rest, several times over.
            if "VAE" in row and name == "pacs_resnet18":
                continue
            ensemble = DiverseEnsembleClassifier(
                hidden_layer_sizes=(), random_state=seed, **settings
            ).fit(X, y, X_unlabeled=X_new)
            choose = partial(ensemble.distill, X, y) if row == DISTILLED else ensemble.select
            best_member = (ensemble.predict_members(X_new) == y_new).mean(axis=1).max()
            for labelled, rest in draws:
                model = choose(X_val=X_new[labelled], y_val=y_new[labelled])
                chosen, baseline = (
                    fitted.score(X_new[rest], y_new[rest]) for fitted in (model, ensemble.baseline_)
                )
                yield {
                    "row": row,
                    "environment": environment,
                    "baseline": 100 * baseline,
                    "best member (oracle)": 100 * best_member,
                    "100 labels": 100 * chosen,
                    "gain": 100 * (chosen - baseline),
                }


def labels_alone(name: str, seed: int) -> float:
    """The accuracy of a logistic regression that is trained on the target's labels instead."""
    data, rng, scores = load_environments(name), np.random.default_rng(seed), []
    for environment in np.unique(data.groups):
        rows = rng.permutation(np.flatnonzero(data.groups == environment))
        labelled, rest = np.split(rows, [N_LABELS])
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        scores.append(
            model.fit(data.X[labelled], data.y[labelled]).score(data.X[rest], data.y[rest])
        )
    return 100 * np.mean(scores)


if __name__ == "__main__":
    # Some left-out environments have drifted that far.
    warnings.simplefilter("ignore", DataScaleWarning)
    for name in sys.argv[1:] or ("gas_sensor_drift", "pacs_resnet18"):
        runs = pd.DataFrame(leave_out(name, SEED))
        sites = runs.groupby(["row", "environment"], sort=False).mean()
        table = sites.groupby("row", sort=False).agg(mean_and_error)
        show(f"{name}: accuracy, ± over the environments", table)
        defaults = runs[runs["row"] == "defaults"].groupby("environment")
        show("The defaults, by left-out environment", defaults[["baseline", "gain"]].mean())
        print(f"Trained on the labels alone: {labels_alone(name, SEED):.1f}")
