"""Real embeddings with a label, and an attribute that a model can use in its place."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks._data import DATA, load_environments

TASKS = ("animal", "dog-horse", "reviews")
_DOG, _ELEPHANT, _GIRAFFE, _HORSE = 0, 1, 2, 4
_ANIMALS = (_DOG, _ELEPHANT, _GIRAFFE, _HORSE)


class Task(NamedTuple):
    """The arguments of ``make_confounded``. Class k is tied to the attribute value k."""

    X: np.ndarray
    y: np.ndarray
    attribute: np.ndarray


def load_task(name: str) -> Task:
    """One of ``TASKS``, or "four-animals", in which each of four classes has its own style."""
    if name == "reviews":
        arrays = np.load(DATA / "embeddings" / "amazon_minilm.npz")
        books = arrays["groups"] == "books"
        return Task(arrays["X"].astype(np.float32), arrays["y"].astype(int), books.astype(int))
    X, kind, style, _ = load_environments("pacs_resnet18")
    animal = np.isin(kind, _ANIMALS)
    rows, y, attribute = {
        "animal": (slice(None), animal, np.isin(style, ["cartoon", "sketch"])),
        "dog-horse": (
            animal & (style != "sketch"),
            np.isin(kind, [_DOG, _HORSE]),
            style == "cartoon",
        ),
        "four-animals": (
            animal,
            np.searchsorted(_ANIMALS, kind),
            np.unique(style, return_inverse=True)[1],
        ),
    }[name]
    return Task(X[rows], y[rows].astype(int), attribute[rows].astype(int))


def worst_cell(predicted: np.ndarray, y: np.ndarray, attribute: np.ndarray) -> float:
    """The lowest accuracy, in percent, among the combinations of class and attribute."""
    return 100 * pd.Series(predicted == y).groupby([y, attribute]).mean().min()


def mean_cell(predicted: np.ndarray, y: np.ndarray, attribute: np.ndarray) -> float:
    """The mean accuracy, in percent, over those combinations."""
    return 100 * pd.Series(predicted == y).groupby([y, attribute]).mean().mean()
