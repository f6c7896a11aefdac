"""Choosing tokens on the device. Every row has its own settings, and nothing sorts the vocabulary."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.sampling_params import GREEDY_BELOW, SamplerTier

_DIGIT_BITS = 4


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

    greedy = options["temperature"][:, None] < GREEDY_BELOW
    scaled = logits / jnp.where(greedy, 1, options["temperature"][:, None])
    if tier >= SamplerTier.FILTERED:
        scaled = truncate(scaled, options["top_k"], options["top_p"])

    # The largest logit after Gumbel noise is a draw from the softmax.
    return jnp.argmax(jnp.where(greedy, logits, scaled + _gumbel_noise(arrays, logits.shape[1])), axis=-1)


def _penalise(logits: jax.Array, arrays: SamplingArrays) -> jax.Array:
    assert arrays.counts is not None
    logits -= arrays.options["presence_penalty"][:, None] * (arrays.counts > 0)
    return logits - arrays.options["frequency_penalty"][:, None] * arrays.counts


def _gumbel_noise(arrays: SamplingArrays, vocab: int) -> jax.Array:
    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab,), jnp.float32)

    return jax.vmap(noise)(arrays.seed, arrays.position)


def _ordered_bits(x: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the float32 values."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))


def _largest(keys: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """A mask of the fewest largest keys whose weights reach `total`. The threshold is found a digit at a time."""
    threshold = jnp.zeros((len(keys), 1), jnp.uint32)
    digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        candidates = threshold | (digits << shift)
        reached = jnp.where(keys[:, None] >= candidates[..., None], weights[:, None], 0).sum(-1) >= total[:, None]
        threshold |= reached.sum(-1, keepdims=True, dtype=jnp.uint32) << shift
    return keys >= threshold


def truncate(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Set to -inf the logits that top-k, and then top-p, leave out."""
    keys = _ordered_bits(logits)
    top_k = jnp.where(top_k > 0, top_k, logits.shape[1])
    logits = jnp.where(_largest(keys, jnp.ones_like(keys, jnp.int32), top_k), logits, -jnp.inf)
    nucleus = _largest(keys, jax.nn.softmax(logits), jnp.maximum(top_p, 1e-30))
    return jnp.where(nucleus | (top_p[:, None] >= 1), logits, -jnp.inf)
