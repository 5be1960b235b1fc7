"""Are planted faults named, are identical sites left in peace, and how long does an audit take?

python -m benchmarks.audit [faults] [identical] [speed] [--seed N] [--runs N]
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.special import expit
from scipy.stats import ks_2samp
from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks._data import load_environments
from benchmarks._report import OUTPUT, show
from skunderspec.inspection import audit, explain_environments

DATA_SETS = ("weather_aus", "ist_stroke", "bank_marketing")
FAULTS = ("missing", "units", "renamed", "swapped", "flipped")
CONVERSIONS = ((10, 0), (0.1, 0), (2.2, 0), (1.8, 32))
MIN_ROWS, MIN_GAIN, FLIPPED = 200, 0.02, 0.3


def load(name: str) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    X, y, groups, _ = load_environments(name)
    X = X.astype(dict.fromkeys(X.select_dtypes("number"), float))
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), y, groups


def boosted() -> LGBMClassifier:
    return LGBMClassifier(n_jobs=1, verbose=-1, importance_type="gain", random_state=0)


def plant(fault: str, X: pd.DataFrame, at: np.ndarray, gains: pd.Series, rng: Any) -> str:
    """Spoil one of the columns that the model uses and the site records, and return its name."""
    usable = [name for name in X if X.loc[at, name].notna().mean() > 0.75]
    if fault != "missing":
        usable = [name for name in usable if (X[name].dtype == "category") == (fault != "units")]
        usable = [name for name in usable if X.loc[at, name].nunique() > 1]
    shares = gains[usable] / gains.sum()
    name = rng.choice(shares.index[shares >= min(MIN_GAIN, shares.max())])
    if fault == "missing":
        X.loc[at, name] = np.nan
    elif fault == "units":
        factor, offset = CONVERSIONS[rng.integers(len(CONVERSIONS))]
        X.loc[at, name] = factor * X.loc[at, name] + offset
    elif fault == "renamed":
        renamed = X.loc[at, name].cat.rename_categories("{}*".format)
        X[name] = X[name].cat.add_categories(renamed.cat.categories)
        X.loc[at, name] = renamed.astype(object)
    else:  # each code becomes the next, in a random order
        levels = rng.permutation(np.asarray(X.loc[~at, name].dropna().unique(), dtype=object))
        levels = [level for level in levels if not level.endswith("*")]
        following = dict(zip(levels, np.roll(levels, 1), strict=True))
        X.loc[at, name] = X.loc[at, name].astype(object).map(following)
    return name


def most_shifted(X: pd.DataFrame, at: np.ndarray) -> str:
    """The simple alternative, which needs no model: the column with the largest drift."""
    drifts = {}
    for name, column in X.items():
        if column.dtype == "category":
            here, there = (column[rows].value_counts(True, dropna=False) for rows in (at, ~at))
            drifts[name] = here.sub(there, fill_value=0).abs().sum() / 2
        else:
            filled = column.fillna(-np.inf).to_numpy()
            drifts[name] = ks_2samp(filled[at], filled[~at], method="asymp").statistic
    return max(drifts, key=drifts.get)


def fault_trials(name: str, seed: int, n_runs: int) -> Iterator[dict[str, Any]]:
    """Each run plants the five faults at five sites, none of which the model was trained on."""
    X, y, groups = load(name)
    sites, sizes = np.unique(groups, return_counts=True)
    for run in range(n_runs):
        rng = np.random.default_rng([seed, run])
        spoilt = rng.choice(sites[sizes >= MIN_ROWS], len(FAULTS), replace=False)
        is_train = ~np.isin(groups, spoilt) & (rng.random(len(y)) < min(0.5, 15_000 / len(y)))
        model = boosted().fit(X[is_train], y[is_train])
        gains = pd.Series(model.feature_importances_, X.columns)
        is_test = ~is_train & (rng.random(len(y)) < 35_000 / len(y))
        X_test, y_test, at_site = X[is_test].copy(), y[is_test], groups[is_test]
        planted = [
            plant(fault, X_test, at_site == site, gains, rng)
            for fault, site in zip(FAULTS[:-1], spoilt, strict=False)
        ]
        p = model.predict_proba(X_test)[:, 1]
        before = explain_environments("precomputed", p, y_test, groups=at_site).table.loc[
            spoilt[-1]
        ]
        y_test = y_test ^ ((at_site == spoilt[-1]) & (rng.random(len(y_test)) < FLIPPED))
        result = explain_environments(model, X_test, y_test, groups=at_site)
        for fault, site, column in zip(FAULTS, spoilt, planted, strict=False):
            named = result.reasons["column"][result.reasons.index == site].tolist()
            if named[:1] != [column]:
                print(f"{name}: {column} ({fault}) at {site} is not first among {named}")
            yield {
                "fault": fault,
                "first in words": named[:1] == [column],
                "listed": column in named,
                "largest move": result.columns.loc[site].idxmax() == column,
                "largest drift": most_shifted(X_test, at_site == site) == column,
            }
        row = result.table.loc[spoilt[-1]]
        rise = row - before
        swaps = result.reasons[result.reasons["description"].str.contains("swapped|reversed")]
        wrong = set(zip(swaps.index, swaps["column"], strict=True)) - {(spoilt[3], planted[3])}
        yield {
            "fault": "flipped",
            "rise is relation": rise["relation"] > max(0.9 * rise["gap"], 0),
            "relation is larger": row["relation"] > max(row["case_mix"], 0),
            "no codes blamed": spoilt[-1] not in swaps.index,
            "a swap that was not planted": bool(wrong),
        }


def faults(seed: int, n_runs: int) -> None:
    trials = {name: pd.DataFrame(fault_trials(name, seed, n_runs)) for name in DATA_SETS}
    table = pd.concat(trials, names=["data set"]).set_index("fault", append=True).astype(float)
    show("Share of trials", table.groupby(["data set", "fault"], sort=False).mean())


def simulated(rng: Any, n_sites: int, n_rows: int, intercept: float, visits: int, kind: str) -> Any:
    def draw(n: int, visits: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(n // visits, 6))
        signal = 1.5 * X[:, 0] - X[:, 1] + intercept
        y = (
            signal + rng.normal(size=len(X))
            if kind == "number"
            else rng.random(len(X)) < expit(signal)
        )
        X, y = X.repeat(visits, axis=0), y.repeat(visits)
        return X + (visits > 1) * rng.normal(0, 0.3, X.shape), y

    model = (LinearRegression if kind == "number" else LogisticRegression)().fit(*draw(50_000, 1))
    n = n_sites * n_rows
    options = {"clusters": np.arange(n) // visits} if visits > 1 else {}
    if kind == "new site":
        options["X_new"] = draw(n_rows, visits)[0]
    return audit(model, *draw(n, visits), groups=np.arange(n) // n_rows, **options)


def shuffled_stroke(rng: Any) -> Any:
    """Real rows, dealt to the sites at random, under a model with little to correct."""
    X, y, groups = load("ist_stroke")
    is_train = rng.random(len(y)) < 0.7
    model = boosted().set_params(num_leaves=6).fit(X[is_train], y[is_train])
    return audit(model, X[~is_train], y[~is_train], groups=rng.permutation(groups[~is_train]))


def identical(seed: int, n_runs: int) -> None:
    settings = {
        "3 sites of 1,000 rows": (3, 1000, -1, 1, "class"),
        "20 sites of 100": (20, 100, -1, 1, "class"),
        "10 sites of 500, 3% events": (10, 500, -4.9, 1, "class"),
        "5 sites of 40 patients x 10 visits": (5, 400, -1, 10, "class"),
        "5 sites of 400, and a new one": (5, 400, -1, 1, "new site"),
        "10 sites of 100, a numeric target": (10, 100, 0, 1, "number"),
        "stroke, 17 shuffled sites": None,
    }
    counts = {}
    for name, setting in settings.items():
        rngs = (np.random.default_rng([seed, run]) for run in range(n_runs))
        results = [
            shuffled_stroke(rng) if setting is None else simulated(rng, *setting) for rng in rngs
        ]
        off = [each.summary.report.filter(regex="^(observed_expected|bias)_") for each in results]
        ideal = 0 if setting and setting[-1] == "number" else 1
        counts[name] = {
            "audits": n_runs,
            "with a problem": sum(bool(each.problems) for each in results),
            "an interval misses": sum(
                (each.min(axis=1).gt(ideal) | each.max(axis=1).lt(ideal)).any() for each in off
            ),
        }
        for problem in (problem for each in results for problem in each.problems):
            print(f"{name}: {problem}")
    show("Identical sites", pd.DataFrame(counts).T)


def speed(seed: int, n_runs: int) -> None:
    """The model is trained on the audited rows here, since only the time counts."""
    X, y, groups = load("weather_aus")
    OUTPUT.mkdir(exist_ok=True)
    path, times = OUTPUT / "weather_audit.html", []
    for _ in range(min(n_runs, 2)):
        start = time.process_time()
        model = boosted().fit(X, y)
        fitted = time.process_time()
        result = audit(model, X, y, groups=groups, random_state=seed)
        audited = time.process_time()
        result.to_html(path)
        times.append([fitted - start, audited - fitted, time.process_time() - audited])
    fit, computing, page = np.min(times, axis=0)
    print(f"\nCPU seconds: fit {fit:.2f}, audit {computing:.2f}, page {page:.2f}")
    print(f"Ratio {(computing + page) / fit:.1f}; the file has {path.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faults, identical, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments.seed, arguments.runs)
