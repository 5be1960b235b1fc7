"""The default ensemble on real embeddings in which an attribute stands in for the label.

Name tasks on the command line to run only those. With --unshifted, all rows hold every
combination of label and attribute, or only the training ones, so there is nothing to find.
"""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._data import load_environments
from benchmarks._report import mean_and_error, show
from benchmarks._shortcut_tasks import TASKS, Task, load_task
from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_confounded

FIRST_SEED = 100
# No setting was chosen on these. Each gives the classes of label 1 and of label 0, then the styles.
UNTUNED_IMAGES = {
    "elephant-house": ([1, 5], [0, 3], ["sketch"], ["art_painting", "photo"]),
    "giraffe-person": ([2, 6], [1, 4, 5], ["cartoon"], ["photo"]),
}
UNTUNED = (*UNTUNED_IMAGES, "word-counts")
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


def measure(task: Task, seed: int, **options: object) -> dict[str, float]:
    data, start = make_confounded(*task, random_state=seed, **options), time.process_time()
    ensemble = DiverseEnsembleClassifier(random_state=seed)
    ensemble.fit(data.X, data.y, X_unlabeled=data.X_unlabeled)
    seconds, test = time.process_time() - start, (data.X_test, data.y_test)
    asked = ensemble.rows_to_label(data.X_unlabeled, 20 if len(ensemble.classes_) == 2 else 50)
    labelled = data.X_unlabeled[asked], data.y_unlabeled[asked]
    return {
        "baseline": 100 * ensemble.baseline_.score(*test),
        "selected": 100 * ensemble.select(*labelled).score(*test),
        "oracle": 100 * (ensemble.predict_members(data.X_test) == data.y_test).mean(axis=1).max(),
        "labels alone": logistic_score(*labelled, *test),
        "bound": logistic_score(data.X_balanced, data.y_balanced, *test),
        "degree": ensemble.diagnose(data.X_val, data.y_val, X_unlabeled=data.X_unlabeled).degree,
        "CPU seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "four-animals", *UNTUNED])
    parser.add_argument("--unshifted", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    for name in given.tasks:
        task, seeds = load(name), range(FIRST_SEED, FIRST_SEED + given.seeds)
        runs = pd.DataFrame(
            measure(task, seed, **(NO_SHIFT[seed % 2] if given.unshifted else {})) for seed in seeds
        )
        runs["gain"] = runs["selected"] - runs["baseline"]
        show(
            f"{name}: degrees {runs.pop('degree').tolist()}",
            pd.DataFrame({"mean": runs.apply(mean_and_error), "least": runs.min()}).T,
        )
