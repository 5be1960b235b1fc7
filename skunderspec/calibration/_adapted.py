"""A frozen model, adapted to a new environment with a few of its labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, gen_batches
from sklearn.utils.validation import check_is_fitted

from skunderspec._columns import frame_columns
from skunderspec._parameters import Rule, fit_method, one_of
from skunderspec._rows import take_rows
from skunderspec._saving import Saved
from skunderspec._table import TableVectorizer, as_table, dense
from skunderspec._tensors import from_tensor
from skunderspec._validation import Environments, quote
from skunderspec._warn import warn
from skunderspec.calibration import _copies, _migrations, _score_types, _scores, _sources
from skunderspec.calibration._base import CLASSIFIER, accept_what_it_does
from skunderspec.calibration._columns_read import find_columns_read
from skunderspec.calibration._correction import PRIORS, Corrections, fit_corrections
from skunderspec.calibration._features import CELLS_PER_BATCH, StandardFeatures
from skunderspec.calibration._libraries import on_host
from skunderspec.calibration._scores import CalibrationRows


def _is_transformer(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "transform") and not isinstance(value, type)


def _stack_rows(first: Any, second: Any) -> Any:
    if sparse.issparse(first):
        return sparse.vstack([first, second], "csr")
    if isinstance(first, pd.DataFrame | pd.Series):
        return pd.concat([first, second], ignore_index=True)
    if isinstance(first, list | tuple):
        return [*first, *second]
    if frame_columns(first):
        return _stack_rows(as_table(first), as_table(second))
    return np.concatenate([from_tensor(first), from_tensor(second)])


class AdaptedClassifier(Saved, ClassifierMixin, BaseEstimator):
    r"""Adapt a trained classifier to a new environment, as far as a few labels from it justify.

    .. math::

        p(y \mid x) = \sum_m w_m \, \mathrm{softmax}(a_m z(x) + b_m + B_m^\top \phi(x))_y

    Here :math:`z` is the model's log-probabilities and :math:`\phi` the standardised features. Each
    correction :math:`m` has normal priors that centre it on the model (:math:`a = 1`,
    :math:`b = 0`, :math:`B = 0`). They range from no change, through a new intercept and slope, to
    a nearly free linear model. The weight :math:`w_m` follows the likelihood of held-out labels.
    The model itself is never trained or changed, and the result is the same in every run.

    Read more in :doc:`/adaptation`.

    Parameters
    ----------
    estimator : classifier or "precomputed"
        A trained classifier in a ``FrozenEstimator``, or a
        :class:`~skunderspec.calibration.ModelAdapter`. It gets ``X`` untouched. With
        "precomputed", ``X`` holds its scores, as for :class:`RobustIsotonicCalibrator`.
    features : {"auto", "passthrough"}, None or transformer, default="auto"
        What the correction may use. "auto" is the columns of ``X`` that the model reads, so a row
        number or the label beside them does no harm. "passthrough" is all the columns. Both take
        numbers, gaps, categories and words, but not dates; a mapping or a Dataset has no columns.
        None is the scores alone. A transformer is fitted without labels, unless it is frozen, and
        its output is used.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the model's order.
    estimator_ : classifier or None
        The model that gives the scores; None if they are precomputed.
    transformer_ : transformer or None
        The fitted copy of ``features``, if that is a transformer.
    held_out_gain_ : float
        How far the Brier score fell on labels that were held out of the correction. It comes from
        four fifths of the labels, and so errs on the low side.
    held_out_gain_se_ : float
        Its standard error, over clusters or rows.
    columns_used_ : list
        The names, or else the positions, of the columns that gave features: those of ``X``, or of
        the transformer's output.
    step_weights_ : dict
        The weights of "none", "intercept and slope" and "features" in the average. They sum to 1.
    mean_change_ : float
        How far it moved: the probability that passed from some classes to others, as a mean over
        the labelled rows. 0 is the model as it is, and 1 the most.
    score_type_ : {"probability", "logit"}
        What the model's scores are.
    score_range_ : ndarray of shape (2,)
        The lowest and highest score of the labelled rows.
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

    References
    ----------
    Steyerberg, Borsboom, van Houwelingen, Eijkemans and Habbema, "Validation and updating of
    predictive logistic regression models: a study on sample size and shrinkage".
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": one_of("precomputed") | CLASSIFIER,
        "features": one_of("auto", "passthrough", None) | Rule("a transformer", _is_transformer),
    }
    __metadata_request__fit: ClassVar = {"clusters": True}
    _migrate = staticmethod(_migrations.migrate_adapted)

    def __init__(self, estimator: Any, *, features: Any = "auto") -> None:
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
        clusters: ArrayLike | None = None,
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
            How much each row matters. Their scale changes nothing.
        X_unlabeled : object like X, or a tuple of one, default=None
            More rows of the new environment. They help to standardise the features, and to fit
            a transformer. In a tuple, a search does not split them.
        clusters : array-like of shape (n_samples,), default=None
            The patient or slide of each row. Each stays in one fold, and counts once as evidence.
            Near copies of a row are treated so without being named.

        Returns
        -------
        self : object
            The fitted classifier.
        """
        labels, weights = _sources.check_targets(y, sample_weight)
        one = Environments(np.array([0]), np.zeros(len(labels), dtype=np.intp))
        frozen = _sources.freeze(self.estimator, type(self).__name__)
        model, rows = _sources.frozen_rows(frozen, X, labels, weights, one)
        _sources.keep_source(self, model, X, rows)
        self.classes_, self.score_type_ = rows.classes, rows.score_type
        rows = replace(rows, units=_copies.units_of_rows(None, clusters, labels)).take(weights > 0)
        if not weights.all() and hasattr(X, "__len__"):
            X = take_rows(X, rows.positions)
        _copies.refuse_counts(rows.scores, rows.labels, rows.codes, rows.weights)
        self.score_range_ = np.array([rows.scores.min(), rows.scores.max()])
        if model is not None:
            rows = replace(rows, units=_copies.units_of_rows(X, rows.units, rows.labels))
        if not rows.has_class.all():
            warn(
                f"No labelled row has class {quote(rows.classes[~rows.has_class])}, which is taken "
                "as a sign that it is rare here. If the rows were not drawn at random, add some."
            )

        self._rescaling_ = _score_types.line_to_log_odds(rows)
        matrix, offsets = self._fit_features(X, rows, X_unlabeled)
        features = dense(matrix) + offsets
        units = (
            _copies.join_near_copies(rows.units, features, rows.labels)
            if model is not None
            else rows.units
        )
        logs, unadapted = self._logs(rows.scores), self._probabilities(rows.scores)
        corrections, gain = fit_corrections(
            logs, features, rows.labels, rows.weights, units, unadapted
        )

        self._corrections_ = corrections._asdict()
        self.held_out_gain_, self.held_out_gain_se_ = gain.mean, gain.error
        self.step_weights_ = {prior.step: 0.0 for prior in PRIORS}
        for prior, weight in zip(PRIORS, corrections.weights, strict=False):
            self.step_weights_[prior.step] += float(weight)
        moved = np.abs(corrections.predict(logs, matrix, offsets) - unadapted).sum(axis=1) / 2
        self.mean_change_ = float(np.average(moved, weights=rows.weights))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities in the new environment, of shape (n_samples, n_classes)."""
        check_is_fitted(self)
        scores, corrections = _sources.new_scores(self, X), Corrections(**self._corrections_)
        logs, matrix = (
            self._logs(scores),
            self._features_.read(self._inputs(X, scores), len(scores)),
        )
        width = matrix.nnz // len(logs) if sparse.issparse(matrix) else matrix.shape[1]
        batches = gen_batches(len(logs), max(CELLS_PER_BATCH // (width + logs.shape[1]), 1))
        standardise = self._features_.standardise
        return np.vstack(
            [corrections.predict(logs[at], *standardise(matrix[at])) for at in batches]
        )

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class in the new environment, of shape (n_samples,)."""
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def _fit_features(
        self, X: Any, rows: CalibrationRows, X_unlabeled: Any
    ) -> tuple[Any, np.ndarray]:
        if isinstance(X_unlabeled, tuple) and len(X_unlabeled) == 1:
            (X_unlabeled,) = X_unlabeled
        self.transformer_, source = None, None if self.features is None else "X"
        if _is_transformer(self.features):
            self.transformer_, source = clone(self.features), "transformer"
            if not isinstance(self.features, FrozenEstimator):
                self.transformer_.fit(
                    on_host(X) if X_unlabeled is None else _stack_rows(X, X_unlabeled)
                )
        elif source and self.estimator_ is None:
            # As a feature, a lone score could only bend the map until it no longer rises.
            source = "scores" if len(self.classes_) > 2 else None
        self._feature_source_ = source
        if X_unlabeled is not None:
            scores = _sources.new_scores(self, X_unlabeled) if source == "scores" else None
            X_unlabeled = self._inputs(X_unlabeled, scores)

        inputs = self._inputs(X, rows.scores)
        vectorizer = TableVectorizer(inputs, rows.units)
        # Every later row lies beyond the labelled dates, where their trend means nothing.
        vectorizer = vectorizer.select(vectorizer.kinds != "date")
        if source == "X" and self.features == "auto":
            read = find_columns_read(self.estimator_, X, vectorizer)
            vectorizer = vectorizer.select(np.isin(vectorizer.columns, read))
        names = vectorizer.column_names
        used = [] if source == "scores" else np.unique(vectorizer.columns).tolist()
        self.columns_used_ = [names[column] if names else column for column in used]
        self._features_ = StandardFeatures(vectorizer, inputs, rows.weights, X_unlabeled)
        return self._features_.standardise(self._features_.read(inputs, len(rows.labels)))

    def _inputs(self, X: Any, scores: Any) -> Any:
        if self._feature_source_ == "scores":
            return self._probabilities(scores)
        if self._feature_source_ == "transformer":
            return self.transformer_.transform(on_host(X))  # type: ignore[union-attr]
        return X if self._feature_source_ else None

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return _scores.to_distribution(_scores.scores_to_probabilities(scores, self.score_type_))

    def _logs(self, scores: np.ndarray) -> np.ndarray:
        """The log-probabilities from which the corrections start."""
        if self.score_type_ == "probability":
            return np.log(self._probabilities(scores).clip(np.finfo(float).tiny))
        logits = _score_types.as_logits(scores)
        if self._rescaling_ is not None:
            logits = self._rescaling_["slope"] * logits + self._rescaling_["intercepts"]
        return log_softmax(logits, axis=1)

    def __sklearn_tags__(self) -> Tags:
        return accept_what_it_does(self.estimator, super().__sklearn_tags__())
