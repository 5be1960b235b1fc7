"""What the user asked of the members, and the requests that cannot be met."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from sklearn.frozen import FrozenEstimator

MAX_MEMBERS = 256
MAX_FEATURES = 50_000  # to be grouped, since comparing every pair takes quadratic time


@dataclass(frozen=True)
class Request:
    """The estimator's parameters of these names, "auto" included."""

    n_estimators: Any
    independence: str
    independence_weight: Any
    manifold: Any
    manifold_weight: Any
    manifold_constraint: str
    fine_tune: bool
    per_row_masks: bool

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(*(parameters[field.name] for field in fields(cls)))

    @property
    def keeps_columns(self) -> bool:
        """A frozen projector knows only the columns of X, and so rules out another basis."""
        return isinstance(self.manifold, FrozenEstimator)

    def refuse_too_wide(self, n_features: int, feature_groups: Any) -> None:
        if self.independence == "support" and feature_groups is None and n_features > MAX_FEATURES:
            raise ValueError(
                f"independence='support' looks for groups among at most {MAX_FEATURES:,} "
                f"features, and X has {n_features:,}. Name the groups with feature_groups, or use "
                "independence='cosine'."
            )

    def refuse_gradients(self, feature_groups: Any) -> None:
        """For inputs that only a module can read."""
        has_manifold = self.manifold is not None
        for name, needs_gradients in {
            f"independence={self.independence!r}": self.independence not in ("auto", "prediction"),
            "manifold_weight": has_manifold and self.manifold_weight not in ("auto", 0),
            "manifold_constraint='hard'": has_manifold and self.manifold_constraint == "hard",
            "per_row_masks": self.per_row_masks,
            "feature_groups": feature_groups is not None,
        }.items():
            if needs_gradients:
                raise ValueError(
                    f"{name} needs gradients or features of X, which token ids, mappings and "
                    "Datasets lack. Leave it at its default, or pass an array of floats."
                )
