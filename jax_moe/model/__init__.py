"""GPT-OSS as a Flax NNX module."""

from jax_moe.model.transformer import Model

__all__ = ["Model"]
