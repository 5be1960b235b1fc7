"""The last step of minibatch training where a class is rare: making its mean probability right.

A few events in each batch move the intercept too erratically for that, and the loss hardly shows
it. No labels are needed, since the classes' frequencies are known from all the rows.
"""

from itertools import islice

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skunderspec._warn import warn
from skunderspec.invariance._learner import Learner
from skunderspec.invariance._tasks import Classification

_RARE = 0.05
_ROWS_TO_READ = 20_000
_MAX_SHARE_OF_STEPS = 0.2
# Of a class's frequency.
_TOLERANCE = 0.2
# A class that is off by less is left alone: the rows that were read may be to blame.
_STANDARD_ERRORS = 3.0


@torch.no_grad()
def match_rare_frequencies(learner: Learner) -> None:
    task = learner.task
    if not (isinstance(task, Classification) and 0 < task.prior.min() < _RARE):
        return
    if learner.plan.solver != "adam":
        return
    n_batches = min(
        _ROWS_TO_READ // sum(learner.batches.counts),
        int(_MAX_SHARE_OF_STEPS * learner.plan.max_iter),
    )
    batches = list(islice(learner.batches, 1 + n_batches * learner.batches.sampled))
    weights = torch.cat([batch["rows"].pooled for batch in batches]) / len(batches)

    def class_logits() -> Tensor:
        logits = torch.cat([learner.forward(batch["x"])[0] for batch in batches], dim=1)
        return torch.cat([torch.zeros_like(logits), logits]) if len(logits) == 1 else logits

    logits, prior = class_logits(), weights.new_tensor(task.prior)
    proba = logits.softmax(dim=0)
    means = proba @ weights
    # A class that these rows happen to lack shows no spread, so all take the rare ones' largest.
    spread = (proba.square() @ weights / means).nan_to_num()[prior < _RARE].max()
    noise = (spread * prior.maximum(means)).sqrt() * weights.norm() * learner.batches.sampled
    is_off = (means - prior).abs() > (_STANDARD_ERRORS * noise).maximum(prior * _TOLERANCE / 2)
    is_off &= prior < _RARE
    if not is_off.any():
        return
    wanted = torch.where(is_off, prior, means * prior[~is_off].sum() / means[~is_off].sum())

    def log_ratios(logits: Tensor) -> Tensor:
        return (logits.log_softmax(dim=0) + weights.log()).logsumexp(dim=1) - wanted.log()

    error, shift = log_ratios(logits).expm1().abs().max(), torch.zeros_like(prior)
    if (bias := learner.output_bias()) is not None:
        for _ in range(20):  # iterative proportional fitting
            shift -= log_ratios(logits + shift[:, None])
        before = bias.clone()
        bias += shift.diff() if len(bias) == 1 else shift
        if log_ratios(class_logits()).expm1().abs().max() < error:
            return
        bias.copy_(before)
    if error > _TOLERANCE:
        warn(
            f"The mean probability of a rare class is still {error:.0%} off its frequency. Give "
            "the module's last layer a trainable bias, or raise max_iter or batch_size.",
            ConvergenceWarning,
        )
