"""Any metric in each environment, and its worst or mean value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length

from skunderspec._parameters import check_parameter, one_of
from skunderspec._score_columns import has_names, read_scores, refuse_reversed
from skunderspec._tensors import from_tensor
from skunderspec._validation import (
    check_groups,
    check_labels,
    check_sample_weight,
    encode_labels,
    quote,
)
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.metrics._named import OF_LABELS, Metric, resolve_metric
from skunderspec.metrics._numeric import is_regression
from skunderspec.metrics._predictions import (
    NAME_THE_CLASS,
    check_predictions,
    column_classes,
    follow_names,
    lift_to_edges,
    refuse_assumed_event,
)

AGGREGATES = one_of("worst", "mean", "sum")


def environment_score(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    groups: ArrayLike,
    metric: str | Callable[..., float] = "ece",
    aggregate: str | None = "worst",
    greater_is_better: bool | None = None,
    sample_weight: ArrayLike | None = None,
    **metric_params: Any,
) -> float | pd.Series:
    """The worst or the mean value of any metric over environments, or every value.

    An environment where the metric is undefined, such as the AUC with one class, is left out of
    the aggregate with a warning. Where that would hide a bad one, it counts: a predictive value
    as 0 if no row is on its side of the threshold, and an intercept as if half a row had the
    missing outcome.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels or targets.
    y_pred : array-like of shape (n_samples,) or (n_samples, n_classes)
        What the metric scores: probabilities, labels or values.
    groups : array-like of shape (n_samples,)
        Each row's environment.
    metric : str or callable, default="ece"
        Any measure of :func:`environment_report`, such as "slope", "auc" or "net_benefit", or
        "smooth_ece" or "mmce"; for labels or probabilities "accuracy" or "balanced_accuracy"; for
        a numeric target "rmse", "mse", "mae", "bias", "slope" or "r2". Or a function
        ``metric(y_true, y_pred)``, which must accept ``sample_weight`` if weights are given.
    aggregate : {"worst", "mean", "sum"} or None, default="worst"
        Environments count equally, whatever their size. None returns each one's value. The worst
        "observed_expected", "slope", "intercept" or "bias" is the one furthest from a calibrated
        model's.
    greater_is_better : bool, default=None
        Which end is the worst. Needed only for a function whose name does not end in
        ``_score``, ``_loss`` or ``_error``.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row within its environment.
    **metric_params
        Passed to the metric, such as ``threshold``, ``n_bins`` or ``labels``.

    Returns
    -------
    float or Series
        In the metric's own units and sign.

    Examples
    --------
    >>> from skunderspec.metrics import environment_score
    >>> y, predicted, groups = [0, 1, 0, 1], [0, 1, 1, 1], ["A", "A", "B", "B"]
    >>> environment_score(y, predicted, groups=groups, metric="accuracy")
    0.5
    >>> environment_score(y, predicted, groups=groups, metric="accuracy", aggregate=None).to_dict()
    {'A': 1.0, 'B': 0.5}
    """
    check_parameter("aggregate", aggregate, AGGREGATES | one_of(None))
    resolved = resolve_metric(metric, greater_is_better)
    resolved.check_threshold(metric_params)
    y_true = from_tensor(y_true)
    check_consistent_length(y_true, from_tensor(y_pred))
    naming: dict[str, Any] = {name: metric_params.get(name) for name in ("labels", "pos_label")}
    if metric == "slope" and is_regression(
        metric_params.pop("task", "auto"), y_true, y_pred, *naming.values()
    ):
        resolved = resolved.for_numbers()
    if resolved.is_at_threshold:
        refuse_assumed_event(y_true, y_pred, naming["labels"], resolved.pos_label(metric_params))
    if resolved.response_method == "predict_proba":
        y_pred, metric_params = _with_classes(resolved, y_true, y_pred, metric_params)
    elif metric in OF_LABELS and _are_fractions(y_pred):
        codes, p, _ = check_predictions(y_true, y_pred, **naming)
        metric_params = {name: metric_params[name] for name in metric_params.keys() - naming}
        y_true, y_pred = codes, p > 0.5 if p.ndim == 1 else p.argmax(axis=1)
    if aggregate is not None and metric != "observed_expected":  # a ratio of 0 needs no bound
        resolved = resolved.for_ranking()
    values = score_environments(
        resolved,
        np.asarray(y_true),
        np.asarray(from_tensor(y_pred)),
        groups,
        sample_weight,
        metric_params,
    )
    return values if aggregate is None else aggregate_values(values, aggregate, resolved)


def _are_fractions(y_pred: Any) -> bool:
    values = np.asarray(from_tensor(y_pred))
    return values.dtype.kind == "f" and bool((values % 1).any())


def _with_classes(
    metric: Metric, y_true: ArrayLike, y_prob: Any, params: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """One site may lack a class, so the classes are read from all rows."""
    given, labels, pos_label = y_prob, params.get("labels"), params.get("pos_label")
    if has_names(y_prob):
        y_prob, labels, pos_label = follow_names(y_true, y_prob, labels, pos_label)
    if pos_label is not None and metric.takes("pos_label"):
        params = params | {"pos_label": pos_label}
    if not metric.takes("labels"):
        return from_tensor(y_prob), params
    y_prob = lift_to_edges(read_scores(y_prob, name="y_prob"), given, metric.edges(params))
    y_true = check_labels(y_true, len(y_prob), "y_true")
    pos_label = metric.pos_label(params)
    classes = column_classes(y_true, max(y_prob[:1].size, 2), labels, pos_label)
    if labels is None and pos_label is None:
        refuse_reversed(
            y_prob, encode_labels(y_true, classes, len(y_true)), classes, NAME_THE_CLASS
        )
    return y_prob, params | {"labels": classes}


def clove_error(
    y_true: ArrayLike,
    y_prob: ArrayLike,
    *,
    groups: ArrayLike,
    sample_weight: ArrayLike | None = None,
    **mmce_params: Any,
) -> float:
    """The calibration loss over environments (CLOvE): the sum of their squared MMCEs.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The labels, of any type.
    y_prob : array-like of shape (n_samples,) or (n_samples, n_classes)
        The probability of the positive class, or of every class.
    groups : array-like of shape (n_samples,)
        Each row's environment.
    sample_weight : array-like of shape (n_samples,), default=None
        An integer weight counts as that many copies of the row.
    **mmce_params
        ``kernel``, ``bandwidth``, ``kind``, ``labels`` and ``pos_label``, as in
        :func:`maximum_mean_calibration_error`. Wald et al. use ``kind="top_label"``.

    Returns
    -------
    float
        0 only if the model is calibrated in every environment.

    Examples
    --------
    A model that is calibrated on the pooled rows, and in neither environment:

    >>> from skunderspec.metrics import clove_error
    >>> clove_error([0, 0, 1, 1], [0.5, 0.5, 0.5, 0.5], groups=["A", "A", "B", "B"])
    0.5
    """
    return environment_score(
        y_true,
        y_prob,
        groups=groups,
        metric="mmce",
        aggregate="sum",
        sample_weight=sample_weight,
        squared=True,
        **mmce_params,
    )


def split_by_code(codes: np.ndarray) -> list[np.ndarray]:
    """The positions of each environment's rows, in their order."""
    order = np.argsort(codes.astype(np.uint16), kind="stable")  # 16 bits sort in linear time
    return np.split(order, np.cumsum(np.bincount(codes))[:-1])


