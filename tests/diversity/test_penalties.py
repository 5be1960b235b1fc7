"""Each penalty, in value and gradient, against its equation written with plain autograd."""

from itertools import permutations, product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from skunderspec._nn.runtime import make_generator
from skunderspec.diversity._algorithm import DiversityObjective
from skunderspec.diversity._imitation import PredictionIndependence
from skunderspec.diversity._manifold import ManifoldConstraint
from skunderspec.diversity._stacks import ModuleStack, StackedMLP
from skunderspec.losses import PredictionIndependenceLoss
from skunderspec.losses._member_penalties import cosine_penalty, group_sums, support_penalty

N_ROWS, N_FEATURES = 5, 6
GROUPS = torch.tensor([0, 0, 1, 2, 2, 1])


@pytest.fixture(autouse=True, scope="module")
def _no_guard():
    """The equations lack the guard against a zero gradient, which shows in deep, tiny ones."""
    with patch("skunderspec.losses._member_penalties._TINY", 1e-30):
        yield


def problem(seed, n_members, hidden, n_classes):
    generator = make_generator(seed)
    sizes = (N_FEATURES, *hidden, 1 if n_classes == 2 else n_classes)
    networks = StackedMLP.random(n_members, sizes, generator).double()
    batch = {
        "x": torch.randn(N_ROWS, N_FEATURES, generator=generator).double(),
        "y": torch.randint(n_classes, (N_ROWS,), generator=generator),
        "weight": torch.rand(N_ROWS, generator=generator).double(),
    }
    # One plane for each row, as a curved manifold has.
    planes = torch.linalg.qr(torch.randn(N_ROWS, N_FEATURES, 3, generator=generator).double()).Q
    return networks, batch, planes @ planes.mT


def naive_member(networks, member, row, label):
    values = row = row.clone().requires_grad_()
    for layer, (weight, bias) in enumerate(zip(networks.weights, networks.biases, strict=True)):
        values = functional.leaky_relu(values) if layer else values
        values = weight[member] @ values + bias[member, :, 0]
    if len(values) == 1:
        score, logits = values[0], torch.cat([values.new_zeros(1), values])
    else:
        score, logits = values[label] - values.mean(), values
    return -logits.log_softmax(0)[label], torch.autograd.grad(score, row, create_graph=True)[0]


def naive_terms(networks, batch, projections, independence, hard):
    n_members = len(networks)
    terms = {"prediction": 0, "manifold": 0, "independence": torch.zeros(())}
    for row, label, weight, projection in zip(*batch.values(), projections, strict=True):
        share = weight / N_ROWS / n_members
        members = [naive_member(networks, m, row, label) for m in range(n_members)]
        terms["prediction"] += share * sum(loss for loss, _ in members)
        vectors = [gradient for _, gradient in members]
        terms["manifold"] += 0.3 * share * sum((projection @ g - g).square().sum() for g in vectors)
        if hard:
            vectors = [projection @ g for g in vectors]
        if independence == "support":
            vectors = [torch.stack([g[k == GROUPS].abs().sum() for k in range(3)]) for g in vectors]
        for v, w in permutations(vectors, 2):
            squared_cosine = (v @ w) ** 2 / ((v @ v) * (w @ w))
            terms["independence"] = terms["independence"] + 7 * share / n_members * squared_cosine
    return {name: value for name, value in terms.items() if not (hard and name == "manifold")}


def objective(projections, independence, hard, flat):
    def project(vectors):
        return (
            vectors @ projections[0] if flat else torch.einsum("mbd,bde->mbe", vectors, projections)
        )

    units = projections.new_ones(N_FEATURES)
    manifold = ManifoldConstraint(lambda x: project, units, flat, None if hard else 0.3)
    penalties = {
        "cosine": cosine_penalty,
        "support": lambda g: support_penalty(g, GROUPS.to(g[0].device), 3),
    }
    return loss_terms(DiversityObjective(7, penalties[independence], manifold))


def loss_terms(objective):
    return lambda *inputs: {k: v for k, v in objective(*inputs).items() if k != "outputs"}


