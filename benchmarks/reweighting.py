"""ReweightedClassifier gains where environments expose a shortcut, and does no harm elsewhere.

Name the parts to run, or none for all: gains, networks, others, harm, regions, level.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Bunch

import skunderspec
from benchmarks._data import ENVIRONMENT_SETS, load_environments
from benchmarks._report import mean_and_error, show
from benchmarks._shortcut_tasks import TASKS, Task, load_task, worst_cell
from skunderspec import ReweightedClassifier
from skunderspec.datasets import make_confounded_environments


SEEDS = range(200, 205)
N_DRAWS = 100
LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
TREES = LGBMClassifier(n_estimators=40, colsample_bytree=0.2, max_bin=15, n_jobs=1, verbose=-1)

Method = Callable[[Bunch, int], Any]


def reweighted(estimator: Any = None) -> Method:
    return lambda data, seed: ReweightedClassifier(estimator, random_state=seed).fit(
        data.X, data.y, groups=data.groups
    )


def plain(estimator: Any = None) -> Method:
    """Without environments, the result is the plain model."""
    return lambda data, seed: ReweightedClassifier(estimator, random_state=seed).fit(data.X, data.y)


def network(name: str, *arguments: str) -> Method:
    return lambda data, seed: getattr(skunderspec, name)(*arguments, random_state=seed).fit(
        data.X, data.y, groups=data.groups
    )


def oracle(*, shrink: bool) -> Method:
    """The true attribute marks the rows. The weights keep their sum, or shrink as ours do."""

    def fit(data: Bunch, seed: int) -> Any:
        weights = upweight(data.y, data.y != data.attribute, np.ones(len(data.y)))
        weights /= 1 if shrink else weights.mean()
        model = clone(LOGISTIC).set_params(standardscaler__with_mean=not sparse.issparse(data.X))
        return model.fit(data.X, data.y, logisticregression__sample_weight=weights)

    return fit


def compare(methods: dict[str, Method], tasks: dict[str, tuple[Task, Any]]) -> None:
    records = []
    for (name, (task, agreement)), seed in product(tasks.items(), SEEDS):
        data = make_confounded_environments(*task, agreement=agreement, random_state=seed)
        for method, fit in methods.items():
            model = fit(data, seed)
            predicted = model.predict(data.X_test)
            worst = worst_cell(predicted, data.y_test, data.attribute_test)
            found = bool(getattr(model, "shortcut_found_", False))
            records.append((method, name, worst, 100 * np.mean(predicted == data.y_test), found))
    runs = pd.DataFrame(records, columns=["method", "task", "worst cell", "accuracy", "found"])
    cells = runs.groupby(["method", "task"], sort=False)
    for measure in ("worst cell", "accuracy"):
        table = cells[measure].agg(mean_and_error).unstack().loc[list(methods), list(tasks)]
        show(f"{measure}, %", table.assign(mean=runs.groupby("method")[measure].mean()))
    show(f"Shortcuts found, of {len(SEEDS)}", cells["found"].sum().unstack())


def three_tasks() -> dict[str, tuple[Task, Any]]:
    return {name: (load_task(name), (0.99, 0.9)) for name in TASKS}


def gains() -> None:
    methods = {
        "plain, default": plain(),
        "reweighted, default": reweighted(),
        "plain, C=0.01": plain(LOGISTIC),
        "reweighted, C=0.01": reweighted(LOGISTIC),
        "oracle, C=0.01": oracle(shrink=False),
        "oracle, C=0.01, our weights": oracle(shrink=True),
        "plain, trees": plain(TREES),
        "reweighted, trees": reweighted(TREES),
    }
    compare(methods, three_tasks())


def networks() -> None:
    methods = {"CLOvE": network("CLOvEClassifier")} | {
        name: network("MultiEnvironmentClassifier", name) for name in ("irm", "vrex", "group_dro")
    }
    compare(methods, three_tasks())


def others() -> None:
    """Other designs, and tasks on which nothing was tuned."""
    X, kind, style, _ = load_environments("pacs_resnet18")
    rows = (kind >= 5) & (style != "sketch")
    people = Task(X[rows], kind[rows] - 5, (style[rows] == "cartoon").astype(int))
    table, outcome, _, preprocessor = load_environments("ist_stroke")
    stroke = Task(preprocessor.fit_transform(table), outcome, (table["SEX"] == "M").to_numpy(int))
    table, sentiment, product_kind, preprocessor = load_environments("amazon_sentiment")
    media = np.isin(product_kind, ["books", "dvd"]).astype(int)
    words = Task(preprocessor.fit_transform(table), sentiment, media)
    tasks = {
        "house-person": (people, (0.99, 0.9)),
        "stroke": (stroke, (0.99, 0.9)),
        "words": (words, (0.99, 0.9)),
        "four-animals": (load_task("four-animals"), (0.99, 0.9)),
        "dog-horse, 90% and 70%": (load_task("dog-horse"), (0.9, 0.7)),
        "animal, 50 environments": (load_task("animal"), (0.99, 0.9) * 25),
        "dog-horse, 50 environments": (load_task("dog-horse"), (0.99, 0.9) * 25),
    }
    compare({"plain": plain(), "reweighted": reweighted(), "oracle": oracle(shrink=True)}, tasks)


def splits(groups: np.ndarray) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """The design's name, a seed, the mask of training rows, and the environments to fit with."""
    names = np.unique(groups)
    for turn in range(max(len(names), len(SEEDS))):
        yield "one left out", SEEDS[0] + turn, groups != names[turn % len(names)], groups
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        train = rng.random(len(groups)) < 0.7
        yield "real, rows held out", seed, train, groups
        yield "30 at random", seed, train, rng.integers(30, size=len(groups))


