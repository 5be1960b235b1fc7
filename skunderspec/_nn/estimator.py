"""What the estimators that take a ``module`` share: nested parameters, and checking X."""

from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, clone

from skunderspec._nn.inputs import Matrix, check_inputs
from skunderspec._nn.module_inputs import ModuleInputs, regather
from skunderspec._nn.probing import takes_ids
from skunderspec._nn.runtime import CPU, OwnDefaultDevice, borrowed_global_generator, make_generator
from skunderspec._nn.settings import Settings
from skunderspec._nn.training import History, Trainer
from skunderspec._rows import is_dataset, is_mapping
from skunderspec._saving import Saved

_NESTED = ("module__", "optimizer__", "callbacks__")


class ModuleEstimator(Saved, OwnDefaultDevice, BaseEstimator):
    """``module__*``, ``optimizer__*`` and ``callbacks__*`` are parameters, as in skorch."""

    _nested_params: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed
    module: Any
    input_dtype: Any
    warm_start: bool
    random_state: Any
    n_iter_: int
    history_: History

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters. With ``deep``, also those of the module, optimiser and callbacks."""
        return super().get_params(deep) | (self._nested_params if deep else {})

    def set_params(self, **params: Any) -> Self:
        """Set parameters, such as ``alpha``, ``module__width`` or ``optimizer__momentum``."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith(_NESTED)}
        super().set_params(**params)
        if nested:
            self._nested_params = self._nested_params | nested
        return self

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_params(**clone(self._nested_params, safe=False))

    @property
    def _is_warm(self) -> bool:
        """Whether ``fit`` continues from an earlier one. Ask before `_record`."""
        return self.warm_start and hasattr(self, "n_iter_")

    def _make_generator(self) -> torch.Generator:
        generator = make_generator(self.random_state)
        # A fit that continues should not draw the same batches again.
        return generator.manual_seed(generator.initial_seed() + getattr(self, "n_iter_", 0))

    def _record(self, trainer: Trainer) -> None:
        """End a fit. One that continued adds to the history and to the count of steps."""
        if hasattr(self, "module_"):
            trainer.finish(self.module_)
        self.history_ = getattr(self, "history_", []) + trainer.history
        self.n_iter_ = getattr(self, "n_iter_", 0) + trainer.n_steps

    def _check_training_inputs(self, X: Any) -> Matrix:
        """Check X, and record its shape, its names and the type in which a module gets it."""
        if self._is_warm:
            return check_fitted_inputs(self, X, has_module=self.module is not None)
        X, self._input_type = X if self.module is None else regather(X), None
        if self.module is not None and self.input_dtype != "auto":
            self._input_type = str(self.input_dtype).removeprefix("torch.")
        if _is_structured(X, self.module is not None, "X"):
            self._row_shape = None
            return ModuleInputs.of(X, _cast(self))
        X = check_inputs(self, X, reset=True, any_shape=self.module is not None, min_rows=2)
        if self.module is not None and not self._input_type and self._holds_ids(X):
            self._input_type = "int64"
        return _typed(X, _cast(self))

    def _holds_ids(self, X: Matrix) -> bool:
        if sparse.issparse(X) or X.dtype.kind not in "iub":
            return False
        build = Settings.of(self).module
        with borrowed_global_generator(torch.Generator(), CPU):
            ids = torch.from_numpy(X[:2].astype(np.int64))
            return build is not None and takes_ids(build().cpu().eval(), ids)


def check_fitted_inputs(estimator: Any, X: Any, *, has_module: bool, name: str = "X") -> Matrix:
    """Check more rows for an estimator that has seen its training rows."""
    X, cast = regather(X) if has_module else X, _cast(estimator)
    # Texts may be padded to another length than in training.
    is_text = cast is torch.int64 and not hasattr(estimator, "feature_names_in_")
    if _is_structured(X, has_module, name) or estimator._row_shape is None or is_text:
        return ModuleInputs.of(X, cast, name)
    return _typed(check_inputs(estimator, X, reset=False, any_shape=has_module), cast)


def unpack_validation_data(validation_data: Any) -> tuple[Any, Any, Any]:
    """X, y, and groups or None."""
    if not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
        raise ValueError(
            "validation_data must be (X, y) or (X, y, groups); got a "
            f"{type(validation_data).__name__}."
        )
    X, y, *groups = validation_data
    return X, y, groups[0] if groups else None


def _is_structured(X: Any, has_module: bool, name: str) -> bool:
    if not (is_mapping(X) or is_dataset(X)):
        return False
    if not has_module:
        raise ValueError(
            f"{name} is a {type(X).__name__}, which only a torch module of your own can take. "
            "Pass module=, or pass an array or a data frame."
        )
    return True


def _cast(estimator: Any) -> torch.dtype | None:
    name = getattr(estimator, "_input_type", None)
    return name and getattr(torch, name)


def _typed(X: Matrix, cast: torch.dtype | None) -> Matrix:
    """A floating type is the module's own, which `Rows` gives to any array."""
    if cast is None or cast.is_floating_point:
        return X
    if sparse.issparse(X):
        raise ValueError(f"input_dtype={cast} needs dense rows, but X is sparse. Use 'auto'.")
    return ModuleInputs(X, cast)
