"""Groups of features that move together within a class, and so show one cue.

Two cues that both reveal the label are correlated in the training rows, but only through the
label. Once each class's mean is removed, what correlation remains lies within a cue.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg import eigh, qr, svd
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh

from skunderspec._nn.inputs import Matrix, chunk_slices

MAX_GROUPS = 32
_MAX_LINKS = 2**22
# A cut through a larger share of a group's links than this would split a cue.
_MAX_CUT = 0.05


@dataclass(frozen=True)
class Grouping:
    labels: np.ndarray  # each input's group, or -1 if all members share it
    links: Matrix | None = None  # sparse (n_inputs, n_inputs); None if groups are indivisible

    @property
    def n_groups(self) -> int:
        return int(self.labels.max()) + 1

    def masks(self, groups: np.ndarray) -> np.ndarray:
        """For each of these groups, its own inputs and the shared ones."""
        return (self.labels == groups[:, None]) | (self.labels < 0)

    def split(self, group: int, n_parts: int) -> "Grouping":
        """Cut a group where its links are weakest. New parts take the next free numbers."""
        assert self.links is not None
        inputs = np.flatnonzero(self.labels == group)
        parts = _partition(_spectrum(self.links[inputs][:, inputs], n_parts)[1])
        labels = self.labels.copy()
        labels[inputs] = np.where(parts == 0, group, self.n_groups + parts - 1)
        return Grouping(labels, self.links)


def find_groups(
    X: Matrix, y: np.ndarray, unlabeled: Matrix | None = None, *, leakage: float = 0.002
) -> Grouping:
    """Group the columns of X, most related to the label first, with the leftovers as one more.

    ``leakage`` is the share of links that may cross between truly separate groups by accident.
    """
    links, relevance = _within_class_links(X, y)
    labels = _cluster(links, leakage)
    alone = np.bincount(labels)[labels] == 1
    informative = relevance > max(0.01, 16 * y.max() / len(y))
    loners = np.flatnonzero(alone & informative)
    if unlabeled is not None and len(loners) > 2:
        # Features can share a cue yet be independent given it. Only unlabeled rows show that.
        one_class = np.zeros(unlabeled.shape[0], dtype=int)
        company = _cluster(_within_class_links(unlabeled[:, loners], one_class)[0], leakage)
        if company.max() > 0:
            labels[loners] = labels.max() + 1 + company

    wanted = informative | ~alone
    candidates = np.unique(labels[wanted])
    totals = np.bincount(labels, relevance)[candidates]
    ranked = candidates[np.argsort(-totals, kind="stable")][: MAX_GROUPS - 1]
    rank = np.full(labels.max() + 1, len(ranked))
    rank[ranked] = np.arange(len(ranked))
    return Grouping(rank[labels], links)


def class_means(X: Matrix, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean row of each class, (n_classes, n_features), and each class's share of the rows."""
    counts = np.bincount(y)
    averaging = sparse.csr_array((1 / counts[y], (y, np.arange(len(y)))), dtype=np.float32)
    return dense(averaging @ X), (counts / len(y)).astype(np.float32)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _within_class_links(X: Matrix, y: np.ndarray) -> tuple[Matrix, np.ndarray]:
    """Significant squared correlations within classes, and the variance share between classes."""
    n_rows, n_features = X.shape
    means, shares = class_means(X, y)
    between = shares @ (means - shares @ means) ** 2
    if sparse.issparse(X):
        offsets = means * np.sqrt(shares)[:, None]
    else:
        X, offsets = X - means[y], means[:0]
    within = np.maximum((X * X).sum(axis=0) / n_rows - (offsets**2).sum(axis=0), 0)
    gain = np.divide(1, np.sqrt(within), out=np.zeros_like(within), where=within > 1e-6)
    X, offsets = X * (gain / n_rows**0.5), offsets * gain
    X = X.tocsc() if sparse.issparse(X) else X

    # Among all pairs of independent features, hardly one exceeds this by chance.
    chance = (4 * np.log(n_features) + 6) / n_rows
    weakest_kept = max(0, n_features - _MAX_LINKS // n_features)
    blocks = []
    for part in chunk_slices(n_features, n_features):
        block = dense(X[:, part].T @ X)
        if len(offsets):
            block -= offsets[:, part].T @ offsets
        np.fill_diagonal(np.square(block, out=block)[:, part], 0)
        linked = np.flatnonzero(block.max(axis=1) >= chance)
        kept = block[linked]
        cutoff = np.maximum(chance, np.partition(kept, weakest_kept, axis=1)[:, [weakest_kept]])
        rows, columns = np.nonzero(kept >= cutoff)
        blocks.append(sparse.csr_array((kept[rows, columns], (linked[rows], columns)), block.shape))
    links = sparse.vstack(blocks, format="csr")
    return links.maximum(links.T), between / np.maximum(between + within, 1e-12)


def _cluster(links: Matrix, leakage: float) -> np.ndarray:
    """The connected parts of the graph, each cut again wherever only stray links hold it."""
    n_labels, labels = connected_components(links, directed=False)
    for label in np.flatnonzero(np.bincount(labels) > 3):
        nodes = np.flatnonzero(labels == label)
        cuts, vectors = _spectrum(links[nodes][:, nodes], min(MAX_GROUPS + 1, len(nodes)))
        gaps = [b / max(a, leakage) for a, b in pairwise(cuts) if a < _MAX_CUT]
        n_parts = int(np.argmax(gaps)) + 1
        labels[nodes] = n_labels + _partition(vectors[:, :n_parts])
        n_labels += n_parts
    return np.unique(labels, return_inverse=True)[1]


def _spectrum(links: Matrix, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The normalised Laplacian's smallest eigenvalues, ascending, and their eigenvectors."""
    size = links.shape[0]
    scale = sparse.diags_array(np.maximum(links.sum(axis=1, dtype=np.float64), 1e-12) ** -0.5)
    walk = scale @ links @ scale
    if size <= 2048:
        values, vectors = eigh(walk.toarray(), subset_by_index=(size - count, size - 1))
    else:
        values, vectors = eigsh(walk, count, which="LA", v0=np.cos(np.arange(size)), tol=1e-5)
    return 1 - values[::-1], vectors[:, ::-1]


def _partition(vectors: np.ndarray) -> np.ndarray:
    """Label nodes from their spectral embedding, with no part left empty.

    This is the pivoted QR method of Damle, Minden and Ying, which needs no random start.
    """
    n_parts = vectors.shape[1]
    pivots = qr(vectors.T, pivoting=True, mode="r")[1][:n_parts]
    left, _, right = svd(vectors[pivots].T)
    labels = np.abs(vectors @ left @ right).argmax(axis=1)
    labels[pivots] = np.arange(n_parts)
    return labels
