"""Penalties on miscalibration: CLOvE, and the MMCE from which it derives."""

from typing import Any

import torch
from torch import Tensor

from skunderspec._parameters import BOOLEAN, check_parameter, number, one_of
from skunderspec.losses._batch import EnvironmentLoss, per_row
from skunderspec.losses._penalties import (
    Partition,
    class_calibration,
    gaussian_calibration,
    laplacian_calibration,
    moment_residuals,
    top_label_residuals,
)

KERNEL = one_of("gaussian", "laplacian")


class CalibrationLoss(EnvironmentLoss):
    """The settings that CLOvE has for classes and for a numeric target alike."""

    def __init__(
        self, *, kernel: str = "gaussian", shared_weight: float = 1.0, unbiased: bool = False
    ) -> None:
        super().__init__()
        check_parameter("kernel", kernel, KERNEL)
        check_parameter("shared_weight", shared_weight, number(0))
        check_parameter("unbiased", unbiased, BOOLEAN)
        self.kernel, self.shared_weight, self.unbiased = kernel, shared_weight, unbiased


class CLOvELoss(CalibrationLoss):
    """The miscalibration of a classifier in each environment, called as ``(logits, y, groups)``.

    This is the penalty of :class:`~skunderspec.CLOvEClassifier`, whose automatic weight for it is
    a tenth of the rows in a batch. The :doc:`guide </invariance>` gives its formula. A batch needs
    hundreds of rows from each environment to show how they differ.

    Parameters
    ----------
    kernel : {"gaussian", "laplacian"}, default="gaussian"
        "gaussian" measures each class's calibration curve and slope on the logits. It is a *mean*
        over the environments, each weighted by its share of the batch. "laplacian" is the formula
        of Wald et al.: the *sum* of the environments' squared top-label MMCE, whatever their
        sizes. It often traps the optimiser.
    shared_weight : float, default=1.0
        Weight of the miscalibration that all environments share, relative to their differences.
        0 asks only that they agree, which is the better start for an untrained model. The
        Laplacian kernel ignores it.
    unbiased : bool, default=False
        Leave out each row's product with itself, which is sampling noise. That suits
        minibatches, and the penalty may then fall below 0.

    Examples
    --------
    Of the two features, only the first gives a model that is calibrated in both environments:

    >>> import torch
    >>> from skunderspec.datasets import make_two_bit
    >>> from skunderspec.losses import CLOvELoss
    >>> data = make_two_bit(random_state=0)
    >>> X, y, groups = map(torch.tensor, (data.X, data.y, data.groups))
    >>> penalty = CLOvELoss()
    >>> print(f"{penalty(1.1 * X[:, 0], y, groups):.4f} {penalty(1.7 * X[:, 1], y, groups):.4f}")
    0.0000 0.0063
    """

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        if self.kernel == "laplacian":
            residuals, confidence = top_label_residuals(outputs, y)
            return laplacian_calibration(residuals, confidence, rows, unbiased=self.unbiased)
        if len(outputs) == 2:  # both classes have the same penalty
            outputs = outputs[1:] - outputs[:1]
        return class_calibration(
            outputs, y, rows, shared_weight=self.shared_weight, unbiased=self.unbiased
        )


class CLOvERegressionLoss(CalibrationLoss):
    """The miscalibration of a regressor in each environment: ``(predictions, y, groups)``.

    This is the penalty of :class:`~skunderspec.CLOvERegressor`. Given the prediction, the errors
    should have mean 0, and the same size in every environment. It does not depend on the units
    of y, so add it to a loss that does not either, such as the logarithm of the squared error.

    Parameters
    ----------
    kernel : {"gaussian", "laplacian"}, default="gaussian"
        "gaussian" is a mean over the environments, each weighted by its share of the batch.
        "laplacian" sums their squared MMCE, with the normal quantile of the standardised
        prediction in place of a confidence.
    shared_weight : float, default=1.0
        Weight of the errors' mean over all environments, relative to their differences. The
        Laplacian kernel ignores it.
    unbiased : bool, default=False
        Leave out each row's product with itself, which is sampling noise. That suits
        minibatches, and the penalty may then fall below 0.

    Examples
    --------
    >>> import torch
    >>> from skunderspec.datasets import make_linear_gaussian_regression
    >>> from skunderspec.losses import CLOvERegressionLoss
    >>> data = make_linear_gaussian_regression(random_state=0)
    >>> X, y, groups, causal = map(torch.tensor, (data.X, data.y, data.groups, data.coef))
    >>> least_squares = torch.linalg.lstsq(X, y).solution
    >>> penalty = CLOvERegressionLoss()
    >>> print(f"{penalty(X @ causal, y, groups):.4f} {penalty(X @ least_squares, y, groups):.4f}")
    0.0001 0.0127
    """

    def _targets(self, y: Any, outputs: Tensor) -> Tensor:
        if len(outputs) != 1:
            raise ValueError(f"There must be one prediction for each row; got {len(outputs)}.")
        return per_row(y, "y", outputs)

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        y = y.to(outputs.dtype)
        mean = y @ rows.pooled
        scale = ((y - mean).square() @ rows.pooled).sqrt()
        scale = torch.where(scale > 0, scale, 1)
        positions = (outputs - mean) / scale
        moments = moment_residuals((y - outputs[0]) / scale, rows)
        if self.kernel == "laplacian":
            quantiles = torch.special.ndtr(positions[0])
            return laplacian_calibration(moments, quantiles, rows, unbiased=self.unbiased)
        # Noise may grow with the prediction, as long as it does so alike in every environment.
        of_mean, of_size = (
            gaussian_calibration(
                moment, positions, rows, shared_weight=shared, unbiased=self.unbiased
            )
            for moment, shared in zip(moments.split(1), (self.shared_weight, 0.0), strict=True)
        )
        return of_mean + of_size


class MMCELoss(EnvironmentLoss):
    """The maximum mean calibration error of the top label, called as ``(logits, y)``.

    It is the unweighted MMCE of Kumar, Sarawagi and Jain, "Trainable Calibration Measures for
    Neural Networks from Kernel Mean Embeddings", with their Laplacian kernel of width 0.4 and
    their square root. It takes the rows as one environment; ``CLOvELoss(kernel="laplacian")``
    sums its square over several.

    Examples
    --------
    A confidence of 0.9 that is right half of the time:

    >>> import torch
    >>> from skunderspec.losses import MMCELoss
    >>> logits = torch.logit(torch.tensor([0.9, 0.9]))
    >>> print(f"{MMCELoss()(logits, torch.tensor([0, 1])):.2f}")
    0.40
    """

    def forward(  # type: ignore[override]
        self, logits: Tensor, y: Tensor, *, sample_weight: Tensor | None = None
    ) -> Tensor:
        """Compute the penalty of a batch. The arguments are those of :class:`CLOvELoss`."""
        return self._evaluate(logits, y, logits.new_zeros(logits.shape[:1]), sample_weight)

    def _penalty(self, outputs: Tensor, y: Tensor, rows: Partition) -> Tensor:
        squared = laplacian_calibration(*top_label_residuals(outputs, y), rows)
        return squared.clamp(min=torch.finfo(squared.dtype).tiny).sqrt()  # a finite gradient at 0
