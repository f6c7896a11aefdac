"""Drawing from what min-p, top-k and top-p leave of a distribution, without sorting the vocabulary.

Logits are [rows, vocab], and each setting is [rows]. The loops stop as soon as every row is done.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_DIGIT_BITS = 2
_SMALLEST_TOP_P = 1e-30  # Within float32.
_SIGN = np.uint32(1 << 31)


class Filters(NamedTuple):
    min_p: jax.Array
    top_k: jax.Array  # 0 or less keeps all.
    top_p: jax.Array


class _Draw(NamedTuple):
    token_ids: jax.Array
    is_open: jax.Array  # Whether some row's token has yet to be accepted.


def draw(logits: jax.Array, noisy: jax.Array, filters: Filters) -> jax.Array:
    """For each row, the token whose `noisy` logit is the largest of those that the filters keep.

    Top-p works by rejection. A token is kept if the likelier ones add up to less than top-p. If it is not, then only
    a likelier one can be, so the best of those is tried next. Most rows keep their first.
    """
    peak = logits.max(axis=1, keepdims=True)

    def probability(among: jax.Array) -> jax.Array:
        return jnp.where(among, jnp.exp(logits - peak), 0).sum(axis=1)

    def best(among: jax.Array) -> jax.Array:
        return jnp.argmax(jnp.where(among, noisy, -jnp.inf), axis=1)

    kept = ~(logits < _floor_before_top_p(logits, peak, filters))  # A NaN stays, so that it is chosen and reported.
    limit = jnp.maximum(filters.top_p, _SMALLEST_TOP_P) * probability(kept)

    def try_again(state: _Draw) -> _Draw:
        likelier = logits > jnp.take_along_axis(logits, state.token_ids[:, None], axis=1)
        rejected = (probability(likelier) >= limit) & (filters.top_p < 1)
        return _Draw(jnp.where(rejected, best(likelier), state.token_ids), rejected.any())

    first = _Draw(best(kept), jnp.any(filters.top_p < 1))
    return jax.lax.while_loop(lambda state: state.is_open, try_again, first).token_ids


def floor(logits: jax.Array, filters: Filters) -> jax.Array:
    """[rows, 1]: the filters keep the logits that reach it. This takes many more passes than `draw`."""
    peak = logits.max(axis=1, keepdims=True)
    before_top_p = _floor_before_top_p(logits, peak, filters)

    weights = jnp.where(logits < before_top_p, 0, jnp.exp(logits - peak))
    wanted = jnp.maximum(filters.top_p, _SMALLEST_TOP_P) * weights.sum(axis=1)
    return jnp.fmax(before_top_p, _search(logits, weights, wanted, applies=filters.top_p < 1))


def _floor_before_top_p(logits: jax.Array, peak: jax.Array, filters: Filters) -> jax.Array:
    has_top_k = (filters.top_k > 0) & (filters.top_k < logits.shape[1])
    return jnp.fmax(peak + jnp.log(filters.min_p)[:, None], _search(logits, 1, filters.top_k, applies=has_top_k))


class _Search(NamedTuple):
    floor: jax.Array  # uint32 [rows]: the digits found so far, as in `_ordered_bits`.
    is_open: jax.Array  # [rows]: whether the logits that reach the floor may still weigh too much.
    bits_left: jax.Array


def _search(logits: jax.Array, weights: jax.Array | int, wanted: jax.Array, applies: jax.Array) -> jax.Array:
    """[rows, 1]: a value that only the fewest largest logits reach whose weights add up to `wanted`, and their ties.

    It is found a digit at a time.
    """

    def next_digit(search: _Search) -> _Search:
        shift = search.bits_left - _DIGIT_BITS
        floor = search.floor
        is_open = search.is_open

        for digit in range(1, 1 << _DIGIT_BITS):  # XLA sums for all of them in one pass.
            candidate = search.floor | (jnp.uint32(digit) << shift)
            weight = jnp.where(_ordered_bits(logits) >= candidate[:, None], weights, 0).sum(axis=1)
            floor = jnp.where(search.is_open & (weight >= wanted), candidate, floor)
            is_open &= weight != wanted
        return _Search(floor, is_open, shift)

    start = _Search(jnp.zeros(len(logits), jnp.uint32), applies, jnp.uint32(32))
    search = jax.lax.while_loop(lambda search: search.is_open.any() & (search.bits_left > 0), next_digit, start)
    return jnp.where(applies, _from_ordered_bits(search.floor), -jnp.inf)[:, None]


def _ordered_bits(x: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the float32 values."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits & _SIGN, ~bits, bits | _SIGN)


def _from_ordered_bits(ordered: jax.Array) -> jax.Array:
    bits = jnp.where(ordered & _SIGN, ordered ^ _SIGN, ~ordered)
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
