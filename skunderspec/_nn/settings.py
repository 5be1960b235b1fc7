"""The parameters that every network shares: what they accept, and their values for one fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from skunderspec._nn.callbacks import build_callbacks, freeze_from_the_start
from skunderspec._nn.runtime import DEVICE
from skunderspec._nn.user_modules import MODULE, copy_module
from skunderspec._parameters import AUTO, BOOLEAN, NONE, RANDOM_STATE, Rule, integer, number

_WIDTH = integer(1, 2**16)
LAYER_SIZES = Rule(
    "a tuple of layer widths from 1 to 65,536, such as (16,), or () for a linear model",
    lambda value: (
        (isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1))
        and all(map(_WIDTH.accepts, value))
    ),
)
_DTYPE = Rule(
    "a torch dtype or its name, such as 'int64'",
    lambda value: isinstance(getattr(torch, str(value).removeprefix("torch."), None), torch.dtype),
)
_CALLBACKS = Rule(
    "a list of skorch callbacks, or of (name, callback) pairs",
    lambda value: (
        isinstance(value, list | tuple)
        and all(hasattr(c[-1] if isinstance(c, tuple) and c else c, "on_epoch_end") for c in value)
    ),
)

# An estimator overrides an entry where it accepts more, such as "auto".
NETWORK_RULES = {
    "hidden_layer_sizes": LAYER_SIZES,
    "module": MODULE,
    "input_dtype": AUTO | _DTYPE,
    "mixed_precision": BOOLEAN,
    "optimizer": NONE | Rule("a torch optimiser's class, such as torch.optim.SGD", callable),
    "callbacks": NONE | _CALLBACKS,
    "warm_start": BOOLEAN,
    "alpha": number(0),
    "learning_rate_init": number(0, strict=True),
    "batch_size": AUTO | integer(1),
    "max_iter": integer(1),
    "early_stopping": BOOLEAN,
    "validation_fraction": number(0, 1, strict=True),
    "n_iter_no_change": integer(1),
    "tol": number(0),
    "device": DEVICE,
    "random_state": RANDOM_STATE,
    "verbose": BOOLEAN | integer(0),
}


@dataclass(frozen=True)
class Settings:
    """How to train. Each field is the estimator's parameter of that name, "auto" included."""

    hidden_layer_sizes: Sequence[int] = ()
    module: Callable[[], nn.Module] | None = None  # gives a new copy at each call
    mixed_precision: bool = False
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    callbacks: Sequence[Any] = ()  # instances, with their nested parameters set
    alpha: Any = 0.0
    solver: str = "adam"
    batch_size: Any = "auto"
    chunk_size: Any = "auto"
    learning_rate_init: Any = "auto"
    max_iter: Any = "auto"
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 10
    tol: float = 1e-4
    verbose: bool = False
    optimizer_params: Mapping[str, Any] = field(default_factory=dict)  # such as "momentum"

    @classmethod
    def of(cls, estimator: Any) -> Self:
        state, nested = vars(estimator), getattr(estimator, "_nested_params", {})
        given = {entry.name: state[entry.name] for entry in fields(cls) if entry.name in state}
        arguments, options = _with_prefix(nested, "module__"), _with_prefix(nested, "optimizer__")
        given["callbacks"] = callbacks = build_callbacks(
            given.get("callbacks") or (), _with_prefix(nested, "callbacks__")
        )
        if given.get("module") is not None:
            given["module"] = partial(_own_module, given["module"], arguments, callbacks, options)
        elif arguments:
            raise ValueError(f"module__{min(arguments)} is set, but module is None. Pass a module.")
        return cls(**given, optimizer_params=options)

    @property
    def has_own_optimizer(self) -> bool:
        return self.optimizer is not None or bool(self.optimizer_params)

    @property
    def needs_validation(self) -> bool:
        """Whether early stopping or a callback looks at held-out rows."""
        return self.early_stopping or any(
            str(getattr(callback, "monitor", "")).startswith("valid")
            or getattr(callback, "on_train", None) is False
            for callback in self.callbacks
        )


def _own_module(module: Any, arguments: dict, callbacks: list, optimizer_params: dict) -> nn.Module:
    own = copy_module(module, **arguments)
    freeze_from_the_start(own, callbacks, optimizer_params.get("param_groups", ()))
    if not any(parameter.requires_grad for parameter in own.parameters()):
        raise ValueError("module has no trainable parameters. Unfreeze a layer or add a head.")
    return own


def _with_prefix(params: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): value for k, value in params.items() if k.startswith(prefix)}


def resolve(value: Any, default: Any) -> Any:
    return default if isinstance(value, str) and value == "auto" else value
