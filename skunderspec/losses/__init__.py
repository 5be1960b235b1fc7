"""Penalties as torch modules, and a batch sampler, for a training loop of your own."""

__all__: list[str] = []
