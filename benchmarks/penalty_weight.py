"""The automatic weight finds shortcuts in few rows, and does no harm where there is none.

The model is linear. Targets:

- It finds two-bit at 2,000 rows a site on 9 of 10 seeds, and linear-Gaussian at 1,500 on 8.
- On weather with an unstable column, the error is within 10% of that of the model without it.
- On label noise, repeated patients and identical sites it acts in at most 2 of 100 fits, and never
  loses more than 2 points.
- On every real data set, the AUC at a left-out site is within 0.005 of that of weight 0.

Pass the names of some tables to print only those.
"""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from benchmarks._data import ENVIRONMENT_SETS, FURTHER_SETS, load_clusters, load_environments
from benchmarks._report import show
from skunderspec import CLOvEClassifier, CLOvERegressor, datasets

FIRST_SEED = 100
Record = dict[str, Any]
SMALL_TASKS = {
    "two-bit, 2,000 a site": partial(datasets.make_two_bit, 2000),
    "linear-Gaussian, 1,500 a site": partial(datasets.make_linear_gaussian_classification, 1500),
}
HABITS = {
    "40/95% or 70/70%": ((0.4, 0.95), (0.7, 0.7)),
    "10/95% or 50/50%": ((0.1, 0.95), (0.5, 0.5)),
    "10/95% or 40/95%": ((0.1, 0.95), (0.4, 0.95)),
    "2/98% or 30/70%": ((0.02, 0.98), (0.3, 0.7)),
}
MORNING = ["MinTemp", "Rainfall", "WindSpeed9am", "Humidity9am", "Pressure9am", "Temp9am"]


def outcome(model: Any) -> Record:
    """The last trial is the one that passed, if one did."""
    by_penalty = model.shortcut_found_ and model.evidence_.index[-1].startswith("penalised")
    counts = {name: model.outcome_ == name for name in ("not removed", "removed")}
    return {**counts, "by the penalty": by_penalty}


def small_tasks() -> Iterator[Record]:
    for name, make_data in SMALL_TASKS.items():
        for seed in range(200, 210):
            data = make_data(random_state=seed)
            model = CLOvEClassifier(random_state=seed).fit(data.X, data.y, groups=data.groups)
            plain = LogisticRegression().fit(data.X, data.y)
            default, plain = (m.score(data.X_test, data.y_test) for m in (model, plain))
            yield {"case": name, **outcome(model), "default": default, "plain": plain}


def unstable_column() -> Iterator[Record]:
    """The afternoon's temperature from the morning's. In the test rows the column is noise."""
    table, _, stations, _ = load_environments("weather_aus")
    morning, target = table[MORNING].fillna(table[MORNING].median()), table["Temp3pm"]
    for seed, n_sites in enumerate([49, 49, 10, 10, 10], FIRST_SEED):
        rng = np.random.default_rng(seed)
        sites = pd.Index(rng.choice(np.unique(stations), n_sites, False)).get_indexer(stations)
        rows = rng.permutation(np.flatnonzero((sites >= 0) & target.notna()))[:20_000]
        X, y, sites = morning.to_numpy()[rows], target.to_numpy()[rows], sites[rows]
        noise, train = rng.normal(size=len(y)), np.arange(len(y)) < 15_000
        slopes = np.linspace(0.3, 1.5, n_sites)[sites]
        columns = {
            "no such column": noise,
            "spread 0.5 to 6": y + np.linspace(0.5, 6, n_sites)[sites] * noise,
            "slope 0.3 to 1.5": slopes * y + noise,
            "slope about the mean, noise 3": slopes * (y - y.mean()) + 3 * noise,
        }
        without = LinearRegression().fit(X[train], y[train]).predict(X[~train])
        for name, column in columns.items():
            seen, unseen = np.c_[X, column][train], np.c_[X, rng.permutation(column)][~train]
            model = CLOvERegressor(random_state=seed).fit(seen, y[train], groups=sites[train])
            predictions = {
                "default": model.predict(unseen),
                "plain": LinearRegression().fit(seen, y[train]).predict(unseen),
                "without": without,
            }
            errors = {k: root_mean_squared_error(y[~train], p) for k, p in predictions.items()}
            yield {"case": name, **outcome(model), **errors}


