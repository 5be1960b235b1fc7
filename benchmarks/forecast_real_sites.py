"""With a real site's scores, the 95% interval holds 92 to 99% of sites, and is much narrower.

Each site is left out in turn. Also measured: small samples of real sites, and a numeric target.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.impute import SimpleImputer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from benchmarks._data import load_environments
from benchmarks._left_out_scores import left_out_scores
from benchmarks._report import show
from benchmarks.forecast import describe
from skunderspec.metrics import environment_report
from skunderspec.metrics._combining import KnownSite, combine_sites, describe_new
from skunderspec.metrics._implied import implied_measures
from skunderspec.metrics._new_site import how_unlike
from skunderspec.metrics._scales import likelihood

THRESHOLDS = {"weather_aus": 0.3, "ist_stroke": 0.5, "bank_marketing": 0.2}


def own_estimates(sites: list[KnownSite]) -> dict[str, np.ndarray]:
    """Each site's value and sampling variance on the scale of the pooling, or NaN."""
    found = {}
    for name, scale in sites[0].scales.items():
        estimates = [site.estimates[name] for site in sites]
        found[name] = np.full((len(sites), 2), np.nan)
        normal = likelihood(estimates, scale).approximation()
        found[name][[np.isfinite(each.value) for each in estimates]] = np.transpose(normal[:2])
    return found


def holds(row: pd.Series, site: KnownSite, value: float, variance: float) -> float:
    """100 if the site's estimate lies in the interval, widened by its own noise, and else 0."""
    middle, low, high = site.scales[row.name].apply(
        row[["estimate", "new_low", "new_high"]].to_numpy(float)
    )
    below, above = np.hypot([middle - low, high - middle], ndtri(0.975) * np.sqrt(variance))
    return 100 * (middle - below <= value <= middle + above) if np.isfinite(value) else np.nan


def leave_each_out(
    y: np.ndarray, p: np.ndarray, groups: np.ndarray, threshold: float | None
) -> pd.DataFrame:
    sites = describe(y, p, groups, threshold=threshold, with_implied=True)
    report = environment_report(y, p, groups=groups, threshold=threshold, n_resamples=0)
    own, records = own_estimates(sites), []
    for position, (name, truth) in enumerate(report.iterrows()):
        scores, others = p[groups == name], sites[:position] + sites[position + 1 :]
        new = describe_new(scores, np.arange(len(scores)), threshold, is_numeric="rmse" in report)
        mixes = [site.scores.case_mix for site in others]
        if unlike := how_unlike(new.scores.case_mix, new.n_units, mixes):
            print(f"The scores of {name} are {unlike}")
        for given, known in (("without", None), ("with", new)):
            for measure, row in combine_sites(others, 0.95, threshold, known).iterrows():
                held = holds(row, sites[position], *own[measure][position])
                error, width = (
                    abs(row["estimate"] - truth[measure]),
                    row["new_high"] - row["new_low"],
                )
                records.append((measure, given, held, width, error))
    table = pd.DataFrame(records, columns=["measure", "scores", "held", "width", "error"])
    table = table.groupby(["measure", "scores"], sort=False).mean().unstack(sort=False)
    table.loc["all", "held"] = table["held"].mean().to_numpy()
    table["width", "ratio"] = table["width", "with"] / table["width", "without"]
    return table


def other_methods(
    y: np.ndarray, p: np.ndarray, groups: np.ndarray, threshold: float
) -> pd.DataFrame:
    """The mean absolute errors of two estimates that also need no labels from the site.

    Confidence-based performance estimation (CBPE) calibrates on the known rows and takes the
    result at its word. Average thresholded confidence (ATC) counts the rows above the confidence
    that as many known rows exceed as are right.
    """
    report, records = (
        environment_report(y, p, groups=groups, threshold=threshold, n_resamples=0),
        [],
    )
    confidence, is_right = np.maximum(p, 1 - p), (p > 0.5) == y
    for name, truth in report.iterrows():
        new = groups == name
        risks = IsotonicRegression(out_of_bounds="clip").fit(p[~new], y[~new]).predict(p[new])
        cbpe = {
            "brier": np.mean(risks * (1 - p[new]) ** 2 + (1 - risks) * p[new] ** 2),
            "accuracy": np.mean(np.where(p[new] > 0.5, risks, 1 - risks)),
            "sensitivity": np.average(p[new] >= threshold, weights=risks),
            "auc": implied_measures(risks)["auc"],
        }
        least = np.quantile(confidence[~new], 1 - is_right[~new].mean())
        guesses = {"CBPE": cbpe, "ATC": {"accuracy": np.mean(confidence[new] > least)}}
        records.append(pd.DataFrame(guesses).sub(truth[list(cbpe)], axis=0).abs())
    return sum(records) / len(records)


def with_scores(seed: int) -> None:
    for name, threshold in THRESHOLDS.items():
        rows = left_out_scores(name, seed)
        show(
            f"{name}, without and with the site's scores", leave_each_out(*rows, threshold).round(3)
        )
        show("The errors of other methods", other_methods(*rows, threshold).round(3))


def small_samples(seed: int, n_trials: int = 60) -> None:
    """Ten stations give 50 labels each. The truth is the other stations' full samples."""
    (y, p, groups), rng, held = (
        left_out_scores("weather_aus", seed),
        np.random.default_rng(seed),
        [],
    )
    report = environment_report(y, p, groups=groups, threshold=0.3, n_resamples=0).iloc[:, 2:]
    rows_of = pd.Series(groups).groupby(groups).indices
    for _ in range(n_trials):
        known = rng.choice(report.index, 10, replace=False)
        rows = np.concatenate([rng.choice(rows_of[name], 50, replace=False) for name in known])
        table = combine_sites(describe(y[rows], p[rows], groups[rows], threshold=0.3), 0.95, 0.3)
        new = report.drop(known)
        held.append(100 * (new.ge(table["new_low"]) & new.le(table["new_high"])).mean())
    show(
        "% of other stations held by 10 of 50 labels",
        pd.DataFrame(held).agg(["mean", "sem"]).T.round(1),
    )


def numeric(seed: int) -> None:
    """The temperature at 3 pm, from the morning's readings."""
    X, _, groups, _ = load_environments("weather_aus")
    rows = X["Temp3pm"].notna().to_numpy()
    X, y, groups = (
        X[rows].filter(regex="9am|MinTemp").select_dtypes("number"),
        X["Temp3pm"][rows],
        groups[rows],
    )
    model, folds = (
        make_pipeline(SimpleImputer(), LinearRegression()),
        GroupKFold(10, shuffle=True, random_state=seed),
    )
    predicted = cross_val_predict(model, X, y, groups=groups, cv=folds)
    show("The temperature", leave_each_out(y.to_numpy(), predicted, groups, None).round(3))


def main() -> None:
    tables = {each.__name__: each for each in (with_scores, small_samples, numeric)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.tables:
        tables[name](options.seed)


if __name__ == "__main__":
    main()
