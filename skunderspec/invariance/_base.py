"""What the estimators that train on several environments share: checking inputs, and predicting."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skunderspec._nn.batching import Rows
from skunderspec._nn.estimator import ModuleEstimator, check_fitted_inputs, unpack_validation_data
from skunderspec._nn.inputs import CHUNK_CELLS, Matrix
from skunderspec._nn.mlp import MLP, mlp_outputs, mlp_state
from skunderspec._nn.runtime import training_device
from skunderspec._nn.scale_warning import warn_unless_like
from skunderspec._nn.scaling import Scaling, fit_scaling
from skunderspec._nn.schedule import Schedule
from skunderspec._nn.settings import NETWORK_RULES, Settings
from skunderspec._nn.training import Trainer
from skunderspec._nn.user_modules import ACTIVATION_CELLS, module_outputs
from skunderspec._parameters import AUTO, integer, number, one_of
from skunderspec._searches import UsesGroups
from skunderspec._validation import (
    check_groups,
    check_labels,
    check_sample_weight,
    encode_groups,
    encode_labels,
    find_classes,
    warn_of_weak_environments,
)
from skunderspec.invariance._learner import Learner, Problem
from skunderspec.invariance._row_weights import MIN_ROWS, columns_of, count_draws
from skunderspec.invariance._tasks import Classification, Task

ENVIRONMENT_NETWORK_RULES = {
    **NETWORK_RULES,
    **{name: AUTO | NETWORK_RULES[name] for name in ("alpha", "learning_rate_init", "max_iter")},
    "penalty_weight": AUTO | number(0),
    "solver": one_of("auto", "lbfgs", "adam"),
    "warm_up": integer(0),
    "chunk_size": AUTO | integer(1),
}


class EnvironmentNetwork(UsesGroups, ModuleEstimator):
    """Turns the arguments of ``fit`` into a `Problem`, and keeps the network that solves it."""

    __metadata_request__fit: ClassVar = {"groups": True, "validation_data": True}

    penalty_weight: float | str
    device: Any
    # What a warm start keeps beside the weights.
    _plan: Schedule | None = None
    _scaling: Scaling | None = None

    def _encode_target(self, y: ArrayLike, n_rows: int, name: str) -> np.ndarray:
        """More labels or targets, in the form of the training ones."""
        raise NotImplementedError

    def _make_problem(
        self,
        X: Matrix,
        y: np.ndarray,
        task: Task,
        weights: np.ndarray,
        groups: ArrayLike | None,
        clusters: ArrayLike | None,
        validation_data: Any,
    ) -> Problem:
        self.environments_, codes = check_groups(groups, weights)
        earlier = self._scaling if self._is_warm else None
        self._scaling = fit_scaling(X, weights, y, earlier) if self.module is None else None
        index = np.flatnonzero(weights)
        columns = {
            "y": y,
            "weight": weights / min(1.0, weights[index].mean()),
            "environment": codes,
            "cluster": np.arange(len(y)),
        }
        if clusters is not None:
            columns["cluster"] = encode_groups(clusters, len(y), "clusters").codes
        rows = count_draws(Rows(X, index, columns, self._scaling, training_device(self.device)))
        validation = (
            None if validation_data is None else self._validation_rows(rows, validation_data)
        )
        if not self._is_warm:
            return Problem(rows, task, validation)
        return Problem(rows, task, validation, self._earlier_weights(earlier), self._plan)

    def _warn_of_environments(self, rows: Rows, groups: ArrayLike | None) -> None:
        if groups is not None and self.penalty_weight != 0:
            codes, y = columns_of(rows, "environment", "y")
            classes = y if hasattr(self, "classes_") else None
            warn_of_weak_environments(self.environments_, codes, classes, min_rows=MIN_ROWS)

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

    def _make_trainer(self, problem: Problem) -> Trainer:
        n_classes = len(getattr(self, "classes_", ()))
        return Trainer(Settings.of(self), self._make_generator(), problem.rows.device, n_classes)

    def _keep(self, learner: Learner) -> None:
        network, self.penalty_weight_ = learner.release(), learner.penalty_weight
        self._plan, self.solver_ = learner.plan, learner.plan.solver
        if isinstance(network, MLP):
            self.coefs_, self.intercepts_ = network.export(self._scaling)
        else:
            self.module_ = network.cpu()
        self._record(learner.trainer)

    def _earlier_weights(self, scaling: Scaling | None) -> dict[str, Tensor]:
        """A change between a module and a built-in network gives none, which loading refuses.

        They are for the earlier ``scaling``, so a column that has grown does not swamp the others.
        """
        if self._scaling is None:
            return self.module_.state_dict() if hasattr(self, "module_") else {}
        if not hasattr(self, "coefs_"):
            return {}
        return mlp_state(*self._earlier_layers(), scaling or self._scaling)

    def _earlier_layers(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return self.coefs_, self.intercepts_

    def _outputs(self, X: Any, n_outputs: int, *, binary: bool = False) -> np.ndarray:
        X = check_fitted_inputs(self, X, has_module=hasattr(self, "module_"))
        if not hasattr(self, "module_"):
            return mlp_outputs(self.coefs_, self.intercepts_, X, self._scaling)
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


class LogitsMixin(ClassifierMixin):
    """Labels in, probabilities out, for an `EnvironmentNetwork`. Two classes share one logit."""

    def _check_problem(self, X: Any, y: Any, sample_weight: Any, *others: Any) -> Problem:
        X = self._check_training_inputs(X)
        labels = check_labels(y, X.shape[0])
        weights = check_sample_weight(sample_weight, X.shape[0])
        if self._is_warm:
            codes = self._encode_target(labels, len(labels), "y")
        else:
            self.classes_, codes = find_classes(labels, weights)
        task = Classification(np.bincount(codes, weights / weights.sum(), len(self.classes_)))
        return self._make_problem(X, codes, task, weights, *others)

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
        logits = self._outputs(X, 1 if binary else len(self.classes_), binary=binary)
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

    def _class_logits(self, X: ArrayLike) -> np.ndarray:
        logits = self.decision_function(X)
        return np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits
