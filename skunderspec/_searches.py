"""What a scikit-learn search or cross-validation above us was given, and did not pass on."""

import inspect
from collections.abc import Iterator
from typing import Any

from sklearn import get_config


def enclosing_searches() -> Iterator[dict[str, Any]]:
    """The variables of each public call into ``sklearn.model_selection``, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("sklearn.model_selection.") and frame.f_code.co_name[0].isalpha():
            yield frame.f_locals


def refuse_lost_groups() -> None:
    """Call it where ``groups`` is None. Without routing, a search keeps them for its splitter."""
    if any(_splits_by_groups(call) for call in enclosing_searches()):
        _refuse_unless_routed()


class UsesGroups:
    """The first base of an estimator that would go wrong if a search lost its ``groups``.

    A worker process cannot see the search, but the search clones its estimator before it starts.
    """

    def __sklearn_clone__(self) -> Any:
        call = next(enclosing_searches(), {})
        if _splits_by_groups(call) and not _passes_groups_on(call):
            _refuse_unless_routed()
        return super().__sklearn_clone__()  # type: ignore[misc]


def _splits_by_groups(call: dict[str, Any]) -> bool:
    arguments = call.get("params", {}) if "self" in call else call
    return arguments.get("groups") is not None


def _passes_groups_on(call: dict[str, Any]) -> bool:
    """As ``step__groups`` does, or the ``params`` of ``cross_validate``."""
    ending = "__groups" if "self" in call else "groups"
    return any(name.endswith(ending) for name in call.get("params") or {})


def _refuse_unless_routed() -> None:
    if not get_config()["enable_metadata_routing"]:
        raise ValueError(
            "groups was given to a search or a cross-validation, which passes it to its splitter "
            "alone, so all rows would be treated as one environment. First call\n"
            "    sklearn.set_config(enable_metadata_routing=True)\n"
            "and then pass groups=sites to a search's fit, or params={'groups': sites} to "
            "cross_validate and its like."
        )