def scores(model: Any, X: Any, y: np.ndarray) -> np.ndarray:
    """Accuracy in percent, and the mean AUC of the classes that are there."""
    columns = zip(model.classes_, model.predict_proba(X).T, strict=True)
    aucs = [roc_auc_score(y == label, column) for label, column in columns if label in y]
    return np.array([100 * model.score(X, y), np.mean(aucs)])


def harm() -> None:
    records = []
    for name in ENVIRONMENT_SETS:
        X, y, groups, preprocessor = load_environments(name)
        X = preprocessor.fit_transform(X)  # the same features for both, and no label is used
        narrow = X.shape[1] < 100
        estimators = {"default": None} | ({"trees": TREES} if narrow else {})
        for (design, seed, train, used), kind in product(splits(groups), estimators):
            data = Bunch(X=X[train], y=y[train], groups=used[train])
            model, base = (make(estimators[kind])(data, seed) for make in (reweighted, plain))
            ours, theirs = (scores(fitted, X[~train], y[~train]) for fitted in (model, base))
            records.append((kind, design, name, model.shortcut_found_, *theirs, *(ours - theirs)))
    measures = ["plain accuracy", "plain AUC", "change in accuracy", "change in AUC"]
    runs = pd.DataFrame(records, columns=["estimator", "design", "data set", "found", *measures])
    cells = runs.groupby(["estimator", "design", "data set"])
    counts = cells["found"].agg(fits="size", found="sum")
    show("Held-out scores", counts.join(cells[measures].mean()))


def regions() -> None:
    """Environments that are regions of the feature space differ in difficulty, with no shortcut."""
    images, digit = load_digits(return_X_y=True)
    patients, progression = load_diabetes(return_X_y=True)
    data_sets = {
        "breast cancer": load_breast_cancer(return_X_y=True),
        "odd digits": (images, digit % 2),
        "low digits": (images, digit < 5),
        "diabetes": (patients, progression > 140),
    }
    records = []
    for (name, (X, y)), seed in product(data_sets.items(), range(SEEDS[0], SEEDS[0] + 25)):
        groups = KMeans(3 + seed % 4, n_init=1, random_state=seed).fit_predict(
            X / (X.std(0) + 1e-9)
        )
        train = groups != np.bincount(groups).argmax()
        data = Bunch(X=X[train], y=y[train], groups=groups[train])
        model, base = reweighted()(data, seed), plain()(data, seed)
        change = 100 * (model.score(X[~train], y[~train]) - base.score(X[~train], y[~train]))
        records.append((name, model.shortcut_found_, change))
    runs = pd.DataFrame(records, columns=["data set", "found", "change"]).groupby("data set")
    table = runs.agg(found=("found", "sum"), mean=("change", "mean"), worst=("change", "min"))
    show("The largest cluster left out, 25 seeds: change in accuracy, points", table)


def level() -> None:
    """Both environments have the same shortcut, so only the first check can refuse it."""
    table = {}
    for name in TASKS:
        task, passed = load_task(name), []
        for seed in range(SEEDS[0], SEEDS[0] + N_DRAWS):
            data = make_confounded_environments(*task, agreement=(0.95, 0.95), random_state=seed)
            data.groups = np.random.default_rng(seed).integers(
                30 if seed % 2 else 2, size=len(data.y)
            )
            model = reweighted()(data, seed)
            passed.append((model.evidence_["passed"]["p_value"], model.shortcut_found_))
        table[name] = pd.DataFrame(passed, columns=["first check passed", "found"]).sum()
    show(f"Of {N_DRAWS} draws of 2 or 30 identical environments", pd.DataFrame(table))


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # plain fits have no groups; some lack a class
    parts = {part.__name__: part for part in (gains, networks, others, harm, regions, level)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
