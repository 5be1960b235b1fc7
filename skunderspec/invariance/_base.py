"""What the estimators that train on several environments share: fitting and predicting."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skunderspec._nn.batching import Rows
from skunderspec._nn.inputs import Matrix, check_inputs
from skunderspec._nn.mlp import MLP, mlp_outputs
from skunderspec._nn.runtime import borrowed_global_generator, make_generator, training_device
from skunderspec._nn.scaling import fit_scaling
from skunderspec._nn.settings import NETWORK_RULES
from skunderspec._nn.user_modules import module_outputs
from skunderspec._parameters import AUTO, fit_method, integer, number, one_of
from skunderspec._saving import Saved
from skunderspec._validation import check_groups, check_labels, check_sample_weight, find_classes
from skunderspec.invariance._tasks import Classification, Task
from skunderspec.invariance._trainer import Trainer
from skunderspec.invariance._warnings import (
    warn_if_collapsed,
    warn_of_one_sided,
    warn_of_weak_environments,
)

ENVIRONMENT_NETWORK_RULES = {
    **NETWORK_RULES,
    **{name: AUTO | NETWORK_RULES[name] for name in ("alpha", "learning_rate_init", "max_iter")},
    "penalty_weight": AUTO | number(0),
    "solver": one_of("auto", "lbfgs", "adam"),
    "warm_up": integer(0),
}


class EnvironmentNetwork(Saved, BaseEstimator):
    """A subclass supplies ``_train``, which runs its method's stages on a `Trainer`."""

    __metadata_request__fit: ClassVar = {"groups": True}

    module: Any
    penalty_weight: float | str
    penalty_weight_: float
    device: Any
    random_state: Any

    def _train(self, trainer: Trainer, task: Task) -> None:
        raise NotImplementedError

    def _allows_lbfgs(self) -> bool:
        return True

    def _check_inputs(self, X: Any, *, reset: bool) -> Matrix:
        has_module = self.module is not None if reset else hasattr(self, "module_")
        return check_inputs(self, X, reset=reset, any_shape=has_module, min_rows=2 if reset else 1)

    def _environment_rows(
        self, X: Matrix, y: np.ndarray, weights: np.ndarray, groups: ArrayLike | None
    ) -> Rows:
        self.environments_, codes = check_groups(groups, weights)
        rows = Rows(
            X,
            np.flatnonzero(weights),
            {"y": y, "weight": weights, "environment": codes},
            fit_scaling(X, weights) if self.module is None else None,
            training_device(self.device),
        )
        if groups is not None and self.penalty_weight != 0:
            warn_of_weak_environments(rows, self.environments_)
        return rows

    def _fit_network(self, rows: Rows, task: Task, n_outputs: int, *, binary: bool = False) -> None:
        generator = make_generator(self.random_state)
        built_in = self.module is None
        with nullcontext() if built_in else borrowed_global_generator(generator, rows.device):
            trainer = Trainer(
                self,
                rows,
                generator,
                n_outputs=n_outputs,
                binary=binary,
                allow_lbfgs=self._allows_lbfgs(),
            )
            self._train(trainer, task)
            warn_if_collapsed(trainer.measure(task.gain)["gain"], self.penalty_weight_)
        self.solver_, self.history_, self.n_iter_ = trainer.solver, trainer.history, trainer.n_steps
        if isinstance(trainer.network, MLP):
            self.coefs_, self.intercepts_ = trainer.network.export(rows.scaling)
        else:
            self.module_ = trainer.network.cpu()

    def _outputs(self, X: Any, n_outputs: int, *, binary: bool = False) -> np.ndarray:
        X = self._check_inputs(X, reset=False)
        if hasattr(self, "module_"):
            return module_outputs(self.module_, X, n_outputs, binary=binary, device=self.device)
        return mlp_outputs(self.coefs_, self.intercepts_, X)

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
    ) -> Self:
        """Train on rows from several environments.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows. With ``module``, each row may have any shape.
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.
        groups : array-like of shape (n_samples,), default=None
            Each row's environment. Without it, all rows are one environment, with a warning.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X = self._check_inputs(X, reset=True)
        labels = check_labels(y, X.shape[0])
        weights = check_sample_weight(sample_weight, X.shape[0])
        self.classes_, codes = find_classes(labels, weights)
        rows = self._environment_rows(X, codes, weights, groups)
        if self.penalty_weight != 0:
            warn_of_one_sided(rows, self.environments_)
        self._fit_network(rows, Classification(), self._n_logits(), binary=len(self.classes_) == 2)
        return self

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
