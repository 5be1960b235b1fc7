"""Warnings that a penalty has too little to work with, or that training has fallen short."""

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skunderspec._nn.batching import Rows
from skunderspec._validation import quote
from skunderspec._warn import warn
from skunderspec.exceptions import CollapseWarning, EnvironmentWarning
from skunderspec.invariance._learner import Learner, Loss
from skunderspec.invariance._row_weights import columns_of
from skunderspec.invariance._shortfall import CLEAR_GAIN, MIN_GAIN, LastLayerProbe

# With fewer rows, even an environment's event rate is uncertain by more than 10 points.
_MIN_ROWS = 100


def warn_of_weak_environments(rows: Rows, names: np.ndarray) -> None:
    if len(names) == 1:
        warn(
            f"groups holds only one environment, {quote(names)}, so the penalty cannot tell "
            "invariant features from spurious ones. Pass rows from at least two environments.",
            EnvironmentWarning,
        )
    small = np.bincount(*columns_of(rows, "environment", "weight")) < _MIN_ROWS
    if small.any():
        warn(
            f"Environment {quote(names[small])} has fewer than {_MIN_ROWS} rows, which is too "
            "small for the penalty to measure much but noise. Merge small environments.",
            EnvironmentWarning,
        )


def warn_of_one_sided(rows: Rows, names: np.ndarray) -> None:
    codes, y = columns_of(rows, "environment", "y")
    some_label = np.zeros(len(names), dtype=y.dtype)
    some_label[codes] = y
    one_sided = np.bincount(codes, y != some_label[codes]) == 0
    if one_sided.any():
        warn(
            f"Environment {quote(names[one_sided])} has only one class, so the penalty rewards "
            "recognising the environment instead of the class. Merge it with another, or drop it.",
            EnvironmentWarning,
        )


def warn_if_unfinished(learner: Learner, loss: Loss, method: str, penalty_weight: float) -> None:
    """After the last stage, whose loss was ``loss``: did the steps or the penalty hold it back?"""
    may_be_short = learner.ran_out_of_steps and not learner.trainer.settings.early_stopping
    # GroupDRO gives up the mean loss on purpose.
    may_collapse = penalty_weight > 0 and method != "group_dro"
    if not (may_be_short or may_collapse):
        return
    probe = LastLayerProbe(learner)
    # On one minibatch, free weights would fit the penalty's noise.
    every_weight = not (penalty_weight and learner.batches.sampled)
    best = probe.best_gain(loss, every_weight=every_weight) if may_be_short else probe.gain
    if is_short := best > probe.gain + CLEAR_GAIN:
        remedy = "max_iter" if learner.plan.solver == "lbfgs" else "max_iter or learning_rate_init"
        warn(
            f"Training stopped well short of convergence, after {learner.plan.max_iter} steps: "
            f"the loss on the training rows can still fall by much. Raise {remedy}.",
            ConvergenceWarning,
        )
    if not may_collapse or (is_short and probe.gain >= MIN_GAIN):
        return
    # The other methods drop predictive features on purpose, so only a lost scale counts for them.
    if probe.has_collapsed(every_weight=method == "coral"):
        warn(
            f"With penalty_weight={penalty_weight:.3g} the model has collapsed: its predictions "
            "are much closer to a constant than the training rows call for. Either no feature "
            "predicts y in the same way in every environment, or the penalty is too strong. Lower "
            "penalty_weight, or set warm_up.",
            CollapseWarning,
        )
