"""Eq. 3 of Teney et al.: the prediction loss, plus the penalties that keep members apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from skunderspec._nn.batching import Batch
from skunderspec.diversity._stacks import Networks
from skunderspec.losses import GradientManifoldLoss, PredictionIndependenceLoss
from skunderspec.losses._diversity import log_probabilities
from skunderspec.losses._member_penalties import DenseGradients, Gradients, LinearMap

# The labels pull a member from a weak cue back to the shortcut, so the cue must outweigh them.
_IMITATION_WEIGHT = 3


def fit_terms(logits: Tensor, batch: Batch) -> dict[str, Tensor]:
    """The log loss of logits (M, B, C), and their mean over members for scoring callbacks."""
    labels, weights = batch["y"].expand(len(logits), -1), batch["weight"]
    if logits.shape[-1] == 1:
        targets = labels.to(logits.dtype)
        loss = functional.binary_cross_entropy_with_logits(logits.squeeze(-1), targets, weights)
    else:
        loss = (functional.cross_entropy(logits.mT, labels, reduction="none") * weights).mean()
    return {"prediction": loss, "outputs": logits.detach().mean(dim=0)}


def unconstrained(networks: Networks, batch: Batch) -> dict[str, Tensor]:
    return fit_terms(networks(networks.read(batch)), batch)


@dataclass(frozen=True)
class ManifoldConstraint:
    """A projection, in coordinates of its own, and the weight of straying from it."""

    # From the constrained inputs (B, D) to the projection of vectors attached there.
    projection_at: Callable[[Tensor], LinearMap]
    # Multiplies a gradient to give it the projection's coordinates, free of the units of X.
    gradient_units: Tensor
    is_flat: bool  # one projection serves every row, so it can act on the weights
    weight: float | None  # None is the hard constraint
    axes: Tensor | None = None  # of a flat projection, if it is in the networks' own coordinates

    def locate(self, gradients: Gradients, x: Tensor) -> tuple[Gradients, LinearMap]:
        gradients = gradients.map(lambda vectors: vectors * self.gradient_units)
        if not self.is_flat:
            gradients = DenseGradients(gradients.dense())
        return gradients, self.projection_at(x)


@dataclass(frozen=True)
class PredictionIndependence:
    """Independent predictions on unlabeled rows, where members also imitate the cues found."""

    batches: Iterator[Batch]
    penalty: PredictionIndependenceLoss
    # From the networks' inputs to each cue's probabilities, (n_cues, B, K), for the first members.
    cues: Callable[[Tensor], Tensor] | None = None

    def on(self, networks: Networks, x: Any, logits: Tensor, weights: Tensor) -> Tensor:
        unlabeled = networks.read(next(self.batches))
        outside = networks(unlabeled)
        if self.cues is None:
            return self.penalty(outside)
        mismatch = (_cross_entropy(logits, self.cues(x)) * weights).mean()
        mismatch = mismatch + _cross_entropy(outside, self.cues(unlabeled)).mean()
        return self.penalty(outside) + _IMITATION_WEIGHT * mismatch


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    n_guided = min(len(logits), len(targets))
    products = targets[:n_guided] * log_probabilities(logits[:n_guided])
    return -products.sum(dim=(0, 2)) / len(logits)


@dataclass(frozen=True)
class DiversityObjective:
    independence: nn.Module | PredictionIndependence
    independence_weight: float
    manifold: ManifoldConstraint | None = None
    constrained: Tensor | None = None  # the features that the penalties act on; None for all
    # 0 for a constant feature, along which gradients could differ without changing a prediction.
    varies: Tensor | None = None

    def __call__(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        if not self.independence_weight and self.manifold is None:
            return unconstrained(networks, batch)
        x, weights = networks.read(batch), batch["weight"]
        if isinstance(self.independence, PredictionIndependence) and self.manifold is None:
            logits, terms = networks(x), dict[str, Tensor]()
        else:
            logits, gradients = networks.with_gradients(x, batch["y"])
            gradients, terms = self._constrain(gradients, x, weights)
        if isinstance(self.independence, PredictionIndependence):
            dependence = self.independence.on(networks, x, logits, weights)
        else:
            dependence = self.independence(gradients, sample_weight=weights)
        terms["independence"] = self.independence_weight * dependence
        return fit_terms(logits, batch) | terms

    def _constrain(
        self, gradients: Gradients, x: Tensor, weights: Tensor
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """The gradients that must be independent, and the manifold's term if it has one."""
        if (varies := self.varies) is not None:
            gradients = gradients.map(lambda vectors: vectors * varies)
        if (features := self.constrained) is not None:
            x, gradients = x[:, features], gradients.map(lambda vectors: vectors[..., features])
        if self.manifold is None:
            return gradients, {}
        located, project = self.manifold.locate(gradients, x)
        if self.manifold.weight is None:
            return located.map(project), {}
        strays = GradientManifoldLoss(project)(located, sample_weight=weights)
        return gradients, {"manifold": self.manifold.weight * strays}
