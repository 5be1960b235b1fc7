"""What the estimators that train on several environments share: fitting and predicting."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skunderspec._nn import probing
from skunderspec._nn.batching import Rows
from skunderspec._nn.estimator import ModuleEstimator, check_fitted_inputs, unpack_validation_data
from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.mlp import MLP, mlp_outputs, mlp_state
from skunderspec._nn.runtime import training_device
from skunderspec._nn.scale_warning import warn_unless_like
from skunderspec._nn.scaling import Scaling, fit_scaling
from skunderspec._nn.settings import NETWORK_RULES, Settings
from skunderspec._nn.training import Trainer
from skunderspec._nn.user_modules import ACTIVATION_CELLS, module_outputs
from skunderspec._nn.wild_cells import without_wild_rows
from skunderspec._parameters import AUTO, fit_method, integer, number, one_of
from skunderspec._validation import (
    check_groups,
    check_labels,
    check_sample_weight,
    encode_groups,
    encode_labels,
    find_classes,
)
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._plan import Plan
from skunderspec.invariance._row_weights import count_draws
from skunderspec.invariance._tasks import Classification
from skunderspec.invariance._warnings import (
    warn_of_one_sided,
    warn_of_weak_environments,
)

ENVIRONMENT_NETWORK_RULES = {
    **NETWORK_RULES,
    **{name: AUTO | NETWORK_RULES[name] for name in ("alpha", "learning_rate_init", "max_iter")},
    "penalty_weight": AUTO | number(0),
    "solver": one_of("auto", "lbfgs", "adam"),
    "warm_up": integer(0),
    "chunk_size": AUTO | integer(1),
}


class EnvironmentNetwork(ModuleEstimator):
    """A subclass supplies ``_train``, which runs its method's stages on a `Learner`."""

    __metadata_request__fit: ClassVar = {"groups": True, "validation_data": True}

    penalty_weight: float | str
    penalty_weight_: float
    device: Any
    # What a warm start keeps beside the weights.
    _plan: Plan | None = None
    _scaling: Scaling | None = None

    def _train(self, trainer: Trainer, problem: Problem) -> Learner:
        raise NotImplementedError

    def _learner(
        self,
        trainer: Trainer,
        problem: Problem,
        *,
        penalised: bool,
        start: dict[str, Tensor] | None = None,
    ) -> Learner:
        """For the final fit. It continues from the last fit if that is wanted, or ``start``."""
        if self._is_warm:
            start = self._earlier_weights()
        earlier = self._plan if self._is_warm else None
        learner = Learner(trainer, problem, penalised=penalised, weights=start, earlier=earlier)
        if trainer.n_classes and not learner.is_built_in:
            x = probing.first_rows(learner.network, problem.rows)
            probing.warn_if_squashed(learner.network, x)
        return learner

    def _check_weights(self, X: Matrix, sample_weight: ArrayLike | None) -> np.ndarray:
        weights = check_sample_weight(sample_weight, X.shape[0])
        if self.module is not None:
            return weights
        return without_wild_rows(X, weights, getattr(self, "feature_names_in_", None))

    def _warn_of_environments(self, rows: Rows) -> None:
        warn_of_weak_environments(rows, self.environments_)

    def _encode_target(self, y: ArrayLike, n_rows: int, name: str) -> np.ndarray:
        """More labels or targets, in the form of the training ones."""
        raise NotImplementedError

    def _allows_lbfgs(self) -> bool:
        return True

    def _environment_rows(
        self, X: Matrix, y: np.ndarray, weights: np.ndarray, groups: ArrayLike | None
    ) -> Rows:
        self.environments_, codes = check_groups(groups, weights)
        if self.module is not None:
            self._scaling = None
        elif not self._is_warm or self._scaling is None:
            self._scaling = fit_scaling(X, weights)
        columns = {"y": y, "weight": weights, "environment": codes}
        device = training_device(self.device)
        rows = count_draws(Rows(X, np.flatnonzero(weights), columns, self._scaling, device))
        if groups is not None and self.penalty_weight != 0:
            self._warn_of_environments(rows)
        return rows

    def _validation_rows(self, like: Rows, validation_data: Any) -> Rows:
        X, y, groups = unpack_validation_data(validation_data)
        X = check_fitted_inputs(self, X, has_module=self.module is not None, name="validation_data")
        warn_unless_like(X, "validation_data", like.X)
        n_rows = X.shape[0]
        codes = np.zeros(n_rows, dtype=np.intp)
        if groups is not None:
            codes = encode_groups(groups, n_rows, "groups of validation_data").codes
        y = self._encode_target(y, n_rows, "y of validation_data")
        ones = np.ones(n_rows)
        columns = {"y": y, "weight": ones, "repeats": ones, "environment": codes}
        return replace(like, X=X, index=np.arange(n_rows), columns=columns)

    def _fit_network(self, problem: Problem, validation_data: Any) -> None:
        rows = problem.rows
        problem = replace(problem, allow_lbfgs=self._allows_lbfgs())
        if validation_data is not None:
            problem = replace(problem, validation=self._validation_rows(rows, validation_data))
        n_classes = len(getattr(self, "classes_", ()))
        trainer = Trainer(Settings.of(self), self._make_generator(), rows.device, n_classes)
        learner = self._train(trainer, problem)
        network = learner.release()
        self._plan, self.solver_ = learner.plan, learner.plan.solver
        self._record(trainer)
        if isinstance(network, MLP):
            self.coefs_, self.intercepts_ = network.export(rows.scaling)
        else:
            self.module_ = network.cpu()

    def _earlier_weights(self) -> dict[str, Tensor]:
        """A change between a module and a built-in network gives none, which loading refuses."""
        if self._scaling is None:
            return self.module_.state_dict() if hasattr(self, "module_") else {}
        return mlp_state(*self._earlier_layers(), self._scaling) if hasattr(self, "coefs_") else {}

    def _earlier_layers(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return self.coefs_, self.intercepts_

    def _outputs(self, X: Any, n_outputs: int, *, binary: bool = False) -> np.ndarray:
        X = check_fitted_inputs(self, X, has_module=hasattr(self, "module_"))
        if not hasattr(self, "module_"):
            return mlp_outputs(self.coefs_, self.intercepts_, X)
        cells = ACTIVATION_CELLS
        if self._plan is not None and self._plan.chunk_size:
            cells = max(cells, CHUNK_CELLS // self._plan.chunk_size)
        options = {"binary": binary, "device": self.device, "cells_per_row": cells}
        return module_outputs(self.module_, X, n_outputs, **options)

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        if len(getattr(self, "coefs_", ())) != 1:
            raise AttributeError(
                "Only a linear model has coef_ and intercept_. Fit with hidden_layer_sizes=() and "
                "no module, or read coefs_ and intercepts_, or module_."
            )
        return self.coefs_[0].T, self.intercepts_[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class EnvironmentClassifier(ClassifierMixin, EnvironmentNetwork):
    """Labels in, probabilities out. Two classes share a single logit."""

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
            Class labels.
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
        labels = check_labels(y, X.shape[0])
        weights = self._check_weights(X, sample_weight)
        if self._is_warm:
            codes = self._encode_target(labels, len(labels), "y")
        else:
            self.classes_, codes = find_classes(labels, weights)
        rows = self._environment_rows(X, codes, weights, groups)
        task = Classification(np.bincount(codes, weights / weights.sum(), len(self.classes_)))
        problem = Problem(rows, task, self._n_logits(), binary=len(self.classes_) == 2)
        self._fit_network(problem, validation_data)
        return self

    def _warn_of_environments(self, rows: Rows) -> None:
        super()._warn_of_environments(rows)
        warn_of_one_sided(rows, self.environments_)

    def _encode_target(self, y: ArrayLike, n_rows: int, name: str) -> np.ndarray:
        return encode_labels(y, self.classes_, n_rows, name)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute the logits.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows from any environment.

        Returns
        -------
        logits : ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the log odds of ``classes_[1]``.
        """
        check_is_fitted(self)
        binary = len(self.classes_) == 2
        logits = self._outputs(X, self._n_logits(), binary=binary)
        return logits[:, 0] if binary else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows from any environment.

        Returns
        -------
        proba : ndarray of shape (n_samples, n_classes)
            Columns in the order of ``classes_``.
        """
        return softmax(self._class_logits(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows from any environment.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Values from ``classes_``.
        """
        best = self._class_logits(X).argmax(axis=1)
        return self.classes_[best]

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's weights in the units of X: (1 or n_classes, n_features)."""
        return self._linear_layer()[0]

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's intercepts: (1,) or (n_classes,)."""
        return self._linear_layer()[1]

    def _n_logits(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _class_logits(self, X: ArrayLike) -> np.ndarray:
        logits = self.decision_function(X)
        return np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits
