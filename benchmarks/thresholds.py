"""The threshold for 90% sensitivity with 90% confidence is met at 87% or more of new sites.

On weather its specificity is at least 0.48 with the new site's scores. Also measured: the other
three measures, small sites, new rows of one site, and an adapted model. Pass the names of some
tables to print only those. All take about 6 CPU minutes.
"""

import argparse
import warnings
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

from benchmarks._left_out_scores import DATA_SETS, left_out_scores
from benchmarks._report import show
from skunderspec import AdaptedClassifier
from skunderspec.thresholds import RobustThresholdClassifier, robust_threshold

TARGETS = {"sensitivity": 0.9, "specificity": 0.9, "ppv": 0.5, "npv": 0.9}
PRICES = {"sensitivity": "specificity", "specificity": "sensitivity", "ppv": "sensitivity"}
PRICES["npv"] = "specificity"
N_NEW_SITES = 100
NORMAL = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)


class Sites:
    """Each has its own mean and spread of the model's log odds, and calibration line."""

    def __init__(self, n_sites: int, rng: np.random.Generator, variety: float = 1.0) -> None:
        spreads = variety * np.array([0.5, 0.15, 0.3, 0.1])
        draws = rng.normal([-1.2, 0.4, 0, 1], spreads, (n_sites, 4))
        self.mean, log_spread, self.intercept, self.slope = draws.T[..., None]
        self.log_odds = self.mean + np.exp(log_spread) * NORMAL  # equally likely values
        self.risks = expit(self.intercept + self.slope * self.log_odds)
        self.jitter = np.exp(log_spread[:, 0]) / 1000  # so that no two rows are tied

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        sites = np.repeat(np.arange(len(sizes)), sizes)
        at = rng.integers(len(NORMAL), size=len(sites))
        scores = expit(rng.normal(self.log_odds[sites, at], self.jitter[sites]))
        return rng.random(len(sites)) < self.risks[sites, at], scores, sites

    def truth(self, threshold: float) -> dict[str, np.ndarray]:
        return measures(self.risks, expit(self.log_odds) >= threshold)


def measures(events: np.ndarray, flagged: np.ndarray) -> dict[str, np.ndarray]:
    """A predictive value of no rows is NaN, which counts as a miss."""
    tp, fp, fn, tn = (
        (share * side).sum(axis=-1)
        for side in (flagged, ~flagged)
        for share in (events, 1 - events)
    )
    with np.errstate(invalid="ignore"):
        values = tp / (tp + fn), tn / (tn + fp), tp / (tp + fp), tn / (tn + fn)
    return dict(zip(TARGETS, values, strict=True))


def outcome(values: dict[str, np.ndarray], metric: str, target: float) -> dict[str, float]:
    return {
        "met": 100 * np.mean(values[metric] >= target),
        "price": np.mean(values[PRICES[metric]]),
    }


def pooled_threshold(y: np.ndarray, scores: np.ndarray) -> float:
    return np.quantile(scores[y == 1], 0.1, method="lower")


def trial(
    metric: str, n_sites: int, rows: tuple[int, int], variety: float, rng: np.random.Generator
) -> Iterator[dict]:
    """One set of known sites. Without scores, its threshold is tried at many new sites."""
    y, scores, sites = Sites(n_sites, rng, variety).draw(rng.integers(*rows, n_sites), rng)
    many, one, target = Sites(N_NEW_SITES, rng, variety), Sites(1, rng, variety), TARGETS[metric]
    if metric == "sensitivity":
        yield {"method": "pooled", **outcome(many.truth(pooled_threshold(y, scores)), metric, 0.9)}
    unlabeled = one.draw(rng.integers(*rows, 1), rng)[1]
    for method, new, y_score_new in ("any site", many, None), ("with scores", one, unlabeled):
        options = {"metric": metric, "target": target, "y_score_new": y_score_new}
        try:
            threshold = robust_threshold(y, scores, groups=sites, **options).threshold
        except ValueError:
            yield {"method": method, "refused": 100}
        else:
            yield {"method": method, "refused": 0, **outcome(new.truth(threshold), metric, target)}


def simulate(title: str, settings: list[tuple], n_trials: int, seed: int) -> None:
    keys, rng = ["metric", "sites", "rows", "variety"], np.random.default_rng(seed)
    records = pd.DataFrame(
        dict(zip(keys, setting, strict=True)) | record
        for setting, _ in product(settings, range(n_trials))
        for record in trial(*setting, rng)
    ).groupby([*keys, "method"], sort=False)
    show(title, records.mean().assign(error=records["met"].sem()).round(2))


