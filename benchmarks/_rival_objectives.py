"""The methods that Table 1 of Teney et al. compares with, as objectives for stacked networks."""

import torch
from torch import Tensor

from skunderspec._nn.batching import Batch
from skunderspec.diversity._stacks import Networks
from skunderspec.diversity._task import fit_terms

Terms = dict[str, Tensor]


def spectral_decoupling(networks: Networks, batch: Batch, weight: float) -> Terms:
    logits = networks(batch["x"])
    return {**fit_terms(logits, batch), "penalty": weight * logits.square().mean()}


def gradient_norm(networks: Networks, batch: Batch, weight: float, power: int) -> Terms:
    logits, gradients = networks.with_gradients(batch["x"])
    norms = gradients.squared_norms() if power == 2 else gradients.dense().abs().sum(dim=-1)
    return {**fit_terms(logits, batch), "penalty": weight * norms.mean()}


def input_dropout(networks: Networks, batch: Batch, ratio: float) -> Terms:
    inputs = torch.nn.functional.dropout(batch["x"].expand(len(networks), -1, -1), ratio)
    return fit_terms(networks(inputs), batch)


def dot_products(networks: Networks, batch: Batch, weight: float) -> Terms:
    logits, gradients = networks.with_gradients(batch["x"])
    overlaps = gradients.gram().abs() * (
        1 - torch.eye(len(networks), device=logits.device)
    ).unsqueeze(2)
    return {**fit_terms(logits, batch), "penalty": weight * overlaps.mean()}
