"""From the tensors of a user's batch to the layout and precision of the penalty functions."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from skunderspec._validation import encode_groups
from skunderspec.losses._penalties import Partition, partition_rows


class EnvironmentLoss(nn.Module):
    """Reads a batch for a subclass's ``_penalty``. The estimators pass a `Partition` as groups."""

    def forward(
        self, logits: Tensor, y: Tensor, groups: Any, *, sample_weight: Tensor | None = None
    ) -> Tensor:
        """Compute the penalty of a batch, in at least single precision.

        Parameters
        ----------
        logits : Tensor of shape (n_rows, n_classes), or (n_rows,) or (n_rows, 1) for two classes
            The model's outputs, before any softmax or sigmoid. In regression, its predictions.
        y : Tensor of shape (n_rows,)
            Classes from 0. In regression, the targets.
        groups : Tensor or sequence of shape (n_rows,)
            Each row's environment, in any order. Only those in the batch count.
        sample_weight : Tensor of shape (n_rows,), default=None
            The rows' weights. An environment's share of the batch is that of its rows' weight.

        Returns
        -------
        penalty : Tensor of shape ()
            Multiply it by a weight, and add it to the ordinary loss.
        """
        return self._evaluate(logits, y, groups, sample_weight)

    def _penalty(self, outputs: Tensor, y: Any, rows: Partition) -> Tensor:
        """``outputs`` has shape (n_outputs, n_rows)."""
        raise NotImplementedError

    def _evaluate(self, outputs: Tensor, y: Any, groups: Any, sample_weight: Any) -> Tensor:
        device = outputs.device.type
        # Sums over rows lose the small differences between environments in half precision.
        can_autocast = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if can_autocast else nullcontext():
            outputs = self._outputs(outputs)
            if isinstance(groups, Partition):
                return self._penalty(outputs, y, groups)
            y = self._targets(y, outputs)
            codes, n_environments = self._codes(groups, outputs)
            weights = _weights(sample_weight, outputs)
            if sample_weight is not None:
                kept = weights > 0
                outputs, codes, weights = outputs[:, kept], codes[kept], weights[kept]
                y = None if y is None else y[kept]
            sizes = weights.new_zeros(n_environments).scatter_add(0, codes, weights)
            return self._penalty(outputs, y, partition_rows(codes, weights, sizes))

    def _outputs(self, outputs: Tensor) -> Tensor:
        if outputs.ndim not in (1, 2) or not outputs.numel():
            raise ValueError(
                f"{type(self).__name__} got outputs of shape {tuple(outputs.shape)}. Pass one "
                "value or one vector for each row, and at least one row."
            )
        precise = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return precise.reshape(len(outputs), -1).T.contiguous()

    def _targets(self, y: Any, outputs: Tensor) -> Tensor | None:
        given, n_classes = per_row(y, "y", outputs), max(2, len(outputs))
        classes = given.long()
        if ((classes != given) | (classes < 0) | (classes >= n_classes)).any():
            raise ValueError(
                f"y must hold classes from 0 to {n_classes - 1}, to match the logits. Encode the "
                "labels so, and leave out the rows that have none."
            )
        return classes

    def _codes(self, groups: Any, outputs: Tensor) -> tuple[Tensor, int]:
        if not isinstance(groups, Tensor):
            groups = encode_groups(groups, outputs.shape[1]).codes
        names, codes = per_row(groups, "groups", outputs).unique(return_inverse=True)
        if names.isnan().any():
            raise ValueError("groups holds NaN. Give every row an environment.")
        return codes, len(names)


def per_row(values: Any, name: str, outputs: Tensor) -> Tensor:
    values, n_rows = torch.as_tensor(values, device=outputs.device), outputs.shape[1]
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but the batch has {n_rows} rows. "
            "Pass one value for each row."
        )
    return values.reshape(n_rows)


def _weights(sample_weight: Any, outputs: Tensor) -> Tensor:
    if sample_weight is None:
        return outputs.new_ones(outputs.shape[1])
    weights = per_row(sample_weight, "sample_weight", outputs).to(outputs.dtype)
    if not ((weights.isfinite() & (weights >= 0)).all() and weights.any()):
        raise ValueError("sample_weight must be finite and at least 0, and positive in some row.")
    return weights
