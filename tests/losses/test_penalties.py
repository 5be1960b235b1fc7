"""Each penalty against its equation, written naively and differentiated by autograd."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from skunderspec.losses import (
    CLOvELoss,
    CLOvERegressionLoss,
    CORALLoss,
    GroupDROLoss,
    IRMv1Loss,
    MMCELoss,
    VRExLoss,
)
from skunderspec.losses import _penalties as penalties
from skunderspec.metrics import maximum_mean_calibration_error

COUNTS = [40, 25, 1, 14]


def problem(n_logits, seed=0, counts=COUNTS, scale=2.0):
    """Logits (n_rows, n_logits) and a batch in order of environment, with unequal weights."""
    generator = torch.Generator().manual_seed(seed)
    n_rows = sum(counts)
    logits = scale * torch.randn(n_rows, n_logits, generator=generator, dtype=torch.float64)
    y = torch.randint(max(2, n_logits), (n_rows,), generator=generator)
    weights = 0.2 + torch.rand(n_rows, generator=generator, dtype=torch.float64)
    codes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    sizes = torch.bincount(codes, weights)
    batch = {"y": y, "weight": weights, "rows": penalties.partition_rows(codes, weights, sizes)}
    return logits.requires_grad_(), batch


def environments(batch):
    """Each environment's rows, their weights within it, and its share of the total weight."""
    weights, codes = batch["weight"], batch["rows"].codes
    for code in codes.unique():
        mask = codes == code
        yield mask, weights[mask] / weights[mask].sum(), weights[mask].sum() / weights.sum()


def call(loss, logits, batch):
    """As a user would, with a label for each row's environment."""
    return loss(logits, batch["y"], 7 * batch["rows"].codes - 3, sample_weight=batch["weight"])


def class_probabilities(logits):
    return functional.pad(logits, (1, 0)).softmax(1) if logits.shape[1] == 1 else logits.softmax(1)


def naive_risks(logits, batch):
    losses = functional.nll_loss(class_probabilities(logits).log(), batch["y"], reduction="none")
    return torch.stack([within @ losses[mask] for mask, within, _ in environments(batch)])


def naive_kernel_penalty(residuals, kernel, batch, shared_weight, unbiased):
    """sum_e share_e ||mu_e - mu||^2 + shared_weight ||mu||^2, from the matrix of all pairs."""
    pairs = torch.outer(residuals, residuals) * kernel
    if unbiased:
        pairs = pairs - pairs.diag().diag()
    pooled = batch["weight"] / batch["weight"].sum()
    total = shared_weight * pooled @ pairs @ pooled
    for mask, within, share in environments(batch):
        gap = torch.zeros_like(pooled).masked_scatter(mask, within) - pooled
        total = total + share * gap @ pairs @ gap
    return total


def gaussian_kernel(positions):
    return torch.exp(-((positions[:, None] - positions) ** 2) / 2)


def naive_class_penalty(logits, batch, shared_weight, unbiased):
    proba = class_probabilities(logits)
    pooled = batch["weight"] / batch["weight"].sum()
    total = 0
    for label, p in enumerate(proba.T):
        errors, variances, log_odds = (batch["y"] == label) * 1.0 - p, p * (1 - p), p.logit()
        centred = log_odds - pooled @ log_odds
        information = pooled @ (variances * centred**2) + 0.01
        scales = (0.26 / (variances + 0.01)).sqrt()
        curve = torch.outer(scales, scales) * gaussian_kernel(log_odds)
        slope = torch.outer(centred, centred) / (4 * information)
        kernel = curve / 2 + slope
        total = total + naive_kernel_penalty(errors, kernel, batch, shared_weight, unbiased)
        if not unbiased:  # the noise of independent rows with the variance that the floor removed
            ones, independent = torch.ones_like(p), torch.eye(len(p))
            noise = naive_kernel_penalty(ones, independent, batch, shared_weight, False)
            total = total + noise * 0.01 / (4 * information)
    return total / proba.shape[1]


def naive_laplacian(residuals, positions, batch, unbiased=False):
    total = 0
    for mask, within, _ in environments(batch):
        kernel = torch.exp(-(positions[mask, None] - positions[mask]).abs() / 0.4)
        kernel = kernel - torch.eye(len(kernel)) * unbiased
        total = total + (within * residuals[mask]) @ kernel @ (within * residuals[mask])
    return total


def assert_same(fast, naive, inputs, tolerance=1e-9):
    assert_close(fast, naive, rtol=tolerance, atol=1e-3 * tolerance)
    got, expected = (torch.autograd.grad(value, inputs)[0] for value in (fast, naive))
    assert (got - expected).norm() <= 10 * tolerance * expected.norm()


@pytest.mark.parametrize("n_logits", [1, 3])
@pytest.mark.parametrize(("shared_weight", "unbiased"), list(product([0, 1, 0.3], [False, True])))
def test_gaussian_penalty_of_a_classifier(n_logits, shared_weight, unbiased):
    logits, batch = problem(n_logits)
    fast = call(CLOvELoss(shared_weight=shared_weight, unbiased=unbiased), logits, batch)
    assert_same(fast, naive_class_penalty(logits, batch, shared_weight, unbiased), logits, 1e-3)


