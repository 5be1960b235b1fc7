"""A variational autoencoder that starts as PCA and learns to bend."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from skunderspec._nn.batching import Batch
from skunderspec._nn.inputs import Matrix, chunk_slices
from skunderspec._nn.mlp import MLP, mlp_outputs, to_numpy
from skunderspec._nn.runtime import move
from skunderspec._nn.scaling import Scaling
from skunderspec._saving import stored

_START_GAIN = 0.01
_START_LOG_VARIANCE = -4.0
# On the scale of standardised columns. It keeps the likelihood of noiseless data bounded.
_MIN_VARIANCE = 1e-4


@stored("bent map")
@dataclass(frozen=True)
class BentMap:
    """A fitted encoder or decoder: ``x @ linear`` plus a leaky-ReLU network of ``x``."""

    linear: np.ndarray
    coefs: list[np.ndarray]
    intercepts: list[np.ndarray]
    scaling: Scaling | None = None  # for its bounds; the weights have absorbed the rest

    def __call__(self, X: Matrix) -> np.ndarray:
        outputs = np.empty((X.shape[0], self.linear.shape[1]))
        for rows in chunk_slices(X.shape[0], max(self.linear.shape)):
            x = self.scaling.bound(X[rows]) if self.scaling else X[rows]
            outputs[rows] = x @ self.linear + mlp_outputs(self.coefs, self.intercepts, x)
        return outputs


class VAE(nn.Module):
    """Takes scaled rows, whose principal ``variances`` and ``axes`` give the starting point."""

    def __init__(
        self,
        variances: np.ndarray,
        axes: np.ndarray,
        hidden_layer_sizes: Sequence[int],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        n_latent, n_features = axes.shape
        spread = np.sqrt(variances + _MIN_VARIANCE)[:, None]
        self.encoder_linear = nn.Parameter(torch.tensor((axes / spread).T).float().contiguous())
        self.decoder_linear = nn.Parameter(torch.tensor(axes * spread).float())
        inward = [n_features, *hidden_layer_sizes, 2 * n_latent]  # means, then log variances
        outward = [n_latent, *hidden_layer_sizes[::-1], n_features]
        self.encoder = MLP(inward, generator, output_gain=_START_GAIN)
        self.decoder = MLP(outward, generator, output_gain=_START_GAIN)
        self.generator = generator

    def negative_elbo(self, batch: Batch) -> dict[str, Tensor]:
        """Per row, with the noise variance of the Gaussian likelihood at its optimum.

        A fixed variance would switch off every latent variable that explains less than it.
        """
        x, shares = batch["x"], batch["weight"] / batch["weight"].sum()
        bend, log_variance = self.encoder(x).chunk(2, dim=1)
        mean, log_variance = x @ self.encoder_linear + bend, log_variance + _START_LOG_VARIANCE
        # Drawn on the CPU, so that every device sees the same noise.
        noise = move(torch.randn(mean.shape, generator=self.generator), x.device)
        z = mean + noise * (log_variance / 2).exp()
        errors = (z @ self.decoder_linear + self.decoder(z) - x).square().mean(dim=1)
        divergences = (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1) / 2
        return {
            "reconstruction": x.shape[1] / 2 * (shares @ errors + _MIN_VARIANCE).log(),
            "kl_divergence": shares @ divergences,
        }

    def export(self, scaling: Scaling) -> tuple[BentMap, BentMap]:
        """The encoder's mean and the decoder, in the units of the unscaled X."""
        n_latent = len(self.decoder_linear)
        coefs, intercepts = self.encoder.export(scaling)
        linear, offset = scaling.absorb(to_numpy(self.encoder_linear), np.zeros(n_latent))
        coefs[-1] = coefs[-1][:, :n_latent].copy()
        intercepts[-1] = intercepts[-1][:n_latent] + offset
        encoder = BentMap(linear, coefs, intercepts, scaling)

        unit = np.divide(1, scaling.gain, out=np.zeros_like(scaling.gain), where=scaling.gain > 0)
        coefs, intercepts = self.decoder.export()
        coefs[-1], intercepts[-1] = coefs[-1] * unit, intercepts[-1] * unit + scaling.mean
        return encoder, BentMap(to_numpy(self.decoder_linear) * unit, coefs, intercepts)
