"""How the environments and weights reach an estimator's parts, with metadata routing on or off."""

from contextlib import suppress
from copy import deepcopy
from inspect import signature
from typing import Any

from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter


def plan_fit(estimator: Any, params: dict[str, Any], groups: Any) -> tuple[Any, dict, bool]:
    """The estimator to clone, the arguments of its ``fit``, and whether to route them."""
    with_groups, routing = {"groups": groups} | params, get_config()["enable_metadata_routing"]
    if has_fit_parameter(estimator, "groups"):
        return estimator, with_groups, routing
    wants_groups = _consumes_groups(estimator, "fit")
    if routing:
        return estimator, with_groups if wants_groups else params, True
    # Without routing, a Pipeline refuses weights that name no step.
    weighs_steps = "sample_weight" in params and any(
        isinstance(part, Pipeline) for part in _parts(estimator)
    )
    if _only_splits_by_groups(estimator) and not weighs_steps:
        return estimator, with_groups, False
    if not (wants_groups or weighs_steps):
        return estimator, params, False
    return _requesting(estimator, params), with_groups if wants_groups else params, True


def scorer_takes_groups(scorer: Any) -> bool:
    is_routed = get_config()["enable_metadata_routing"] and _consumes_groups(scorer, "score")
    return is_routed or "groups" in signature(scorer).parameters


def _consumes_groups(part: Any, method: str) -> bool:
    # A few estimators, such as AdaBoost, refuse the question.
    with suppress(NotImplementedError), config_context(enable_metadata_routing=True):
        return bool(get_routing_for_object(part).consumes(method, ["groups"]))
    return False


def _only_splits_by_groups(estimator: Any) -> bool:
    """Whether it is a search whose splitter alone wants ``groups``, which needs no routing."""
    return (
        hasattr(estimator, "error_score")
        and _consumes_groups(getattr(estimator, "cv", None), "split")
        and not _consumes_groups(clone(estimator).set_params(cv=2), "fit")
    )


def _parts(estimator: Any) -> list[Any]:
    return [estimator, *estimator.get_params().values()]


def _requesting(estimator: Any, params: dict[str, Any]) -> Any:
    """A copy whose parts ask for the ``params`` that they take, as routing demands."""
    estimator = clone(estimator)
    with config_context(enable_metadata_routing=True):
        for part in _parts(estimator):
            if "sample_weight" in params and getattr(part, "scoring", None):
                part.scoring = _weighted(part.scoring)
            for method in ("fit", "score"):
                if not isinstance(part, type) and hasattr(part, f"set_{method}_request"):
                    setter = getattr(part, f"set_{method}_request")
                    setter(**dict.fromkeys(params.keys() & signature(setter).parameters, True))
    return estimator


def _weighted(scoring: Any) -> Any:
    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, dict):
        return {name: _weighted(each) for name, each in scoring.items()}
    scorer = get_scorer(scoring) if scoring in get_scorer_names() else deepcopy(scoring)
    if not hasattr(scorer, "set_score_request"):
        return scorer
    requests = get_routing_for_object(scorer).score.requests
    return scorer.set_score_request(**requests | {"sample_weight": True})
