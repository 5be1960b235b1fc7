"""How the environments' Brier scores combine into the one number that a calibrator minimises."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skunderspec._parameters import one_of

OBJECTIVES = ("brier", "regret", "balanced", "pooled")
OBJECTIVE = one_of(*OBJECTIVES)


@dataclass(frozen=True)
class RiskObjective:
    """The worst or the mean of the environments' risks, each shrunk towards the pooled risk.

    Shrinking is the same as adding ``shrinkage`` rows of the pooled data to every environment,
    so it barely moves a large one and keeps a small one from deciding the map by chance.
    """

    name: str
    masses: np.ndarray  # (n_environments,), the summed weights of each one's rows
    sizes: np.ndarray  # (n_environments,), how many independent rows those are worth
    shrinkage: float = 0.0

    @property
    def is_worst_case(self) -> bool:
        return self.name in ("brier", "regret") and len(self.sizes) > 1

    @property
    def mean_weights(self) -> np.ndarray:
        """The weights of the objectives that average, and where the others start."""
        if self.name == "pooled":
            return self._pooled_weights
        return np.full(len(self.sizes), 1 / len(self.sizes))

    def shrink(self, risks: np.ndarray) -> np.ndarray:
        """Shrink risks, or anything linear in them, along the first axis."""
        pooled = self._pooled_weights @ risks
        return pooled + (self._own_share * (risks - pooled).T).T

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """The weights on the plain risks that equal ``weights`` on the shrunk ones."""
        own = weights * self._own_share
        return own + (weights - own).sum() * self._pooled_weights

    @cached_property
    def _pooled_weights(self) -> np.ndarray:
        return self.masses / self.masses.sum()

    @cached_property
    def _own_share(self) -> np.ndarray:
        return self.sizes / (self.sizes + (np.inf if self.name == "pooled" else self.shrinkage))
