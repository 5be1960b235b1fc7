"""The experiments of Teney et al. and of Wald et al., on frozen features of a WILDS folder.

Camelyon17 gets both, scored by accuracy. FMoW gets the second, scored by the accuracy in the worst
region. This script was tested on a small generated folder, and never run on the real data.
"""

import argparse
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

from benchmarks._report import OUTPUT, show
from benchmarks._slides import slides_models
from benchmarks._wilds_folders import extract_features, read_camelyon17, read_fmow
from skunderspec import DiverseEnsembleClassifier

READERS = {"camelyon17": read_camelyon17, "fmow": read_fmow}
PAPER = {"independence": "cosine", "fine_tune": False}
# The rows of Table 2 in Teney et al., and then our defaults.
ENSEMBLES = {
    "independence": {**PAPER, "manifold": None},
    "soft VAE": {**PAPER, "manifold": "vae"},
    "hard VAE": {**PAPER, "manifold": "vae", "manifold_constraint": "hard"},
    "soft PCA": PAPER,
    "hard PCA": {**PAPER, "manifold_constraint": "hard"},
    "hard PCA, fine-tuned, distilled": {"independence": "cosine", "manifold_constraint": "hard"},
    "defaults, distilled": {},
}


def percent_correct(predictions: np.ndarray, rows: pd.DataFrame, *, worst_region: bool) -> float:
    correct = 100 * (rows["y"] == predictions)
    if worst_region:
        return correct.groupby(rows["environment"]).mean().drop("Other", errors="ignore").min()
    return correct.mean()


def calibration_experiment(
    X: np.ndarray, rows: pd.DataFrame, *, worst_region: bool, width: int, seed: int
) -> pd.DataFrame:
    """Test scores. The in-domain validation rows are those that the calibrators see."""
    seen, test = (rows[rows["split"].isin(names)] for names in (["train", "id_val"], ["test"]))
    training = X[seen.index], seen["y"].to_numpy(), seen["environment"].to_numpy()
    held_out = (seen["split"] == "id_val").to_numpy()
    table: dict[str, dict[str, float]] = {}
    for algorithm, variant, model in slides_models(*training, held_out, width=width, seed=seed):
        score = percent_correct(model.predict(X[test.index]), test, worst_region=worst_region)
        table.setdefault(algorithm, {})[variant] = score
    return pd.DataFrame.from_dict(table, orient="index")


def diversity_experiment(X: np.ndarray, rows: pd.DataFrame, *, seed: int) -> pd.DataFrame:
    """Twelve linear members, chosen on the validation hospital, whose rows also go unlabeled."""
    train, val, test = (
        (X[part.index], part["y"].to_numpy())
        for part in (rows[rows["split"] == name] for name in ("train", "val", "test"))
    )

    def scores(model, members: np.ndarray) -> dict[str, float]:
        return {
            "validation": 100 * model.score(*val),
            "test": 100 * model.score(*test),
            "test, oracle selection": 100 * (members == test[1]).mean(axis=-1).max(),
        }

    table = {}
    for name, settings in ENSEMBLES.items():
        ensemble = DiverseEnsembleClassifier(
            12, hidden_layer_sizes=(), random_state=seed, **settings
        ).fit(*train, X_unlabeled=val[0])
        table.setdefault("ERM", scores(ensemble.baseline_, ensemble.baseline_.predict(test[0])))
        if name.endswith("distilled"):
            chosen = ensemble.distill(*train, X_val=val[0], y_val=val[1])
        else:
            chosen = ensemble.select(*val)
        candidates = np.vstack([ensemble.predict_members(test[0]), chosen.predict(test[0])])
        table[name] = scores(chosen, candidates)
    return pd.DataFrame.from_dict(table, orient="index")


def folder_features(data_set: str, folder: Path, extractor: str, device: str) -> np.ndarray:
    paths = [folder / path for path in READERS[data_set](folder)["path"]]
    return extract_features(paths, pkgutil.resolve_name(extractor)(), device)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_set", choices=READERS)
    parser.add_argument("folder", type=Path, help="such as camelyon17_v1.0 or fmow_v1.1")
    parser.add_argument(
        "--extractor",
        required=True,
        metavar="MODULE:FUNCTION",
        help="a function that returns a torch module, from normalised images to features",
    )
    parser.add_argument("--device", default="cpu", help="where the features are extracted")
    parser.add_argument("--width", type=int, default=128, help="of every hidden layer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=OUTPUT / "cache", help="keeps the features")
    options = parser.parse_args(arguments)

    rows = READERS[options.data_set](options.folder)
    features = Memory(options.cache, verbose=0).cache(folder_features, ignore=["device"])
    X = features(options.data_set, options.folder.resolve(), options.extractor, options.device)
    is_fmow = options.data_set == "fmow"
    table = calibration_experiment(
        X, rows, worst_region=is_fmow, width=options.width, seed=options.seed
    )
    show(f"Wald et al.: test accuracy{' in the worst region' if is_fmow else ''}, %", table)
    if not is_fmow:
        show("Teney et al.: accuracy, %", diversity_experiment(X, rows, seed=options.seed))


if __name__ == "__main__":
    main()
