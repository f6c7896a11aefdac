"""A Triton kernel for either product where experts have about 64 rows, on Hopper's MXFP4 layout.

Tiles of `matmul_ogs` have a power of two of rows, so an expert with 70 pays for 128, or is unpacked twice. Here each
tile is fitted to its rows: it unpacks the weights once, and multiplies them by 64 rows and then by 16.
"""

import torch
import triton
import triton.language as tl
from triton_kernels.swiglu import swiglu_fn

from bridge.kernels.mxfp4.hopper import SHRINK_EXPONENT, TILE_ROWS, WARPS, finish_products, load_tile, shrunk_weights
from bridge.kernels.small.product import Swiglu
from bridge.kernels.sort import Rows, Tiles, index_of, read_tile
from bridge.kernels.tuning import FITTED_TILE
from bridge.spec import Projection

_HEIGHTS = tl.constexpr((0, 32, 64, 80, FITTED_TILE))  # Each is a power of two, or the sum of two.
_STEP = tl.constexpr(128)
_STAGES = 3  # With more, two blocks would not fit one multiprocessor.


def product(
    tiles: Tiles, x: Rows, projection: Projection[torch.Tensor], out: torch.Tensor, swiglu: Swiglu | None = None
) -> None:
    """Write the tiles' rows of `out`: [rows, outputs / 2] with `swiglu`, and otherwise [rows, outputs]."""
    assert projection.scales is not None and tiles.height == FITTED_TILE
    values = projection.weight.view(torch.int16)
    outputs = projection.bias.shape[1]

    _fitted_product[(len(tiles.table) * triton.cdiv(outputs, TILE_ROWS.value),)](
        x=x.values,
        values=values,
        scales=projection.scales,
        bias=projection.bias,
        out=out,
        table=tiles.table,
        first_row=tiles.order.first_row,
        pair_of_row=tiles.order.pair_of_row,
        value_stride=values.stride(0),
        scale_stride=projection.scales.stride(0),
        bias_stride=projection.bias.stride(0),
        alpha=swiglu and swiglu.alpha,
        limit=swiglu and swiglu.limit,
        TOP_K=x.top_k,
        OUTPUTS=outputs,
        INPUTS=x.values.shape[1],
        num_warps=WARPS,
        num_stages=_STAGES,
    )


@triton.jit
def _fitted_product(
    x,
    values,
    scales,
    bias,
    out,
    table,
    first_row,
    pair_of_row,
    value_stride,
    scale_stride,
    bias_stride,
    alpha,
    limit,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """Each program computes one tile's rows, for one block of 128 outputs."""
    BLOCKS: tl.constexpr = triton.cdiv(OUTPUTS, TILE_ROWS)
    TALLEST: tl.constexpr = _HEIGHTS[len(_HEIGHTS) - 1]
    block = tl.program_id(0) % BLOCKS
    entry = tl.load(table + tl.program_id(0) // BLOCKS)
    if entry == -1:
        return

    expert, first, expert_end = read_tile(entry, first_row, TALLEST)
    end = tl.minimum(expert_end, first + TALLEST)
    weights = values + expert * value_stride, scales + expert * scale_stride
    own_bias = bias + expert * bias_stride

    for kind in tl.static_range(1, len(_HEIGHTS)):
        if (end - first > _HEIGHTS[kind - 1]) & (end - first <= _HEIGHTS[kind]):
            rows = _parts(first, _HEIGHTS[kind])
            x_rows = [x + index_of(tl.minimum(part, end - 1), pair_of_row, TOP_K) * INPUTS for part in rows]
            totals = _multiply_parts(x_rows, weights, block, OUTPUTS, INPUTS)
            for part in tl.static_range(len(rows)):
                _store(out, totals[part], rows[part], end, own_bias, block, alpha, limit, OUTPUTS)


@triton.jit
def _parts(first, HEIGHT: tl.constexpr):
    """A tile's rows in one or two parts [rows, 1], each a power of two. Rows past the end will repeat the last."""
    MAIN: tl.constexpr = triton.next_power_of_2(HEIGHT + 1) // 2
    main = first.to(tl.int64) + tl.arange(0, MAIN)[:, None]
    if HEIGHT == MAIN:
        return (main,)
    else:
        return main, first.to(tl.int64) + tl.arange(MAIN, HEIGHT)[:, None]


@triton.jit
def _multiply_parts(x_rows, weights, block, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """One block of shrunk weights times each part's rows: [128, rows] for each."""
    values, scales = weights
    totals = [tl.zeros([TILE_ROWS, part.shape[0]], tl.float32) for part in x_rows]
    for step in range(triton.cdiv(INPUTS, _STEP)):
        codes, exponents = load_tile(values, scales, block, step, OUTPUTS, INPUTS, TILE_ROWS, _STEP)
        inputs = step * _STEP + tl.arange(0, _STEP)
        x_tiles = [tl.load(part + inputs, mask=inputs < INPUTS, other=0.0) for part in x_rows]

        shrunk = shrunk_weights(codes, exponents)
        main = tl.dot(shrunk, x_tiles[0].trans(), totals[0])
        totals = [main] if len(x_rows) == 1 else [main, tl.dot(shrunk, x_tiles[1].trans(), totals[1])]
        finish_products()
    return totals


@triton.jit
def _store(out, total, rows, end, bias, block, alpha, limit, OUTPUTS: tl.constexpr):
    outputs = block * TILE_ROWS + tl.arange(0, TILE_ROWS)
    result = total.trans() * 2.0**SHRINK_EXPONENT + tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0)
    if alpha is None:
        tl.store(out + rows * OUTPUTS + outputs, result, mask=(rows < end) & (outputs < OUTPUTS))
    else:
        columns = block * (TILE_ROWS // 2) + tl.arange(0, TILE_ROWS // 2)
        pointers = out + rows * (OUTPUTS // 2) + columns
        tl.store(pointers, swiglu_fn(result, alpha, limit), mask=(rows < end) & (columns < OUTPUTS // 2))
