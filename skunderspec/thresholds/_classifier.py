"""A model, and the threshold on its scores that reaches a target at a new site."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted

from skunderspec._evidence import find_units
from skunderspec._parameters import Rule, fit_method, one_of
from skunderspec._saving import Saved
from skunderspec._score_columns import read_scores, refuse_unlikely
from skunderspec._searches import UsesGroups
from skunderspec._validation import encode_groups
from skunderspec.calibration import _scores, _sources
from skunderspec.calibration._base import CLASSIFIER, BaseCalibrator, accept_what_it_does
from skunderspec.calibration._scores import CalibrationRows
from skunderspec.exceptions import MissingGroupsWarning
from skunderspec.thresholds._positive import (
    binary_labels,
    is_one_column,
    of_class,
    position_of,
    positive_label,
)
from skunderspec.thresholds._robust import RULES, robust_threshold
from skunderspec.thresholds._sites import Goal, cautious_rank

_SATURATED = 30  # beyond this logit, different scores round to one probability


class RobustThresholdClassifier(UsesGroups, Saved, ClassifierMixin, BaseEstimator):
    r"""Set the threshold that reaches a target at a new site, with a stated confidence.

    .. math::

        \text{threshold} = t_{(r)}, \qquad r = \lfloor (1 - \text{confidence})(k + 1) \rfloor

    Here :math:`t_{(r)}` is the :math:`r`-th most cautious of the thresholds at which each of
    :math:`k` known sites just reaches the target. A new site that is drawn like the known ones then
    reaches it too, with that confidence. A confidence of 0.9 takes 9 sites. Given the new site's
    unlabeled rows, the same rule corrects the threshold that their scores imply, which usually
    costs less in the other measures. Without ``groups``, the promise is for new rows of the same
    site, from a binomial bound.

    Read more in :doc:`/thresholds`.

    Parameters
    ----------
    estimator : classifier or "precomputed"
        A model of two classes, given :ref:`as for a calibrator <score-sources>`. An unfitted one,
        which may be an :class:`AdaptedClassifier`, is cross-fitted and then trained on all rows.
        A frozen one must not have been trained or adapted on these rows or sites.
    metric : {"sensitivity", "specificity", "ppv", "npv"}, default="sensitivity"
        The measure that must reach the target. The last two are the predictive values.
    target : float, default=0.9
        The least value that it may have.
    confidence : float, default=0.9
        The chance that it does.
    pos_label : label, default=None
        The class to flag. By default ``classes_[1]``, unless that is a name such as "healthy"
        and clearly the more common, which is refused. A single column of precomputed scores is this
        class's.
    cv : int, splitter or list of splits, default=None
        How an unfitted model is cross-fitted. By default whole sites are held out, in five folds.
    n_jobs : int, default=None
        How many folds are fitted at once.

    Attributes
    ----------
    threshold_ : float
        A row is flagged if its score for ``pos_label_`` is at least this. The score is the column
        of :meth:`predict_proba`. Precomputed scores keep their own units, as does a model's
        ``decision_function`` if it has no probabilities or they would round to 1.
    score_type_ : {"probability", "logit"}
        What the model gives.
    result_ : ~skunderspec.thresholds.RobustThreshold
        The promise and its price in the other measures, at each known site. Print it.
    pos_label_ : label
        The class that is flagged.
    classes_ : ndarray of shape (2,)
        The labels, in the model's order.
    environments_ : ndarray of shape (n_environments,)
        The known sites, sorted.
    estimator_ : classifier or None
        The model that gives the scores; None if they are precomputed.
    n_features_in_ : int
        The number of columns of ``X``, where it is known.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, where they are known.

    See Also
    --------
    skunderspec.thresholds.robust_threshold : The same as a function of scores.
    sklearn.model_selection.TunedThresholdClassifierCV : The best threshold for the pooled rows.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.metrics import recall_score
    >>> from skunderspec import RobustThresholdClassifier
    >>> rng = np.random.default_rng(0)
    >>> sites, y = np.arange(10_000) % 10, rng.random(10_000) < 0.3
    >>> X = rng.normal(2 * y + rng.normal(0, 0.4, 10)[sites])[:, None]
    >>> known = sites < 9
    >>> model = RobustThresholdClassifier(LogisticRegression(), target=0.9)
    >>> model = model.fit(X[known], y[known], groups=sites[known])
    >>> recall_score(y[~known], model.predict(X[~known])) >= 0.9
    True

    References
    ----------
    Angelopoulos and Bates, "A Gentle Introduction to Conformal Prediction and Distribution-Free
    Uncertainty Quantification".

    Tong, Feng and Li, "Neyman-Pearson classification algorithms and NP receiver operating
    characteristics".

    Angelopoulos, Bates, Candès, Jordan and Lei, "Learn then Test: Calibrating Predictive Algorithms
    to Achieve Risk Control".

    Hanson and Koopmans, "Tolerance Limits for the Class of Distributions with Increasing Hazard
    Rates".
    """

    __metadata_request__fit: ClassVar = {"groups": True, "clusters": True}
    _rules: ClassVar[dict[str, Rule]] = (
        BaseCalibrator._rules | RULES | {"estimator": one_of("precomputed") | CLASSIFIER}
    )

    def __init__(
        self,
        estimator: Any,
        *,
        metric: str = "sensitivity",
        target: float = 0.9,
        confidence: float = 0.9,
        pos_label: Any = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.metric = metric
        self.target = target
        self.confidence = confidence
        self.pos_label = pos_label
        self.cv = cv
        self.n_jobs = n_jobs

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_unlabeled: Any = None,
        clusters: ArrayLike | None = None,
        **fit_params: Any,
    ) -> Self:
        """Find the threshold, and train the model too unless it is frozen.

        Parameters
        ----------
        X : object with n_samples rows
            Whatever the model takes, which reaches it untouched; or the precomputed scores.
        y : array-like of shape (n_samples,)
            Labels of two classes.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row matters within its site. Their scale does not move the threshold.
        groups : array-like of shape (n_samples,), default=None
            The site of each row. Without it, the promise is for new rows of the same site.
        X_unlabeled : object like X, or a tuple of one, default=None
            Rows of one new site, drawn at random. The threshold is then for that site alone. In a
            tuple, a search does not split them.
        clusters : array-like of shape (n_samples,), default=None
            The patient or slide of each row. Each stays in one fold and counts once, as near copies
            of a row do without being named.
        **fit_params : dict
            Arguments for the ``fit`` of an unfitted model, or any routed metadata.

        Returns
        -------
        self : object
            The fitted classifier.
        """
        rows, position = self._fit_model(X, y, sample_weight, groups, clusters, fit_params)
        if isinstance(X_unlabeled, tuple) and len(X_unlabeled) == 1:
            (X_unlabeled,) = X_unlabeled
        has_groups = groups is not None or len(rows.environments) > 1  # they may come by an alias
        has_features = X_unlabeled is not None and self.estimator_ is not None
        self.result_ = robust_threshold(
            rows.labels == position,
            self._of_class(rows.scores, position),
            groups=rows.environments[rows.codes] if has_groups else None,
            y_score_new=None if X_unlabeled is None else self._score(X_unlabeled),
            metric=self.metric,
            target=self.target,
            confidence=self.confidence,
            sample_weight=rows.weights,
            clusters=rows.units,
            clusters_new=find_units(X_unlabeled) if has_features else None,
        )
        self.threshold_, self.environments_ = self.result_.threshold, rows.environments
        return self

    def predict(self, X: Any) -> np.ndarray:
        """``pos_label_`` where the score reaches ``threshold_``, and else the other label."""
        check_is_fitted(self)
        is_second = (self._score(X) >= self.threshold_) == (self.pos_label_ == self.classes_[1])
        return self.classes_[is_second.astype(int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The model's probabilities, (n_samples, 2). Other scores are read as logits."""
        check_is_fitted(self)
        scores = self._score(X)
        p = scores if self._uses_probabilities_ else expit(scores)
        return np.column_stack([1 - p, p] if self.pos_label_ == self.classes_[1] else [p, 1 - p])

    def _fit_model(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, clusters: Any, params: dict
    ) -> tuple[CalibrationRows, int]:
        """The rows' held-out scores, and the position of the positive class in their classes."""
        labels, _ = _sources.check_targets(y, None)
        found, pos_label, coded = _scores.distinct(labels), self.pos_label, labels
        if len(found) > 2:
            position_of(None, found)
        if groups is not None:  # refuse too few sites before a model is trained
            n_sites = len(encode_groups(groups, len(labels)).names)
            cautious_rank(n_sites, n_sites, Goal(self.metric, self.target, self.confidence))
        if isinstance(self.estimator, str):
            coded, pos_label = binary_labels(labels, X, pos_label)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MissingGroupsWarning)  # that is another promise here
            model, rows = _sources.score_rows(
                self, X, coded, sample_weight, groups, params, clusters, by_site=True
            )
        _sources.keep_source(self, model, X, rows)
        position = position_of(pos_label, rows.classes)
        if coded is labels:
            self.classes_, self.pos_label_ = rows.classes, rows.classes.item(position)
            if self.pos_label is None and position == 1:
                refuse_unlikely(rows.classes, rows.labels)
        else:
            self.classes_, self.pos_label_ = found, labels.item(coded.argmax())
        self.score_type_ = rows.score_type
        self._uses_probabilities_ = rows.score_type == "probability" or (
            hasattr(model, "predict_proba") and bool(abs(rows.scores).max() < _SATURATED)
        )
        return rows, position

    def _score(self, X: Any) -> np.ndarray:
        position = position_of(self.pos_label_, self.classes_)
        if self.estimator_ is None and position == 0 and is_one_column(X):
            positive_label(X, self.classes_, self.pos_label_)
            return self._of_class(_sources.given_scores(self, read_scores(X), "X"), 1)
        return self._of_class(_sources.new_scores(self, X), position)

    def _of_class(self, reduced: np.ndarray, position: int) -> np.ndarray:
        scores = of_class(reduced, position, self.score_type_)
        return (
            expit(scores) if self._uses_probabilities_ and self.score_type_ == "logit" else scores
        )

    def get_metadata_routing(self) -> MetadataRouter:
        """How ``fit`` shares metadata between itself, an unfitted model and the splitter."""
        request = super().get_metadata_routing()
        return _sources.build_router(type(self).__name__, request, self.estimator, self.cv)

    def __sklearn_tags__(self) -> Tags:
        tags = accept_what_it_does(self.estimator, super().__sklearn_tags__())
        tags.classifier_tags.multi_class = False
        return tags
