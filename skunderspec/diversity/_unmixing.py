"""The map from X to independent components, for members that work in that basis."""

from dataclasses import dataclass

import numpy as np

from skunderspec._nn.scaling import Scaling
from skunderspec._saving import stored

# Each component keeps a faint trace of the other cues, which a network would learn to amplify.
# Training adds noise of this size, in standard deviations of a component, to drown it.
TRAINING_NOISE = 0.15


@stored("unmixing")
@dataclass(frozen=True)
class Unmixing(Scaling):
    """Column scaling, followed by a change of basis."""

    basis: np.ndarray  # (n_features, n_components)

    def apply(self, block: np.ndarray) -> np.ndarray:
        return super().apply(block) @ self.basis

    def pull_back(self, gradients: np.ndarray) -> np.ndarray:
        return super().pull_back(gradients @ self.basis.T)
