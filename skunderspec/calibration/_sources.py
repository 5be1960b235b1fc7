"""From (estimator, X) to scores: a frozen model's, an unfitted one's out of fold, or X itself."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils import check_consistent_length
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    process_routing,
)
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from skunderspec._columns import check_number_columns, frame_columns, naming_text_columns
from skunderspec._rows import take_rows
from skunderspec._score_columns import (
    are_probabilities,
    named_classes,
    read_scores,
    refuse_reversed,
)
from skunderspec._tensors import from_tensor
from skunderspec._validation import (
    Environments,
    as_one_column,
    check_groups,
    check_labels,
    check_sample_weight,
    encode_labels,
    quote,
)
from skunderspec._warn import warn
from skunderspec.calibration import _copies, _libraries, _score_types, _scores
from skunderspec.calibration._adapter import ModelAdapter
from skunderspec.calibration._folds import Folds, cross_fitting_folds
from skunderspec.calibration._scores import CalibrationRows


class Metadata(NamedTuple):
    """Who gets which argument of ``fit``: the calibrator, the model or the splitter."""

    groups: Any
    fit_params: dict[str, Any]
    split_params: dict[str, Any]


def needs_training(estimator: Any) -> bool:
    return not isinstance(estimator, str | FrozenEstimator | ModelAdapter)


def freeze(estimator: Any, owner: str) -> Any:
    """A trained model in the form that is used as it is. An untrained one is refused."""
    if not needs_training(estimator):
        return estimator
    check_is_fitted(
        estimator,
        msg=f"{owner} needs a trained model, and this %(name)s is not. Fit it, and pass "
        "sklearn.frozen.FrozenEstimator(model), which stays fitted inside a search.",
    )
    return FrozenEstimator(estimator)


def model_probabilities(model: Any, X: Any) -> np.ndarray:
    """A trained model's probabilities, (n_samples, n_classes) in the order of its ``classes_``."""
    score_type = _score_type(model)
    scores = _scores.reduce_columns(model_scores(model, X), score_type, len(model.classes_))
    return _scores.to_distribution(_scores.scores_to_probabilities(scores, score_type))


