"""What each parameter accepts, and a ``fit`` that either completes or changes nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np

Fit = TypeVar("Fit", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """A test of a value and the words that describe it. ``a | b`` accepts either."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )


def one_of(*options: str | None) -> Rule:
    return Rule(
        " or ".join(map(repr, options)),
        lambda value: isinstance(value, str | None) and value in options,
    )


def integer(low: int, high: float = math.inf) -> Rule:
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    return Rule(
        f"an integer {bounds}", lambda value: _is_number(value, Integral) and low <= value <= high
    )


def number(low: float, high: float = math.inf, *, strict: bool = False) -> Rule:
    """A finite number in [low, high], or in (low, high) if ``strict``."""
    if high == math.inf:
        bounds = f"above {low:g}" if strict else f"of at least {low:g}"
    else:
        bounds = f"strictly between {low:g} and {high:g}" if strict else f"from {low:g} to {high:g}"

    def accepts(value: Any) -> bool:
        if not (_is_number(value, Real) and math.isfinite(value)):
            return False
        return low < value < high if strict else low <= value <= high

    return Rule(f"a number {bounds}", accepts)


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


NONE = one_of(None)
AUTO = one_of("auto")
BOOLEAN = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
N_JOBS = NONE | Rule("a non-zero integer", lambda value: _is_number(value, Integral) and value != 0)
RANDOM_STATE = (
    NONE
    | integer(0, 2**32 - 1)
    | Rule("a numpy RandomState", lambda value: isinstance(value, np.random.RandomState))
)


def check_parameter(name: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise ValueError(f"{name} must be {rule.description}; got {value!r}.")


def fit_method(fit: Fit) -> Fit:
    """Check every parameter against the class's ``_rules``, then fit all or nothing.

    A fit starts with no fitted attributes, unless ``warm_start`` is set. If it fails or is
    interrupted, the estimator gets back the state it had before: unfitted, or its previous fit.
    """

    @wraps(fit)
    def checked_fit(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        rules: Mapping[str, Rule] = estimator._rules
        for name, value in estimator.get_params(deep=False).items():
            if name in rules:  # a subclass may have parameters of its own
                owner = type(estimator).__name__
                check_parameter(f"The {name} parameter of {owner}", value, rules[name])
        state = vars(estimator)
        before = state.copy()
        try:
            for name in () if state.get("warm_start") else before:
                if name.endswith("_") and not name.startswith("__"):
                    del state[name]
            return fit(estimator, *args, **kwargs)
        except BaseException:
            state.clear()
            state.update(before)
            raise

    return cast(Fit, checked_fit)
