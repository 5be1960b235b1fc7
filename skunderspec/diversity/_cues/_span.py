"""Fewer inputs, for data with far more features than rows.

The training rows tell a network nothing about directions outside their span. So the members can
work on the rows' principal axes, of which there are no more than rows, at a fraction of the cost.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from skunderspec.diversity._cues._groups import Grouping, dense
from skunderspec.diversity._sample import MAX_CELLS, RowSample
from skunderspec.diversity._unmixing import Unmixing

_MIN_FEATURES, _MIN_SAVING = 4096, 4


def compress(
    sample: RowSample, grouping: Grouping | None
) -> tuple[Unmixing, Grouping | None] | None:
    """Each group's axes, and which group each belongs to. None if that saves too little."""
    n_rows, n_features = sample.X.shape
    labels = np.zeros(n_features, dtype=int) if grouping is None else grouping.labels
    n_axes = np.minimum(np.bincount(labels), n_rows).sum()
    if n_features < max(_MIN_FEATURES, _MIN_SAVING * n_axes) or n_features * n_axes > 2 * MAX_CELLS:
        return None
    X, blocks = dense(sample.X) - sample.origin.astype(np.float32), []
    for group in range(labels.max() + 1):
        axes = _axes(X[:, labels == group])
        blocks.append(np.zeros((n_features, axes.shape[1])))
        blocks[-1][labels == group] = axes
    unmixing = Unmixing(**vars(sample.scaling), basis=np.hstack(blocks), noise=0)
    if grouping is None:
        return unmixing, None
    labels = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    return unmixing, Grouping(labels, sparse.csr_array((len(labels), len(labels))))


def _axes(X: np.ndarray) -> np.ndarray:
    """Orthogonal, and scaled so that the mean variance along them is that of the columns."""
    n_rows, n_features = X.shape
    if n_features <= n_rows:
        return np.eye(n_features)
    variances, vectors = eigh((X @ X.T).astype(np.float64))
    kept = variances >= 1e-5 * variances[-1]
    return X.T @ vectors[:, kept] * np.sqrt(kept.sum() / n_features / (variances[kept] + 1e-12))
