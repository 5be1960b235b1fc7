"""A few labels from a new site lower the Brier score more than any simple alternative does."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegressionCV

from benchmarks._base_scores import MODELS, PEER_METHODS
from benchmarks._new_sites import PENALTIES, Site, left_out_sites
from benchmarks._report import OUTPUT, mean_and_error, show
from skunderspec import AdaptedClassifier
from skunderspec.calibration import ModelAdapter

N_LABELS = (10, 20, 100, 1000)
FEWEST_TEST_ROWS, MOST_TEST_ROWS = 50, 2000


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


def calibrated(site: Site, labelled: np.ndarray, test: np.ndarray, method: str) -> np.ndarray:
    everything = [(np.arange(len(labelled)),) * 2]  # the default folds need 5 rows of each class
    frozen = FrozenEstimator(Logits().fit(site.scores))
    calibrator = CalibratedClassifierCV(frozen, method=method, cv=everything)
    return calibrator.fit(site.scores[labelled], site.y[labelled]).predict_proba(site.scores[test])


def labels_alone(site: Site, labelled: np.ndarray, test: np.ndarray) -> np.ndarray:
    model = LogisticRegressionCV(Cs=PENALTIES[1:], cv=3, scoring="neg_log_loss")
    model.fit(site.features[labelled], site.y[labelled])
    probabilities = np.zeros_like(site.scores[test])
    probabilities[:, model.classes_] = model.predict_proba(site.features[test])
    return probabilities


def adapted(site: Site, labelled: np.ndarray, test: np.ndarray, **settings: Any) -> np.ndarray:
    """The cached scores stand in for the base model, which is asked about each set in turn."""
    answers = iter([site.scores[labelled], site.scores[test]])
    model = ModelAdapter(lambda _: next(answers), classes=range(site.scores.shape[1]))
    classifier = AdaptedClassifier(model, **settings).fit(site.features[labelled], site.y[labelled])
    return classifier.predict_proba(site.features[test])


def if_it_fits(method: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray | None:
    try:
        return method(*arguments)
    except (ValueError, IndexError):
        return None


def draw(sites: tuple[Site, ...], n_labels: int, rng: np.random.Generator) -> Iterator[dict]:
    """One set of labels, for each base model at one site."""
    order = rng.permutation(len(sites[0].y))
    rows = order[:n_labels], order[n_labels:][:MOST_TEST_ROWS]
    alone = if_it_fits(labels_alone, sites[0], *rows)
    for model, site in zip(MODELS, sites, strict=True):
        raw, y = site.scores[rows[1]], site.y[rows[1]]
        predictions = {
            "raw": raw,
            **{method: if_it_fits(calibrated, site, *rows, method) for method in PEER_METHODS},
            "labels alone": alone,
            "adapted, scores only": adapted(site, *rows, features=None),
            "adapted": adapted(site, *rows),
        }
        for method, given in predictions.items():
            p = given if given is not None and given.shape == raw.shape else raw
            errors = p - np.eye(p.shape[1])[y]
            yield {
                "model": model,
                "method": method,
                "brier": (errors**2).sum(axis=1).mean() / (2 if p.shape[1] == 2 else 1),
                "accuracy": 100 * np.mean(p.argmax(axis=1) == y),
                "fitted": p is given,
            }


def run(seeds: list[int]) -> pd.DataFrame:
    by_site = list(zip(*map(left_out_sites, MODELS), strict=True))
    return pd.DataFrame(
        scores | {"seed": seed, "labels": n, "data_set": sites[0].data_set, "site": sites[0].name}
        for seed, n, (index, sites) in product(seeds, N_LABELS, enumerate(by_site))
        if len(sites[0].y) >= n + FEWEST_TEST_ROWS
        for scores in draw(sites, n, np.random.default_rng([seed, n, index]))
    )


def report(results: pd.DataFrame) -> None:
    keys = ["model", "labels", "method", "data_set", "seed"]
    by_set = results.groupby(keys, sort=False)[["brier", "accuracy"]].mean()
    by_seed = by_set["brier"].groupby([*keys[:3], "seed"], sort=False).mean()
    means = by_seed.groupby(keys[:3], sort=False).agg(mean_and_error, digits=4)
    show("Brier score, the mean over the data sets, ± over seeds", means.unstack(sort=False))
    gains = 100 * (1 - by_seed.xs("adapted", level="method") / by_seed.xs("raw", level="method"))
    show("Percent below the raw model", gains.groupby(keys[:2]).agg(mean_and_error).unstack())
    each = by_set.groupby(keys[:4], sort=False).mean()
    for measure in each:
        show(f"By data set: {measure}", each[measure].unstack(sort=False))
    fitted = results.pivot_table("fitted", "labels", "method", sort=False)
    show("The share of draws on which a method could be fitted", fitted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[30, 31, 32, 33, 34])
    warnings.simplefilter("ignore")  # absent classes, and peers that do not converge
    results = run(parser.parse_args().seeds)
    results.to_csv(OUTPUT / "adaptation.csv", index=False)
    report(results)


if __name__ == "__main__":
    main()
