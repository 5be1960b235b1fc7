"""Penalties on how a model differs between environments, as pure functions of tensors.

Every function is linear in the rows and in the environments, but the Laplacian one sorts and CORAL
pairs the rows where that is smaller. On rows in order none makes the host wait for the device. Rows
run along the *last* axis, as in (n_classes, n_rows), which is several times faster than
broadcasting over a few classes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

LAPLACIAN_BANDWIDTH = 0.4  # on confidences; from Kumar, Sarawagi and Jain
# Positions are spread over a grid, in units of the Gaussian kernel's width.
_GRID_LIMIT = 12.0
_GRID_STEP = 0.2
_N_CELLS = round(2 * _GRID_LIMIT / _GRID_STEP) + 1
# Caps the weight of a confident error at about five times that of a coin toss.
_VARIANCE_FLOOR = 0.01
# Relative to the slope's. The curve has more degrees of freedom, and so more sampling noise.
_CURVE_WEIGHT = 0.5
# Of the target's variance. It keeps the standardised errors finite when the fit is perfect.
MIN_ERROR_VARIANCE = 1e-6
_CERTAIN = 1e4  # stands for an infinite logit


class Partition(NamedTuple):
    """How the rows of a batch fall into environments."""

    codes: Tensor  # (n_rows,), each row's environment
    within: Tensor  # (n_rows,), weights that sum to 1 in each environment
    pooled: Tensor  # (n_rows,), weights that sum to 1 over the batch
    shares: Tensor  # (n_environments,), weights that sum to 1; 0 if absent from the batch
    repeats: Tensor | float = 1.0  # (n_rows,), how many independent draws each row stands for
    counts: Sequence[int] | None = None  # rows of each environment, if they come in that order

    def means(self, values: Tensor) -> Tensor:
        """Each environment's weighted mean: (..., n_rows) to (..., n_environments)."""
        sums = values.new_zeros(*values.shape[:-1], len(self.shares))
        return sums.scatter_add(-1, self.codes.expand_as(values), self.within * values)

    def noise_factors(self, shared_weight: float) -> Tensor:
        """What a unit of variance in each row adds to a calibration penalty, (n_rows,)."""
        return self.pooled * (self.within - (1 - shared_weight) * self.pooled) / self.repeats


def partition_rows(codes: Tensor, weights: Tensor, sizes: Tensor) -> Partition:
    """Partition a batch. ``sizes`` weighs the environments, however the batch was drawn."""
    totals = torch.zeros_like(sizes).scatter_add(0, codes, weights)
    within = weights / totals[codes]
    present = sizes * (totals > 0)
    shares = present / present.sum()
    return Partition(codes, within, within * shares[codes], shares)


def log_losses(logits: Tensor, y: Tensor) -> Tensor:
    """Each row's log loss. Here and below, a single logit per row stands for two classes."""
    if len(logits) == 1:
        return functional.softplus(logits[0] * (1 - 2 * y))
    return -logits.log_softmax(dim=0).gather(0, y[None])[0]


class ClassResiduals(NamedTuple):
    """Each class against the rest. Every field is shaped like the logits."""

    errors: Tensor  # the label, 0 or 1, minus its probability
    variances: Tensor  # of the label, if the probability is right
    log_odds: Tensor

    def standardised(self) -> Tensor:
        """Errors as large as a coin toss's, so that none can hide among confident predictions."""
        return self.errors * ((self.variances + _VARIANCE_FLOOR) / (0.25 + _VARIANCE_FLOOR)).rsqrt()

    def slope_scores(self, rows: Partition) -> tuple[Tensor, Tensor]:
        """Terms of the score test that the calibration slope is 1, as large as a coin toss's.

        They fade as the predictions near a constant. The second result, (n_classes,), is the
        variance that they have lost so.
        """
        centred = self.log_odds - (self.log_odds @ rows.pooled)[:, None]
        information = (self.variances * centred.square()) @ rows.pooled + _VARIANCE_FLOOR
        scores = self.errors * centred * (4 * information).rsqrt()[:, None]
        return scores, _VARIANCE_FLOOR / (4 * information)


