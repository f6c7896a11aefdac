"""Bounds every token's score by a product of integers, which is exact. This is the pass that reads the int8 copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.launch import Blocks, KernelCall
from jax_moe.ops.screen.quantize import QuantizedHead, QuantizedStates

_FEWEST_ROWS = 8  # With two digits each, they fill the tensor cores' narrowest tile.
_ROUNDING = tl.constexpr(2.0**-21)  # Of adding the noise, here and in the sampler, and of adding the margin.


class Noise(NamedTuple):
    values: jax.Array  # [rows, vocab]
    temperatures: jax.Array  # [rows]


class Tile(NamedTuple):
    tokens: int
    step: int  # Inputs at a time.
    warps: int
    stages: int
    tma: bool = True  # Whether the copy engine reads. Before Hopper, Triton would imitate it a byte at a time.


def call(head: QuantizedHead, states: QuantizedStates, noise: Noise | None, tile: Tile) -> KernelCall:
    """Its outputs are each score's upper bound [rows, vocab], and a lower bound of each row's best score."""
    vocab, inputs = head.codes.shape
    rows = len(states.floors)
    height = max(_FEWEST_ROWS, triton.next_power_of_2(rows))
    return KernelCall(
        kernel=bound_scores,
        inputs=[
            states.floors,
            Blocks(head.codes, inputs, (tile.tokens, tile.step)) if tile.tma else head.codes,
            head.factors,
            Blocks(states.digits, inputs, (2 * height, tile.step)) if tile.tma else states.digits,
            states.factors,
            *(noise or (states.factors, states.factors)),
            rows,
        ],
        outputs=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, vocab), (rows,))],
        aliases={0: 1},
        grid=(triton.cdiv(vocab, tile.tokens), 1),
        warps=tile.warps,
        stages=tile.stages,
        constants={
            "VOCAB": vocab,
            "INPUTS": inputs,
            "HEIGHT": height,
            "TOKENS": tile.tokens,
            "STEP": tile.step,
            "TMA": tile.tma,
            "HAS_NOISE": noise is not None,
        },
    )


@triton.jit
def bound_scores(
    _,
    codes,
    token_factors,
    digits,
    row_factors,
    noise,
    temperatures,
    row_count,
    ceilings,
    floors,
    VOCAB: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    HAS_NOISE: tl.constexpr,
):
    """Each program takes a tile of tokens. They are the product's long side, so that few rows waste little."""
    first_token = tl.program_id(0) * TOKENS
    tokens = (first_token + tl.arange(0, TOKENS))[:, None]
    rows = tl.arange(0, HEIGHT)
    is_row = rows < row_count
    token_scales = tl.load(token_factors + tokens, tokens < VOCAB)
    errors = tl.load(token_factors + VOCAB + tokens, tokens < VOCAB)

    total = tl.zeros([TOKENS, 2 * HEIGHT], tl.int32)
    for first in range(0, INPUTS, STEP):
        if TMA:
            block, states = codes.load([first_token, first]), digits.load([0, first])
        else:
            inputs = first + tl.arange(0, STEP)
            lines = tl.arange(0, 2 * HEIGHT)[:, None]
            block = tl.load(codes + tokens.to(tl.int64) * INPUTS + inputs, (tokens < VOCAB) & (inputs < INPUTS), 0)
            states = tl.load(digits + lines * INPUTS + inputs, (lines < 2 * row_count) & (inputs < INPUTS), 0)
        total = tl.dot(block, states.T, total, out_dtype=tl.int32)

    high, low = tl.split(total.to(tl.float32).reshape(TOKENS, HEIGHT, 2))
    scores = (256 * high + low) * token_scales * tl.load(row_factors + rows, is_row)
    margins = errors * tl.load(row_factors + row_count + rows, is_row)
    exists = (tokens < VOCAB) & is_row
    if HAS_NOISE:
        inverses = 1 / tl.load(temperatures + rows, is_row, other=1.0)
        scores = scores * inverses + tl.load(noise + rows * VOCAB + tokens, exists)
        margins = margins * inverses + _ROUNDING * tl.abs(scores)

    tl.store(ceilings + rows * VOCAB + tokens, scores + margins, exists)
    lowest = scores - margins
    lowest = tl.where(exists & (tl.abs(lowest) < float("inf")), lowest, float("-inf"))
    tl.atomic_max(floors + rows, tl.max(lowest, 0), is_row, sem="relaxed")
