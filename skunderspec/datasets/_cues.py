"""The splits that every data set with redundant cues shares."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from sklearn.utils import Bunch

from skunderspec._parameters import check_parameter, integer

# Data built from a finite stock of images keeps a separate pool of them for each purpose.
Pool = Literal["train", "selection", "test"]
# Makes rows from the class that each cue shows, (n_rows, n_cues).
RowMaker = Callable[[np.ndarray, Pool], Any]


@dataclass(frozen=True)
class SplitSizes:
    n_samples: int
    n_val: int
    n_unlabeled: int
    n_target: int
    n_test: int

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            check_parameter(name, size, integer(1 if name == "n_samples" else 0))


def draw_splits(
    make_rows: RowMaker, n_cues: int, n_classes: int, sizes: SplitSizes, rng: np.random.RandomState
) -> Bunch:
    """In training every cue shows the label. In a test set one does, and the rest are random."""

    def draw(n_rows: int, pool: Pool, reliable: int | slice) -> tuple[Any, np.ndarray]:
        y = rng.permutation(n_rows) % n_classes
        shown = rng.randint(n_classes, size=(n_cues, n_rows))
        shown[reliable] = y
        return make_rows(shown.T, pool), y

    def draw_per_cue(n_rows: int, pool: Pool) -> tuple[list[Any], list[np.ndarray]]:
        sets = [draw(n_rows, pool, cue) for cue in range(n_cues)]
        return [X for X, _ in sets], [y for _, y in sets]

    data = Bunch()
    data.X, data.y = draw(sizes.n_samples, "train", slice(None))
    data.X_val, data.y_val = draw(sizes.n_val, "selection", slice(None))
    data.X_unlabeled, _ = draw(sizes.n_unlabeled, "train", slice(0))
    data.X_target, data.y_target = draw_per_cue(sizes.n_target, "selection")
    data.X_test, data.y_test = draw_per_cue(sizes.n_test, "test")
    return data
