"""The logits of a trained torch module, which is left as it was. Only its owners import this."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from scipy.special import logit
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skunderspec._columns import check_number_columns, frame_columns
from skunderspec._nn.module_inputs import ModuleInputs, map_input
from skunderspec._nn.user_modules import run_module
from skunderspec._rows import count_rows, is_dataset, is_mapping, take_rows
from skunderspec._warn import warn
from skunderspec.calibration._scores import MARGIN

_SQUASHING = ("sigmoid", "softmax", "special_expit")
# For each layer in use: how many calls need it in evaluation mode, and its mode before the first.
_lock = threading.Lock()
_users: Counter[nn.Module] = Counter()
_was_training: dict[nn.Module, bool] = {}


def module_scores(
    model: Any, X: Any, batch_size: int, input_dtype: Any, *, as_logits: bool
) -> np.ndarray:
    """The module's outputs. With ``as_logits``, a closing sigmoid or softmax is undone."""
    module = model if isinstance(model, nn.Module) else model.module()  # an ExportedProgram
    if frame_columns(X):
        X = np.asarray(check_number_columns(X))
        X = X.astype(float) if X.dtype == object else X
    X, n_rows, fixed_size = (
        X.tocsr() if issparse(X) else X,
        count_rows(X),
        _fixed_batch_size(module),
    )
    if not n_rows:
        raise ValueError("X has no rows.")
    floats = (t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
    like = next(floats, torch.empty(0, dtype=torch.float32))
    casts = _casts_to_try(module, X, input_dtype, like.dtype)

    def run(rows: np.ndarray) -> np.ndarray:
        padded = take_rows(X, np.resize(rows, fixed_size or len(rows)))
        batch = padded.toarray() if issparse(padded) else padded
        while True:
            inputs = ModuleInputs.of(batch, casts[0], allow_nan=True)
            x = inputs.read(np.arange(count_rows(batch)), like.dtype)
            try:
                scores = run_module(module, map_input(lambda part: part.to(like.device), x))
            except ValueError as error:
                # A wrong type is a RuntimeError, and an unknown id an IndexError.
                if len(casts) == 1 or not isinstance(error.__cause__, RuntimeError):
                    raise
                del casts[0]
            else:
                del casts[1:]
                return _by_row(_to_numpy(scores), count_rows(batch))

    size = fixed_size or batch_size
    batches = np.split(np.arange(n_rows), range(size, n_rows, size))
    with _evaluation_mode(module), torch.no_grad():
        scores = np.vstack([run(rows) for rows in batches])[:n_rows]
        return unsquashed(scores, module, lambda: run(batches[0][:2])) if as_logits else scores


def unsquashed(scores: np.ndarray, module: nn.Module, run: Callable[[], np.ndarray]) -> np.ndarray:
    """The logits behind scores that come from a sigmoid or a softmax. ``run`` scores a few rows."""
    if not (scores.min() >= 0 and scores.max() <= 1 and _is_squashed(module, run)):
        return scores
    if scores[0].size == 1:
        return logit(scores.clip(MARGIN, 1 - MARGIN))
    return np.log(scores.clip(np.finfo(np.float32).tiny))


@contextmanager
def _evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Threads may share layers, so the last call to leave one gives it back its mode."""
    layers = [layer for layer in module.modules() if hasattr(layer, "training")]
    try:
        with _lock:
            _users.update(layers)
            for layer in layers:
                _was_training.setdefault(layer, layer.training)
            if any(layer.training for layer in layers):
                with suppress(NotImplementedError):  # an exported module has one mode only
                    module.eval()
        yield
    finally:
        with _lock:
            _users.subtract(layers)
            for layer in (layer for layer in layers if not _users[layer]):
                layer.training = _was_training.pop(layer)
                del _users[layer]


def _casts_to_try(
    module: nn.Module, X: Any, input_dtype: Any, float_type: torch.dtype
) -> list[torch.dtype | None]:
    """Integers in an array may be ids or measurements, and compiled modules hide their layers."""
    if input_dtype != "auto":
        return [getattr(torch, str(input_dtype).removeprefix("torch."))]
    if is_mapping(X) or is_dataset(X):
        return [None]
    first = take_rows(X, np.zeros(1, dtype=int))
    if (first if issparse(first) else ModuleInputs.of(first).source).dtype.kind == "f":
        return [None]
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())
    return [torch.int64, float_type] if embeds else [float_type, torch.int64]


def _fixed_batch_size(module: nn.Module) -> int | None:
    """A module exported without dynamic shapes takes only as many rows as its example had."""
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.find_nodes(op="placeholder"):
            if shape := getattr(node.meta.get("val"), "shape", ()):
                return shape[0] if isinstance(shape[0], int) else None
    return None


class _LastSquashing(TorchFunctionMode):
    """Keeps the result of the last sigmoid or softmax, be it a layer or a function."""

    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").partition(".")[0].strip("_") in _SQUASHING:
            self.result = result
        return result


def _is_squashed(module: nn.Module, run: Callable[[], np.ndarray]) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        graph = str(module.inlined_graph)
        for name in (name for name in _SQUASHING if f"aten::{name}(" in graph):
            warn(
                f"This TorchScript module has a {name.title()} and its outputs lie in [0, 1], but "
                'they are read as logits. Pass output="probability" or "logit" to ModelAdapter.'
            )
        return False
    with _LastSquashing() as last:
        scores = run()
    # The weights of an attention layer are far more than the scores.
    if last.result is None or last.result.numel() > 2 * scores.size:
        return False
    return bool(np.isin(scores.reshape(len(scores), -1)[:, -1], _to_numpy(last.result)).all())


def _by_row(scores: np.ndarray, n_rows: int) -> np.ndarray:
    """Two dimensions, also where the module squeezed a batch of one row."""
    if scores.shape[:1] != (n_rows,) and n_rows > 1:
        raise ValueError(
            f"The module returned shape {scores.shape} for {n_rows} rows. It must give one row of "
            "scores for each, first in a tuple or as the 'logits' of a mapping."
        )
    return scores.reshape(n_rows, -1)


def _to_numpy(values: Tensor) -> np.ndarray:
    return (values.dequantize() if values.is_quantized else values).cpu().double().numpy()