def check_targets(y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
    labels = check_labels(y, np.asarray(from_tensor(y)).size)
    return labels, check_sample_weight(sample_weight, len(labels))


def score_rows(
    calibrator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    params: dict[str, Any],
    clusters: Any = None,
    by_site: bool = False,
) -> tuple[Any, CalibrationRows]:
    """The model to predict with, and the scores of rows that it was not trained on.

    With ``by_site``, the default folds hold out whole sites even from a model that takes groups.
    """
    labels, weights = check_targets(y, sample_weight)
    own = {} if sample_weight is None else {"sample_weight": weights}
    route = _route_by_request if get_config()["enable_metadata_routing"] else _route_by_signature
    metadata = route(calibrator, groups, as_one_column(clusters), own, params)
    if calibrator.estimator is None:
        metadata.fit_params.update(own)  # the user has no way to make the default model ask
    environments = check_groups(metadata.groups, weights)

    if needs_training(calibrator.estimator):
        units = _copies.units_of_rows(X, clusters, labels, environments.codes)
        # A model that learns from the sites should meet them all in every fold, as the last does.
        learns_sites = any(name.endswith("groups") for name in metadata.fit_params)
        sites = None if learns_sites and not by_site else environments.codes
        _check_trainable(calibrator.estimator, X)
        folds = cross_fitting_folds(calibrator.cv, X, labels, units, sites, metadata.split_params)
        model, rows = _cross_fitted_rows(
            calibrator, X, labels, weights, environments, folds, metadata.fit_params
        )
    else:
        model, rows = frozen_rows(calibrator.estimator, X, labels, weights, environments)
        units = _copies.units_of_rows(
            None if model is None else X, clusters, labels, environments.codes
        )
    rows = replace(rows, units=units[rows.positions]).take(rows.weights > 0)
    _copies.refuse_counts(rows.scores, rows.labels, rows.codes, rows.weights)
    outcomes = rows.codes * len(rows.classes) + rows.labels
    return model, replace(
        rows, units=_copies.join_repeats(rows.units, rows.scores[:, -1], outcomes)
    )


def frozen_rows(
    estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray, environments: Environments
) -> tuple[Any, CalibrationRows]:
    """The scores of a model that is used as it is, or of none. Weightless rows are still there."""
    counted = slice(None) if weights.all() else weights > 0
    if isinstance(estimator, str):
        shape = read_scores(check_number_columns(X), name="X").shape
        check_consistent_length(range(shape[0]), y)
        model, classes = None, named_classes(X, y, "X")
        is_assumed = classes is None
        if classes is None:
            classes = _scores.precomputed_classes(y, shape[1] if len(shape) > 1 else 1)
        scores = _scores.check_scores(X, classes, "X")
        score_type = _score_types.guess_score_type(scores, counted)
    else:
        model = estimator.fit(X, y)  # this only checks that the model is fitted
        scores, is_assumed = model_scores(model, X), False
        check_consistent_length(scores, y)
        classes, score_type = np.asarray(model.classes_), _score_type(model)
    scores = _scores.reduce_columns(scores, score_type, len(classes))
    if score_type == "probability" and are_probabilities(scores):
        scores = scores.clip(0, 1)
    labels = encode_labels(y, classes, len(y))
    if is_assumed:
        remedy = "Pass a data frame with a column named for each class, or y == that_class as y."
        refuse_reversed(scores[counted], labels[counted], classes, remedy)
    each = np.arange(len(labels))
    return model, CalibrationRows(
        scores, score_type, classes, labels, weights, *environments, each, each
    )


def keep_source(owner: Any, model: Any, X: Any, rows: CalibrationRows | None = None) -> None:
    """Give a fitted ``owner`` its model, and what is known about ``X`` and the scores' units."""
    owner.estimator_ = model
    owner._share_from_0_to_1_ = 1.0
    if rows is not None and rows.score_type == "logit":
        owner._share_from_0_to_1_ = _score_types.share_from_0_to_1(rows.scores)
    if hasattr(model, "n_features_in_"):
        owner.n_features_in_ = model.n_features_in_
    if hasattr(model, "feature_names_in_"):
        owner.feature_names_in_ = model.feature_names_in_
    elif has_columns(X):
        validate_data(owner, X, skip_check_array=True)
    if model is not None and not hasattr(owner, "feature_names_in_"):
        # scikit-learn keeps only names that are strings.
        owner._column_labels_ = [str(name) for name, _ in frame_columns(X)]


def new_scores(owner: Any, X: Any) -> np.ndarray:
    """The reduced scores of new rows, from the source that ``owner`` was fitted on."""
    model, classes = owner.estimator_, owner.classes_
    is_matched = model is None and named_classes(X, classes, "X") is not None
    is_checked = is_matched or hasattr(model, "feature_names_in_")
    if hasattr(owner, "feature_names_in_") and not is_checked:
        if model is None and not frame_columns(X):
            _refuse_unnamed(owner.feature_names_in_, classes)
        if has_columns(X):
            validate_data(owner, X, reset=False, skip_check_array=True)
    if model is None:
        return given_scores(owner, X, "X")
    _libraries.refuse_reordered(getattr(owner, "_column_labels_", []), X)
    return _scores.reduce_columns(model_scores(model, X), owner.score_type_, len(classes))


def new_probabilities(owner: Any, X: Any) -> np.ndarray:
    """`new_scores` as probabilities, (n_samples, n_classes)."""
    scores = new_scores(owner, X)
    return _scores.to_distribution(_scores.scores_to_probabilities(scores, owner.score_type_))


def given_scores(owner: Any, scores: Any, name: str) -> np.ndarray:
    """Reduced scores from the user, which must be in the units that ``owner`` was fitted on."""
    checked = _scores.check_scores(scores, owner.classes_, name)
    reduced = _scores.reduce_columns(checked, owner.score_type_, len(owner.classes_))
    fitted_range = getattr(owner, "score_range_", (np.nan, np.nan))
    _score_types.check_units(checked, owner.score_type_, owner._share_from_0_to_1_, fitted_range)
    return reduced


def _refuse_unnamed(fitted_names: np.ndarray, classes: np.ndarray) -> None:
    if (np.diff(_scores.column_order(fitted_names, classes)) < 0).any():
        raise ValueError(
            f"X has no column names, so its order may be that of fit, {quote(fitted_names, 20)}, "
            f"or that of classes_, {quote(classes, 20)}. Pass a data frame with those names."
        )


def has_columns(X: Any) -> bool:
    return len(getattr(X, "shape", ())) > 1


def _score_type(model: Any) -> str:
    """Probabilities where the model has them, unless they would only round off its logits."""
    if isinstance(model, ModelAdapter) and hasattr(model, "decision_function"):
        return "logit"
    return "probability" if hasattr(model, "predict_proba") else "logit"


def model_scores(model: Any, X: Any) -> np.ndarray:
    _libraries.check_feature_order(model, X)
    if not isinstance(
        model.estimator if isinstance(model, FrozenEstimator) else model, ModelAdapter
    ):
        X = _libraries.on_host(X)
    with naming_text_columns(X):
        if _score_type(model) == "logit":
            scores = _libraries.decision_function(model, X)
        else:
            scores = model.predict_proba(X)
    return _scores.check_scores(scores, np.asarray(model.classes_), "the model's output")


def _cross_fitted_rows(
    calibrator: Any,
    X: Any,
    y: np.ndarray,
    weights: np.ndarray,
    environments: Environments,
    folds: Folds,
    params: dict[str, Any],
) -> tuple[Any, CalibrationRows]:
    """Unlike ``cross_val_predict``, this takes splitters that test a row never or several times."""
    estimator = LogisticRegression() if calibrator.estimator is None else calibrator.estimator
    model, *scores = Parallel(n_jobs=calibrator.n_jobs)(
        [delayed(_fit)(estimator, X, y, params)]
        + [delayed(_score_fold)(estimator, X, y, params, *fold) for fold in folds]
    )
    tested, classes = np.concatenate([test for _, test in folds]), np.asarray(model.classes_)
    return model, CalibrationRows(
        np.vstack(scores),
        _score_type(model),
        classes,
        encode_labels(y[tested], classes, len(tested)),
        weights[tested] / np.bincount(tested)[tested],
        environments.names,
        environments.codes[tested],
        tested,
        tested,
    )


def _check_trainable(estimator: Any, X: Any) -> None:
    if estimator is None:
        if (np.ndim(X[:1]) if isinstance(X, list) else getattr(X, "ndim", None)) == 1:
            raise ValueError(
                'X has one dimension. If it holds a model\'s scores, pass estimator="precomputed"; '
                "if it holds text, pass a Pipeline that reads it."
            )
        return
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError):
        return
    if isinstance(getattr(estimator, "steps", [[None]])[-1][-1], FrozenEstimator | ModelAdapter):
        return  # a Pipeline that ends in a frozen model keeps it
    raise ValueError(
        f"This {type(estimator).__name__} is already fitted, and would be trained again from "
        "scratch on these rows. To use it as it is, pass sklearn.frozen.FrozenEstimator(model). "
        "To train it anew, pass sklearn.base.clone(model)."
    )


