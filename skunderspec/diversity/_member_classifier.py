"""One network of an ensemble, as a classifier of its own."""

from copy import copy
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import nn

from skunderspec._evidence import Check, checks_table
from skunderspec._nn.estimator import check_fitted_inputs
from skunderspec._nn.inputs import Matrix
from skunderspec._nn.runtime import OwnDefaultDevice
from skunderspec._saving import Saved
from skunderspec.diversity._members import Members, StoredModules

_INPUT_ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_", "_row_shape", "_input_type")


class MemberClassifier(OwnDefaultDevice, Saved, ClassifierMixin, BaseEstimator):
    """A fitted network that a :class:`~skunderspec.DiverseEnsembleClassifier` hands out.

    It is the ensemble's baseline, one of its members, or a network distilled from several. It
    keeps no reference to the ensemble, and it cannot be fitted again.

    Parameters
    ----------
    device : str or torch.device, default="cpu"
        Where to predict. The CPU stands in for an absent GPU.

    Attributes
    ----------
    members_ : tuple of int
        The members that it stands for. Empty for the baseline.
    checks_ : DataFrame
        What ``select`` or ``distill`` asked of the evidence in choosing it, and the answers.
    module_ : torch.nn.Module
        Only if the ensemble has a ``module``: the trained one. If this network sees only some of
        the features, it is a copy with a hook that replaces the others by their means. If a class
        is rare, another hook adds a constant to the logits. A ``state_dict`` holds neither.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if the ensemble was fitted on a data frame.

    Examples
    --------
    >>> from skunderspec import DiverseEnsembleClassifier
    >>> from skunderspec.datasets import make_redundant_cues
    >>> data = make_redundant_cues(500, n_cues=2, random_state=0)
    >>> ensemble = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    >>> model = ensemble.select(data.X_target[0], data.y_target[0])
    >>> print(f"{model.score(data.X_test[0], data.y_test[0]):.2f}")
    0.99
    """

    _network: Members
    _checks: tuple[Check, ...] = ()
    members_: tuple[int, ...]
    classes_: np.ndarray

    def __init__(self, device: Any = "cpu") -> None:
        self.device = device

    @classmethod
    def _from(cls, ensemble: Any, network: Members, members: tuple[int, ...]) -> Self:
        classifier = cls(ensemble.device)
        for name in vars(ensemble).keys() & _INPUT_ATTRIBUTES:
            setattr(classifier, name, getattr(ensemble, name))
        classifier._network, classifier.members_ = network, members
        return classifier

    def _chosen_by(self, checks: list[Check]) -> Self:
        chosen = copy(self)
        chosen._checks = tuple(checks)
        return chosen

    @property
    def checks_(self) -> pd.DataFrame:
        """A row for each check that the selection made."""
        return checks_table(self._checks)

    @property
    def module_(self) -> nn.Module:
        """The trained module, on the CPU and in evaluation mode."""
        stored = getattr(getattr(self, "_network", None), "networks", None)
        if not isinstance(stored, StoredModules):
            raise AttributeError("Only the networks of an ensemble with module= have a module_.")
        return stored.standing_alone()

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        """Refuse, because only the ensemble knows how this network was made."""
        raise TypeError(
            "A MemberClassifier comes fitted from its ensemble. Wrap it in "
            "sklearn.frozen.FrozenEstimator, or fit a DiverseEnsembleClassifier with X_val and "
            "y_val to repeat the selection."
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, of shape (n_samples, n_classes)."""
        return self._probabilities(self._check(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label, of shape (n_samples,)."""
        codes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[codes]

    def input_gradients(self, X: Any) -> np.ndarray:
        """The logit's gradient with respect to X, in the shape of X."""
        X = self._check(X)
        return self._network.gradients(X, self.device)[0]

    def _probabilities(self, X: Matrix) -> np.ndarray:
        return self._network.probabilities(X, self.device)[0]

    def _check(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return check_fitted_inputs(self, X, has_module=self._network.has_modules)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
