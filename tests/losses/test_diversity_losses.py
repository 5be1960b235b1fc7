"""The ensemble's penalties in a loop of one's own. tests/diversity checks their equations."""

import pytest
import torch
from torch import nn

from skunderspec import losses

GRADIENT_LOSSES = [
    losses.GradientCosineLoss(),
    losses.GradientSupportLoss([[0, 0, 1], [1, 2, 2]]),
    losses.GradientManifoldLoss(lambda vectors: vectors @ torch.eye(6).triu(1).T.sign()),
]


@pytest.mark.parametrize("penalty", [*GRADIENT_LOSSES, losses.PredictionIndependenceLoss([1, 3])])
def test_under_autocast_the_penalty_keeps_single_precision(penalty):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(50, 2, 3, generator=generator, requires_grad=True)
    weights = nn.Parameter(torch.randn(3, 6, 1, generator=generator))
    with torch.autocast("cpu", torch.bfloat16):
        inputs = logits = [x.flatten(1) @ weight for weight in weights]
        if penalty in GRADIENT_LOSSES:
            inputs = [torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in logits]
        value = penalty(inputs)
    torch.testing.assert_close(value, penalty(torch.stack(inputs).float()))
    value.backward()
    assert 0 < weights.grad.norm() < torch.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.GradientCosineLoss()(torch.ones(5, 6)), "members on the first axis"),
        (lambda: GRADIENT_LOSSES[1](torch.ones(2, 5, 4)), "6 entries"),
        (lambda: GRADIENT_LOSSES[0](torch.ones(2, 5, 4), sample_weight=torch.ones(2)), "5 rows"),
        (lambda: losses.GradientSupportLoss([-1, 0]), "integers from 0"),
        (lambda: losses.PredictionIndependenceLoss([0, 1]), "positive share"),
        (lambda: losses.PredictionIndependenceLoss([1, 1])(torch.ones(2, 5, 3)), "2 classes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
