"""The public losses take a batch as a user's own loop has it."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from skunderspec import losses

CALLS = {
    "clove": lambda *batch, **kw: losses.CLOvELoss()(*batch, **kw),
    "laplacian": lambda *batch, **kw: losses.CLOvELoss(kernel="laplacian")(*batch, **kw),
    "regression": lambda z, y, g, **kw: losses.CLOvERegressionLoss()(z[:, 0], y, g, **kw),
    "mmce": lambda z, y, g, **kw: losses.MMCELoss()(z, y, **kw),
    "irm": lambda *batch, **kw: losses.IRMv1Loss()(*batch, **kw),
    "vrex": lambda *batch, **kw: losses.VRExLoss()(*batch, **kw),
    "group_dro": lambda *batch, **kw: losses.GroupDROLoss(6, step_size=1)(*batch, **kw),
    "coral": lambda z, y, g, **kw: losses.CORALLoss()(z, g, **kw),
}
each_loss = pytest.mark.parametrize("loss", CALLS.values(), ids=CALLS)


def batch(n_logits=3, seed=0, n_rows=90):
    """Environments 0, 2 and 4 take turns, so the others are absent and no two rows are sorted."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(max(2, n_logits), (n_rows,), generator=generator)
    return torch.randn(n_rows, n_logits, generator=generator), y, torch.arange(n_rows) % 3 * 2


@each_loss
@given(seed=st.integers(0, 1000))
def test_the_order_of_rows_and_rows_of_weight_zero_change_nothing(loss, seed):
    logits, y, groups = batch(seed=seed)
    weights = (groups != 2) * 1.0
    kept = weights.nonzero()[:, 0][groups[groups != 2].argsort()]
    expected = loss(logits[kept], y[kept], groups[kept])
    assert expected.shape == ()
    assert_close(loss(logits, y, groups, sample_weight=weights), expected, rtol=1e-3, atol=1e-6)


@each_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast_give_the_single_precision_value(loss, dtype):
    logits, y, groups = batch()
    half = logits.to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        value = loss(half, y, groups)
    assert_close(value, loss(half.float(), y, groups), rtol=0, atol=0)
    value.backward()
    assert half.grad.isfinite().all()
    assert half.grad.any()


@each_loss
def test_a_single_row_is_finite(loss):
    logits, y, groups = batch(n_rows=1)
    value = loss(logits.requires_grad_(), y, groups)
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("kind", [losses.CLOvELoss, losses.IRMv1Loss, losses.VRExLoss])
def test_two_classes_in_every_form(kind):
    logits, y, groups = batch(2)
    expected, log_odds = kind()(logits, y, groups), logits[:, 1] - logits[:, 0]
    assert_close(kind()(log_odds, y.bool(), [f"site {code}" for code in groups]), expected)
    assert_close(kind()(log_odds[:, None], y[:, None].float(), groups.numpy()), expected)


def test_the_stated_scales_against_domainbed():
    logits, y, groups = batch(n_rows=3000)
    parts = [(logits[groups == code].double(), y[groups == code]) for code in (0, 2, 4)]
    risks = torch.stack([functional.cross_entropy(*part) for part in parts])
    assert_close(losses.VRExLoss()(logits.double(), y, groups), risks.var(correction=0))
    gaps = [
        (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()
        for (a, _), (b, _) in combinations(parts, 2)
    ]
    coral = losses.CORALLoss()(logits, groups).item()
    assert coral == pytest.approx(2 / 3 * float(sum(gaps)) / 3, rel=3e-3)


def test_group_dro_survives_a_batch_that_overflowed_and_saves_its_weights():
    (logits, y, groups), loss, loaded = batch(), losses.GroupDROLoss(5), losses.GroupDROLoss(5)
    loss(logits, y, groups)
    before = loss.weights
    assert loss(logits * torch.nan, y, groups).isnan()
    loaded.load_state_dict(loss.state_dict())
    assert_close(loaded.weights, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z, y, g: losses.CLOvELoss()(z, y + 1, g), "classes from 0 to 2"),
        (lambda z, y, g: losses.CLOvELoss()(z, y / 2, g), "classes from 0 to 2"),
        (lambda z, y, g: losses.CLOvELoss()(z, y, g[1:]), "groups has shape"),
        (lambda z, y, g: losses.CLOvELoss()(z, y, g * torch.nan), "groups holds NaN"),
        (lambda z, y, g: losses.CLOvELoss()(z[None], y, g), "outputs of shape"),
        (lambda z, y, g: losses.CLOvELoss()(z, y, g, sample_weight=-y), "at least 0"),
        (lambda z, y, g: losses.CLOvELoss(kernel="linear"), "kernel must be"),
        (lambda z, y, g: losses.CLOvERegressionLoss()(z, y, g), "one prediction"),
        (lambda z, y, g: losses.GroupDROLoss(3)(z, y, g), "integers from 0 to 2"),
        (lambda z, y, g: losses.GroupDROLoss(3)(z, y, ["a"] * len(y)), "integers from 0 to 2"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(*batch())
