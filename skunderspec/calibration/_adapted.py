"""A frozen model, adapted to a new environment with a few of its labels."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skunderspec._parameters import Rule, fit_method, one_of
from skunderspec._rows import take_rows
from skunderspec._saving import Saved
from skunderspec._validation import Environments, quote
from skunderspec._warn import warn
from skunderspec.calibration import _scores, _sources, _warnings
from skunderspec.calibration._base import CLASSIFIER, accept_what_it_does
from skunderspec.calibration._correction import PRIORS, Corrections, fit_corrections
from skunderspec.calibration._features import FeatureEncoder, stack_rows


def _is_transformer(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "transform") and not isinstance(value, type)


class AdaptedClassifier(Saved, ClassifierMixin, BaseEstimator):
    """Adapt a trained classifier to a new environment, as far as a few labels from it justify.

    There are three steps away from the model: none; a new intercept and slope for its logits; and
    a linear correction from the features as well. Each is fitted under priors that centre it on
    the model, and the prediction is their average, weighted by how well they predict labels that
    were held out. The model itself is never trained or changed, and nothing is random.

    Read more in :doc:`/adaptation`.

    Parameters
    ----------
    estimator : classifier or "precomputed"
        A trained classifier in a ``FrozenEstimator``, or a
        :class:`~skunderspec.calibration.ModelAdapter`. It gets ``X`` untouched. With
        "precomputed", ``X`` holds its scores, as for :class:`RobustIsotonicCalibrator`.
    features : "passthrough", None or transformer, default="passthrough"
        What the correction may use. "passthrough" is the columns of ``X``: numbers, with gaps at
        the mean, and the values and words of text. A mapping or a Dataset has no columns. None is
        the scores alone. A transformer is fitted without labels, unless it is frozen, and its
        output is used.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the model's order.
    estimator_ : classifier or None
        The model that gives the scores; None if they are precomputed.
    transformer_ : transformer or None
        The fitted copy of ``features``, if that is a transformer.
    step_weights_ : dict
        The weights of "none", "intercept and slope" and "features" in the average. They sum to 1.
    mean_change_ : float
        How far it moved: the probability that passed from some classes to others, as a mean over
        the labelled rows. 0 is the model as it is, and 1 the most.
    score_type_ : {"probability", "logit"}
        What the model's scores are.
    n_features_in_ : int
        The number of columns of ``X``, where it is known.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, where they are known.

    See Also
    --------
    skunderspec.calibration.shift_prevalence : For a known prevalence and no labels.
    RobustLogisticCalibrator : One map for several environments.

    Examples
    --------
    In the new environment the second feature counts too:

    >>> import numpy as np
    >>> from sklearn.frozen import FrozenEstimator
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec import AdaptedClassifier
    >>> X_old, X_new = np.random.default_rng(0).normal(size=(2, 2000, 4))
    >>> model = LogisticRegression().fit(X_old, X_old[:, 0] > 0)
    >>> y_new = X_new[:, 0] + X_new[:, 1] > 0
    >>> adapted = AdaptedClassifier(FrozenEstimator(model)).fit(X_new[:40], y_new[:40])
    >>> print(f"{model.score(X_new[40:], y_new[40:]):.2f}")
    0.74
    >>> print(f"{adapted.score(X_new[40:], y_new[40:]):.2f}")
    0.97
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": one_of("precomputed") | CLASSIFIER,
        "features": one_of("passthrough", None) | Rule("a transformer", _is_transformer),
    }

    def __init__(self, estimator: Any, *, features: Any = "passthrough") -> None:
        self.estimator = estimator
        self.features = features

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_unlabeled: Any = None,
    ) -> Self:
        """Fit the corrections, and weigh them.

        Parameters
        ----------
        X : object with n_samples rows
            Labelled rows of the new environment, drawn at random, which the model was not trained
            on; or their precomputed scores.
        y : array-like of shape (n_samples,)
            Their labels. Classes may be absent.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts. Weights that average less than 1 are scaled up to 1.
        X_unlabeled : object like X, or a tuple of one, default=None
            More rows of the new environment. They help to standardise the features, and to fit
            a transformer. In a tuple, a search does not split them.

        Returns
        -------
        self : object
            The fitted classifier.
        """
        labels, weights = _sources.check_targets(y, sample_weight)
        one = Environments(np.array([0]), np.zeros(len(labels), dtype=np.intp))
        frozen = _sources.freeze(self.estimator, type(self).__name__)
        model, rows = _sources.frozen_rows(frozen, X, labels, weights, one)
        _sources.keep_source(self, model, X)
        self._uses_features_ = self.features is not None
        self._check_columns(X, reset=True)
        self.classes_, self.score_type_ = rows.classes, rows.score_type
        if not weights.all():
            rows = rows.take(weights > 0)
            if hasattr(X, "__len__"):
                X = take_rows(X, np.flatnonzero(weights))
        if not rows.has_class.all():
            warn(
                f"No labelled row has class {quote(rows.classes[~rows.has_class])}, which is taken "
                "as a sign that it is rare here. If the rows were not drawn at random, add some."
            )

        probabilities = self._distribution(rows.scores)
        features = self._fit_features(X, probabilities, rows.weights, X_unlabeled)
        corrections = fit_corrections(probabilities, features, rows.labels, rows.weights)
        self._corrections_ = corrections._asdict()
        self.step_weights_ = {prior.step: 0.0 for prior in PRIORS}
        for prior, weight in zip(PRIORS, corrections.weights, strict=False):
            self.step_weights_[prior.step] += float(weight)
        moved = np.abs(corrections.predict(probabilities, features) - probabilities).sum(axis=1) / 2
        self.mean_change_ = float(np.average(moved, weights=rows.weights))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities in the new environment, of shape (n_samples, n_classes)."""
        check_is_fitted(self)
        probabilities = self._model_probabilities(X)
        self._check_columns(X)
        corrections = Corrections(**self._corrections_)
        batches = self._features_.batches(self._inputs(X, probabilities), len(probabilities))
        return np.vstack([corrections.predict(probabilities[rows], x) for rows, x in batches])

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class in the new environment, of shape (n_samples,)."""
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def _fit_features(
        self, X: Any, probabilities: np.ndarray, weights: np.ndarray, X_unlabeled: Any
    ) -> np.ndarray:
        if isinstance(X_unlabeled, tuple) and len(X_unlabeled) == 1:
            (X_unlabeled,) = X_unlabeled
        if X_unlabeled is not None:
            self._check_columns(X_unlabeled)
        self.transformer_ = None
        if _is_transformer(self.features):
            self.transformer_ = clone(self.features)
            if not isinstance(self.features, FrozenEstimator):
                self.transformer_.fit(X if X_unlabeled is None else stack_rows(X, X_unlabeled))
        if X_unlabeled is not None:
            scored = self._model_probabilities(X_unlabeled) if self.estimator_ is None else None
            X_unlabeled = self._inputs(X_unlabeled, scored)
        inputs = self._inputs(X, probabilities)
        self._features_ = FeatureEncoder(inputs, weights, X_unlabeled)
        return np.vstack([batch for _, batch in self._features_.batches(inputs, len(weights))])

    def _check_columns(self, X: Any, reset: bool = False) -> None:
        """The correction reads columns by position, even where the model finds them by name."""
        if self._uses_features_ and self.estimator_ is not None and _sources.has_columns(X):
            validate_data(self, X, reset=reset, skip_check_array=True)

    def _inputs(self, X: Any, probabilities: np.ndarray | None) -> Any:
        if self.transformer_ is not None:
            return self.transformer_.transform(X)
        if not self._uses_features_:
            return None
        return probabilities if self.estimator_ is None else X

    def _model_probabilities(self, X: Any) -> np.ndarray:
        scores = _sources.new_scores(self, X)
        scores = _scores.reduce_columns(scores, self.score_type_, len(self.classes_))
        if self.score_type_ == "probability":
            _warnings.warn_unless_probabilities(scores)
        return self._distribution(scores)

    def _distribution(self, scores: np.ndarray) -> np.ndarray:
        return _scores.to_distribution(_scores.to_probabilities(scores, self.score_type_))

    def __sklearn_tags__(self) -> Tags:
        return accept_what_it_does(self.estimator, super().__sklearn_tags__())