def class_residuals(logits: Tensor, y: Tensor) -> ClassResiduals:
    if len(logits) == 1:
        proba, log_odds, observed = logits.sigmoid(), logits, y
    else:
        proba = logits.softmax(dim=0)
        log_odds = proba.logit(eps=1 / (1 + math.exp(_GRID_LIMIT)))
        observed = y == torch.arange(len(logits), device=y.device)[:, None]
    return ClassResiduals(observed.to(proba.dtype) - proba, proba * (1 - proba), log_odds)


def top_label_residuals(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Correctness minus confidence, and the confidence, both of shape (n_rows,)."""
    if len(logits) == 1:
        logits = torch.cat([torch.zeros_like(logits), logits])
    confidence, predicted = logits.softmax(dim=0).max(dim=0)
    return (predicted == y).to(confidence.dtype) - confidence, confidence


def moment_residuals(errors: Tensor, rows: Partition) -> Tensor:
    """Residuals of the errors' mean and of their size, (2, n_rows), as large as a coin toss's.

    The size is on a logarithmic scale: with heavy tails, a few squares would decide everything.
    """
    errors = errors * (errors.square() @ rows.pooled + MIN_ERROR_VARIANCE).rsqrt()
    sizes = errors.square().log1p()
    sizes = sizes - sizes @ rows.pooled
    sizes = sizes * (sizes.square() @ rows.pooled + MIN_ERROR_VARIANCE).rsqrt()
    return torch.stack([errors, sizes]) / 2


def class_calibration(
    logits: Tensor, y: Tensor, rows: Partition, *, shared_weight: float, unbiased: bool
) -> Tensor:
    """CLOvE's smooth penalty: the mean over classes of their curves' and slopes' errors."""
    options: dict[str, Any] = {"shared_weight": shared_weight, "unbiased": unbiased}
    residuals = class_residuals(logits, y)
    curve = gaussian_calibration(residuals.standardised(), residuals.log_odds, rows, **options)
    scores, lost_variance = residuals.slope_scores(rows)
    slope = linear_calibration(scores, rows, **options)
    if not unbiased:
        # A constant must pay for sampling noise too, or many environments make it a trap.
        slope = slope + lost_variance.sum() * rows.noise_factors(shared_weight).sum()
    return (_CURVE_WEIGHT * curve + slope) / len(logits)


def gaussian_calibration(
    residuals: Tensor,
    positions: Tensor,
    rows: Partition,
    *,
    shared_weight: float = 1.0,
    unbiased: bool = False,
) -> Tensor:
    """``mean_e ||mu_e - mu||^2 + shared_weight * ||mu||^2``, summed over the kinds of residual.

    ``mu_e`` is environment e's mean of ``residual * k(position, .)`` for a Gaussian kernel of
    width 1, and ``mu`` is the mean of the ``mu_e``. Both inputs have shape (n_kinds, n_rows).
    ``unbiased`` leaves out each row's product with itself, which is sampling noise.
    """
    embeddings = _spread_over_grid(residuals * rows.within, positions, rows)
    shared = rows.shares @ embeddings
    gram = _grid_gram(embeddings)
    differences = embeddings - shared[:, None]
    penalty = (differences @ gram * differences).sum(dim=(0, 2)) @ rows.shares
    penalty = penalty + shared_weight * (shared @ gram * shared).sum()
    return penalty - _self_products(residuals, rows, shared_weight) if unbiased else penalty


def linear_calibration(
    scores: Tensor, rows: Partition, *, shared_weight: float = 1.0, unbiased: bool = False
) -> Tensor:
    """Like `gaussian_calibration`, with ``mu_e`` the mean of ``scores``, (n_kinds, n_rows)."""
    means = rows.means(scores)
    penalty = (_variance(means, rows.shares) + shared_weight * (means @ rows.shares).square()).sum()
    return penalty - _self_products(scores, rows, shared_weight) if unbiased else penalty


def laplacian_calibration(
    residuals: Tensor, positions: Tensor, rows: Partition, *, unbiased: bool = False
) -> Tensor:
    """``sum_e MMCE_e^2`` with the Laplacian kernel, exactly, for positions in [0, 1].

    In sorted order the kernel factors, ``k(a, b) = exp(-b / h) * exp(a / h)`` for ``a <= b``, so
    a running sum replaces the matrix of all pairs. ``positions`` has shape (n_rows,), and
    ``residuals`` the same or (n_kinds, n_rows).
    """
    order = positions.argsort()
    order = order[rows.codes[order].argsort(stable=True)]
    weighted = (residuals * rows.within).index_select(-1, order)
    growth = torch.exp(positions / LAPLACIAN_BANDWIDTH)

    totals = rows.means(residuals * growth)
    earlier_environments = (totals.cumsum(-1) - totals).index_select(-1, rows.codes[order])
    growth = growth.index_select(0, order)
    terms = weighted * growth
    earlier_rows = terms.cumsum(-1) - terms - earlier_environments
    penalty = 2 * (weighted / growth * earlier_rows).sum()
    return penalty if unbiased else penalty + weighted.square().sum()


def irm_penalty(logits: Tensor, y: Tensor, rows: Partition, *, unbiased: bool = False) -> Tensor:
    """IRMv1: the mean over environments of ``(d/ds risk_e(s * logits))^2`` at ``s = 1``."""
    logits = logits.nan_to_num(torch.nan, _CERTAIN, -_CERTAIN)  # or a masked class gives 0 * inf
    slopes = (class_residuals(logits, y).errors * logits).sum(dim=0, keepdim=True)
    return linear_calibration(slopes, rows, unbiased=unbiased)


def vrex_penalty(risks: Tensor, rows: Partition) -> Tensor:
    """V-REx: the variance of the environments' risks."""
    return _variance(risks, rows.shares)


def coral_penalty(features: Tensor, rows: Partition) -> Tensor:
    """CORAL: the mean squared gap between two environments' feature means and covariances.

    The mean over pairs is twice the variance over environments, which is cheaper.
    """
    means = rows.means(features)
    centred = (features - means.index_select(1, rows.codes)) * rows.within.sqrt()
    (n_features, n_rows), spread = features.shape, _variance(means, rows.shares).mean()
    if n_rows**2 < n_features**2 * len(rows.shares):
        # The product of two covariances is the sum of their rows' squared products.
        shares = rows.shares.index_select(0, rows.codes)
        pairs = shares * (rows.codes[:, None] == rows.codes) - shares.outer(shares)
        return 2 * (spread + ((centred.T @ centred / n_features).square() * pairs).sum())
    if (counts := rows.counts) is None:
        centred = centred.index_select(1, rows.codes.argsort(stable=True))
        counts = rows.codes.bincount(minlength=len(rows.shares)).tolist()
    covariances = torch.stack([part @ part.T for part in centred.split(list(counts), 1)], dim=-1)
    return 2 * (spread + _variance(covariances, rows.shares).mean())


def _variance(values: Tensor, shares: Tensor) -> Tensor:
    return (values - (values @ shares)[..., None]).square() @ shares


def _self_products(values: Tensor, rows: Partition, shared_weight: float) -> Tensor:
    return (values.square() @ rows.noise_factors(shared_weight)).sum()


def _spread_over_grid(values: Tensor, positions: Tensor, rows: Partition) -> Tensor:
    """Sum the values onto quadratic B-splines: (n_kinds, n_environments, _N_CELLS + 2)."""
    scaled = positions.clamp(-_GRID_LIMIT, _GRID_LIMIT) / _GRID_STEP
    # A NaN must reach the loss, where it is reported, instead of becoming an index.
    cells = scaled.detach().nan_to_num().round()
    offsets = scaled - cells
    index = cells.long() + (rows.codes * _N_CELLS + _N_CELLS // 2)

    # The splines are polynomials in the offset, so three sums per cell are all that they need.
    empty = values.new_zeros(len(values), len(rows.shares) * _N_CELLS)
    linear = values * offsets
    zeroth, first, second = (
        empty.scatter_add(1, index, moment).unflatten(1, (-1, _N_CELLS))
        for moment in (values, linear, linear * offsets)
    )
    outer = zeroth / 8 + second / 2
    return (
        functional.pad(outer - first / 2, (0, 2))
        + functional.pad(zeroth - 2 * outer, (1, 1))
        + functional.pad(outer + first / 2, (2, 0))
    )


def _grid_gram(like: Tensor) -> Tensor:
    knots = _GRID_STEP * torch.arange(_N_CELLS + 2, dtype=like.dtype, device=like.device)
    # Each spline blurs by a variance of step^2 / 4; a kernel narrower by as much undoes that.
    variance = 1 - _GRID_STEP**2 / 2
    exponents = (knots[:, None] - knots).square() / (2 * variance)
    return torch.exp(-exponents.clamp(max=40)) / math.sqrt(variance)  # subnormals are slow
