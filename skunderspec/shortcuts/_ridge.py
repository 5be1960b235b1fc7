"""Many ridge regressions on the same rows, each with predictions that leave the row out."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from sklearn.utils.extmath import randomized_svd

from skunderspec._nn.inputs import Matrix

_MAX_FEATURES, _N_COMPONENTS = 1024, 512
_RIDGE = 3  # times the total variance over the number of rows


class Ridge:
    """Ridge regressions on scaled rows. Wide rows are first reduced to their principal axes.

    Attributes
    ----------
    centred : ndarray of shape (n_rows, n_components)
        The rows less their ``mean``, on the principal axes if ``is_reduced``.
    rows : ndarray of shape (n_rows, n_components)
        The same, whitened: ``(X - mean) @ basis``.
    """

    def __init__(self, X: Matrix, seed: int) -> None:
        axes, self.is_reduced = None, X.shape[1] > _MAX_FEATURES
        if self.is_reduced:
            n_axes = min(_N_COMPONENTS, X.shape[0])
            axes = randomized_svd(X, n_axes, n_iter=1, random_state=seed)[2].T
        self.mean = np.asarray(X.mean(axis=0))
        rows = np.asarray(X - self.mean if axes is None else X @ axes - self.mean @ axes)
        scatter = (rows.T @ rows).astype(np.float64)
        scatter[np.diag_indices_from(scatter)] += _RIDGE * np.trace(scatter) / len(rows) + 1e-6
        whitening = solve_triangular(cholesky(scatter), np.eye(len(scatter))).astype(np.float32)
        self.centred, self.rows = rows, rows @ whitening
        self.basis = whitening if axes is None else axes @ whitening
        self.leverage = np.einsum("ij,ij->i", self.rows, self.rows)[:, None]

    def fit(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients on the whitened rows, and the leave-one-out predictions."""
        targets = (targets - targets.mean(axis=0)).astype(np.float32)
        coef = self.rows.T @ targets
        scores = (self.rows @ coef - self.leverage * targets) / (1 - self.leverage)
        return coef, scores.astype(np.float64)
