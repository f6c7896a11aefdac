"""Choosing tokens on the device. Every row has its own settings, and nothing sorts the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

GREEDY_BELOW = 1e-5  # A smaller temperature would overflow the logits.
_DIGIT_BITS = 4


class Sampling(NamedTuple):
    temperature: jax.Array  # [rows]
    top_k: jax.Array  # [rows]; the vocabulary's size keeps all.
    top_p: jax.Array  # [rows]
    seed: jax.Array  # uint32 [rows, 2]
    position: jax.Array  # [rows]: with the seed, all that a draw depends on.


class Scores(NamedTuple):
    logprob: jax.Array  # [rows], of the given token.
    rank: jax.Array  # [rows]; 1 for the likeliest.
    top_ids: jax.Array  # [rows, count]
    top_logprobs: jax.Array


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
    logits = jnp.where(_largest(keys, jnp.ones_like(keys, jnp.int32), top_k), logits, -jnp.inf)
    nucleus = _largest(keys, jax.nn.softmax(logits), jnp.maximum(top_p, 1e-30))
    return jnp.where(nucleus | (top_p[:, None] >= 1), logits, -jnp.inf)


def sample(logits: jax.Array, settings: Sampling, *, random: bool, filtered: bool) -> jax.Array:
    """A token for each row. The flags skip work that no row needs, and change no row's token."""
    if random:
        greedy = settings.temperature[:, None] < GREEDY_BELOW
        scaled = logits / jnp.where(greedy, 1, settings.temperature[:, None])
        if filtered:
            scaled = truncate(scaled, settings.top_k, settings.top_p)
        keys = jax.vmap(jax.random.fold_in)(
            jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), settings.position
        )
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], jnp.float32))(keys)
        logits = jnp.where(greedy, logits, scaled + noise)
    return jnp.argmax(logits, axis=-1).astype(jnp.int32)


def score(logits: jax.Array, tokens: jax.Array, count: int) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    top, ids = jax.lax.top_k(logprobs, min(count, logits.shape[1]))
    return Scores(chosen[:, 0], 1 + (logprobs > chosen).sum(-1, dtype=jnp.int32), ids, top)
