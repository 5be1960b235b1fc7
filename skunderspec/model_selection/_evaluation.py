"""How an estimator does in an environment that it was not trained on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import clone, is_regressor
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed

from skunderspec._parameters import N_JOBS, NONE, check_parameter
from skunderspec._rows import count_rows, is_dataset, is_mapping, take_rows
from skunderspec._tensors import from_tensor
from skunderspec._validation import as_one_column, check_labels, check_sample_weight, quote
from skunderspec.metrics._decisions import THRESHOLD
from skunderspec.metrics._environments import environment_rows
from skunderspec.metrics._measures import AT_THRESHOLD
from skunderspec.metrics._named import NAMES, Metric, prepare_output, resolve_metric
from skunderspec.model_selection._routing import plan_fit, scorer_takes_groups

_MetricSpec = str | Callable[..., float]
_Column = Metric | Callable[..., float]  # or a scorer


def leave_one_environment_out(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike,
    metrics: _MetricSpec | Sequence[_MetricSpec] | Mapping[str, _MetricSpec] | None = None,
    threshold: float | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    params: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Fit on all environments but one, score on that one, and tabulate the results.

    An estimator that uses ``groups`` is given those of its training rows, also inside a Pipeline
    or a search, whether or not metadata routing is enabled.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor, which is cloned for each environment.
    X : array-like, DataFrame, sparse matrix, mapping of arrays or torch Dataset
        The inputs, with one row for each label. A Dataset is split without being read.
    y : array-like of shape (n_samples,)
        The labels or targets.
    groups : array-like of shape (n_samples,)
        Each row's environment.
    metrics : str, callable, list or dict, default=None
        Names or functions that :func:`~skunderspec.metrics.environment_score` accepts, or
        scorers and scikit-learn's names for them; a dict also names the columns. A function gets
        labels if its second argument is called ``y_pred``, and else probabilities. To say
        otherwise, wrap it in :func:`~sklearn.metrics.make_scorer`. By default accuracy, AUC,
        Brier score, log loss and ECE (accuracy alone without ``predict_proba``), or for a
        regressor MSE and R².
    threshold : float, default=None
        For "sensitivity", "specificity", "ppv", "npv" and "net_benefit", which then join the
        default metrics.
    pos_label : label, default=None
        For the metrics that set one class against the rest. By default the second of two classes.
    sample_weight : array-like of shape (n_samples,), default=None
        Weighs the rows both in fitting and in scoring.
    params : dict, default=None
        Further arguments of ``fit``. Those with one entry per row are split with the rows.
    n_jobs : int, default=None
        The number of fits to run at once, on joblib's current backend.

    Returns
    -------
    DataFrame
        One row per held-out environment: ``n_samples``, then each metric in its own units and
        sign. A scorer's column holds what it returns, so higher is better there.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec.model_selection import leave_one_environment_out
    >>> X, groups = np.tile([[-1.0], [1.0]], (30, 1)), np.repeat(["A", "B", "C"], [25, 25, 10])
    >>> y = (X[:, 0] > 0) != (groups == "C")  # the feature means the opposite in C
    >>> leave_one_environment_out(LogisticRegression(), X, y, groups=groups, metrics="accuracy")
                 n_samples  accuracy
    environment
    A                   25       1.0
    B                   25       1.0
    C                   10       0.0
    """
    check_parameter("n_jobs", n_jobs, N_JOBS)
    check_parameter("threshold", threshold, NONE | THRESHOLD)
    metrics = _default_metrics(estimator, threshold) if metrics is None else metrics
    columns = {
        name: _resolve_column(metric, estimator, threshold, pos_label)
        for name, metric in _name_columns(metrics).items()
    }
    targets = np.asarray(from_tensor(y))
    if (n_rows := count_rows(X)) != count_rows(targets):
        raise ValueError(
            f"X has {n_rows} rows, which is inconsistent with the {len(targets)} of y. Pass one "
            "label per row."
        )
    for column in columns.values():
        if isinstance(column, Metric) and column.is_at_threshold:
            column.check_event(np.unique(check_labels(targets, n_rows)), targets, {})
    weights = check_sample_weight(sample_weight, len(targets))
    names, row_sets = environment_rows(groups, weights)
    if len(names) < 2:
        raise ValueError(
            f"Leaving one environment out needs at least two, but groups holds only {quote(names)}."
        )

    weighting = {} if sample_weight is None else {"sample_weight": weights}
    groups = as_one_column(groups)
    estimator, fit_params, routing = plan_fit(estimator, {**(params or {}), **weighting}, groups)
    score_params = {"groups": groups, **weighting}
    kept = np.flatnonzero(weights)
    with config_context(enable_metadata_routing=routing):
        records = Parallel(n_jobs=n_jobs)(
            delayed(_fit_and_score)(
                clone(estimator), X, targets, kept, test, fit_params, score_params, columns
            )
            for test in row_sets
        )
    return pd.DataFrame(records, index=names)