def environment_rows(groups: ArrayLike | None, weights: np.ndarray) -> tuple[pd.Index, list]:
    """The environments' names, and the positions of each one's rows of positive weight."""
    names, codes = check_groups(groups, weights)
    row_sets = [rows[weights[rows] > 0] for rows in split_by_code(codes)]
    return pd.Index(names, name="environment"), row_sets


def score_environments(
    metric: Metric,
    y_true: np.ndarray,
    y_pred: np.ndarray,
    groups: ArrayLike | None,
    sample_weight: ArrayLike | None,
    params: dict[str, Any],
) -> pd.Series:
    weights = check_sample_weight(sample_weight, len(y_true))
    names, row_sets = environment_rows(groups, weights)
    values = []
    for rows in row_sets:
        weighting = {} if sample_weight is None else {"sample_weight": weights[rows]}
        values.append(metric.function(y_true[rows], y_pred[rows], **weighting, **params))
    return pd.Series(values, index=names, dtype=float)


def aggregate_values(values: pd.Series, aggregate: str, metric: Metric) -> float:
    if values.hasnans:
        warn(
            f"The metric is undefined in environment {quote(values.index[values.isna()])}, which "
            "is left out. It may have one class or too few rows.",
            EnvironmentWarning,
        )
    if aggregate == "worst" and metric.distance and values.notna().any():
        with np.errstate(divide="ignore"):
            return float(values.iloc[np.nanargmax(metric.distance(values))])
    if aggregate == "worst":
        return float(values.min() if metric.sign() > 0 else values.max())
    return float(values.mean() if aggregate == "mean" else values.sum(min_count=1))
