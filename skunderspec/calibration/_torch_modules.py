"""The logits of a trained torch module, which is left as it was. Only its owners import this."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from scipy.special import logit
from torch import Tensor, nn

from skunderspec._columns import check_number_columns, frame_columns
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.module_inputs import Input, ModuleInputs, map_input
from skunderspec._nn.probing import closing_squash, takes_ids
from skunderspec._nn.user_modules import first_weight, run_module
from skunderspec._rows import count_rows, is_dataset, take_rows
from skunderspec.calibration._scores import MARGIN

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
    like = first_weight(module)

    def read(rows: np.ndarray, cast: torch.dtype | None) -> Input:
        batch = take_rows(X, np.resize(rows, fixed_size or len(rows)))
        inputs = ModuleInputs.of(
            batch.toarray() if issparse(batch) else batch, cast, allow_nan=True
        )
        x = inputs.read(np.arange(count_rows(batch)), like.dtype)
        return map_input(lambda part: part.to(like.device), x)

    def run(rows: np.ndarray) -> np.ndarray:
        return _by_row(to_numpy(run_module(module, read(rows, cast))), fixed_size or len(rows))

    size = fixed_size or batch_size
    batches = np.split(np.arange(n_rows), range(size, n_rows, size))
    with _evaluation_mode(module), torch.no_grad():
        cast, few = None, batches[0][:2]
        if input_dtype != "auto":
            cast = getattr(torch, str(input_dtype).removeprefix("torch."))
        elif not is_dataset(X) and isinstance(x := read(few, None), Tensor):
            is_ids = not x.is_floating_point() and takes_ids(module, x.long())
            cast = torch.int64 if is_ids else like.dtype
        scores = np.vstack([run(rows) for rows in batches])[:n_rows]
        return unsquashed(scores, module, lambda: run(few)) if as_logits else scores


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


def _fixed_batch_size(module: nn.Module) -> int | None:
    """A module exported without dynamic shapes takes only as many rows as its example had."""
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.find_nodes(op="placeholder"):
            if shape := getattr(node.meta.get("val"), "shape", ()):
                return shape[0] if isinstance(shape[0], int) else None
    return None


def _is_squashed(module: nn.Module, run: Callable[[], np.ndarray]) -> bool:
    if not isinstance(module, torch.jit.ScriptModule):
        return closing_squash(run) is not None
    if found := re.search(r"aten::(sigmoid|softmax|special_expit)_?\(", str(module.inlined_graph)):
        raise ValueError(
            f"This TorchScript module has a {found[1]} and its outputs lie in [0, 1], so they may "
            'be probabilities or logits. Pass output="probability" or "logit" to ModelAdapter.'
        )
    return False


def _by_row(scores: np.ndarray, n_rows: int) -> np.ndarray:
    """Two dimensions, also where the module squeezed a batch of one row."""
    if scores.shape[:1] != (n_rows,) and n_rows > 1:
        raise ValueError(
            f"The module returned shape {scores.shape} for {n_rows} rows. It must give one row of "
            "scores for each, first in a tuple or as the 'logits' of a mapping."
        )
    return scores.reshape(n_rows, -1)
