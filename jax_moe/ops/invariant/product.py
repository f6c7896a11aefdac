"""A matrix product whose sum has the same order for any number of tokens.

Tensor cores add 16 inputs at a time, in order, whatever the tile's shape. So each batch can take its fastest tile.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.dense import LinearWeights
from jax_moe.ops.launch import Blocks, KernelCall

_ALIGNMENT = 8  # Values in 16 bytes. The copy engine needs every row to begin at a multiple.
_BAND = tl.constexpr(8)  # Tiles of tokens that take their outputs together, so that the weights stay in the L2 cache.


class Tile(NamedTuple):
    tokens: int
    outputs: int
    step: int  # Inputs at a time.
    warps: int
    stages: int
    programs: int | None = None  # If given, each takes several tiles, and loads for one while it stores another.


class Form(NamedTuple):
    dtype: jnp.dtype  # Of the result.
    inputs_first: bool = False  # Whether the matrix is [inputs, outputs].
    part: int | None = None  # If given, each run of this many inputs has a result of its own.


def call(x: jax.Array, layer: LinearWeights, residual: jax.Array | None, form: Form, tile: Tile) -> KernelCall:
    """Describe a launch that gives [parts, tokens, outputs]."""
    dtype, inputs_first, part = form
    tokens, inputs = x.shape
    parts = triton.cdiv(inputs, part or inputs)
    outputs = layer.weight.shape[inputs_first]
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs)
    return KernelCall(
        kernel=multiply_tiles,
        inputs=[
            _blocks(x, (tile.tokens, tile.step)),
            _blocks(layer.weight, (tile.step, tile.outputs) if inputs_first else (tile.outputs, tile.step)),
            x if layer.bias is None else layer.bias,
            x if residual is None else residual,
            tokens,
            inputs,  # With a constant, Triton would start a sum of one step from the bias, which rounds otherwise.
            part or inputs,
        ],
        outputs=[jax.ShapeDtypeStruct((parts, tokens, outputs), dtype)],
        grid=(min(tiles, tile.programs or tiles), parts),
        warps=tile.warps,
        stages=tile.stages,
        constants={
            "OUTPUTS": outputs,
            "HEIGHT": tile.tokens,
            "WIDTH": tile.outputs,
            "STEP": tile.step,
            "INPUTS_FIRST": inputs_first,
            "HAS_BIAS": layer.bias is not None,
            "HAS_RESIDUAL": residual is not None,
            "FLATTENS": tile.programs is not None,
        },
    )


def _blocks(matrix: jax.Array, block: tuple[int, int]) -> Blocks:
    padded = jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % _ALIGNMENT)))
    return Blocks(padded, padded.shape[1], block)


@triton.jit
def multiply_tiles(
    x,
    weight,
    bias,
    residual,
    tokens,
    inputs,
    part_size,
    out,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    FLATTENS: tl.constexpr,
):
    """Blocks read as zero past a matrix's end."""
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    down = tl.cdiv(tokens, HEIGHT)
    start = tl.program_id(1) * part_size
    end = tl.minimum(start + part_size, inputs)
    own_out = out + tl.program_id(1).to(tl.int64) * tokens * OUTPUTS
    per_band = tl.minimum(down, _BAND) * ACROSS

    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=FLATTENS):
        band = tile // per_band * _BAND
        band_height = tl.minimum(down - band, _BAND)
        first_token = (band + tile % per_band % band_height) * HEIGHT
        first_output = tile % per_band // band_height * WIDTH

        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for first in range(start, end, STEP):
            block = weight.load([first, first_output]) if INPUTS_FIRST else weight.load([first_output, first]).T
            total = tl.dot(x.load([first_token, first]), block, total)

        rows = (first_token + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        columns = first_output + tl.arange(0, WIDTH)
        exists = (rows < tokens) & (columns < OUTPUTS)
        if HAS_BIAS:
            total += tl.load(bias + columns, columns < OUTPUTS)
        if HAS_RESIDUAL:
            total += tl.load(residual + rows * OUTPUTS + columns, exists)
        tl.store(own_out + rows * OUTPUTS + columns, total.to(out.dtype.element_ty), exists)