def _fit(estimator: Any, X: Any, y: np.ndarray, fit_params: Mapping[str, Any]) -> Any:
    model = clone(estimator)
    with naming_text_columns(X):
        model.fit(_libraries.on_host(X), y, **fit_params)
    return model


def _score_fold(
    estimator: Any,
    X: Any,
    y: np.ndarray,
    fit_params: Mapping[str, Any],
    train: np.ndarray,
    test: np.ndarray,
) -> np.ndarray:
    sliced = {
        name: take_rows(value, train) if _has_one_per_row(value, len(y)) else value
        for name, value in fit_params.items()
    }
    model = _fit(estimator, take_rows(X, train), y[train], sliced)
    scores, classes = model_scores(model, take_rows(X, test)), np.unique(y)
    if _score_type(model) == "probability":
        aligned = np.zeros((len(test), len(classes)))
        aligned[:, np.searchsorted(classes, model.classes_)] = scores
        return _scores.reduce_columns(aligned, "probability", len(classes))
    if len(model.classes_) < len(classes):
        raise ValueError(
            f"A training fold lacks class {quote(np.setdiff1d(classes, model.classes_))}, and a "
            "model without predict_proba cannot score a class that it has not seen. Use a "
            "stratified splitter as cv."
        )
    return _scores.reduce_columns(scores, "logit", len(classes))


