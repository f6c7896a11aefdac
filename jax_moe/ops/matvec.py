"""The dense products of a step with very few tokens, each as one kernel with its norm, bias and residual.

Such a step waits for memory and for launches. Plain sums read a matrix as fast as tensor cores do, and start sooner.
"""

from typing import NamedTuple

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.launch import WARP_SIZE, KernelCall

_VECTOR = 8  # The values in a thread's load of 16 bytes.


class Tile(NamedTuple):
    rows: int  # Of the matrix, for one program.
    warps: int  # All lie along a row.


def tile_for(tokens: int) -> Tile:
    return Tile(rows=4, warps=4)


def call(
    x: jax.Array, layer: LinearWeights, norm: NormWeights | None, residual: jax.Array | None, dtype: DTypeLike
) -> KernelCall:
    """Describe a launch that gives `residual + linear(rms_norm(x))`, for x [tokens, inputs]."""
    tokens, inputs = x.shape
    outputs = len(layer.weight)
    tile = tile_for(tokens)
    optional = (norm and norm.scale, layer.bias, residual)
    return KernelCall(
        kernel=multiply_rows,
        inputs=[x, layer.weight, *(x if each is None else each for each in optional)],
        outputs=[jax.ShapeDtypeStruct((tokens, outputs), dtype)],
        grid=(triton.cdiv(outputs, tile.rows), 1),
        warps=tile.warps,
        constants={
            "TOKENS": tokens,
            "INPUTS": inputs,
            "OUTPUTS": outputs,
            "ROWS": tile.rows,
            "BLOCK": tile.warps * WARP_SIZE * _VECTOR,
            "EPS": norm and norm.eps,
            "HAS_BIAS": layer.bias is not None,
            "HAS_RESIDUAL": residual is not None,
        },
    )


@triton.jit
def multiply_rows(
    x,
    weight,
    scale,
    bias,
    residual,
    out,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
):
    """Each program multiplies a few rows of the matrix by every token."""
    tokens = tl.arange(0, triton.next_power_of_2(TOKENS))[:, None]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None]
    exists = (tokens < TOKENS) & (rows < OUTPUTS)
    # These are read first, so that nothing waits for them at the end.
    added = tl.zeros(exists.shape, tl.float32)
    if HAS_BIAS:
        added += tl.load(bias + rows, rows < OUTPUTS)
    if HAS_RESIDUAL:
        added += tl.load(residual + tokens * OUTPUTS + rows, exists)

    x_rows = x + tl.minimum(tokens, TOKENS - 1) * INPUTS
    weight_rows = weight + tl.minimum(rows, OUTPUTS - 1).to(tl.int64) * INPUTS
    total = _products(x_rows, weight_rows, scale, INPUTS, BLOCK, EPS) + added
    tl.store(out + tokens * OUTPUTS + rows, total.to(out.dtype.element_ty), exists)


@triton.jit
def _products(x_rows, weight_rows, scale, INPUTS: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr):
    """Return [tokens, rows]. The norm's factor is summed beside the products, and applied last."""
    lanes = tl.arange(0, BLOCK)[None, None]
    blocks = ()  # All are requested before the first is used.
    for first in tl.static_range(0, INPUTS, BLOCK):
        pointers = weight_rows[:, :, None] + first + lanes
        blocks += (tl.load(pointers, first + lanes < INPUTS, 0.0, eviction_policy="evict_first"),)

    products = 0.0
    squares = 0.0
    for index in tl.static_range(len(blocks)):
        columns = index * BLOCK + lanes
        values = tl.load(x_rows[:, :, None] + columns, columns < INPUTS, 0.0).to(tl.float32)
        if EPS is not None:
            squares += values * values
            values *= tl.load(scale + columns, columns < INPUTS, 0.0)
        products += blocks[index].to(tl.float32) * values

    total = tl.sum(products, 2)
    return total if EPS is None else total * tl.rsqrt(tl.sum(squares, 2) / INPUTS + EPS)
