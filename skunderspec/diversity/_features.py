"""What a fit remembers of the features, and how much each member relies on each of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from skunderspec._evidence import sample_rows
from skunderspec._nn.inputs import Matrix, read_rows
from skunderspec._nn.scaling import Scaling, fit_scaling, has_other_units
from skunderspec._saving import stored
from skunderspec._validation import quote
from skunderspec.diversity._members import Members
from skunderspec.diversity._side_inputs import check_feature_groups
from skunderspec.diversity._task import flatten_rows
from skunderspec.losses._member_penalties import DenseGradients, group_sums, squared_cosines

_MAX_CELLS, _MIN_ROWS = 2**23, 200


@stored("features")
@dataclass(frozen=True)
class Features:
    statistics: Scaling
    spreads: np.ndarray  # of the scaled columns: near 1, unless a column is seldom active
    units: np.ndarray  # the change in each scaled column for which attributions are given
    group_names: np.ndarray | None
    group_labels: np.ndarray | None  # each feature's position among the names, or -1

    @classmethod
    def of(cls, X: Matrix, y: np.ndarray, weights: np.ndarray, feature_groups: Any) -> Self:
        names = labels = None
        if feature_groups is not None:
            names, labels = check_feature_groups(feature_groups, X.shape[1:])
        statistics, used = fit_scaling(flatten_rows(X), weights, y), np.flatnonzero(weights)
        some = used[sample_rows(len(used), max(_MIN_ROWS, _MAX_CELLS // len(statistics.mean)))]
        spreads = statistics.apply(flatten_rows(read_rows(X, some))).std(axis=0)
        return cls(statistics, spreads, spreads, names, labels)

    def refuse_changed_columns(
        self, X: Matrix, weights: np.ndarray, names: np.ndarray | None
    ) -> None:
        """A warm start keeps the cues, which know each column only as it was."""
        gain = fit_scaling(flatten_rows(X), weights, earlier=self.statistics).gain
        if len(new := np.flatnonzero(gain != self.statistics.gain)):
            raise ValueError(
                f"Column {quote(new if names is None else names[new])} was constant in the fit "
                "that warm_start=True continues, and now varies. The members would ignore it, "
                "since their cues were found without it. Set warm_start=False."
            )
        is_active = self.spreads > 0.5  # the size of a rare word's few cells says little
        is_changed = is_active & has_other_units(flatten_rows(X), weights, self.statistics)
        if len(changed := np.flatnonzero(is_changed)):
            raise ValueError(
                f"Column {quote(changed if names is None else names[changed])} has far larger or "
                "smaller values than in the fit that warm_start=True continues. Convert it to "
                "the units of that fit, or set warm_start=False."
            )

    def attributions(self, members: Members, X: Matrix, device: Any) -> np.ndarray:
        chunks = self._scaled_gradients(members, X, device)
        return np.concatenate([self._attribute(chunk) for chunk in chunks], axis=1)

    def reliance(self, members: Members, X: Matrix, device: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each member's shares of attribution, and the mean cos² between members' gradients."""
        totals, overlap = np.zeros(()), np.zeros(())
        for gradients in self._scaled_gradients(members, X, device):
            totals = totals + self._attribute(gradients).sum(axis=1)
            overlap = overlap + squared_cosines(DenseGradients(gradients).gram()).sum(dim=2).numpy()
        return totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300), overlap / X.shape[0]

    def _scaled_gradients(self, members: Members, X: Matrix, device: Any) -> Iterator[torch.Tensor]:
        gain = self.statistics.gain
        scale = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        return (torch.from_numpy(chunk * scale) for chunk in members.gradient_chunks(X, device))

    def _attribute(self, gradients: torch.Tensor) -> np.ndarray:
        """Absolute gradients, summed within groups if there are any. Shared ones are left out."""
        sizes = gradients.abs() * torch.tensor(self.units)
        if self.group_labels is None:
            return sizes.numpy()
        groups = torch.tensor(self.group_labels, dtype=torch.int64)
        return group_sums(
            sizes[..., groups >= 0], groups[groups >= 0], int(groups.max()) + 1
        ).numpy()
