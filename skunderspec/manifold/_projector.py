"""The estimator that learns a data manifold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from skunderspec._evidence import sample_rows
from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix, check_inputs, chunk_slices, read_rows
from skunderspec._nn.mlp import mlp_outputs
from skunderspec._nn.runtime import CPU, OwnDefaultDevice, make_generator, training_device
from skunderspec._nn.scaling import Scaling, fit_scaling
from skunderspec._nn.settings import NETWORK_RULES, Settings, resolve
from skunderspec._nn.training import Trainer
from skunderspec._parameters import AUTO, NONE, Rule, fit_method, integer, one_of
from skunderspec._saving import Saved
from skunderspec._validation import check_sample_weight
from skunderspec.manifold._dimension import MAX_SAMPLES, estimate_dimension
from skunderspec.manifold._pca import Covariance, principal_axes
from skunderspec.manifold._tangent import tangent_projection
from skunderspec.manifold._vae import VAE

_AUTO_BATCH_SIZE = 128


class ManifoldProjector(
    Saved, OwnDefaultDevice, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator
):
    r"""Learn the low-dimensional surface that the rows lie on, and project vectors onto it.

    With an encoder :math:`e` and a decoder :math:`d`, a vector :math:`v` at the point :math:`x`
    becomes

    .. math:: \mathrm{proj}(x, v) = J J^{+} v, \qquad J = \frac{\partial d}{\partial z}(e(x))

    The surface is flat (PCA), where the columns of :math:`J` are the principal axes, or curved and
    learned by a variational autoencoder (VAE). Read more in the :doc:`guide </manifold>`.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The dimension of the surface. "auto" rounds
        :func:`~skunderspec.manifold.intrinsic_dimension`.
    method : {"pca", "vae"}, default="pca"
        PCA takes X in its own units, as scikit-learn's does. The VAE scales the columns itself,
        and clips cells that lie far outside the rest of their column.
    max_samples : int or None, default=100_000
        Fit on a random sample of at most this many rows, which bounds the cost. None uses all.
    hidden_layer_sizes : tuple of int, default=(128,)
        The VAE's encoder. The decoder mirrors it.
    max_iter : int, default=2_000
        The VAE's optimiser steps.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" means 128.
    learning_rate_init : float, default=2e-3
        Adam's rate, which falls to zero over the second half of the steps.
    early_stopping : bool, default=False
        Hold out rows, and stop the VAE when their loss stops falling.
    validation_fraction : float, default=0.1
        The share of rows to hold out.
    n_iter_no_change : int, default=10
        The number of checks without progress, 25 steps apart, after which to stop.
    tol : float, default=1e-4
        The least fall in the loss that counts as progress.
    device : str or torch.device, default="cpu"
        Where the VAE trains: "cpu", "cuda", "cuda:<index>" or "auto".
    random_state : int or RandomState, default=None
        Seeds the sample of rows, the VAE, and PCA on more than 2,048 features.
    verbose : bool, default=False
        Show a progress bar while the VAE trains.

    Attributes
    ----------
    n_components_ : int
        The dimension of the surface.
    components_ : ndarray of shape (n_components, n_features)
        PCA only: orthonormal axes, the one of most variance first.
    explained_variance_ : ndarray of shape (n_components,)
        PCA only: the weighted mean square of the centred rows along each axis.
    mean_ : ndarray of shape (n_features,)
        PCA only: the weighted mean row.
    encoder_, decoder_ : object
        VAE only: the two networks, held as NumPy arrays.
    history_ : list of dict
        VAE only: each loss term, every 25 steps.
    n_iter_ : int
        The VAE's steps, or 1 for PCA.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    References
    ----------
    Teney, Peyrard and Abbasnejad, "Predicting is not Understanding: Recognizing and Addressing
    Underspecification in Machine Learning", 2022.

    Kingma and Welling, "Auto-Encoding Variational Bayes", 2014.

    Levina and Bickel, "Maximum Likelihood Estimation of Intrinsic Dimension", 2004.

    Examples
    --------
    Rows on the line x = y keep only the part of a vector that runs along it:

    >>> from skunderspec import ManifoldProjector
    >>> projector = ManifoldProjector(1).fit([[0, 0], [1, 1], [3, 3]])
    >>> projector.project([[1, 1]], [[1, 0]])
    array([[0.5, 0.5]])
    """

    _rules: ClassVar[dict[str, Rule]] = {
        **NETWORK_RULES,
        "n_components": AUTO | integer(1),
        "method": one_of("pca", "vae"),
        "max_samples": NONE | integer(3),
    }

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        method: str = "pca",
        max_samples: int | None = 100_000,
        hidden_layer_sizes: Sequence[int] = (128,),
        max_iter: int = 2_000,
        batch_size: int | str = "auto",
        learning_rate_init: float = 2e-3,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        device: str | torch.device = "cpu",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.max_samples = max_samples
        self.hidden_layer_sizes = hidden_layer_sizes
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @fit_method
    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the surface.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, ideally as varied as those expected in use.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 0 is left out.

        Returns
        -------
        self : ManifoldProjector
            The fitted projector.
        """
        X = check_inputs(self, X, reset=True, min_rows=2)
        weights = check_sample_weight(sample_weight, X.shape[0])
        rng = check_random_state(self.random_state)
        rows = np.flatnonzero(weights)
        rows = rows[sample_rows(len(rows), self.max_samples or len(rows), rng)]
        shares = np.bincount(rows, weights[rows] / weights[rows].sum(), minlength=X.shape[0])

        no_labels = np.zeros(len(shares), dtype=int)
        scaling = fit_scaling(X, shares, no_labels) if self.method == "vae" else None
        covariance = Covariance(X, rows, shares[rows], scaling)
        self.n_components_ = self._choose_n_components(covariance, rng)
        variances, axes = principal_axes(covariance, self.n_components_, rng)
        if scaling is None:
            self.mean_, self.components_, self.n_iter_ = covariance.mean, axes, 1
            self.explained_variance_ = variances
        else:
            vae = VAE(variances, axes, self.hidden_layer_sizes, make_generator(rng))
            self._train_vae(vae, X, shares, scaling)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Give each row its coordinates on the surface.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        Z : ndarray of shape (n_samples, n_components)
            The principal component scores, or the encoder's means.
        """
        check_is_fitted(self)
        X = check_inputs(self, X, reset=False)
        if hasattr(self, "encoder_"):
            return self.encoder_(X)
        return mlp_outputs([self.components_.T], [-self.components_ @ self.mean_], X)

    def inverse_transform(self, Z: ArrayLike) -> np.ndarray:
        """Find the point of the surface that has the given coordinates.

        Parameters
        ----------
        Z : array-like of shape (n_samples, n_components)
            The coordinates.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
            The points, in the units of X.
        """
        check_is_fitted(self)
        codes = check_array(Z, input_name="Z")
        if codes.shape[1] != self.n_components_:
            raise ValueError(
                f"Z has {codes.shape[1]} columns, but the manifold has {self.n_components_} "
                "components. Pass the output of transform."
            )
        if hasattr(self, "decoder_"):
            return self.decoder_(codes)
        return mlp_outputs([self.components_], [self.mean_], codes)

    def project(self, X: Any, V: ArrayLike) -> np.ndarray:
        """Keep the part of each vector that runs along the surface.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The points at which the vectors are attached. For PCA they make no difference.
        V : array-like of shape (n_samples, n_features) or (n_sets, n_samples, n_features)
            The vectors, such as an ensemble's ``input_gradients(X)``.

        Returns
        -------
        projected : ndarray of the shape of V
            Their orthogonal projections onto the tangent space at each point.
        """
        check_is_fitted(self)
        X = check_inputs(self, X, reset=False)
        vectors = check_array(V, allow_nd=True, ensure_2d=False, input_name="V")
        if vectors.shape[-2:] != X.shape:
            raise ValueError(
                f"V has shape {vectors.shape}, but X has shape {X.shape}. Pass one vector per "
                "row of X, or a stack of such arrays."
            )
        stack = vectors.reshape(-1, *X.shape).swapaxes(0, 1)
        projected = np.empty((stack.shape[1], *X.shape))
        projection = tangent_projection(self, CPU, torch.float64)
        width = max(X.shape[1], *self.hidden_layer_sizes, 1)
        for rows in chunk_slices(X.shape[0], width * max(stack.shape[1], self.n_components_)):
            x, v = (torch.from_numpy(read_rows(array, rows)) for array in (X, stack))
            projected[:, rows] = projection(x, v).numpy().swapaxes(0, 1)
        return projected.reshape(vectors.shape)

    def _choose_n_components(self, covariance: Covariance, rng: np.random.RandomState) -> int:
        X, rows = covariance.X, covariance.rows
        if isinstance(self.n_components, str):
            sample = covariance.read(rows[sample_rows(len(rows), MAX_SAMPLES, rng)])
            return max(1, round(estimate_dimension(sample, gain=covariance.gain)))
        if self.n_components > min(len(rows), X.shape[1]):
            raise ValueError(
                f"n_components={self.n_components} is more than the data can hold, with "
                f"n_samples={len(rows)} and n_features={X.shape[1]}. Lower it, or use 'auto'."
            )
        return int(self.n_components)

    def _train_vae(self, vae: VAE, X: Matrix, shares: np.ndarray, scaling: Scaling) -> None:
        device = training_device(self.device)
        rows, validation = (
            Rows(X, np.flatnonzero(shares), {"weight": shares}, scaling, device),
            None,
        )
        if self.early_stopping:
            rows, held_out = rows.split(self.validation_fraction, vae.generator)
            validation = held_out.chunks
        trainer = Trainer(Settings.of(self), vae.generator, device)
        with trainer.isolated():
            trainer.run(
                vae,
                VAE.negative_elbo,
                rows.shuffled(resolve(self.batch_size, _AUTO_BATCH_SIZE), vae.generator),
                stage="autoencoder",
                steps=self.max_iter,
                learning_rate=self.learning_rate_init,
                validation=validation,
            )
        self.history_, self.n_iter_ = trainer.history, trainer.n_steps
        self.encoder_, self.decoder_ = vae.export(scaling)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