def _default_metrics(estimator: Any, threshold: float | None) -> list[_MetricSpec]:
    decisions = () if threshold is None else AT_THRESHOLD
    if is_regressor(estimator):
        return ["mse", "r2", *decisions]
    if not hasattr(estimator, "predict_proba"):
        return ["accuracy", *decisions]
    return ["accuracy", "auc", "brier", "log_loss", "ece", *decisions]


def _name_columns(metrics: Any) -> Mapping[str, _MetricSpec]:
    if isinstance(metrics, Mapping):
        return metrics
    listed = metrics if isinstance(metrics, list | tuple) else [metrics]
    return {getattr(metric, "__name__", str(metric)): metric for metric in listed}


def _resolve_column(
    spec: _MetricSpec, estimator: Any, threshold: float | None, pos_label: Any
) -> _Column:
    if isinstance(spec, str) and spec not in NAMES and spec in get_scorer_names():
        return get_scorer(spec)
    if callable(spec) and _is_scorer(spec):
        return spec
    metric = resolve_metric(spec)
    if is_regressor(estimator):
        metric = metric.for_numbers()
    metric.check_threshold({"threshold": threshold})
    params = {"threshold": threshold} if metric.needs_threshold else {}
    if pos_label is not None and metric.takes("pos_label"):
        params["pos_label"] = pos_label
    return metric._replace(function=partial(metric.function, **params))


def _is_scorer(function: Callable[..., float]) -> bool:
    """A scorer needs (estimator, X, y), and a metric only (y_true, y_pred)."""
    parameters = signature(function).parameters
    required = [
        each
        for each in parameters.values()
        if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty
    ]
    is_weighted_metric = len(required) == 3 and required[2].name == "sample_weight"
    return (len(required) == 3 and not is_weighted_metric) or [*parameters][:1] == ["estimator"]


def _fit_and_score(
    estimator: Any,
    X: Any,
    y: np.ndarray,
    kept: np.ndarray,
    test: np.ndarray,
    fit_params: dict[str, Any],
    score_params: dict[str, Any],
    columns: dict[str, _Column],
) -> dict[str, float]:
    train = np.setdiff1d(kept, test, assume_unique=True)
    X_train, X_test = take_rows(X, train), take_rows(X, test)
    if hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.pairwise:
        X_train, X_test = (take_rows(part.T, train).T for part in (X_train, X_test))
    estimator.fit(X_train, y[train], **_take_each(fit_params, train, len(y)))

    weighting = _take_each(score_params, test, len(y))
    grouping = {"groups": weighting.pop("groups")}
    methods = {each.response_method for each in columns.values() if isinstance(each, Metric)}
    outputs = {method: getattr(estimator, method)(X_test) for method in methods}
    record: dict[str, float] = {"n_samples": len(test)}
    for name, column in columns.items():
        if isinstance(column, Metric):
            output = outputs[column.response_method]
            y_pred, params = prepare_output(column, estimator, output, y[test], weighting)
            record[name] = column.function(y[test], y_pred, **params)
        else:
            params = weighting | grouping if scorer_takes_groups(column) else weighting
            record[name] = column(estimator, X_test, y[test], **params)
    return record


def _take_each(params: dict[str, Any], rows: np.ndarray, n_samples: int) -> dict[str, Any]:
    return {
        name: take_rows(value, rows) if _n_rows(value) == n_samples else value
        for name, value in params.items()
    }


def _n_rows(value: Any) -> int | None:
    """None for an argument that is no container of rows."""
    if is_mapping(value):
        lengths = {_n_rows(part) for part in value.values()}
        return lengths.pop() if len(lengths) == 1 else None
    is_array = bool(getattr(value, "shape", None)) or hasattr(value, "to_pylist")  # or pyarrow's
    has_rows = is_array or isinstance(value, list | tuple) or is_dataset(value)
    return count_rows(value) if has_rows else None