def _has_one_per_row(value: Any, n_samples: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return shape[:1] == (n_samples,)


def build_router(owner: str, request: MetadataRequest, estimator: Any, cv: Any) -> MetadataRouter:
    """The router of a calibrator that makes this ``request`` for itself."""
    router = MetadataRouter(owner=owner)
    alias = request.fit.requests["groups"]
    if isinstance(alias, str):
        # A parent would rename the alias to "groups", which collides with the splitter's groups.
        # Asked for on behalf of a child, it arrives under its own name.
        request.fit.add_request(param="groups", alias=False)
        environments = MetadataRequest(owner=owner)
        environments.fit.add_request(param="groups", alias=alias)
        router.add(environments=environments, method_mapping=_from_fit("fit"))
    if needs_training(estimator):
        router.add(estimator=estimator, method_mapping=_from_fit("fit"))
        router.add(splitter=cv, method_mapping=_from_fit("split"))
    return router.add_self_request(request)


def _from_fit(callee: str) -> MethodMapping:
    return MethodMapping().add(caller="fit", callee=callee)


def _route_by_request(
    calibrator: Any, groups: Any, clusters: Any, own: dict[str, Any], extra: dict[str, Any]
) -> Metadata:
    for name, value in {"groups": as_one_column(groups), "clusters": clusters}.items():
        if value is not None and calibrator.get_metadata_routing().consumes("fit", [name]):
            own = own | {name: value}
    routed = process_routing(calibrator, "fit", **own, **extra)
    if (own or extra) and "environments" in routed:
        groups = routed["environments"]["fit"].get("groups", groups)
    if not needs_training(calibrator.estimator):
        return Metadata(groups, {}, {})
    return Metadata(groups, dict(routed["estimator"]["fit"]), dict(routed["splitter"]["split"]))


def _route_by_signature(
    calibrator: Any, groups: Any, clusters: Any, own: dict[str, Any], extra: dict[str, Any]
) -> Metadata:
    estimator = calibrator.estimator
    if not needs_training(estimator):
        if extra:
            raise TypeError(
                f"fit got {', '.join(extra)}, but there is no model to train with it. The "
                "environments go in groups=."
            )
        return Metadata(groups, {}, {})
    column = as_one_column(groups)
    if estimator is None:
        return Metadata(groups, dict(extra), {"groups": column})
    params = {}
    if own:
        params = dict.fromkeys(_names_for("sample_weight", estimator), own["sample_weight"])
        if not params:
            warn(
                f"{type(estimator).__name__}.fit takes no sample_weight, so the model is trained "
                "without the weights. They do shape what is fitted to its scores."
            )
    for name, value in {"groups": column, "clusters": clusters}.items():
        if value is not None:
            params |= dict.fromkeys(_names_for(name, estimator), value)
    return Metadata(groups, params | extra, {"groups": column})


def _names_for(argument: str, estimator: Any) -> Iterator[str]:
    """With routing off, the names under which an argument of ``fit`` reaches all who take it."""
    for name, step in getattr(estimator, "steps", []):
        yield from (f"{name}__{inner}" for inner in _names_for(argument, step))
    is_search = all(hasattr(estimator, name) for name in ("estimator", "cv", "refit"))
    if is_search and argument != "groups":
        yield from _names_for(argument, estimator.estimator)  # a search hands them on
    elif has_fit_parameter(estimator, argument) or (
        argument == "groups" and hasattr(getattr(estimator, "cv", None), "set_split_request")
    ):
        yield argument
