"""A regressor trained so that its errors look alike in every environment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from skunderspec._parameters import fit_method
from skunderspec._tensors import from_tensor
from skunderspec.invariance._clove_training import CLOvENetwork
from skunderspec.invariance._learner import Problem
from skunderspec.invariance._tasks import Regression


class CLOvERegressor(RegressorMixin, CLOvENetwork):
    """A regressor that ignores spurious features by keeping its errors alike in every environment.

    It minimises the logarithm of the root mean squared error plus ``penalty_weight`` times a
    kernel measure of miscalibration: given the prediction, the error should have mean 0, and the
    same size, in every environment. The method is from Wald, Feder, Greenfeld and Shalit, "On
    Calibration and Out-of-Domain Generalization".

    The penalty assumes that the target is equally noisy in every environment. By default it is
    kept only where held-out rows show a shortcut that it removes, and otherwise the result is the
    plain model. Read more in the :doc:`guide </invariance>`.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int, default=()
        Widths of the leaky-ReLU layers. ``()`` is a linear model, and ``(64, 64)`` a head of three
        fully connected layers. X needs no scaling, and may be sparse or memory-mapped.
    module : torch.nn.Module, callable or None, default=None
        A network to train instead, or a function that builds one. Training continues from a copy
        of its weights, and leaves alone submodules that require no gradients, batch statistics
        included. It receives the rows of X as they are, and returns one prediction in the units
        of y.
    penalty_weight : float or "auto", default="auto"
        0 is ordinary training, and any number is used as it is. "auto" first trains trial models
        on half of the rows. If the other half shows a shortcut that the penalty removes, the
        weight is a tenth of the effective rows in a batch. Otherwise it is 0.
    kernel : {"gaussian", "laplacian"}, default="gaussian"
        "gaussian" is smooth, and trains well. "laplacian" sums the environments' squared MMCE,
        with the normal quantile of the standardised prediction in place of a confidence.
    shared_weight : float, default=1.0
        Weight of the miscalibration that all environments share, relative to their differences.
        0 asks only that they agree. The Laplacian kernel ignores it.
    warm_up : int, default=0
        Steps without the penalty, before it is switched on. A network that must first learn its
        features, from pixels for example, needs them.
    alpha : float or "auto", default="auto"
        L2 penalty. The mean loss gains ``alpha / (2 * n_samples) * sum(W ** 2)`` over the weight
        matrices W, without biases; ``n_samples`` is the sum of ``sample_weight``, or the number
        of rows if that is larger. "auto" is a tenth of the total variance of the internally
        scaled inputs, and 0 for a ``module``.
    solver : {"auto", "lbfgs", "adam"}, default="auto"
        "auto" is L-BFGS in float64 for a built-in network whose rows fit in one batch, unless there
        is an ``optimizer`` or a callback. Otherwise it is "adam", which stands for ``optimizer``
        too. L-BFGS does not suit a module with dropout.
    batch_size : int or "auto", default="auto"
        Rows in a step of Adam, drawn equally from the environments. "auto" is all rows if they
        fit a built-in network, and otherwise 4,096 from each environment as far as memory allows.
        For a large ``module`` it falls to 32, or with a penalty to 32 from each environment.
    learning_rate_init : float or "auto", default="auto"
        Adam's step size, which falls to 0 over the second half of each stage. "auto" is 0.01,
        and falls to 0.001 as the inputs of a ``module``'s widest layer go from 30 to 300. It
        is at most 2,000 over the number of trainable weights, and at least 2e-5.
    max_iter : int or "auto", default="auto"
        Optimiser steps in each stage. "auto" is 100 for L-BFGS and 500 for Adam. A large
        ``module`` gets one pass over the rows, in 100 to 2,000 steps.
    tol : float, default=1e-4
        L-BFGS stops when ten steps lower the loss by less than this fraction. With
        ``early_stopping``, also the smallest gain that counts.
    early_stopping : bool, default=False
        Hold out rows of every environment, and end each stage at its best loss on them.
    validation_fraction : float, default=0.1
        The share of rows that ``early_stopping`` holds out.
    n_iter_no_change : int, default=5
        Checks without a gain before stopping early. There is one check per record of ``history_``.
    device : str or torch.device, default="cpu"
        "cpu", "cuda", "cuda:<index>", or "auto" for a GPU if there is one.
    random_state : int, RandomState or None, default=None
        Seed of the initial weights and the batches.
    verbose : bool, default=False
        Show a progress bar with the loss terms.
    optimizer : torch optimiser class or None, default=None
        Replaces Adam. Give its arguments with ``set_params(optimizer__momentum=0.9)``.
    callbacks : list of skorch callbacks or None, default=None
        They see each stage of the final fit, and an epoch is 25 steps. A scheduler replaces the
        fall of the learning rate. See :doc:`/torch`.
    warm_start : bool, default=False
        Continue from the last fit's weights and its values of "auto", with a fresh optimiser.
    input_dtype : str or torch.dtype, default="auto"
        The type in which a ``module`` gets X, such as "int64". "auto" casts integers to floats,
        except in a mapping or a Dataset, and for a module that starts with an embedding.
    mixed_precision : bool, default=False
        Train a ``module`` under bfloat16 autocast. The penalty stays in single precision.
    chunk_size : int or "auto", default="auto"
        Rows in one pass through a ``module``. A larger batch goes through in chunks, with the same
        gradient. "auto" is what takes about 1 GB, and at least 32.

    Attributes
    ----------
    environments_ : ndarray of shape (n_environments,)
        The sorted labels of the training environments.
    shortcut_found_ : bool or None
        Whether ``penalty_weight="auto"`` kept the penalty. If not, the model is that of
        ``penalty_weight=0``. None if the weight was a number.
    evidence_ : DataFrame or None
        The reasons, with a row for each trial model. ``p_value`` tests that its calibration is
        the same in all environments, prevalence aside. ``differences`` and ``skill`` are shares
        of the plain model's. ``collapsed`` marks a model that the penalty shrank towards a
        constant, and ``passed`` one that speaks for a shortcut.
    penalty_weight_ : float
        The weight that was used.
    coef_, intercept_ : ndarray of shape (n_features,), and float
        For a linear model, its parameters in the units of X.
    coefs_, intercepts_ : list of ndarray
        For a built-in network, each layer's parameters.
    module_ : torch.nn.Module
        The trained copy of ``module``, on the CPU.
    history_ : list of dict
        The stage, the step and each weighted loss term, every 10 steps of L-BFGS or 25 of Adam.
    solver_ : str
        The solver that was used.
    n_iter_ : int
        Optimiser steps over all stages, those of the trials included.
    n_features_in_ : int
        Number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had string column names.

    See Also
    --------
    CLOvEClassifier : The same for class labels.

    Examples
    --------
    >>> from skunderspec import CLOvERegressor
    >>> from skunderspec.datasets import make_linear_gaussian_regression
    >>> data = make_linear_gaussian_regression(2000, random_state=0)
    >>> model = CLOvERegressor(random_state=0).fit(data.X, data.y, groups=data.groups)
    >>> print(f"{abs(model.coef_[data.spurious]).max():.2f}")
    0.04
    """

    def __init__(
        self,
        *,
        hidden_layer_sizes: Sequence[int] = (),
        module: Any = None,
        penalty_weight: float | str = "auto",
        kernel: str = "gaussian",
        shared_weight: float = 1.0,
        warm_up: int = 0,
        alpha: float | str = "auto",
        solver: str = "auto",
        batch_size: int | str = "auto",
        learning_rate_init: float | str = "auto",
        max_iter: int | str = "auto",
        tol: float = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        device: Any = "cpu",
        random_state: Any = None,
        verbose: bool = False,
        optimizer: Any = None,
        callbacks: Sequence[Any] | None = None,
        warm_start: bool = False,
        input_dtype: Any = "auto",
        mixed_precision: bool = False,
        chunk_size: int | str = "auto",
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.penalty_weight = penalty_weight
        self.kernel = kernel
        self.shared_weight = shared_weight
        self.warm_up = warm_up
        self.alpha = alpha
        self.solver = solver
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.tol = tol
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self.optimizer = optimizer
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.input_dtype = input_dtype
        self.mixed_precision = mixed_precision
        self.chunk_size = chunk_size

    @fit_method
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        validation_data: tuple[Any, ...] | None = None,
    ) -> Self:
        """Train on rows from several environments.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows. With ``module``, each row may have any shape, and X may be a mapping of
            arrays or a torch Dataset.
        y : array-like of shape (n_samples,)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts in the loss.
        groups : array-like of shape (n_samples,), default=None
            Each row's environment. Without it, all rows are one environment, with a warning.
        validation_data : tuple, default=None
            ``(X, y)`` or ``(X, y, groups)``, rows of your own for early stopping and callbacks.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X = self._check_training_inputs(X)
        weights = self._check_weights(X, sample_weight)
        target = self._standardise_target(y, weights)
        # A user's module predicts in the units of y, as it did if it was trained before.
        in_units_of_y = Regression(self._y_mean, self._y_scale or 1.0)
        task = Regression() if self.module is None else in_units_of_y
        rows = self._environment_rows(X, target, weights, groups)
        self._fit_network(Problem(rows, task, n_outputs=1), validation_data)
        if self.module is None:
            self.coefs_[-1] *= self._y_scale
            self.intercepts_[-1] = self.intercepts_[-1] * self._y_scale + self._y_mean
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the target.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows from any environment.

        Returns
        -------
        y : ndarray of shape (n_samples,)
            The predictions.
        """
        check_is_fitted(self)
        return self._outputs(X, n_outputs=1)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights in the units of X and y: (n_features,)."""
        return self._linear_layer()[0][0]

    @property
    def intercept_(self) -> float:
        """A linear model's intercept."""
        return float(self._linear_layer()[1][0])

    def _standardise_target(self, y: ArrayLike | None, weights: np.ndarray) -> np.ndarray:
        if y is None:
            raise ValueError("CLOvERegressor requires y to be passed, but the target y is None.")
        values = _check_target(y, len(weights), "y")
        self._y_mean = float(np.average(values, weights=weights))
        deviations = np.where(weights > 0, values - self._y_mean, 0.0)
        self._y_scale = float(np.sqrt(np.average(deviations**2, weights=weights)))
        return deviations / (self._y_scale or 1.0)

    def _encode_target(self, y: ArrayLike, n_rows: int, name: str) -> np.ndarray:
        return (_check_target(y, n_rows, name) - self._y_mean) / (self._y_scale or 1.0)

    def _earlier_layers(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        (*coefs, coef), (*intercepts, intercept) = self.coefs_, self.intercepts_
        scale = self._y_scale or 1.0
        return [*coefs, coef / scale], [*intercepts, (intercept - self._y_mean) / scale]


def _check_target(y: ArrayLike, n_rows: int, name: str) -> np.ndarray:
    values = check_array(from_tensor(y), ensure_2d=False, dtype=np.float64, input_name=name)
    check_consistent_length(np.empty(n_rows), values)
    return column_or_1d(values, warn=True)