def few_stations() -> Iterator[Record]:
    """One column of weather from the others, learnt at a few stations and tested on the rest."""
    table, _, stations, _ = load_environments("weather_aus")
    table = table.select_dtypes("number")
    targets = ["MaxTemp", "MinTemp", "Sunshine", "Humidity3pm", "Pressure3pm", "WindGustSpeed"]
    for seed, (n_sites, target) in enumerate(product([2, 3, 4, 8, 20], targets), FIRST_SEED):
        rng, is_known = np.random.default_rng(seed), table[target].notna().to_numpy()
        X, y = table.drop(columns=target)[is_known], table[target][is_known].to_numpy()
        X, sites = X.fillna(X.median()).to_numpy(), stations[is_known]
        is_seen = np.isin(sites, rng.choice(np.unique(sites), n_sites, replace=False))
        train = rng.permutation(np.flatnonzero(is_seen))[:10_000]
        model = CLOvERegressor(random_state=seed).fit(X[train], y[train], groups=sites[train])
        models = model, plain_model(model, X[train], y[train], sites[train])
        errors = [root_mean_squared_error(y[~is_seen], m.predict(X[~is_seen])) for m in models]
        yield {"case": f"{n_sites} stations", **outcome(model), "ratio": errors[0] / errors[1]}


def rain_at_few_stations() -> Iterator[Record]:
    table, y, stations, preprocessor = load_environments("weather_aus")
    X = preprocessor.fit_transform(table)
    for seed, n_sites in enumerate(np.repeat([2, 3, 4, 8, 20], 6), FIRST_SEED):
        rng = np.random.default_rng(seed)
        is_seen = np.isin(stations, rng.choice(np.unique(stations), n_sites, replace=False))
        train = rng.permutation(np.flatnonzero(is_seen))[:30_000]
        model = CLOvEClassifier(random_state=seed).fit(X[train], y[train], groups=stations[train])
        models = model, plain_model(model, X[train], y[train], stations[train])
        default, plain = (mean_auc(m, X[~is_seen], y[~is_seen]) for m in models)
        yield {"case": f"{n_sites} stations", **outcome(model), "loss": plain - default}


def stroke_with_a_test(habits: tuple[Any, Any], seed: int) -> tuple[tuple, tuple]:
    """Training and test rows, with a last column for whether some test was ordered.

    Each country has one of two habits, the rates of ordering for the well and the sick. Half of the
    rows have each. In the test rows the column is shuffled.
    """
    table, y, countries, preprocessor = load_environments("ist_stroke")
    rng, sizes = np.random.default_rng(seed), pd.Series(countries).value_counts()
    sizes = sizes.iloc[rng.permutation(len(sizes))]
    is_second = np.isin(countries, sizes.index[sizes.cumsum() - sizes / 2 > len(y) / 2])
    ordered = rng.random(len(y)) < np.array(habits)[is_second.astype(int), y]
    test = rng.random(len(y)) < 0.3
    ordered[test] = rng.permutation(ordered[test])
    X = np.c_[preprocessor.fit_transform(table), ordered]
    return (X[~test], y[~test], countries[~test]), (X[test], y[test])


def ordered_test() -> Iterator[Record]:
    for (name, habits), seed in product(HABITS.items(), range(FIRST_SEED, FIRST_SEED + 5)):
        (X, y, countries), (X_test, y_test) = stroke_with_a_test(habits, seed)
        model = CLOvEClassifier(random_state=seed).fit(X, y, groups=countries)
        without = LogisticRegression(max_iter=1000).fit(X[:, :-1], y)
        scores = {
            "default": mean_auc(model, X_test, y_test),
            "plain": mean_auc(plain_model(model, X, y, countries), X_test, y_test),
            "without": mean_auc(without, X_test[:, :-1], y_test),
        }
        yield {"case": name, **outcome(model), **scores}