@given(st.integers(0, 10_000), st.lists(st.integers(1, 12), min_size=2, max_size=5))
def test_grid_matches_the_matrix_of_pairs(seed, counts):
    values, batch = problem(2, seed, counts)
    residuals, positions = values.T
    fast = penalties.gaussian_calibration(residuals[None], positions[None], batch["rows"])
    naive = naive_kernel_penalty(residuals, gaussian_kernel(positions), batch, 1.0, False)
    assert_same(fast, naive, values, 2e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian"])
def test_penalty_of_a_regressor(kernel):
    outputs, batch = problem(1)
    batch["y"] = problem(1, seed=1)[0].detach()[:, 0]
    pooled = batch["weight"] / batch["weight"].sum()

    def deviation(values):
        return (pooled @ (values - pooled @ values) ** 2).sqrt()

    predictions = (outputs[:, 0] - pooled @ batch["y"]) / deviation(batch["y"])
    errors = (batch["y"] - outputs[:, 0]) / deviation(batch["y"])
    z = errors / (pooled @ errors**2 + 1e-6).sqrt()
    sizes = (1 + z**2).log()
    mean, variance = z / 2, (sizes - pooled @ sizes) / (deviation(sizes) ** 2 + 1e-6).sqrt() / 2
    fast = call(CLOvERegressionLoss(kernel=kernel), outputs, batch)
    if kernel == "gaussian":
        pairs = gaussian_kernel(predictions)
        naive = naive_kernel_penalty(mean, pairs, batch, 1.0, False)
        naive = naive + naive_kernel_penalty(variance, pairs, batch, 0.0, False)
        assert_same(fast, naive, outputs, 1e-3)
    else:
        quantiles = torch.special.ndtr(predictions)
        naive = sum(naive_laplacian(moment, quantiles, batch) for moment in (mean, variance))
        assert_same(fast, naive, outputs)


@given(st.sampled_from([1, 4]), st.booleans(), st.integers(0, 10_000))
def test_laplacian_penalty_is_the_sum_of_squared_mmce(n_logits, unbiased, seed):
    logits, batch = problem(n_logits, seed)
    confidence, predicted = class_probabilities(logits).max(dim=1)
    naive = naive_laplacian(
        (predicted == batch["y"]) * 1.0 - confidence, confidence, batch, unbiased
    )
    fast = call(CLOvELoss(kernel="laplacian", unbiased=unbiased), logits, batch)
    assert_same(fast, naive, logits)


def test_laplacian_penalty_equals_the_metric_with_ties_and_rows_in_any_order():
    logits, batch = problem(3)
    logits = logits.detach().round() + torch.tensor([0.0, 0.1, 0.2])
    expected = sum(
        maximum_mean_calibration_error(
            batch["y"][mask].numpy(),
            logits[mask].softmax(1).numpy(),
            sample_weight=within.numpy(),
            labels=[0, 1, 2],
            squared=True,
        )
        for mask, within, _ in environments(batch)
    )
    order = torch.tensor(np.random.default_rng(0).permutation(len(logits)))
    y, codes, weights = (v[order] for v in (batch["y"], batch["rows"].codes, batch["weight"]))
    got = CLOvELoss(kernel="laplacian")(logits[order], y, codes, sample_weight=weights)
    assert float(got) == pytest.approx(expected)


def test_mmce_equals_the_metric():
    logits, batch = problem(3)
    proba, weights = logits.detach().softmax(1).numpy(), batch["weight"]
    expected = maximum_mean_calibration_error(batch["y"].numpy(), proba, sample_weight=weights)
    got = MMCELoss()(logits, batch["y"], sample_weight=weights)
    assert got.item() == pytest.approx(expected)


@pytest.mark.parametrize("n_logits", [1, 3])
def test_irm(n_logits):
    logits, batch = problem(n_logits)
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    risks = naive_risks(scale * logits, batch)
    slopes = torch.stack([torch.autograd.grad(r, scale, create_graph=True)[0] for r in risks])
    naive = batch["rows"].shares @ slopes**2
    assert_same(call(IRMv1Loss(), logits, batch), naive, logits)


@pytest.mark.parametrize("n_logits", [1, 3])
def test_vrex(n_logits):
    logits, batch = problem(n_logits)
    rows, risks = batch["rows"], naive_risks(logits, batch)
    naive = rows.shares @ risks**2 - (rows.shares @ risks) ** 2
    assert_same(call(VRExLoss(), logits, batch), naive, logits)


def test_group_dro_reweights_without_a_gradient_through_the_weights():
    logits, batch = problem(3)
    rows, risks = batch["rows"], naive_risks(logits, batch)
    loss = GroupDROLoss(len(COUNTS), step_size=0.5)
    for steps, training in [(1, True), (2, True), (2, False)]:
        weights = (0.5 * steps * risks.detach()).softmax(0)
        fast = loss.train(training)(logits, batch["y"], rows.codes, sample_weight=batch["weight"])
        assert_same(fast, (weights - rows.shares) @ naive_risks(logits, batch), logits, 1e-5)
        assert_close(loss.weights.double(), weights, rtol=1e-5, atol=0)


def test_group_dro_leaves_the_weight_of_an_absent_environment_alone():
    logits, batch = problem(3, counts=[20, 30])
    loss, risks = GroupDROLoss(3, step_size=1), naive_risks(logits, batch).detach()
    got = loss(logits, batch["y"], 2 * batch["rows"].codes, sample_weight=batch["weight"])
    assert loss.weights[1].item() == pytest.approx(1 / 3)
    assert_close(got.detach(), (risks.softmax(0) - batch["rows"].shares) @ risks)


def test_irm_ignores_a_masked_class():
    logits, y, groups = torch.randn(8, 2), torch.arange(8) % 2, torch.arange(8) // 4
    masked = torch.cat([logits, torch.full((8, 1), -torch.inf)], dim=1).requires_grad_()
    penalty = IRMv1Loss()(masked, y, groups)
    assert_close(penalty, IRMv1Loss()(logits, y, groups))
    assert torch.autograd.grad(penalty, masked)[0].isfinite().all()


@pytest.mark.parametrize("n_features", [5, 200], ids=["by covariances", "by pairs of rows"])
def test_coral_is_the_mean_over_pairs_of_environments(n_features):
    features, batch = problem(n_features)
    moments = []
    for mask, within, share in environments(batch):
        covariance = features[mask].T.cov(correction=0, aweights=within)
        moments.append((within @ features[mask], covariance, share))
    naive = sum(
        share * other_share * ((mean - other_mean).square().mean() + (cov - other).square().mean())
        for (mean, cov, share), (other_mean, other, other_share) in product(moments, repeat=2)
    )
    fast = CORALLoss()(features, batch["rows"].codes, sample_weight=batch["weight"])
    assert_same(fast, naive, features)


def test_a_balanced_batch_keeps_the_sizes_of_the_environments():
    sizes = torch.tensor([90.0, 10.0, 100.0])
    rows = penalties.partition_rows(torch.tensor([0, 0, 1, 1]), torch.tensor([1, 3, 1, 1.0]), sizes)
    assert_close(rows.shares, torch.tensor([0.9, 0.1, 0.0]))
    assert_close(rows.pooled, torch.tensor([0.225, 0.675, 0.05, 0.05]))


def every_penalty(logits, batch):
    """As the estimators call them, with the rows already partitioned."""
    y, rows = batch["y"], batch["rows"]._replace(counts=COUNTS)
    for unbiased, kernel in product((False, True), ("gaussian", "laplacian")):
        yield CLOvELoss(kernel=kernel, unbiased=unbiased)(logits, y, rows)
        yield CLOvERegressionLoss(kernel=kernel, unbiased=unbiased)(logits[:, 0], y, rows)
        yield IRMv1Loss(unbiased=unbiased)(logits, y, rows)
    yield VRExLoss()(logits, y, rows)
    yield GroupDROLoss(len(COUNTS)).to(logits.device)(logits, y, rows)
    yield CORALLoss()(logits, rows)


def moved(logits, batch, device, dtype):
    codes, weights = batch["rows"].codes.to(device), batch["weight"].to(device, dtype)
    rows = penalties.partition_rows(codes, weights, batch["rows"].shares.to(device, dtype))
    placed = logits.detach().to(device, dtype).requires_grad_()
    return placed, {"y": batch["y"].to(device), "rows": rows}


@pytest.mark.parametrize("n_logits", [1, 3])
@pytest.mark.parametrize("size", [0, 20, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saturated_and_constant_logits_give_finite_values_and_gradients(n_logits, size, dtype):
    logits, batch = problem(n_logits)
    logits, batch = moved(size * logits.sign(), batch, "cpu", dtype)
    for value in every_penalty(logits, batch):
        assert value.isfinite()
        assert torch.autograd.grad(value, logits, retain_graph=True)[0].isfinite().all()


@pytest.mark.parametrize("n_logits", [1, 3])
def test_nan_reaches_the_value_instead_of_an_index(n_logits):
    logits, batch = problem(n_logits)
    assert all(value.isnan() for value in every_penalty(logits * torch.nan, batch))


@pytest.mark.parametrize("n_logits", [1, 3])
def test_nothing_is_read_back_from_the_device_or_made_on_the_cpu(n_logits):
    # A meta tensor has no values, so reading one raises, as does mixing it with a CPU tensor.
    logits, batch = moved(*problem(n_logits), "meta", torch.float32)
    for value in every_penalty(logits, batch):
        assert torch.autograd.grad(value, logits, retain_graph=True)[0].is_meta
