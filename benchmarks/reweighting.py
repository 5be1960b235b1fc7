"""ReweightedClassifier removes shortcuts that are shown to be unstable, and does no harm elsewhere.

Name the parts to run, or none for all: one_site, sites, others, stroke, trees, networks, harm,
no_shortcut.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Bunch

import skunderspec
from benchmarks._data import ENVIRONMENT_SETS, FURTHER_SETS, load_clusters, load_environments
from benchmarks._report import mean_and_error, show
from benchmarks._shortcut_tasks import TASKS, Task, load_task, mean_cell, worst_cell
from skunderspec import ReweightedClassifier
from skunderspec._rows import take_rows
from skunderspec._table import TableVectorizer
from skunderspec.datasets import make_confounded, make_confounded_environments

SEEDS = range(500, 505)
MOST_SITES = 6  # of each data set that are left out in turn
TREES = LGBMClassifier(n_estimators=40, colsample_bytree=0.2, max_bin=15, n_jobs=1, verbose=-1)

Method = Callable[[Bunch, int], Any]


def reweighted(estimator: Any = None, *, given: str = "groups", **settings: Any) -> Method:
    def fit(data: Bunch, seed: int) -> Any:
        model = ReweightedClassifier(estimator, random_state=seed, **settings)
        return model.fit(data.X, data.y, **({given: data[given]} if given else {}))

    return fit


def by_hand(estimator: Any = None, *, is_oracle: bool = False) -> Method:
    """The same model, plain or with weights that make the true attribute independent of y."""

    def fit(data: Bunch, seed: int) -> Any:
        weights = np.ones(len(data.y))
        if is_oracle:
            shares = pd.crosstab(data.y, data.attribute, normalize="index").to_numpy()
            weights = shares.mean(axis=0)[data.attribute] / shares[data.y, data.attribute]
            weights *= (np.bincount(data.y) / np.bincount(data.y, weights))[data.y]
            weights *= weights.sum() / (weights @ weights)
        if estimator is not None:
            return clone(estimator).fit(data.X, data.y, sample_weight=weights)
        scaler = StandardScaler(with_mean=not sparse.issparse(data.X))
        model = make_pipeline(scaler, LogisticRegression(C=5 / data.X.shape[1], max_iter=1000))
        return model.fit(data.X, data.y, logisticregression__sample_weight=weights)

    return fit


def compare(methods: dict[str, Method], draws: Iterable[tuple[str, str, int, Bunch]]) -> None:
    records = []
    for design, task, seed, data in draws:
        for method, fit in methods.items():
            model = fit(data, seed)
            cells = model.predict(data.X_test), data.y_test, data.attribute_test
            removed = bool(getattr(model, "removed_", None))
            records.append((design, task, method, mean_cell(*cells), worst_cell(*cells), removed))
    columns = ["design", "task", "method", "mean cell", "worst cell", "removed"]
    runs = pd.DataFrame(records, columns=columns)
    for keys in ["design", "task", "method"], ["design", "method"]:
        cells = runs.groupby(keys, sort=False)
        table = cells[["mean cell", "worst cell"]].agg(mean_and_error)
        show("Accuracy, %", table.join(cells["removed"].agg(removed="sum", fits="size")))


def one_site() -> None:
    def draws(names: Iterable[str]) -> Iterator[tuple[str, str, int, Bunch]]:
        for name in names:
            task = load_task(name)
            for agreement, seed in product((0.95, 0.85), SEEDS):
                data = make_confounded(*task, agreement=agreement, random_state=seed)
                yield f"{agreement:.0%}", name, seed, data

    methods = {
        "plain": by_hand(),
        "remove=1": reweighted(given="", remove=1),
        "unlabeled rows": reweighted(given="X_unlabeled"),
        "oracle": by_hand(is_oracle=True),
    }
    compare(methods, draws(TASKS))
    compare(methods, draws(["four-animals"]))


def with_sites(*designs: str) -> Iterator[tuple[str, str, int, Bunch]]:
    for name in TASKS:
        task = load_task(name)
        for design, seed in product(designs, SEEDS):
            agreement = {"95/80": (0.95, 0.8), "95/95": (0.95, 0.95)}.get(design, (0.99, 0.9))
            data = make_confounded_environments(*task, agreement=agreement, random_state=seed)
            rng, rows = np.random.default_rng(seed), np.arange(len(data.y))
            if design == "500 rows":
                rows = rng.permutation(rows)[:500]
            elif design == "25% positives":
                rows = rows[(data.y == 0) | (rng.random(len(rows)) < 1 / 3)]
            elif design in ("40 sites", "95/95"):
                data.groups = 20 * data.groups + rng.integers(20, size=len(rows))
            data.update({key: data[key][rows] for key in ("X", "y", "attribute", "groups")})
            yield design, name, seed, data


def sites() -> None:
    methods = {"plain": by_hand(), "defaults": reweighted(), "oracle": by_hand(is_oracle=True)}
    compare(methods, with_sites("99/90", "95/80", "500 rows", "25% positives", "40 sites", "95/95"))


def others() -> None:
    """Other kinds of rows, and a weaker shortcut."""
    X, kind, style, _ = load_environments("pacs_resnet18")
    rows = (kind >= 5) & (style != "sketch")
    people = Task(X[rows], kind[rows] - 5, 1 * (style[rows] == "cartoon"))
    table, outcome, _, preprocessor = load_environments("ist_stroke")
    patients = Task(preprocessor.fit_transform(table), outcome, (table["SEX"] == "M").to_numpy(int))
    texts, sentiment, category, preprocessor = load_environments("amazon_sentiment")
    is_media = 1 * np.isin(category, ["books", "dvd"])
    tasks = {
        "stroke, by sex": (patients, (0.99, 0.9)),
        "words, by product": (
            Task(preprocessor.fit_transform(texts), sentiment, is_media),
            (0.99, 0.9),
        ),
        "house-person": (people, (0.99, 0.9)),
        "four-animals": (load_task("four-animals"), (0.99, 0.9)),
        "dog-horse, 90/70": (load_task("dog-horse"), (0.9, 0.7)),
    }
    draws = (
        (
            "others",
            name,
            seed,
            make_confounded_environments(*task, agreement=agreement, random_state=seed),
        )
        for (name, (task, agreement)), seed in product(tasks.items(), SEEDS)
    )
    compare(
        {"plain": by_hand(), "defaults": reweighted(), "oracle": by_hand(is_oracle=True)}, draws
    )


def stroke() -> None:
    """A test is ordered for 95% of the sick and 40% of the rest, in the countries of about half of
    the rows. Elsewhere, and in the test rows, it is ordered for 70% of all. Its result is noise."""
    table, y, countries, _ = load_environments("ist_stroke")

    def draws() -> Iterator[tuple[str, str, int, Bunch]]:
        for design, seed in product(("no site column", "site column"), SEEDS):
            rng = np.random.default_rng(seed)
            sizes = pd.Series(countries).value_counts().sample(frac=1, random_state=seed)
            is_selective = np.isin(countries, sizes.index[sizes.cumsum() - sizes / 2 < len(y) / 2])
            test = rng.random(len(y)) < 0.3
            ordered = rng.random(len(y)) < np.where(is_selective & ~test, 0.4 + 0.55 * y, 0.7)
            X = table.assign(lactate=np.where(ordered, rng.normal(2, 0.5, len(y)), np.nan))
            X = X.assign(site=countries) if design == "site column" else X
            data = Bunch(X=X[~test], y=y[~test], attribute=1 * ordered[~test])
            data.update(X_test=X[test], y_test=y[test], attribute_test=ordered[test])
            yield design, "stroke", seed, Bunch(**data, groups=countries[~test])

    def on_numbers(method: Method) -> Method:
        def fit(data: Bunch, seed: int) -> Any:
            vectorizer = TableVectorizer(data.X)
            model = method(Bunch(**data | {"X": vectorizer.transform(data.X)}), seed)
            removed = getattr(model, "removed_", None)
            return Bunch(predict=lambda X: model.predict(vectorizer.transform(X)), removed_=removed)

        return fit

    methods = {
        "plain": on_numbers(by_hand()),
        "defaults": reweighted(),
        "oracle": on_numbers(by_hand(is_oracle=True)),
        "plain trees": on_numbers(by_hand(TREES)),
        "trees": on_numbers(reweighted(TREES)),
        "oracle trees": on_numbers(by_hand(TREES, is_oracle=True)),
    }
    compare(methods, draws())


def trees() -> None:
    methods = {
        "plain": by_hand(TREES),
        "defaults": reweighted(TREES),
        "oracle": by_hand(TREES, is_oracle=True),
    }
    compare(methods, with_sites("99/90"))


def networks() -> None:
    def network(name: str, *arguments: str) -> Method:
        return lambda data, seed: getattr(skunderspec, name)(*arguments, random_state=seed).fit(
            data.X, data.y, groups=data.groups
        )

    methods = {"CLOvE": network("CLOvEClassifier")} | {
        name: network("MultiEnvironmentClassifier", name) for name in ("irm", "vrex", "group_dro")
    }
    compare(methods, with_sites("99/90"))


def mean_auc(model: Any, X: Any, y: np.ndarray) -> float:
    columns = zip(model.classes_, model.predict_proba(X).T, strict=True)
    return np.mean([roc_auc_score(y == label, column) for label, column in columns if label in y])


def measure_harm(draws: Iterable[tuple[str, int, Bunch]]) -> None:
    """The change in held-out AUC with the sites, and with the held-out rows as X_unlabeled too.

    A fit that removes nothing is the plain model. If both together remove nothing, neither does.
    """
    records = []
    for name, seed, data in draws:
        model, plain = ReweightedClassifier(random_state=seed), None
        given = {"groups": data.groups, "clusters": data.get("clusters")}
        has_removed = True
        for evidence, rows in ("sites and unlabeled rows", data.X_test), ("sites", None):
            change = 0.0
            if (
                has_removed := has_removed
                and model.fit(data.X, data.y, X_unlabeled=rows, **given).removed_
            ):
                plain = plain or clone(model).set_params(remove=0).fit(data.X, data.y)
                change = np.diff([mean_auc(m, data.X_test, data.y_test) for m in (plain, model)])[0]
                print(f"{name}, {evidence}: removed {model.removed_}, {change:+.3f}", flush=True)
            records.append((evidence, name, bool(has_removed), change, change < -0.02))
    runs = pd.DataFrame(records, columns=["evidence", "data", "removed", "change", "lost"])
    for keys in ["evidence", "data"], ["evidence"]:
        table = runs.groupby(keys).agg(
            fits=("removed", "size"),
            removed=("removed", "sum"),
            mean=("change", "mean"),
            worst=("change", "min"),
            lost_over_02=("lost", "sum"),
        )
        show("Change in held-out AUC", table)


def harm() -> None:
    def draws() -> Iterator[tuple[str, int, Bunch]]:
        for name in ENVIRONMENT_SETS + FURTHER_SETS:
            X, y, groups, _ = load_environments(name)
            patients, rng = load_clusters(name), np.random.default_rng(SEEDS[0])
            for turn, site in enumerate(rng.permutation(np.unique(groups))[:MOST_SITES]):
                train, test = np.flatnonzero(groups != site), np.flatnonzero(groups == site)
                data = Bunch(X=take_rows(X, train), y=y[train], groups=groups[train])
                data.update(X_test=take_rows(X, test), y_test=y[test])
                data.update(clusters=None if patients is None else patients[train])
                yield name, SEEDS[0] + turn, data

    measure_harm(draws())


def no_shortcut() -> None:
    """Sites that differ in label noise, hold repeated patients, or are regions of the features."""

    def population(rng: np.random.Generator, size: int, coef: list[float]) -> tuple[Any, Any]:
        X = rng.normal(size=(size, 6))
        return X, 1 * (rng.random(size) < expit(X[:, :2] @ coef))

    def with_flag(rng: np.random.Generator) -> tuple[Any, Any]:
        X = np.column_stack([rng.integers(2, size=2000), rng.normal(size=(2000, 5))])
        return X, 1 * (rng.random(2000) < expit(8 * X[:, 0] - 4 + X[:, 1]))

    def draws() -> Iterator[tuple[str, int, Bunch]]:
        noises = {20_000: (0, 0.03, 0.06), 3000: (0, 0.1, 0.2), 600: (0, 0, 0.3)}
        for seed in range(SEEDS[0], SEEDS[0] + 20):
            rng = np.random.default_rng(seed)
            coef = [6, -1] if seed % 2 else [3, -2]
            for size, rates in noises.items():
                (X, y), (X_test, y_test) = population(rng, size, coef), population(rng, 3000, coef)
                groups = rng.integers(3, size=size)
                y ^= rng.random(size) < np.take(rates, groups)
                data = Bunch(X=X, y=y, groups=groups, X_test=X_test, y_test=y_test)
                yield f"label noise {rates}", seed, data
            (X, y), (X_test, y_test) = (with_flag(rng) for _ in range(2))
            groups = rng.integers(3, size=len(y))
            y ^= rng.random(len(y)) < 0.05 * groups
            data = Bunch(X=X, y=y, groups=groups, X_test=X_test, y_test=y_test)
            yield "label noise (0, 0.05, 0.1), a 0/1 predictor", seed, data
            (X, y), (X_test, y_test) = (population(rng, size, [1.5, -1]) for size in (90, 3000))
            visits = np.repeat(np.arange(90), 40)
            X = X[visits] + 0.1 * rng.normal(size=(len(visits), 6))
            data = Bunch(X=X, y=y[visits], groups=visits % 3, X_test=X_test, y_test=y_test)
            yield "repeated patients", seed, data

    def regions() -> Iterator[tuple[str, int, Bunch]]:
        images, digit = load_digits(return_X_y=True)
        patients, progression = load_diabetes(return_X_y=True)
        data_sets = {
            "breast cancer": load_breast_cancer(return_X_y=True),
            "odd digits": (images, digit % 2),
            "low digits": (images, 1 * (digit < 5)),
            "diabetes": (patients, 1 * (progression > 140)),
        }
        for (name, (X, y)), seed in product(data_sets.items(), range(SEEDS[0], SEEDS[0] + 10)):
            clustering = KMeans(3 + seed % 4, n_init=1, random_state=seed)
            groups = clustering.fit_predict(StandardScaler().fit_transform(X))
            train = groups != np.bincount(groups).argmax()
            if len(np.unique(y[~train])) > 1:
                data = Bunch(X=X[train], y=y[train], groups=groups[train])
                yield name, seed, Bunch(**data, X_test=X[~train], y_test=y[~train])

    measure_harm(draws())
    measure_harm(regions())


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # some sites lack a class
    parts = (one_site, sites, others, stroke, trees, networks, harm, no_shortcut)
    by_name = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or by_name:
        by_name[name]()


if __name__ == "__main__":
    main()
