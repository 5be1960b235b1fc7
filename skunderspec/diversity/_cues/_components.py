"""Undoing a linear mixture, for inputs such as embeddings whose every feature blends all cues.

Independent components of the within-class residuals each belong to one cue. The components of
one cue are uncorrelated, but they are large together, so their magnitudes can be grouped.
"""

import warnings
from itertools import combinations

import numpy as np
from scipy.linalg import orth
from scipy.sparse.csgraph import connected_components
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning

from skunderspec.diversity._cues._groups import Grouping, class_means, find_groups
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._unmixing import Unmixing

MAX_COMPONENTS, MIN_ROWS_PER_COMPONENT = 320, 10
# Estimated components are never pure, so more stray links cross groups than between features.
_LEAKAGE = 0.01
_ICA_STEPS = 40


def find_component_groups(sample: RowSample) -> tuple[Unmixing, Grouping] | None:
    """A basis in which the cues separate, and its groups; None if there are too few rows."""
    X, y = sample.X, sample.y
    n_components = min(MAX_COMPONENTS, X.shape[1], len(X) // MIN_ROWS_PER_COMPONENT)
    residuals = X - class_means(X, y)[0][y]
    if n_components < 4 or not residuals.any():
        return None
    pca = PCA(n_components, random_state=sample.seed).fit(residuals)
    kept = pca.explained_variance_ > 1e-5 * pca.explained_variance_[0]
    basis = pca.components_[kept].T / np.sqrt(pca.explained_variance_[kept])
    basis = basis @ _independent_rotation(residuals @ basis)

    grouping = find_groups(_magnitudes(residuals @ basis, y), y, leakage=_LEAKAGE)
    if sample.unlabeled is not None:
        labels, cleaning = _remove_leaks(X @ basis, y, sample.unlabeled @ basis, grouping.labels)
        basis, grouping = basis @ cleaning, Grouping(labels, grouping.links)
    # Unit variance, as a network expects, however far apart the classes lie.
    basis = basis / np.maximum((X @ basis).std(axis=0), 1e-6)
    return Unmixing(**vars(sample.scaling), basis=basis.astype(np.float64)), grouping


def _independent_rotation(white: np.ndarray) -> np.ndarray:
    """FastICA from the principal axes, which are already close, for a fixed number of steps.

    Components of one cue never settle among themselves, so there is no convergence to wait for.
    """
    # In single precision its orthogonalisation can break down, and mix all the components.
    ica = FastICA(whiten=False, w_init=np.eye(white.shape[1]), max_iter=_ICA_STEPS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return ica.fit(white.astype(np.float64)).components_.T.astype(white.dtype)


def _magnitudes(components: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Sizes, scaled in each class: the class affects all cues, and would link them all."""
    # The floor hides the traces of other cues in a component that is nearly always zero.
    sizes = np.clip(np.abs(components), 0.25, 3)
    means = class_means(sizes, y)[0]
    variances = class_means(sizes**2, y)[0] - means**2
    return sizes / np.sqrt(np.maximum(variances, 1e-4))[y]


def _remove_leaks(
    components: np.ndarray, y: np.ndarray, unlabeled: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Use the unlabeled rows to rejoin split cues, and to clear each group of the others' cues.

    A trace of a strong cue can outweigh a weak one. Where cues vary independently, regressing a
    group on the other groups' class directions removes the trace. Returns the new labels and
    the matrix that cleans the components.
    """
    size = len(labels)
    if len(unlabeled) < MIN_ROWS_PER_COMPONENT * size or labels.max() == 0:
        return labels, np.eye(size)
    trained, wild = np.cov(components.T), np.cov(unlabeled.T)
    means, shares = class_means(components, y)
    contrasts = (means - shares @ means).T[:, 1:]

    def directions(members: np.ndarray) -> np.ndarray:
        axes = orth(contrasts * members[:, None], rcond=1e-4)
        return axes / np.sqrt(np.diag(axes.T @ trained @ axes))

    # How much of two groups' agreement in training survives in the unlabeled rows.
    cues = [directions(labels == group) for group in range(labels.max() + 1)]
    survival, evidence = np.zeros((2, len(cues), len(cues)))
    for a, b in combinations(range(len(cues)), 2):
        before, after = cues[a].T @ trained @ cues[b], cues[a].T @ wild @ cues[b]
        if (strength := np.sum(before**2)) * len(unlabeled) > 100:
            survival[a, b], evidence[a, b] = np.sum(before * after) / strength, strength
    same_cue = survival > 0.8
    if not evidence[~same_cue].any():
        return labels, np.eye(size)
    labels = connected_components(same_cue, directed=False)[1][labels]

    # The unlabeled rows may include ones like the training rows, whose share is taken out.
    in_domain = np.average(survival[~same_cue], weights=evidence[~same_cue])
    free = (wild - in_domain * trained) / (1 - in_domain)
    cues, cleaning = (
        [directions(labels == group) for group in range(labels.max() + 1)],
        np.eye(size),
    )
    for group in range(len(cues)) if len(cues) > 1 else ():
        others, own = np.hstack(cues[:group] + cues[group + 1 :]), labels == group
        traces = np.linalg.lstsq(others.T @ free @ others, others.T @ free[:, own])[0]
        cleaning[:, own] -= others @ traces
    return labels, cleaning
