"""The default ensemble on real embeddings in which an attribute stands in for the label.

Name tasks on the command line to run only those. --setting chooses what the ensemble is given:

labels      no training row breaks the shortcut; balanced unlabeled rows, and 20 labels
reversed    the same, but the shortcut is reversed in every unlabeled row
unshifted   all rows hold every combination, or only the training ones, so there is nothing to find
sites       two sites at 98% and 85% agreement, and no target rows
pool        one site at 95%, and balanced unlabeled rows, but no labels
pool-reversed   the same, with reversed unlabeled rows
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Bunch

from benchmarks._data import load_environments
from benchmarks._report import mean_and_error, show
from benchmarks._shortcut_tasks import TASKS, Task, load_task
from skunderspec import DiverseEnsembleClassifier, ReweightedClassifier
from skunderspec.datasets import make_confounded, make_confounded_environments

FIRST_SEED = 100
# No setting was chosen on these. Each gives the classes of label 1 and of label 0, then the styles.
UNTUNED_IMAGES = {
    "elephant-house": ([1, 5], [0, 3], ["sketch"], ["art_painting", "photo"]),
    "giraffe-person": ([2, 6], [1, 4, 5], ["cartoon"], ["photo"]),
}
UNTUNED = (*UNTUNED_IMAGES, "word-counts")
SETTINGS = ("labels", "reversed", "unshifted", "sites", "pool", "pool-reversed")
NO_SHIFT = ({"target_agreement": 1.0}, {"agreement": None})


def load(name: str) -> Task:
    if name == "word-counts":
        reviews = load_environments("amazon_sentiment")
        rows = np.isin(reviews.groups, ["books", "kitchen"])
        topics = make_pipeline(reviews.preprocessor, TruncatedSVD(300, random_state=0))
        X = topics.fit_transform(reviews.X[rows])
        return Task(X, reviews.y[rows], (reviews.groups[rows] == "books").astype(int))
    if name not in UNTUNED_IMAGES:
        return load_task(name)
    X, kind, style, _ = load_environments("pacs_resnet18")
    ones, zeros, styles, other_styles = UNTUNED_IMAGES[name]
    rows = np.isin(kind, ones + zeros) & np.isin(style, styles + other_styles)
    return Task(X[rows], 1 * np.isin(kind[rows], ones), 1 * np.isin(style[rows], styles))


def logistic_score(X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray) -> float:
    model = LogisticRegression(C=0.01) if len(set(y)) > 1 else DummyClassifier()
    return 100 * make_pipeline(StandardScaler(), model).fit(X, y).score(X_test, y_test)


def confounded(task: Task, seed: int, agreement: float, in_pool: float | None) -> Bunch:
    """The test rows are balanced, whatever the unlabeled ones are."""
    make = partial(make_confounded, *task, agreement=agreement, random_state=seed)
    data, pool = make(), make(target_agreement=in_pool)
    data.update(X_unlabeled=pool.X_unlabeled, y_unlabeled=pool.y_unlabeled)
    return data


def with_labels(data: Bunch, seed: int) -> dict[str, float]:
    start = time.process_time()
    ensemble = DiverseEnsembleClassifier(random_state=seed)
    ensemble.fit(data.X, data.y, X_unlabeled=data.X_unlabeled)
    seconds, test = time.process_time() - start, (data.X_test, data.y_test)
    asked = ensemble.rows_to_label(data.X_unlabeled, 20 if len(ensemble.classes_) == 2 else 50)
    labelled = data.X_unlabeled[asked], data.y_unlabeled[asked]
    return {
        "baseline": 100 * ensemble.baseline_.score(*test),
        "selected": 100 * ensemble.select(*labelled).score(*test),
        "best member": 100
        * (ensemble.predict_members(data.X_test) == data.y_test).mean(axis=1).max(),
        "labels alone": logistic_score(*labelled, *test),
        "bound": logistic_score(data.X_balanced, data.y_balanced, *test),
        "degree": ensemble.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled).degree,
        "CPU seconds": seconds,
    }


def without_labels(data: Bunch, seed: int) -> dict[str, float]:
    """The oracle is a logistic regression that is reweighted with the true attribute."""
    given = {"groups": data.groups} if "groups" in data else {"X_unlabeled": data.X_unlabeled}
    start, test = time.process_time(), (data.X_test, data.y_test)
    ensemble = DiverseEnsembleClassifier(random_state=seed).fit(data.X, data.y, **given)
    seconds = time.process_time() - start
    with warnings.catch_warnings(action="ignore"):  # that the baseline is kept
        selected = ensemble.select()
    oracle = ReweightedClassifier(remove=["true"], random_state=seed)
    oracle.fit(data.X, data.y, attributes={"true": data.attribute})
    return {
        "baseline": 100 * ensemble.baseline_.score(*test),
        "selected": 100 * selected.score(*test),
        "oracle": 100 * oracle.score(*test),
        "a member is chosen": len(selected.members_),
        "CPU seconds": seconds,
    }


def measure(task: Task, setting: str, seed: int) -> dict[str, float]:
    if setting == "sites":
        data = make_confounded_environments(*task, agreement=(0.98, 0.85), random_state=seed)
    elif setting == "unshifted":
        data = make_confounded(*task, random_state=seed, **NO_SHIFT[seed % 2])
    else:
        agreement, in_pool = 0.95 if "pool" in setting else 1, 0 if "reversed" in setting else None
        data = confounded(task, seed, agreement, in_pool)
    return (without_labels if setting in SETTINGS[3:] else with_labels)(data, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "four-animals", *UNTUNED])
    parser.add_argument("--setting", nargs="+", choices=SETTINGS, default=["labels"])
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    for setting in given.setting:
        for name in given.tasks:
            task, seeds = load(name), range(FIRST_SEED, FIRST_SEED + given.seeds)
            runs = pd.DataFrame(measure(task, setting, seed) for seed in seeds)
            degrees = f": degrees {runs.pop('degree').tolist()}" if "degree" in runs else ""
            summary = pd.DataFrame({"mean": runs.apply(mean_and_error), "least": runs.min()})
            show(f"{name}, {setting}{degrees}", summary.T)
