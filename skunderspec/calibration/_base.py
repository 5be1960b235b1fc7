"""What all calibrators share: getting scores out of a model, and applying a fitted map."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.linear_model import LogisticRegression
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted

from skunderspec._parameters import N_JOBS, NONE, Rule, fit_method, integer, one_of
from skunderspec._saving import Saved
from skunderspec._score_columns import find_reversed
from skunderspec._searches import UsesGroups
from skunderspec._validation import quote, warn_of_weak_environments
from skunderspec._warn import warn
from skunderspec.calibration import _json, _migrations, _score_types, _scores, _sources
from skunderspec.calibration._scores import CalibrationRows

# Dual weights below this are the solver's rounding.
_BINDING_WEIGHT = 1e-5


def _is_classifier(value: Any) -> bool:
    gives_scores = hasattr(value, "predict_proba") or hasattr(value, "decision_function")
    return gives_scores and hasattr(value, "fit") and not isinstance(value, type)


def _is_splitter(value: Any) -> bool:
    return not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable))


CLASSIFIER = Rule(
    "a classifier with predict_proba or decision_function (wrap a Booster, a torch module or a "
    "function in skunderspec.calibration.ModelAdapter)",
    _is_classifier,
)


def accept_what_it_does(model: Any, tags: Tags) -> Tags:
    """X reaches the model untouched, so the model decides about sparse rows and NaN."""
    if hasattr(model, "__sklearn_tags__"):
        accepted = get_tags(model).input_tags
        tags.input_tags.sparse, tags.input_tags.allow_nan = accepted.sparse, accepted.allow_nan
    return tags


def warn_of_thin_rows(rows: CalibrationRows, model: Any, has_groups: bool) -> None:
    """Name the classes and environments about which the rows and their scores say little."""
    if len(rows.classes) == 2 and (found := find_reversed(rows.scores, rows.labels, 2)):
        warn(
            f"The scores are read as those of {quote(rows.classes[1:])}, but they are clearly "
            f"lower for that class (AUC {found[1]:.2f}), so no increasing map does better than a "
            "constant. If a high score means a low risk, reverse the scores."
        )
    if not rows.has_class.all():
        hint = " If X holds features and not scores, pass the model as estimator." * (model is None)
        warn(
            f"No calibration row has class {quote(rows.classes[~rows.has_class])}, so the model's "
            f"probability for it cannot be recalibrated. Add rows of every class.{hint}",
        )
    if has_groups:
        warn_of_weak_environments(rows.environments, rows.codes, rows.labels, min_rows=10)


class BaseCalibrator(
    UsesGroups,
    Saved,
    ClassNamePrefixFeaturesOutMixin,
    ClassifierMixin,
    TransformerMixin,
    BaseEstimator,
    metaclass=ABCMeta,
):
    """A subclass says how to fit, apply, write and read its map."""

    __metadata_request__fit: ClassVar = {"groups": True, "clusters": True}
    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": one_of(None, "precomputed") | CLASSIFIER,
        "cv": NONE | integer(2) | Rule("a splitter or a list of splits", _is_splitter),
        "n_jobs": N_JOBS,
    }
    estimator: Any
    cv: Any
    n_jobs: int | None
    environment_weights_: np.ndarray
    _migrate = staticmethod(_migrations.migrate_calibrator)

    @property
    def _needs_log_odds(self) -> bool:
        """Whether the map is meaningless for scores in other units, such as percentages."""
        return False

    @abstractmethod
    def _fit_map(self, rows: CalibrationRows) -> None:
        """Set the map's attributes and ``environment_weights_``."""

    @abstractmethod
    def _apply_map(self, scores: np.ndarray) -> np.ndarray:
        """Map reduced scores to numbers in [0, 1], of the same shape."""

    @abstractmethod
    def _write_map(self) -> dict[str, Any]:
        """The map's entries in the JSON document."""

    @abstractmethod
    def _read_map(self, document: _json.Document) -> None:
        """Set the map's attributes from a JSON document."""

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        **fit_params: Any,
    ) -> Self:
        """Fit the map, and the model too unless it is frozen.

        Parameters
        ----------
        X : object with n_samples rows
            Whatever the model takes, which reaches it untouched; or the precomputed scores.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row matters. Their scale changes nothing in the map.
        groups : array-like of shape (n_samples,), default=None
            The environment of each row. The splitter ``cv`` gets it too. Without it, all rows
            form one environment, with a ``MissingGroupsWarning``.
        clusters : array-like of shape (n_samples,), default=None
            The patient or slide of each row. Cross-fitting keeps each on one side, and shrinkage
            and smoothing count it once. Near copies of a row are treated so without being named.
        **fit_params : dict
            Arguments for the ``fit`` of an unfitted model, or any routed metadata.

        Returns
        -------
        self : object
            The fitted calibrator.
        """
        model, rows = _sources.score_rows(self, X, y, sample_weight, groups, fit_params, clusters)
        if self._needs_log_odds:
            _score_types.require_log_odds(rows)
        warn_of_thin_rows(rows, model, has_groups=groups is not None or len(rows.environments) > 1)
        _sources.keep_source(self, model, X, rows)
        return self._fit_rows(rows)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, of shape (n_samples, n_classes). They need no ``groups``."""
        check_is_fitted(self)
        return _scores.to_distribution(self._apply_map(_sources.new_scores(self, X)))

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest calibrated probability, of shape (n_samples,)."""
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def transform(self, X: Any) -> np.ndarray:
        """The calibrated probabilities as features for a later step, (n_samples, n_classes)."""
        return self.predict_proba(X)

    def calibrate(self, scores: ArrayLike) -> np.ndarray:
        """Apply the fitted map to scores, without the model.

        Parameters
        ----------
        scores : array-like of shape (n_samples, n_classes), or (n_samples,) for two classes
            Probabilities or logits, as ``score_type_`` says. Columns that are named for the
            classes are matched by name, and others are in the order of ``classes_``.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The calibrated probabilities.
        """
        check_is_fitted(self)
        return _scores.to_distribution(
            self._apply_map(_sources.given_scores(self, scores, "scores"))
        )

    def to_json(self, *, environment_names: bool = False) -> str:
        """The fitted map, without the model, as text in the format of :doc:`/json_format`.

        Parameters
        ----------
        environment_names : bool, default=False
            Whether to write the environments' names. Otherwise they are numbered.

        Returns
        -------
        text : str
            The content of the file.
        """
        check_is_fitted(self)
        return _json.write(self, self._write_map(), environment_names)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Load a map that :meth:`to_json` wrote. No code in the text is ever run.

        Parameters
        ----------
        text : str or bytes
            The content of the file.

        Returns
        -------
        calibrator : object
            A fitted calibrator with ``estimator="precomputed"``: it takes the model's scores.
        """
        document = _json.Document.parse(text)
        calibrator = cls(estimator="precomputed")
        document.restore(calibrator)
        calibrator._read_map(document)
        return calibrator

    @property
    def binding_environments_(self) -> np.ndarray:
        """The environments that decide the map, the one with the largest weight first."""
        order = np.argsort(-self.environment_weights_, kind="stable")
        return self.environments_[order[self.environment_weights_[order] > _BINDING_WEIGHT]]

    def _fit_rows(self, rows: CalibrationRows) -> Self:
        self.classes_, self.environments_ = rows.classes, rows.environments
        self.score_type_ = rows.score_type
        self.score_range_ = np.array([rows.scores.min(), rows.scores.max()])
        self._fit_map(rows)
        return self

    @property
    def _n_features_out(self) -> int:
        return len(self.classes_)

    def get_metadata_routing(self) -> MetadataRouter:
        """How ``fit`` shares metadata between itself, an unfitted model and the splitter."""
        request = super().get_metadata_routing()
        return _sources.build_router(type(self).__name__, request, self.estimator, self.cv)

    def __sklearn_tags__(self) -> Tags:
        model = LogisticRegression() if self.estimator is None else self.estimator
        return accept_what_it_does(model, super().__sklearn_tags__())
