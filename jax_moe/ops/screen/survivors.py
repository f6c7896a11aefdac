"""Computes the true logits of the tokens that some row can still draw, however many they are.

Each sum runs through the tensor cores from the first input to the last, so it has the bits of `invariant.product`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.launch import KernelCall

_FEWEST_ROWS = 16
_SCANNED_ROWS = 8  # At a time.
_RUN = tl.constexpr(32)  # Programs take turns at runs of this many tokens, since the likely tokens have the low ids.


class Tile(NamedTuple):
    span: int  # The tokens of one program.
    tokens: int  # Survivors at a time.
    step: int  # Inputs at a time.
    warps: int
    stages: int


def call(x: jax.Array, weight: jax.Array, ceilings: jax.Array, floors: jax.Array, tile: Tile) -> KernelCall:
    """Its first output is the logits, which overwrite the ceilings. The second is scratch."""
    rows, vocab = ceilings.shape
    programs = triton.cdiv(vocab, tile.span)
    padded_rows = triton.next_power_of_2(rows)
    return KernelCall(
        kernel=multiply_survivors,
        inputs=[ceilings, floors, x, weight, rows],
        outputs=[
            jax.ShapeDtypeStruct((rows, vocab), jnp.float32),
            jax.ShapeDtypeStruct((programs, tile.span), "int32"),
        ],
        aliases={0: 0},
        grid=(programs, 1),
        warps=tile.warps,
        stages=tile.stages,
        constants={
            "VOCAB": vocab,
            "HIDDEN": x.shape[1],
            "SPAN": tile.span,
            "SCANNED": min(_SCANNED_ROWS, padded_rows),
            "HEIGHT": max(_FEWEST_ROWS, padded_rows),
            "TOKENS": tile.tokens,
            "STEP": tile.step,
        },
    )


@triton.jit
def multiply_survivors(
    ceilings,
    floors,
    x,
    weight,
    row_count,
    logits,
    lists,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPAN: tl.constexpr,
    SCANNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program lists the survivors among its tokens, and then reads only their weights."""
    own_list = lists + tl.program_id(0) * SPAN
    count = _list_survivors(ceilings, floors, row_count, logits, own_list, VOCAB, SPAN, SCANNED)
    tl.debug_barrier()  # Other threads read the list, and overwrite the logits.

    rows = tl.arange(0, HEIGHT)[:, None]
    for start in range(0, count, TOKENS):
        places = start + tl.arange(0, TOKENS)
        is_listed = places < count
        tokens = tl.load(own_list + places, is_listed, other=0)
        own_weights = weight + tokens.to(tl.int64)[:, None] * HIDDEN

        total = tl.zeros([HEIGHT, TOKENS], tl.float32)
        for first in range(0, HIDDEN, STEP):
            inputs = first + tl.arange(0, STEP)
            states = tl.load(x + rows * HIDDEN + inputs, (rows < row_count) & (inputs < HIDDEN), other=0.0)
            block = tl.load(own_weights + inputs, is_listed[:, None] & (inputs < HIDDEN), other=0.0)
            total = tl.dot(states, block.T, total)
        tl.store(logits + rows * VOCAB + tokens, total, (rows < row_count) & is_listed)


@triton.jit
def _list_survivors(
    ceilings, floors, row_count, logits, own_list, VOCAB: tl.constexpr, SPAN: tl.constexpr, SCANNED: tl.constexpr
):
    """Write the survivors' ids and return their count. Set all the program's logits to minus infinity."""
    lanes = tl.arange(0, SPAN)
    tokens = (lanes // _RUN * tl.num_programs(0) + tl.program_id(0)) * _RUN + lanes % _RUN

    survives = tl.zeros([SPAN], tl.int32)
    for first_row in tl.range(0, row_count, SCANNED, num_stages=1):
        rows = first_row + tl.arange(0, SCANNED)[:, None]
        exists = (rows < row_count) & (tokens < VOCAB)
        loses = tl.load(ceilings + rows * VOCAB + tokens, exists) < tl.load(floors + rows, rows < row_count)
        survives |= tl.max((exists & ~loses).to(tl.int32), 0)  # A NaN never loses.
        tl.debug_barrier()  # No thread may overwrite a ceiling that another has yet to read.
        tl.store(logits + rows * VOCAB + tokens, float("-inf"), exists)

    tl.store(own_list + tl.cumsum(survives, 0) - 1, tokens, survives > 0)
    return tl.sum(survives)
