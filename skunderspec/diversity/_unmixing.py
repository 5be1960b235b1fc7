"""The map from X to components, for members that work in another basis."""

from dataclasses import dataclass

import numpy as np

from skunderspec._nn.scaling import Scaling
from skunderspec._saving import stored


@stored("unmixing")
@dataclass(frozen=True)
class Unmixing(Scaling):
    """Column scaling, followed by a change of basis."""

    basis: np.ndarray  # (n_features, n_components)
    # An independent component keeps a faint trace of the other cues, which a network would learn
    # to amplify. Training adds noise of this size, in standard deviations, to drown it.
    noise: float = 0.15

    def apply(self, block: np.ndarray) -> np.ndarray:
        return super().apply(block) @ self.basis

    def pull_back(self, gradients: np.ndarray) -> np.ndarray:
        return super().pull_back(gradients @ self.basis.T)
