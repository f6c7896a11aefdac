"""The log-probability and rank of a chosen token, beside those of the likeliest ones."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

_BLOCK = 128
_TERMS = 8  # In a subtotal.


class TokenLogprobs(NamedTuple):
    logprob: jax.Array  # [rows], of the chosen token.
    rank: jax.Array  # [rows]; 1 for the likeliest.
    top_ids: jax.Array  # [rows, count]
    top_logprobs: jax.Array  # [rows, count]


def top_k(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, which would sort each row. The largest values lie in the blocks that have the largest maxima."""
    rows, size = values.shape
    padded = jnp.pad(values, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)

    _, best_blocks = jax.lax.top_k(blocks.max(axis=2), min(count, blocks.shape[1]))
    candidates = jnp.take_along_axis(blocks, best_blocks[..., None], axis=1).reshape(rows, -1)

    top, index = jax.lax.top_k(candidates, min(count, size))
    block = jnp.take_along_axis(best_blocks, index // _BLOCK, axis=1)
    return top, block * _BLOCK + index % _BLOCK


@functools.partial(jax.jit, static_argnames=("count", "normalise"))
def score(logits: jax.Array, token_ids: jax.Array, count: int, normalise: bool = True) -> TokenLogprobs:
    """Without `normalise`, the logits stand for the logprobs."""
    chosen = optimization_barrier(jnp.take_along_axis(logits, token_ids[:, None], axis=1))
    rank = 1 + (logits > chosen).sum(-1, dtype=jnp.int32)
    top, top_ids = top_k(logits, count) if count else (logits[:, :0], token_ids[:, None][:, :0])

    if normalise:
        both = of_logits(jnp.concatenate([chosen, top], axis=1), logits, top[:, :1] if count else None)
        chosen, top = both[:, :1], both[:, 1:]
    return TokenLogprobs(chosen[:, 0], rank, top_ids, top)


def of_logits(chosen: jax.Array, logits: jax.Array, peak: jax.Array | None = None) -> jax.Array:
    """Return the logprobs of `chosen` [rows, k], which are some of `logits` [rows, vocab]. `peak` is their largest.

    The sampler and the trainer both call this, and equal logits give equal bits in any batch.
    """
    peak = jax.lax.stop_gradient(logits.max(axis=1, keepdims=True) if peak is None else peak)
    return chosen - peak - _log_total(logits - peak)


def tempered(logits: jax.Array, temperatures: jax.Array) -> jax.Array:
    """Divide each row. The barriers keep XLA from multiplying by a reciprocal, and from fusing that into a sum."""
    return optimization_barrier(logits / optimization_barrier(temperatures)[:, None])


@jax.custom_jvp
def _log_total(shifted: jax.Array) -> jax.Array:
    """Return [rows, 1]: the log-sum-exp of values up to zero.

    XLA orders a reduction by the array's shape. So the terms are added a few at a time, which fixes their order,
    and each subtotal is cut into three integers, whose sums are exact in any order.
    """
    padded = jnp.pad(shifted, ((0, 0), (0, -shifted.shape[1] % _TERMS)), constant_values=-jnp.inf)
    subtotals = functools.reduce(jnp.add, map(jnp.exp, jnp.split(padded, _TERMS, axis=1)))

    bits = 32 - shifted.shape[1].bit_length()  # Then no sum overflows.
    unit = 2.0**bits
    scaled = subtotals * unit
    whole = scaled.astype(jnp.uint32)
    fraction_bits = min(bits, 15)  # Two of these fit one integer.
    fraction = ((scaled - whole) * 4.0**fraction_bits).astype(jnp.uint32)

    digits = (whole, fraction >> fraction_bits, fraction & (2**fraction_bits - 1))
    high, middle, low = (digit.sum(axis=1, keepdims=True, dtype=jnp.uint32).astype(jnp.float32) for digit in digits)
    return jnp.log((high + (middle + low / 2**fraction_bits) / 2**fraction_bits) / unit)


_log_total.defjvps(lambda d_shifted, out, shifted: (jnp.exp(shifted - out) * d_shifted).sum(axis=1, keepdims=True))
