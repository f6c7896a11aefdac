"""Rotary position embeddings, with YaRN's stretch."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.config import Llama3Scaling, ModelConfig, Yarn


class Rotation(NamedTuple):
    cos: jax.Array  # float32 [tokens, 1, head_dim / 2]
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotate the first half of each head of x [tokens, heads, head_dim] against its second half."""
        # Splitting and joining the halves would take XLA twice as long as flipping them.
        halves = x.reshape(*x.shape[:-1], 2, -1)
        signed_sin = jnp.stack([-self.sin, self.sin], axis=-2)
        rotated = halves * self.cos[..., None, :] + jnp.flip(halves, axis=-2) * signed_sin
        return rotated.astype(x.dtype).reshape(x.shape)

    @property
    def transposed(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)


def yarn_ramp(yarn: Yarn, theta: float, head_dim: int) -> tuple[float, float]:
    """Return the dimensions between which frequencies blend from unchanged to fully stretched."""

    def dimension_that_makes(turns: float) -> float:
        return head_dim * math.log(yarn.original_length / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low = dimension_that_makes(yarn.beta_fast)
    high = dimension_that_makes(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), min(high, head_dim - 1)


def rotation(config: ModelConfig, positions: jax.Array) -> Rotation:
    dims = np.arange(config.head_dim // 2)
    frequencies = config.rope_theta ** (-2 * dims / config.head_dim)
    amplitude = 1.0

    if yarn := config.yarn:
        if isinstance(yarn, Llama3Scaling):
            turns = yarn.original_length * frequencies / (2 * math.pi)
            stretched = np.interp(turns, [yarn.beta_slow, yarn.beta_fast], [1, 0])
        else:
            low, high = yarn_ramp(yarn, config.rope_theta, config.head_dim)
            stretched = np.clip((dims - low) / ((high - low) or 1e-3), 0, 1)
        frequencies = frequencies * (1 - stretched + stretched / yarn.factor)
        amplitude = yarn.attention_factor or 1 + 0.1 * math.log(max(yarn.factor, 1))

    angles = positions[:, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    return Rotation(jnp.cos(angles) * amplitude, jnp.sin(angles) * amplitude)