def without_a_shortcut(case: str, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    n_rows = {"label noise, 20,000 rows": 20_000, "repeated patients": 90}.get(case, 3000)
    X, sites = rng.normal(size=(n_rows, 6)), rng.integers(30 if "30" in case else 3, size=n_rows)
    logits = 3 * X[:, 0] - 2 * X[:, 1] if "noise" in case else 1.5 * X[:, 0] - X[:, 1]
    y = rng.logistic(size=n_rows) < logits + 2 * (sites - 1) * (case == "prevalences of 20 to 80%")
    if "noise" in case:
        y ^= rng.random(n_rows) < 0.03 * sites
    if case == "repeated patients":
        X, y, sites = (values.repeat(40, axis=0) for values in (X, y, sites))
        X += rng.normal(0, 0.1, X.shape)
    return X, y, sites


def false_alarms() -> Iterator[Record]:
    counts = {
        "label noise, 20,000 rows": 20,
        "label noise, 3,000 rows": 40,
        "repeated patients": 40,
        "3 identical sites": 40,
        "30 identical sites": 20,
        "prevalences of 20 to 80%": 40,
    }
    for seed, case in enumerate(np.repeat(list(counts), list(counts.values())), FIRST_SEED):
        rng = np.random.default_rng(seed)
        (X, y, sites), test = without_a_shortcut(case, rng), without_a_shortcut(case, rng)[:2]
        model = CLOvEClassifier(random_state=seed).fit(X, y, groups=sites)
        plain = plain_model(model, X, y, sites)
        yield {"case": case, **outcome(model), "loss": plain.score(*test) - model.score(*test)}


def plain_model(model: Any, X: Any, y: np.ndarray, sites: np.ndarray) -> Any:
    """A model that has removed nothing is that of weight 0 already."""
    if not model.shortcut_found_:
        return model
    return clone(model).set_params(penalty_weight=0).fit(X, y, groups=sites)


def mean_auc(model: Any, X: Any, y: np.ndarray) -> float:
    """Over the classes that the rows have, each against the rest."""
    columns = zip(model.classes_, model.predict_proba(X).T, strict=True)
    return np.mean([roc_auc_score(y == label, p) for label, p in columns if (y == label).any()])


def real_data(
    n_runs: int, names: tuple[str, ...] = ENVIRONMENT_SETS + FURTHER_SETS
) -> Iterator[Record]:
    """Each run has its own seed, and leaves out another site that has several classes."""
    for name in names:
        table, y, sites, preprocessor = load_environments(name)
        if name == "diabetes_readmission":  # whose diagnoses would fill 2,000 columns
            preprocessor.set_params(categories__max_categories=20)
        patients, candidates = load_clusters(name), pd.Series(y).groupby(sites).nunique()
        order = np.random.default_rng(FIRST_SEED).permutation(candidates.index[candidates > 1])
        for seed, site in enumerate(order[:n_runs], FIRST_SEED):
            train = sites != site
            X, X_test = (
                preprocessor.fit_transform(table[train]),
                preprocessor.transform(table[~train]),
            )
            clusters = None if patients is None else patients[train]
            model = CLOvEClassifier(random_state=seed)
            model.fit(X, y[train], groups=sites[train], clusters=clusters)
            models = {"default": model, "plain": plain_model(model, X, y[train], sites[train])}
            scores = {label: mean_auc(m, X_test, y[~train]) for label, m in models.items()}
            yield {"case": name, **outcome(model), **scores}


def summarise(records: Iterator[Record]) -> pd.DataFrame:
    """Outcomes are counted, and scores averaged."""
    runs = pd.DataFrame(records).groupby("case", sort=False)
    rules = {
        name: "sum" if runs.obj[name].dtype.kind == "b" else "mean" for name in runs.obj.columns[1:]
    }
    return runs.agg(rules).assign(fits=runs.size())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", default=["small", "column", "few", "rain", "test", "alarms", "real"]
    )
    parser.add_argument("--runs", type=int, default=3, help="on each real data set")
    options = parser.parse_args()
    tables = {
        "small": ("Test accuracy", small_tasks),
        "column": ("RMSE where the column is noise", unstable_column),
        "few": ("Weather as it is: RMSE at new stations, over the plain model's", few_stations),
        "rain": ("Weather as it is: the loss of AUC at new stations", rain_at_few_stations),
        "test": ("AUC where the test is ordered at random", ordered_test),
        "alarms": ("No shortcut: the loss of accuracy", false_alarms),
        "real": ("AUC at a left-out site", partial(real_data, options.runs)),
    }
    warnings.simplefilter("ignore", UserWarning)  # some environments are small, or lack a class
    for title, records in map(tables.__getitem__, options.tables):
        show(title, summarise(records()))


if __name__ == "__main__":
    main()