def simulated(n_trials: int, seed: int) -> None:
    settings = [("sensitivity", n_sites, (300, 1300), 1.0) for n_sites in (9, 19, 50)]
    simulate("% of new sites that reach 90% sensitivity, and specificity", settings, n_trials, seed)


def others(n_trials: int, seed: int) -> None:
    settings = [(metric, 19, (300, 1300), 1.0) for metric in list(TARGETS)[1:]]
    settings += [("sensitivity", 19, (10, 40), 1.0), ("sensitivity", 19, (10, 40), 0.0)]
    settings += [("specificity", 19, (300, 1300), 0.0)]
    simulate("Other measures, small sites and identical sites", settings, n_trials // 3, seed)


def one_site(n_trials: int, seed: int) -> None:
    rng, records = np.random.default_rng(seed), []
    for metric, n_rows, _ in product(TARGETS, (40, 200, 2000), range(n_trials // 2)):
        site, target = Sites(1, rng), TARGETS[metric]
        y, scores, _ = site.draw(np.array([n_rows]), rng)
        try:
            threshold = robust_threshold(y, scores, metric=metric, target=target).threshold
            record = {"refused": 0, **outcome(site.truth(threshold), metric, target)}
        except ValueError:
            record = {"refused": 100}
        records.append({"metric": metric, "rows": n_rows, **record})
    table = pd.DataFrame(records).groupby(["metric", "rows"], sort=False).mean()
    show("Without groups: % of trials that reach the target at the same site", table.round(2))


def adapted(n_trials: int, seed: int) -> None:
    """The outcome is rarer at the new site, and depends on a feature that the model ignores."""
    rng, records = np.random.default_rng(seed), []
    X_old, X_test = rng.normal(size=(2, 20_000, 5))
    model = LogisticRegression().fit(X_old, rng.logistic(size=len(X_old)) < 2 * X_old[:, 0])
    frozen = FrozenEstimator(model)

    def label(X: np.ndarray) -> np.ndarray:
        return rng.logistic(size=len(X)) < 2 * X[:, 0] + 2 * X[:, 1] - 2

    y_test = label(X_test)
    for X in rng.normal(size=(n_trials // 6, 300, 5)):
        y = label(X)
        raw = RobustThresholdClassifier(frozen).fit(X, y)
        both = RobustThresholdClassifier(AdaptedClassifier(frozen)).fit(X, y)
        predictions = {
            "not adapted": raw.predict(X_test),
            "adapted, old threshold": both.predict_proba(X_test)[:, 1] >= raw.threshold_,
            "adapted inside": both.predict(X_test),
        }
        for method, flagged in predictions.items():
            result = outcome(measures(y_test.astype(int), flagged), "sensitivity", 0.9)
            records.append(
                {"method": method, **result, "sensitivity": recall_score(y_test, flagged)}
            )
    show("300 labels of one site", pd.DataFrame(records).groupby("method").mean().round(2))


def real(n_trials: int, seed: int) -> None:
    records = []
    for name in DATA_SETS:
        y, scores, names = left_out_scores(name, seed)
        sites = pd.factorize(names)[0]
        for is_new in sites == np.unique(sites)[:, None]:
            known, options = (y[~is_new], scores[~is_new]), {"groups": sites[~is_new]}
            thresholds = {
                "pooled": pooled_threshold(*known),
                "any site": robust_threshold(*known, **options).threshold,
                "with scores": robust_threshold(
                    *known, y_score_new=scores[is_new], **options
                ).threshold,
                "own labels": pooled_threshold(y[is_new], scores[is_new]),
            }
            for method, threshold in thresholds.items():
                values = measures(y[is_new], scores[is_new] >= threshold)
                result = outcome(values, "sensitivity", 0.9) | {"lowest": values["sensitivity"]}
                records.append({"data set": name, "method": method, **result})
    groups = pd.DataFrame(records).groupby(["data set", "method"], sort=False)
    table = groups.agg({"met": "mean", "price": "mean", "lowest": "min"})
    show("% of left-out sites that reach 90% sensitivity, and their specificity", table.round(3))


def main() -> None:
    tables = {table.__name__: table for table in (real, simulated, others, one_site, adapted)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--trials", type=int, default=420)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # some sites are small
    for name in options.tables:
        tables[name](options.trials, options.seed)


if __name__ == "__main__":
    main()
