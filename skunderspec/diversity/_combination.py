"""One prediction from all the members, as accurate in domain as the baseline."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import logit

from skunderspec._saving import stored
from skunderspec.diversity._members import class_probabilities

_ACCURACY_SLACK = 0.002


@stored("combination")
@dataclass(frozen=True)
class Combination:
    """A weighted sum of the members' logits, mixed with a share of the baseline's probabilities."""

    weights: np.ndarray  # (n_members,)
    intercept: np.ndarray  # (n_outputs,)
    baseline_share: float = 0.0

    def probabilities(self, member_logits: np.ndarray) -> np.ndarray:
        return class_probabilities(np.tensordot(self.weights, member_logits, 1) + self.intercept)

    def mix(self, combined: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        return (1 - self.baseline_share) * combined + self.baseline_share * baseline


def fit_combination(
    member_logits: np.ndarray, baseline_logits: np.ndarray, y: np.ndarray, row_weights: np.ndarray
) -> Combination:
    """Imitate the baseline with the members, then add the least of it that matches its accuracy.

    An average would let weak members outvote strong ones, and a fit to the labels would trust
    those that have memorised them. The baseline itself is needed where the label depends on how
    the members' inputs interact, which no sum of their logits can express.
    """
    shares = row_weights / row_weights.sum()
    stack = _imitate(member_logits, baseline_logits, shares)
    combined, baseline = stack.probabilities(member_logits), class_probabilities(baseline_logits)
    wanted = shares @ (baseline.argmax(axis=1) == y) - _ACCURACY_SLACK
    mixtures = (replace(stack, baseline_share=float(share)) for share in np.linspace(0, 1, 11))
    return next(
        m for m in mixtures if shares @ (m.mix(combined, baseline).argmax(axis=1) == y) >= wanted
    )


def _imitate(member_logits: np.ndarray, target: np.ndarray, shares: np.ndarray) -> Combination:
    """Least squares on the logits, with weights that are not negative, and the same mean risk."""
    logits = np.concatenate([member_logits, target[None]])
    if logits.shape[-1] > 1:
        logits -= logits.mean(axis=-1, keepdims=True)  # which changes no probability
    means = shares @ logits
    columns = ((logits - means[:, None]) * np.sqrt(shares)[:, None]).reshape(len(logits), -1).T
    weights = nnls(columns[:, :-1], columns[:, -1])[0]
    intercept = means[-1] - weights @ means[:-1]
    combined = np.tensordot(weights, member_logits, 1) + intercept
    rates = shares @ class_probabilities(target)
    return Combination(weights, intercept + _offsets_towards(rates, combined, shares))


def _offsets_towards(rates: np.ndarray, logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What to add to the logits, so that the mean probabilities are ``rates``."""
    offsets, rates = np.zeros(logits.shape[1]), np.clip(rates, 1e-12, 1 - 1e-12)
    for _ in range(10):
        means = np.clip(shares @ class_probabilities(logits + offsets), 1e-12, 1 - 1e-12)
        step = logit(rates) - logit(means) if len(rates) == 2 else np.log(rates / means)
        offsets += step[-len(offsets) :]
    return offsets
