"""Choosing tokens on the device. Every row has its own settings, and nothing sorts the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

GREEDY_BELOW = 1e-5  # A smaller temperature would overflow the logits.
_DIGIT_BITS = 4
_TOP_BLOCK = 128


class SamplingArrays(NamedTuple):
    temperature: jax.Array  # [rows]
    top_k: jax.Array  # [rows]; the vocabulary's size keeps all.
    top_p: jax.Array  # [rows]
    seed: jax.Array  # uint32 [rows, 2]
    position: jax.Array  # [rows]: with the seed, all that a draw depends on.


class TokenLogprobs(NamedTuple):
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


def penalise(logits: jax.Array, counts: jax.Array, presence: jax.Array, frequency: jax.Array) -> jax.Array:
    return logits - presence[:, None] * (counts > 0) - frequency[:, None] * counts


def sample(logits: jax.Array, settings: SamplingArrays, *, random: bool, filtered: bool) -> jax.Array:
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


def _top(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `top_k`, which would sort each row. The largest values lie in the blocks that have the largest maxima."""
    rows, size = values.shape
    blocks = jnp.pad(values, ((0, 0), (0, -size % _TOP_BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, _TOP_BLOCK)
    _, best = jax.lax.top_k(blocks.max(axis=2), min(count, blocks.shape[1]))
    top, at = jax.lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(rows, -1), min(count, size))
    return top, jnp.take_along_axis(best, at // _TOP_BLOCK, axis=1) * _TOP_BLOCK + at % _TOP_BLOCK


def score(logits: jax.Array, tokens: jax.Array, count: int) -> TokenLogprobs:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    top, ids = _top(logprobs, count)
    return TokenLogprobs(chosen[:, 0], 1 + (logprobs > chosen).sum(-1, dtype=jnp.int32), ids, top)