def assert_same_value_and_gradient(ours, naive, parameters):
    torch.testing.assert_close(ours, naive, rtol=1e-4, atol=1e-8)
    gradients = [
        torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
        for term in (ours, naive)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


@given(
    seed=st.integers(0, 1000),
    n_members=st.integers(2, 5),
    hidden=st.sampled_from([(), (2,), (8,), (8, 8)]),
    n_classes=st.integers(2, 4),
    hard=st.booleans(),
    flat=st.booleans(),
)
@pytest.mark.parametrize("independence", ["cosine", "support"])
def test_equation_3(independence, seed, n_members, hidden, n_classes, hard, flat):
    networks, batch, projections = problem(seed, n_members, hidden, n_classes)
    if flat:
        projections = projections[0].expand_as(projections)
    ours = objective(projections, independence, hard, flat)(networks, batch)
    naive = naive_terms(networks, batch, projections, independence, hard)
    assert ours.keys() == naive.keys()
    for name in naive:
        assert_same_value_and_gradient(ours[name], naive[name], list(networks.parameters()))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_users_module_has_the_objective_of_the_same_built_in_network(n_classes):
    networks, batch, projections = problem(0, 3, (4,), n_classes)
    n_outputs, copies = networks.weights[-1].shape[1], []
    for member in range(3):
        layers = [torch.nn.Linear(N_FEATURES, 4), torch.nn.Linear(4, n_outputs)]
        for layer, weight, bias in zip(layers, networks.weights, networks.biases, strict=True):
            layer.weight.data, layer.bias.data = weight.data[member], bias.data[member, :, 0]
        copies.append(torch.nn.Sequential(layers[0], torch.nn.LeakyReLU(), layers[1]))
    stack = ModuleStack(copies, torch.zeros(N_FEATURES).numpy(), n_outputs)

    losses = [objective(projections, "cosine", False, False)(n, batch) for n in (stack, networks)]
    torch.testing.assert_close(*losses)
    for terms in losses:
        sum(terms.values()).backward()
    torch.testing.assert_close(copies[1][0].weight.grad, networks.weights[0].grad[1])


@given(st.integers(0, 1000), st.integers(2, 4), st.integers(2, 4))
def test_prediction_penalty(seed, n_members, n_classes):
    logits = torch.randn(n_members, 9, n_classes, generator=make_generator(seed)).double()
    p = logits.requires_grad_().softmax(-1)
    prior = torch.arange(n_classes).double().softmax(0)
    naive = sum(functional.kl_div(prior.log(), q.mean(0), reduction="sum") for q in p) / n_members
    for (m, n), i, j in product(permutations(range(n_members), 2), *[range(n_classes)] * 2):
        joint = (p[m, :, i] * p[n, :, j]).mean()
        naive += joint * (joint / (p[m, :, i].mean() * p[n, :, j].mean())).log() / n_members**2
    assert_same_value_and_gradient(PredictionIndependenceLoss(prior)(logits), naive, [logits])


def test_many_groups_sum_like_few():
    values = torch.arange(12.0).reshape(2, 6)
    assert group_sums(values, GROUPS, 3).tolist() == [[1, 7, 7], [13, 19, 19]]
    assert group_sums(values, GROUPS, 100)[:, :3].tolist() == [[1, 7, 7], [13, 19, 19]]


def every_objective(batch, projections):
    on_unlabeled = PredictionIndependence(iter([batch]), PredictionIndependenceLoss())
    yield loss_terms(DiversityObjective(1, of_predictions=on_unlabeled))
    for independence, hard, flat in product(["cosine", "support"], *[[False, True]] * 2):
        yield objective(projections, independence, hard, flat)


@pytest.mark.parametrize("logit", [-20, 0, 20])
def test_saturated_members_with_no_gradient_keep_everything_finite(logit):
    networks, batch, projections = problem(0, 3, (4,), 2)
    networks.weights[-1].data[:], networks.biases[-1].data[:] = 0, logit
    for terms in every_objective(batch, projections):
        loss = sum(terms(networks, batch).values())
        gradients = torch.autograd.grad(loss, list(networks.parameters()))
        assert all(value.isfinite().all() for value in (loss, *gradients))


def test_no_penalty_reads_from_the_device_or_leaves_it():
    networks, batch, projections = problem(0, 3, (4,), 2)
    batch = {name: value.to("meta") for name, value in batch.items()}
    for terms in every_objective(batch, projections.to("meta")):
        loss = sum(terms(networks.to("meta"), batch).values())
        loss.backward()
        assert loss.is_meta
