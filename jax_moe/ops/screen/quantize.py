"""Rounds the head and the hidden states to integers, and measures how far that can move a logit.

Let w be a token's weights, and x a hidden state. Rounding leaves w - e and x - d, whose product differs from w . x
by at most |e| |x| + |w - e| |d|, by the Cauchy-Schwarz inequality. Both |d| and float32's rounding are at most a
fixed share of |x|. So one number for each token, its error, times |x| covers it all.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.launch import KernelCall, Launcher

_ALIGNMENT = 16  # The copy engine needs every row to begin at a multiple of this many bytes.
_BLOCK = 16384  # Weights that one program rounds.
_LARGEST_CODE = tl.constexpr(127)
_LARGEST_STATE = tl.constexpr(127 * 256)  # A state has two int8 digits. With one, the bounds would be twice as wide.
_TINY = tl.constexpr(1e-15)  # Added to a norm, it covers whatever underflows.


class QuantizedHead(NamedTuple):
    codes: jax.Array  # int8 [vocab, padded hidden]
    factors: jax.Array  # [2, vocab]: each token's scale, and its error.


class QuantizedStates(NamedTuple):
    digits: jax.Array  # int8 [2 * rows, padded hidden]: each row's high digits, and then its low ones.
    factors: jax.Array  # [2, rows]: each row's scale, and its norm.
    floors: jax.Array  # [rows] of minus infinity, for `bounds` to raise. Writing them here saves a launch.


def head_shapes(vocab: int, hidden: int) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes of a `QuantizedHead`."""
    return [
        jax.ShapeDtypeStruct((vocab, _padded(hidden)), jnp.int8),
        jax.ShapeDtypeStruct((2, vocab), jnp.float32),
    ]


def head(launch: Launcher, weight: jax.Array) -> QuantizedHead:
    vocab, hidden = weight.shape
    constants = _sizes(hidden)
    tokens = max(1, _BLOCK // constants["LANES"])
    call = KernelCall(
        kernel=round_weights,
        inputs=[weight],
        outputs=head_shapes(vocab, hidden),
        grid=(triton.cdiv(vocab, tokens), 1),
        warps=8,
        constants=constants | {"VOCAB": vocab, "TOKENS": tokens, "SHARE": _share_of_norms(hidden)},
    )
    return QuantizedHead(*launch(call))


def states(launch: Launcher, x: jax.Array) -> QuantizedStates:
    rows, hidden = x.shape
    call = KernelCall(
        kernel=round_states,
        inputs=[x],
        outputs=[
            jax.ShapeDtypeStruct((2 * rows, _padded(hidden)), jnp.int8),
            jax.ShapeDtypeStruct((2, rows), jnp.float32),
            jax.ShapeDtypeStruct((rows,), jnp.float32),
        ],
        grid=(rows, 1),
        warps=8,
        constants=_sizes(hidden),
    )
    return QuantizedStates(*launch(call))


def _share_of_norms(hidden: int) -> float:
    """Return the share of |w| |x| by which a logit can be off, apart from the rounding of the weights."""
    # Each input is off by half a step, or by a hair more, and a step is at most |x| / _LARGEST_STATE.
    of_states = 0.51 * math.sqrt(hidden) / _LARGEST_STATE.value
    # Tensor cores truncate, so each term of the sum can lose 2**-23. Twice that also covers the sums of the norms.
    # The 16 more are for single operations: the scales, and the division by the temperature.
    of_float32 = (hidden + 16) * 2.0**-22
    return of_states + of_float32


def _padded(hidden: int) -> int:
    return hidden + -hidden % _ALIGNMENT


def _sizes(hidden: int) -> dict[str, int]:
    return {"HIDDEN": hidden, "PADDED": _padded(hidden), "LANES": triton.next_power_of_2(_padded(hidden))}


@triton.jit
def round_weights(
    weight,
    codes,
    factors,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    VOCAB: tl.constexpr,
    TOKENS: tl.constexpr,
    SHARE: tl.constexpr,
):
    """A token with a weight that is not finite gets an error of NaN, so it always survives."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lanes = tl.arange(0, LANES)
    exists = tokens < VOCAB
    values = tl.load(weight + tokens[:, None] * HIDDEN + lanes, exists[:, None] & (lanes < HIDDEN), other=0.0)
    values = values.to(tl.float32)

    scales = (tl.max(tl.abs(values), 1) + _TINY) / _LARGEST_CODE
    rounded = tl.floor(values / scales[:, None] + 0.5)
    lost = values - rounded * scales[:, None]
    lost_norms = tl.sqrt(tl.sum(lost * lost, 1)) + _TINY
    norms = tl.sqrt(tl.sum(values * values, 1)) + lost_norms

    tl.store(codes + tokens[:, None] * PADDED + lanes, rounded.to(tl.int8), exists[:, None] & (lanes < PADDED))
    tl.store(factors + tokens, scales, exists)
    tl.store(factors + VOCAB + tokens, lost_norms + SHARE * norms, exists)


@triton.jit
def round_states(x, digits, factors, floors, HIDDEN: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr):
    """A row with a value that is not finite gets such a norm, so every token survives."""
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    values = tl.load(x + row * HIDDEN + lanes, lanes < HIDDEN, other=0.0).to(tl.float32)

    scale = (tl.max(tl.abs(values)) + _TINY) / _LARGEST_STATE
    rounded = tl.floor(values / scale + 0.5).to(tl.int32)
    high = (rounded + 128) >> 8
    tl.store(digits + 2 * row * PADDED + lanes, high.to(tl.int8), lanes < PADDED)
    tl.store(digits + (2 * row + 1) * PADDED + lanes, (rounded - 256 * high).to(tl.int8), lanes < PADDED)

    tl.store(factors + row, scale)
    tl.store(factors + tl.num_programs(0) + row, tl.sqrt(tl.sum(values * values)) + _TINY)
    tl.store(floors + row, float("-inf"))
