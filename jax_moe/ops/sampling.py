"""Choosing tokens on the device. Every row has its own settings."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.ops import filters
from jax_moe.ops.filters import Filters
from jax_moe.sampling_params import GREEDY_BELOW, SamplerTier


class SamplingArrays(NamedTuple):
    options: Mapping[str, jax.Array]  # [rows] for each of `sampling_params.COLUMNS`.
    seed: jax.Array  # uint32 [rows, 2]
    position: jax.Array  # [rows]: with the seed, all that a draw depends on.
    counts: jax.Array | None = None  # [rows, vocab]: how often the completion has had each token. For the full tier.


def sample(logits: jax.Array, arrays: SamplingArrays, tier: SamplerTier) -> jax.Array:
    """A token for each row of `logits` [rows, vocab]."""
    options = arrays.options
    if tier >= SamplerTier.FULL:
        logits = _penalise(logits, arrays)
    if tier == SamplerTier.GREEDY:
        return jnp.argmax(logits, axis=-1)

    greedy = options["temperature"] < GREEDY_BELOW
    logits /= jnp.where(greedy, 1, options["temperature"])[:, None]
    # The largest logit after Gumbel noise is a draw from the softmax.
    noisy = logits + jnp.where(greedy[:, None], 0, _gumbel_noise(arrays, logits.shape[1]))
    if tier == SamplerTier.PLAIN:
        return jnp.argmax(noisy, axis=-1)

    # No filter changes the likeliest token, so greedy rows, and padding, need not keep the others waiting.
    top_k = jnp.where(greedy, 0, options["top_k"])
    top_p = jnp.where(greedy, 1, options["top_p"])
    return filters.draw(logits, noisy, Filters(options["min_p"], top_k, top_p))


def _penalise(logits: jax.Array, arrays: SamplingArrays) -> jax.Array:
    assert arrays.counts is not None
    logits -= arrays.options["presence_penalty"][:, None] * (arrays.counts > 0)
    return logits - arrays.options["frequency_penalty"][:, None] * arrays.counts


def _gumbel_noise(arrays: SamplingArrays, vocab: int) -> jax.Array:
    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab,), jnp.float32)

    return jax.vmap(noise)(arrays.seed, arrays.position)
