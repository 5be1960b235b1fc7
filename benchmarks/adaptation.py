"""A few labels from a new site lower the Brier score more than any simple alternative does."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegressionCV

from benchmarks._base_scores import MODELS, PEER_METHODS
from benchmarks._data import ENVIRONMENT_SETS
from benchmarks._new_sites import PENALTIES, UNTUNED_SETS, Site, left_out_sites
from benchmarks._report import OUTPUT, mean_and_error, show
from skunderspec import AdaptedClassifier

FEWEST_TEST_ROWS, MOST_TEST_ROWS = 50, 2000
N_COPIES, COPY_NOISE = 5, 0.1


class Logits(ClassifierMixin, BaseEstimator):
    """The base model as scikit-learn's calibration reads it. X holds its probabilities."""

    def fit(self, X: np.ndarray, y: Any = None) -> "Logits":
        self.classes_ = np.arange(X.shape[1])
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        logs = np.log(X.astype(float).clip(1e-300))
        return np.diff(logs)[:, 0] if X.shape[1] == 2 else logs - logs.mean(axis=1, keepdims=True)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X.argmax(axis=1)


class Draw:
    """Labelled rows of a site, and others to test on. Each method predicts those."""

    def __init__(self, site: Site, n_labels: int, rng: np.random.Generator) -> None:
        order = rng.permutation(len(site.y))
        labelled, test = order[:n_labels], order[n_labels:][:MOST_TEST_ROWS]
        self.model, self.rng = FrozenEstimator(site.model), rng
        self.X, self.y = site.features[labelled], site.y[labelled]
        self.X_test, self.y_test = site.features[test], site.y[test]
        self.raw = site.model.predict_proba(self.X_test)
        self.claims: dict[str, float] = {}

    def calibrated(self, method: str) -> np.ndarray:
        everything = [(np.arange(len(self.y)),) * 2]  # the default folds need 5 rows of each class
        frozen = FrozenEstimator(Logits().fit(self.raw))
        calibrator = CalibratedClassifierCV(frozen, method=method, cv=everything)
        return calibrator.fit(self.model.predict_proba(self.X), self.y).predict_proba(self.raw)

    def labels_alone(self) -> np.ndarray:
        model = LogisticRegressionCV(Cs=PENALTIES[1:], cv=3, scoring="neg_log_loss")
        model.fit(self.X, self.y)
        probabilities = np.zeros_like(self.raw)
        probabilities[:, model.classes_] = model.predict_proba(self.X_test)
        return probabilities

    def scores_only(self) -> np.ndarray:
        adapted = AdaptedClassifier(self.model, features=None).fit(self.X, self.y)
        return adapted.predict_proba(self.X_test)

    def adapted(self) -> np.ndarray:
        adapted = AdaptedClassifier(self.model).fit(self.X, self.y)
        self.claims = {"gain": adapted.held_out_gain_, "gain_se": adapted.held_out_gain_se_}
        return adapted.predict_proba(self.X_test)

    def with_copies(self) -> np.ndarray:
        """The noise is a tenth of each column's spread, or of each entry of a sparse row."""
        rows = np.arange(len(self.y)).repeat(N_COPIES)
        copies = self.X[rows]
        if sparse.issparse(copies):
            copies.data *= 1 + COPY_NOISE * self.rng.normal(size=copies.nnz)
        else:
            copies += COPY_NOISE * self.X_test.std(axis=0) * self.rng.normal(size=copies.shape)
        return AdaptedClassifier(self.model).fit(copies, self.y[rows]).predict_proba(self.X_test)


OURS: dict[str, Callable[[Draw], np.ndarray]] = {
    "raw": lambda draw: draw.raw,
    "scores only": Draw.scores_only,
    "adapted": Draw.adapted,
    "with copies": Draw.with_copies,
}
PEERS: dict[str, Callable[[Draw], np.ndarray]] = {
    **{name: partial(Draw.calibrated, method=name) for name in PEER_METHODS},
    "labels alone": Draw.labels_alone,
}


def measure(draw: Draw, method: str) -> dict[str, Any]:
    """A peer that cannot be fitted, as when a class is absent, counts as the raw model."""
    given = None
    with suppress(*((ValueError, IndexError) if method in PEERS else ())):
        given = (OURS | PEERS)[method](draw)
    p = given if given is not None and given.shape == draw.raw.shape else draw.raw
    errors = p - np.eye(p.shape[1])[draw.y_test]
    return {
        "method": method,
        "brier": (errors**2).sum(axis=1).mean() / (2 if p.shape[1] == 2 else 1),
        "accuracy": 100 * np.mean(p.argmax(axis=1) == draw.y_test),
        "fitted": p is given,
        **(draw.claims if method == "adapted" else {}),
    }


def run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for model, data_set in product(options.models, options.data_sets):
        sites = enumerate(left_out_sites(data_set, model))
        for (index, site), seed, n in product(sites, options.seeds, options.labels):
            if len(site.y) < n + FEWEST_TEST_ROWS:
                continue
            draw = Draw(site, n, np.random.default_rng([seed, n, index, len(site.y)]))
            keys = {
                "model": model,
                "labels": n,
                "data_set": data_set,
                "site": site.name,
                "seed": seed,
            }
            yield from (keys | measure(draw, method) for method in ["raw", *options.methods])


def report(results: pd.DataFrame) -> None:
    results = results.assign(tuned=results["data_set"].isin(ENVIRONMENT_SETS))
    keys = ["tuned", "model", "labels", "method"]
    by_set = results.groupby([*keys, "data_set", "seed"], sort=False)[["brier", "accuracy"]].mean()
    by_seed = by_set["brier"].groupby([*keys, "seed"], sort=False).mean()
    means = by_seed.groupby(keys, sort=False).agg(mean_and_error, digits=4)
    show("Brier score, the mean over the data sets, ± over seeds", means.unstack())
    gains = 100 * (1 - by_seed.xs("adapted", level="method") / by_seed.xs("raw", level="method"))
    show("Percent below the raw model", gains.groupby(keys[:3]).agg(mean_and_error).unstack())
    each = by_set.groupby([*keys[1:], "data_set"], sort=False).mean()
    for name in each:
        show(f"By data set: {name}", each[name].unstack("method"))
    show(
        "The share of draws that could be fitted", results.pivot_table("fitted", "labels", "method")
    )

    ours, raw = (results[results["method"] == name].reset_index() for name in ("adapted", "raw"))
    true_gain, is_clear = raw["brier"] - ours["brier"], ours["gain"] > 2 * ours["gain_se"]
    claims = {
        "claimed": ours["gain"],
        "true": true_gain,
        "claim within 2 errors": (ours["gain"] - true_gain).abs() < 2 * ours["gain_se"],
        "claim over 2 errors": is_clear,
        "of those, real": (true_gain > 0).astype(float).where(is_clear),
    }
    show("The held-out gain", pd.DataFrame(claims).groupby(ours["labels"]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(50, 56)))
    parser.add_argument("--labels", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--models", nargs="+", default=["logistic"], choices=MODELS)
    parser.add_argument("--data-sets", nargs="+", default=ENVIRONMENT_SETS + UNTUNED_SETS)
    parser.add_argument("--methods", nargs="+", default=[*list(OURS)[1:], *PEERS])
    warnings.simplefilter("ignore")  # absent classes, and peers that do not converge
    results = pd.DataFrame(run(parser.parse_args()))
    results.to_csv(OUTPUT / "adaptation.csv", index=False)
    report(results)


if __name__ == "__main__":
    main()
