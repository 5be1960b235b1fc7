"""At a site that it never saw, compare_calibrators' choice is no worse than temperature scaling.

It also seldom changes a calibrated model. Each seed takes about 4 CPU minutes.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.metrics import accuracy_score, brier_score_loss

from benchmarks._base_scores import Fold, Scored, leave_one_out_folds
from benchmarks._report import OUTPUT, mean_and_error, show
from skunderspec import RobustIsotonicCalibrator, RobustLogisticCalibrator
from skunderspec.calibration import CalibratorComparison, compare_calibrators
from skunderspec.metrics import expected_calibration_error

CALIBRATORS = {
    # IsotonicRegression on each class's probability. CalibratedClassifierCV reads logits instead.
    "pooled isotonic": RobustIsotonicCalibrator(
        "precomputed", objective="pooled", smoothing=0, min_probability=0
    ),
    "robust isotonic": RobustIsotonicCalibrator("precomputed"),
    "robust isotonic, regret": RobustIsotonicCalibrator("precomputed", objective="regret"),
    "robust isotonic, balanced": RobustIsotonicCalibrator("precomputed", objective="balanced"),
    "robust sigmoid": RobustLogisticCalibrator("precomputed"),
    "robust temperature": RobustLogisticCalibrator("precomputed", method="temperature"),
}
HEADLINE = ["raw", "pooled isotonic", "robust isotonic", "choice"]
WORST = {"accuracy": "min", "brier": "max", "ece": "max"}


def compare(seen: Scored) -> CalibratorComparison:
    return compare_calibrators("precomputed", seen.scores, seen.y, groups=seen.groups)


def score_methods(fold: Fold, comparison: CalibratorComparison) -> pd.DataFrame:
    """Every method's scores at the held-out site, which no fit and no choice has seen."""
    seen, (scores, y, groups) = fold.seen, fold.held_out
    predictions = {"raw": scores} | {f"scikit-learn {name}": p for name, p in fold.peers.items()}
    for name, calibrator in CALIBRATORS.items():
        calibrator.fit(seen.scores, seen.y, groups=seen.groups)
        predictions[name] = calibrator.predict_proba(scores)
    predictions["choice"] = comparison.best_estimator.predict_proba(scores)

    labels = np.arange(scores.shape[1])
    table = pd.DataFrame(
        {
            "method": name,
            "accuracy": accuracy_score(y, p.argmax(axis=1)),
            "brier": brier_score_loss(y, p, labels=labels),
            "ece": expected_calibration_error(y, p, labels=labels),
        }
        for name, p in predictions.items()
    )
    return table.assign(
        data_set=fold.data_set, model=fold.model, site=str(groups[0]), chosen=comparison.best_name
    )


def by_seed(results: pd.DataFrame) -> pd.DataFrame:
    """The mean and the worst over the held-out sites."""
    sites = results.groupby(["data_set", "model", "method", "seed"], sort=False)[list(WORST)]
    return sites.mean().join(sites.agg(WORST).add_prefix("worst "))


def over_seeds(table: pd.DataFrame, keys: list[str], digits: int) -> pd.DataFrame:
    means = table.groupby([*keys, "seed"], sort=False).mean()
    return means.groupby(keys, sort=False).agg(mean_and_error, digits=digits)


def paired_changes(results: pd.DataFrame) -> pd.DataFrame:
    """The standard error is over the data sets, so it says what to expect on another one."""
    brier = by_seed(results)["brier"].groupby(["data_set", "method"], sort=False).mean().unstack()
    return pd.DataFrame(
        {
            f"minus {baseline}": (1000 * brier.sub(brier[baseline], axis=0)).agg(mean_and_error)
            for baseline in ("raw", "pooled isotonic", "scikit-learn temperature")
        }
    )


def changes_to_a_calibrated_model(n_trials: int = 100) -> pd.Series:
    rng, groups = np.random.default_rng(100), np.arange(2000) % 4
    names = []
    for logits in rng.normal(0, 1.5, (n_trials, len(groups))):
        y = rng.logistic(size=len(groups)) < logits
        names.append(compare(Scored(logits, y, groups)).best_name)
    return pd.Series(names).value_counts()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[25, 26])
    parser.add_argument("--resume", action="store_true", help="keep the folds of an earlier run")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # small sites, and absent classes
    cached_compare = Memory(OUTPUT / "cache", verbose=0).cache(compare)
    if not options.resume:
        cached_compare.clear(warn=False)
    results = pd.concat(
        score_methods(fold, cached_compare(fold.seen)).assign(seed=seed)
        for seed in options.seeds
        for fold in leave_one_out_folds(seed)
    )
    results.to_csv(OUTPUT / "calibration_new_site.csv", index=False)

    table = by_seed(results)
    show("Means over the data sets and models, ± over seeds", over_seeds(table, ["method"], 4))
    show("Paired Brier scores × 1,000, ± over the data sets", paired_changes(results))
    means = table["brier"].groupby(["seed", "method"]).mean().unstack()
    gaps = 1000 * (means["choice"] - means["scikit-learn temperature"])
    show(f"The choice minus temperature scaling × 1,000: {mean_and_error(gaps)}", gaps.to_frame())
    headline = table.query("method in @HEADLINE")
    show("By data set, ± over seeds", over_seeds(headline, ["data_set", "model", "method"], 3))
    choices = results.query("method == 'choice'")
    families = choices["chosen"].str.split("_").str[0].to_numpy()
    show(
        "What was chosen",
        pd.crosstab([choices["data_set"].array, choices["model"].array], families),
    )
    show(
        "Choices for a calibrated model, 4 sites of 500 rows",
        changes_to_a_calibrated_model().to_frame(),
    )


if __name__ == "__main__":
    main()
