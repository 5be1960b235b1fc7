"""A scorer that receives each row's environment through metadata routing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRequest

from skunderspec._parameters import check_parameter
from skunderspec._saving import Saved
from skunderspec._tensors import from_tensor
from skunderspec.metrics._environments import AGGREGATES, aggregate_values, score_environments
from skunderspec.metrics._named import OF_LABELS, Metric, prepare_output, resolve_metric

_SCIKIT_LEARN_NAMES = {
    "neg_brier_score": "brier",
    "neg_log_loss": "log_loss",
    "neg_mean_absolute_error": "mae",
    "neg_mean_squared_error": "mse",
    "neg_root_mean_squared_error": "rmse",
    "roc_auc": "auc",
}


def make_environment_scorer(
    metric: str | Callable[..., float] = "ece",
    *,
    aggregate: str = "worst",
    greater_is_better: bool | None = None,
    response_method: str | None = None,
    **metric_params: Any,
) -> EnvironmentScorer:
    """Make a scorer of a metric's worst or mean value over the environments of the test rows.

    As with all scorers, higher is better, so an error such as the ECE is negated. So is the
    distance from a calibrated model by which four measures are ranked: the absolute value of
    ``log(observed_expected)``, of ``slope - 1``, of ``intercept`` and of ``bias``. An environment
    with no events counts as having half of one, and a predictive value of no rows as 0.

    The scorer requests ``groups`` and ``sample_weight``.
    ``scorer.set_score_request(groups="hospital")`` reads the environments from another name.

    Parameters
    ----------
    metric : str or callable, default="ece"
        A name or function that :func:`environment_score` accepts.
    aggregate : {"worst", "mean", "sum"}, default="worst"
        How to combine the environments of one test fold. A search still averages over folds, so
        where each fold is one environment see
        :class:`~skunderspec.model_selection.WorstEnvironmentRefit`.
    greater_is_better : bool, default=None
        Needed only for a function whose name does not end in ``_score``, ``_loss`` or ``_error``.
    response_method : {"predict", "predict_proba", "decision_function"}, default=None
        What a function is given. By default ``predict`` if its second argument is called
        ``y_pred``, and ``predict_proba`` if not. Of two classes it gets the column of its
        ``pos_label``, or else the second.
    **metric_params
        Passed to the metric, such as ``threshold`` or ``n_bins``.

    Returns
    -------
    EnvironmentScorer
        ``scorer(estimator, X, y, *, groups, sample_weight=None)``, for ``scoring=``.

    Raises
    ------
    RuntimeError
        If metadata routing is off, since a search could not then hand ``groups`` to the scorer.

    Examples
    --------
    >>> import sklearn
    >>> from sklearn.dummy import DummyClassifier
    >>> from skunderspec.metrics import make_environment_scorer
    >>> X, y, groups = [[0]] * 4, [0, 0, 0, 1], ["A", "A", "B", "B"]
    >>> with sklearn.config_context(enable_metadata_routing=True):
    ...     scorer = make_environment_scorer("ece", aggregate="worst")
    >>> scorer(DummyClassifier().fit(X, y), X, y, groups=groups)
    -0.25
    """
    if not get_config()["enable_metadata_routing"]:
        raise RuntimeError(
            "An environment scorer needs metadata routing to receive groups. First call\n"
            "    sklearn.set_config(enable_metadata_routing=True)"
        )
    check_parameter("aggregate", aggregate, AGGREGATES)
    if isinstance(metric, str):
        metric = _SCIKIT_LEARN_NAMES.get(metric, metric)
    resolved = resolve_metric(metric, greater_is_better, response_method)
    # A mistake that surfaced only inside a search would just turn every score into NaN.
    resolved.sign()
    resolved.check_threshold(metric_params)
    signature(resolved.function).bind(None, None, **metric_params)
    if isinstance(metric, str) and not {"labels", "pos_label"} & metric_params.keys():
        output = [0, 0, 1, 1] if metric in OF_LABELS else [0.2, 0.4, 0.6, 0.8]
        resolved.function([0, 1, 0, 1], output, **metric_params)
    return EnvironmentScorer(metric, aggregate, greater_is_better, response_method, metric_params)


@dataclass(eq=False, repr=False)
class EnvironmentScorer(Saved):
    """A scorer over environments. Make it with :func:`make_environment_scorer`."""

    # sklearn.metrics.make_scorer would not tell the metric the estimator's classes, which an
    # environment that lacks one cannot supply.
    metric: str | Callable[..., float]
    aggregate: str
    greater_is_better: bool | None
    response_method: str | None
    params: dict[str, Any]
    requests: dict[str, Any] = field(
        default_factory=lambda: {"groups": True, "sample_weight": True}
    )

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y_true: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Score a fitted estimator on these rows; higher is better."""
        y_true, metric = np.asarray(from_tensor(y_true)), self._resolve()
        if not hasattr(estimator, "classes_") and not hasattr(estimator, "predict_proba"):
            metric = metric.for_numbers()
        metric.check_event(getattr(estimator, "classes_", ()), y_true, self.params)
        output = getattr(estimator, metric.response_method)(X)
        y_pred, params = prepare_output(metric, estimator, output, y_true, self.params)
        return self._rank(
            score_environments(metric.for_ranking(), y_true, y_pred, groups, sample_weight, params)
        )

    def score_labels(
        self,
        y_true: ArrayLike,
        y_pred: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **metric_params: Any,
    ) -> float:
        """Score predicted labels, which a metric of probabilities takes as 0 or 1."""
        y_true, y_pred, metric = np.asarray(y_true), np.asarray(y_pred), self._resolve()
        params = self.params | metric_params
        if metric.response_method != "predict":
            classes = np.union1d(y_true, y_pred)
            metric = metric._replace(response_method="predict_proba")
            certain = SimpleNamespace(classes_=classes), y_pred[:, None] == classes
            y_pred, params = prepare_output(metric, *certain, y_true, params)
        return self._rank(
            score_environments(metric.for_ranking(), y_true, y_pred, groups, sample_weight, params)
        )

    # TunedThresholdClassifierCV takes a scorer apart by these three names.
    _sign = 1
    _score_func = property(lambda self: self.score_labels)

    @property
    def _kwargs(self) -> dict[str, Any]:
        positive = self._resolve().pos_label(self.params)
        return {} if positive is None else {"pos_label": positive}

    def _resolve(self) -> Metric:
        return resolve_metric(self.metric, self.greater_is_better, self.response_method)

    def _rank(self, values: pd.Series) -> float:
        metric = self._resolve()
        if metric.distance:
            values = pd.Series(metric.distance(values), index=values.index)
        return metric.sign() * aggregate_values(
            values, self.aggregate, metric._replace(distance=None)
        )

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Request ``groups`` or ``sample_weight`` under another name, or decline one."""
        if unknown := sorted(requests.keys() - self.requests.keys()):
            raise TypeError(f"The scorer takes groups and sample_weight; got {unknown}.")
        self.requests |= requests
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        """Return what the scorer requests, for scikit-learn's routers."""
        request = MetadataRequest(owner=repr(self))
        for name, alias in self.requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    _get_metadata_request = get_metadata_routing  # the name that scikit-learn 1.7 calls

    def __repr__(self) -> str:
        params = "".join(f", {name}={value!r}" for name, value in self.params.items())
        return (
            f"make_environment_scorer({getattr(self.metric, '__name__', repr(self.metric))}, "
            f"aggregate={self.aggregate!r}{params})"
        )
