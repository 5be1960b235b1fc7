"""A regressor trained so that its errors look alike in every environment."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from skunderspec._nn.bounds import refuse_coded_targets
from skunderspec._parameters import fit_method
from skunderspec._tensors import from_tensor
from skunderspec._validation import check_sample_weight
from skunderspec.invariance._automatic import decide
from skunderspec.invariance._base import ENVIRONMENT_NETWORK_RULES, EnvironmentNetwork
from skunderspec.invariance._clove import CLOVE_RULES, CLOvE
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._migrations import migrate_clove
from skunderspec.invariance._tasks import Regression


class CLOvERegressor(RegressorMixin, EnvironmentNetwork):
    """A regressor that ignores spurious features by keeping its errors alike in every environment.

    It minimises the Calibration Loss Over Environments::

        log(rmse) + penalty_weight * (mean_e ||mu_e - mu||^2 + shared_weight * ||mu||^2)

    Here ``mu_e`` is the mean over environment e of ``error * k(prediction, .)`` for a kernel k,
    and ``mu`` is the mean of the ``mu_e``. A second term asks that the errors have the same size
    in every environment, so the penalty assumes that the target is equally noisy in all.

    By default it acts only where held-out rows show a shortcut and its removal. Otherwise the
    result is the plain model. Read more in the :doc:`guide </invariance>`.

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
        weight is a tenth of the effective rows in a batch. Otherwise it is 0, and a linear model
        may still drop a column or a few directions that the held-out rows show to be unstable.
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
        scaled inputs, whatever the weights' scale, and 0 for a ``module``.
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
        Unless the penalty was in use, the trials run again.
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
    outcome_ : {"no shortcut", "not removed", "removed"} or None
        What ``penalty_weight="auto"`` concluded. "not removed" means that the model relies on
        something whose relation to y differs between environments, but that no trial was rid of
        it. None if the weight was a number.
    shortcut_found_ : bool or None
        Whether the outcome is "removed". If not, the model is that of ``penalty_weight=0``.
    checks_ : DataFrame or None
        The reasons: each check of each trial, with its value and whether it passed, failed or was
        not reached.
    evidence_ : DataFrame or None
        A summary, with a row for each trial that was trained or that passed. ``p_value`` tests
        that its calibration is the same in all environments, intercepts aside. ``differences``
        and ``skill`` are the shares of the differences left and of the fit kept. ``collapsed``
        marks a model that the penalty shrank towards a constant.
    penalty_weight_ : float
        The weight that was used. It is 0 if a linear model removed the shortcut without a penalty.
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

    References
    ----------
    Wald, Feder, Greenfeld and Shalit, "On Calibration and Out-of-Domain Generalization".
    """

    __metadata_request__fit: ClassVar = {"clusters": True}
    _rules: ClassVar = ENVIRONMENT_NETWORK_RULES | CLOVE_RULES
    _migrate = staticmethod(migrate_clove)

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
        clusters: ArrayLike | None = None,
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
        clusters : array-like of shape (n_samples,), default=None
            The patient, slide or other unit that each row belongs to. Its rows stay on one side
            of every split, and count as one piece of evidence. So do near copies of a row.
        validation_data : tuple, default=None
            ``(X, y)`` or ``(X, y, groups)``, rows of your own for early stopping and callbacks.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        problem = self._check_problem(X, y, sample_weight, groups, clusters, validation_data)
        self._warn_of_environments(problem.rows, groups)
        method = CLOvE(self.kernel, self.shared_weight, self.warm_up)
        trainer = self._make_trainer(problem)
        decision = decide(self, method, trainer, problem)
        self._keep(method.train(trainer, problem, decision.remedy, decision.start))
        decision.record_in(self)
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

    def _check_problem(self, X: Any, y: Any, sample_weight: Any, *others: Any) -> Problem:
        X = self._check_training_inputs(X)
        weights = check_sample_weight(sample_weight, X.shape[0])
        if y is None:
            raise ValueError("CLOvERegressor requires y to be passed, but the target y is None.")
        values = _check_target(y, len(weights), "y")
        refuse_coded_targets(values[weights > 0])
        self._y_mean = float(np.average(values, weights=weights))
        deviations = np.where(weights > 0, values - self._y_mean, 0.0)
        self._y_scale = float(np.sqrt(np.average(deviations**2, weights=weights)))
        scale = self._y_scale or 1.0
        # A user's module predicts in the units of y, as it did if it was trained before.
        task = Regression() if self.module is None else Regression(self._y_mean, scale)
        return self._make_problem(X, deviations / scale, task, weights, *others)

    def _keep(self, learner: Learner) -> None:
        super()._keep(learner)
        if self.module is None:
            self.coefs_[-1] *= self._y_scale
            self.intercepts_[-1] = self.intercepts_[-1] * self._y_scale + self._y_mean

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
