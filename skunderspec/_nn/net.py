"""The skorch net of one stage of training, which is what a callback receives.

Its epoch is a *round* of a few optimiser steps. Unless the user has callbacks, numbers are read
back from the device only at the end of a round.
"""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, PrintLog
from torch import Tensor, nn

from skunderspec._nn.batching import Batch
from skunderspec._nn.mlp import to_numpy
from skunderspec._nn.user_modules import rescale_layer, set_training

# Gives the loss terms by name, already weighted: their sum is minimised. One more entry,
# "outputs", may hold the logits or predictions, (n_rows, n_outputs), for scoring callbacks.
Objective = Callable[[Any, Batch], dict[str, Tensor]]
# One record a round: "stage", "step", each term, "loss", "validation_loss" if there is one, and
# whatever callbacks record.
History = list[dict[str, Any]]


class StopTraining(Exception):
    """skorch stops early by raising KeyboardInterrupt, which would hide a real one."""


class _Pair(tuple):
    """A batch as callbacks expect it, (x, y), which still has the other columns."""

    columns: Batch


def _as_pair(batch: Batch) -> _Pair:
    pair = _Pair((batch.get("x"), batch.get("y")))
    pair.columns = batch
    return pair


class StageNet(NeuralNet):
    is_watched = False  # by callbacks of the user's
    is_full_batch = False  # L-BFGS takes a round's steps in one call, and may need fewer
    n_classes = 0
    added_decay = 0.0  # for an optimiser that may have no such argument
    output_units: tuple[nn.Linear, float, float] | None = None

    def run(
        self,
        objective: Objective,
        batches: Iterator[Batch],
        validation: Callable[[], Iterable[Batch]] | None,
        max_steps: int,
        round_size: int,
    ) -> None:
        """Replaces ``fit``, which swallows Ctrl-C."""
        self.objective, self.training_batches, self.validation_batches = (
            objective,
            batches,
            validation,
        )
        self.max_steps, self.round_size, self.steps_done = max_steps, round_size, 0
        self.max_epochs = math.ceil(max_steps / round_size)
        # Scoring callbacks use the outputs of the round, and a progress bar counts its batches.
        self.use_caching, self.batch_size = True, 1
        self.rounds: History = []
        self.initialize()
        self.verbose = any(isinstance(callback, PrintLog) for _, callback in self.callbacks_)
        self.notify("on_train_begin", X=None, y=None)
        with torch.enable_grad(), suppress(StopTraining):
            self.fit_loop(batches)
        self.notify("on_train_end", X=None, y=None)

    def records(self) -> History:
        """Every round, even those that a checkpoint has rolled back."""
        return [{k: v for k, v in r.items() if k not in ("epoch", "batches")} for r in self.rounds]

    def notify(self, method_name: str, **arguments: Any) -> None:
        if method_name == "on_grad_computed" and not self.is_watched:
            return
        try:
            super().notify(method_name, **arguments)
        except KeyboardInterrupt as interrupt:
            *_, (origin, _) = traceback.walk_tb(interrupt.__traceback__)
            is_stopper = isinstance(origin.f_locals.get("self"), EarlyStopping)
            if is_stopper and origin.f_code.co_name == method_name:
                raise StopTraining from None
            raise

    def initialize_optimizer(self) -> "StageNet":
        try:
            return super().initialize_optimizer()
        except TypeError as error:
            raise ValueError(
                f"optimizer cannot be built: {error}. Pass its class, and give its arguments "
                "with set_params(optimizer__name=value)."
            ) from error

    def get_all_learnable_params(self) -> Iterator[tuple[str, Tensor]]:
        """Patterns must see the user's own names, also where several copies train as one."""
        for module in getattr(self.module_, "user_modules", [self.module_]):
            yield from module.named_parameters()

    def save_params(self, **files: Any) -> None:
        with self._in_users_units():
            super().save_params(**files)

    def load_params(self, **files: Any) -> None:
        with self._in_users_units():
            super().load_params(**files)

    @contextmanager
    def _in_users_units(self) -> Iterator[None]:
        if self.output_units is None:
            yield
            return
        layer, factor, shift = self.output_units
        rescale_layer(layer, factor, shift)
        try:
            yield
        finally:
            rescale_layer(layer, 1 / factor, -shift / factor)

    def get_default_callbacks(self) -> list[Any]:
        usual = super().get_default_callbacks() if self.is_watched else []
        return [(name, callback) for name, callback in usual if name != "print_log"]

    def get_split_datasets(self, X: Any, y: Any = None, **_: Any) -> tuple[range, range | None]:
        return range(self.round_size), self.validation_batches and range(1)

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        return self.training_batches if training else self.validation_batches

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Any, **_: Any
    ) -> None:
        if iterator is None:
            return
        set_training(self.module_, training)
        self._losses: list[tuple[int, dict[str, Tensor]]] = []
        pairs = map(_as_pair, self._round_of(iterator) if training else iterator())
        if self.is_watched:
            super().run_single_epoch(pairs, training, prefix, step_fn)
        else:
            for pair in pairs:
                step_fn(pair)
        if training:
            self._record_round()
        else:
            total = sum(size * terms["loss"] for size, terms in self._losses)
            self.history.record("validation_loss", float(total) / sum(n for n, _ in self._losses))

    def _round_of(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        n_steps = min(self.round_size, self.max_steps - self.steps_done)
        if not self.is_full_batch:
            yield from islice(batches, n_steps)
            self.steps_done += n_steps
            return
        group = self.optimizer_.param_groups[0]
        group["max_iter"] = n_steps
        yield next(batches)
        self.steps_done = max(1, self.optimizer_.state[group["params"][0]]["n_iter"])

    def _record_round(self) -> None:
        names = list(self._losses[0][1])
        values = torch.stack([term for _, terms in self._losses for term in terms.values()])
        means = values.view(-1, len(names)).mean(dim=0).tolist()
        self.mean_terms = dict(zip(names, means, strict=True))
        for name, value in {"step": self.steps_done, **self.mean_terms}.items():
            self.history.record(name, value)
        self.rounds.append(self.history[-1])

    def train_step(self, batch: _Pair, **_: Any) -> dict[str, Any]:
        if type(self.optimizer_) is torch.optim.Adam and not self.is_watched:
            # skorch's step costs a small network a fifth more, through its closure and zero_grad.
            for group in self.optimizer_.param_groups:
                for weight in group["params"]:
                    weight.grad = None
            step = self.train_step_single(batch)
            self.optimizer_.step()
            return step
        n_before = len(self._losses)
        step = super().train_step(batch)
        del self._losses[n_before:-1]  # the earlier tries of a line search
        return step

    def train_step_single(self, batch: _Pair, **_: Any) -> dict[str, Any]:
        step = self._evaluate(batch.columns)
        step["loss"].backward()
        for weight in self.module_.parameters() if self.added_decay else ():
            if weight.grad is not None:
                weight.grad.add_(weight.detach(), alpha=self.added_decay)
        return {**step, "loss": step["loss"].detach()}

    def validation_step(self, batch: _Pair, **_: Any) -> dict[str, Any]:
        # Gradients stay on, since some objectives differentiate the module.
        step = self._evaluate(batch.columns)
        return {**step, "loss": step["loss"].detach()}

    def _evaluate(self, batch: Batch) -> dict[str, Any]:
        terms = dict(self.objective(self.module_, batch))
        outputs = terms.pop("outputs", None)
        first, *others = terms.values()
        terms["loss"] = sum(others, first)
        size = next(len(value) for value in batch.values() if isinstance(value, Tensor))
        self._losses.append((size, {name: term.detach() for name, term in terms.items()}))
        return {"loss": terms["loss"], "y_pred": None if outputs is None else outputs.detach()}

    # The rest serves scoring callbacks, which see each class as its position in classes_.

    @property
    def classes_(self) -> np.ndarray:
        return np.arange(self.n_classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._cached_outputs(X)
        return softmax(logits, axis=1) if logits.shape[1] > 1 else expit(np.c_[-logits, logits])

    def predict(self, X: Any) -> np.ndarray:
        if self.n_classes:
            return self.predict_proba(X).argmax(axis=1)
        return self._cached_outputs(X)[:, 0]

    def score(self, X: Any, y: Any) -> float:
        return (ClassifierMixin if self.n_classes else RegressorMixin).score(self, X, y)

    def _cached_outputs(self, X: Any) -> np.ndarray:
        return to_numpy(torch.cat(list(self.forward_iter(X))))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.n_classes:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags
