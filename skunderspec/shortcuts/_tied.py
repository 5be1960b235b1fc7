"""Hidden cues that never fail in the labelled rows, and show only as they come apart elsewhere."""

from dataclasses import dataclass

import numpy as np

from skunderspec._nn.inputs import Matrix
from skunderspec._saving import stored
from skunderspec.shortcuts._cue import Cue, Sample
from skunderspec.shortcuts._recombination import CueReader, recombine

_MOST_RESERVED = 1000


@stored("tied cue reader")
@dataclass(frozen=True)
class TiedReader:
    reader: CueReader
    position: int

    def logits(self, X: Matrix, y: np.ndarray | None = None) -> np.ndarray:
        """In a labelled row the cue shows the label, and X only says how clearly."""
        logits = np.log(self.reader.probabilities(X)[self.position] + 1e-12)
        return logits if y is None else logits + 100 * np.eye(logits.shape[1])[y]


def tied_cues(X: Matrix, sample: Sample, unlabeled: Matrix, seed: int) -> list[Cue]:
    """Two or more, or none. Only labels from the target can say which of them holds there."""
    rng = np.random.default_rng(seed)
    rows, others = rng.permutation(X.shape[0]), rng.permutation(unlabeled.shape[0])
    reserved, fitted = np.split(others, [min(len(others) // 5, _MOST_RESERVED)])
    found = recombine(
        X[rows], sample.y[rows], sample.units[rows], unlabeled[fitted], unlabeled[reserved], seed
    )
    if found is None or found.reader is None:
        return []
    levels = [f"value {value}" for value in range(sample.n_classes)]
    description = "a pattern that comes apart from another in X_unlabeled"
    return [
        Cue(sample, "hidden", "", description, levels, sample.y, TiedReader(found.reader, at))
        for at in range(len(found.strengths))
    ]
