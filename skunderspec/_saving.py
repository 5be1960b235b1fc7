"""The saved state of estimators and results: it has a version, and names no private class."""

from collections.abc import Callable
from functools import cache
from inspect import Parameter, signature
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from skunderspec._legacy import upgrade

Helper = TypeVar("Helper", bound=type)

# 0.1.0 wrote no version, and counts as 1.
FORMAT_VERSION = 3
_VERSION_KEY = "_skunderspec_format"
_KIND_KEY = "_skunderspec_kind"
_HELPERS: dict[str, type] = {}


def stored(kind: str) -> Callable[[Helper], Helper]:
    """Save a private class as a dict of its attributes and ``kind``, which must never change."""

    def register(helper: Helper) -> Helper:
        _HELPERS[kind] = helper
        helper._stored_kind = kind  # type: ignore[attr-defined]
        return helper

    return register


class Saved:
    """The first base of every public estimator and result."""

    @staticmethod
    def _migrate(state: dict[str, Any], version: int) -> None:
        """Give an older state today's layout, in place. Its helpers are still plain dicts.

        A state of format 1 already has the layout of format 2.
        """

    def __getstate__(self) -> dict[str, Any]:
        state = _convert_own(self, vars(self), _to_plain)
        return {**state, _VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop(_VERSION_KEY, 1)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved by a newer skunderspec, in format "
                f"{version}. This release reads formats up to {FORMAT_VERSION}. Upgrade "
                "skunderspec to load it."
            )
        if version == 1:
            state = _convert_own(self, state, _to_plain)
            upgrade(type(self), state)
        if version < FORMAT_VERSION:
            self._migrate(state, version)
        cls: type = type(self)
        vars(self).update(_defaults(cls) | _convert_own(self, state, _from_plain))


@cache
def _defaults(cls: type) -> dict[str, Any]:
    """A file lacks the parameters that came after it."""
    if not hasattr(cls, "get_params"):
        return {}
    return {
        name: parameter.default
        for base in reversed(cls.__mro__)
        if base.__module__.startswith(f"{__package__}.")
        for name, parameter in signature(base.__init__).parameters.items()  # type: ignore[misc]
        if parameter.default is not Parameter.empty
    }


def _convert_own(
    owner: object, state: dict[str, Any], convert: Callable[[Any], Any]
) -> dict[str, Any]:
    """An estimator's parameters are the user's own objects, and stay as they are."""
    cls: type = type(owner)
    users = _defaults(cls)
    return {name: value if name in users else convert(value) for name, value in state.items()}


def _to_plain(value: Any) -> Any:
    if kind := vars(type(value)).get("_stored_kind"):
        return {_KIND_KEY: kind, **_each(vars(value), _to_plain)}
    if type(value) is pd.DataFrame:  # skops cannot hold one, and pandas' own layout changes
        columns = [_plain_array(column) for _, column in value.items()]
        axes = {"index": _plain_axis(value.index), "columns": _plain_axis(value.columns)}
        return {_KIND_KEY: "data frame", "values": columns, **axes}
    return _each(value, _to_plain)


def _from_plain(value: Any) -> Any:
    value = _each(value, _from_plain)
    if type(value) is not dict or _KIND_KEY not in value:
        return value
    if value[_KIND_KEY] == "data frame":
        frame = pd.DataFrame(dict(enumerate(value["values"])), index=_axis(value["index"]))
        return frame.set_axis(_axis(value["columns"]), axis=1)
    helper: Any = object.__new__(_HELPERS[value.pop(_KIND_KEY)])
    vars(helper).update(value)
    return helper


def _plain_array(values: pd.Series | pd.Index) -> np.ndarray | list[Any]:
    array = values.to_numpy()
    return array.tolist() if array.dtype == object else array


def _plain_axis(axis: pd.Index) -> dict[str, Any]:
    levels = [_plain_array(axis.get_level_values(level)) for level in range(axis.nlevels)]
    return {"levels": levels, "names": list(axis.names)}


def _axis(plain: dict[str, Any]) -> pd.Index:
    axis = pd.MultiIndex.from_arrays(plain["levels"], names=plain["names"])
    return axis if axis.nlevels > 1 else axis.get_level_values(0)


def _each(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
