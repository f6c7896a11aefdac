"""A Triton kernel for the backward pass's products: each row that `sort` made, times its own expert's matrix.

`matmul_ogs` cannot multiply by the transpose of a packed matrix, nor add an adapter's product before it rounds.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bridge.kernels.mxfp4.hopper import finish_products, square_tile
from bridge.kernels.sort import SMALLEST_SIDE, Rows, Tiles, index_of, read_tile
from bridge.kernels.tuning import GroupedTuning


class Matrices(NamedTuple):
    """One for each expert."""

    weight: torch.Tensor  # [experts, inputs, outputs] with any strides, or MXFP4 in Hopper's layout.
    scales: torch.Tensor | None = None
    is_transposed: bool = False  # Of MXFP4, whose strides cannot say so.

    def transposed(self) -> "Matrices":
        if self.scales is None:
            return Matrices(self.weight.mT)
        return self._replace(is_transposed=not self.is_transposed)


class Change(NamedTuple):
    """What an adapter adds: `narrow @ wide`."""

    narrow: torch.Tensor  # [rows, rank]
    wide: torch.Tensor  # [experts, rank, outputs], with any strides.


def multiply(
    tiles: Tiles,
    tuning: GroupedTuning,
    x: Rows,
    matrices: Matrices,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    change: Change | None = None,
    limit: float | None = None,
) -> None:
    """Write the tiles' rows of `out` [rows, outputs]. `bias` is [experts, outputs].

    With SwiGLU's `limit`, what it will clip is doubled. Rounding could otherwise bring that back within the limit.
    """
    outputs = out.shape[1]
    _multiply[(len(tiles.table) * triton.cdiv(outputs, tuning.width),)](
        x=x.values,
        weight=matrices.weight,
        scales=matrices.scales,
        bias=bias,
        narrow=change and change.narrow,
        wide=change and change.wide,
        out=out,
        table=tiles.table,
        first_row=tiles.order.first_row,
        pair_of_row=tiles.order.pair_of_row,
        WEIGHT_STRIDES=matrices.weight.stride(),
        SCALE_STRIDE=None if matrices.scales is None else matrices.scales.stride(0),
        WIDE_STRIDES=change and change.wide.stride(),
        IS_TRANSPOSED=matrices.is_transposed,
        TOP_K=x.top_k,
        INPUTS=x.values.shape[1],
        OUTPUTS=outputs,
        RANK=change and change.narrow.shape[1],
        LIMIT=limit,
        HEIGHT=tiles.height,
        WIDTH=tuning.width,
        STEP=tuning.step,
        num_stages=tuning.stages,
        num_warps=tuning.warps,
    )


@triton.jit
def _multiply(
    x,
    weight,
    scales,
    bias,
    narrow,
    wide,
    out,
    table,
    first_row,
    pair_of_row,
    WEIGHT_STRIDES: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    WIDE_STRIDES: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program computes one tile's rows, for one block of WIDTH outputs."""
    BLOCKS: tl.constexpr = triton.cdiv(OUTPUTS, WIDTH)
    block = tl.program_id(0) % BLOCKS
    entry = tl.load(table + tl.program_id(0) // BLOCKS)
    if entry == -1:
        return

    expert, first, end = read_tile(entry, first_row, HEIGHT)
    rows = (first + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    last_row = end - 1
    read_rows = tl.minimum(rows, last_row)  # Rows past the end repeat the last, and are not stored.
    outputs = block * WIDTH + tl.arange(0, WIDTH)

    x_rows = x + index_of(read_rows, pair_of_row, TOP_K) * INPUTS
    own_weight = weight + expert * WEIGHT_STRIDES[0]
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    if scales is None:
        total = _add_dense(total, x_rows, own_weight, outputs, WEIGHT_STRIDES, INPUTS, OUTPUTS, STEP)
    else:
        own_scales = scales + expert * SCALE_STRIDE
        total = _add_packed(total, x_rows, own_weight, own_scales, block, IS_TRANSPOSED, INPUTS, OUTPUTS)

    if narrow is not None:
        own_wide = wide + expert * WIDE_STRIDES[0]
        narrow_rows = narrow + read_rows * RANK
        total = _add_dense(total, narrow_rows, own_wide, outputs, WIDE_STRIDES, RANK, OUTPUTS, SMALLEST_SIDE)
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + outputs, mask=outputs < OUTPUTS, other=0.0)
    if LIMIT is not None:
        is_up = outputs % 2 == 1  # A gate is clipped only from above.
        total = tl.where(tl.where(is_up, tl.abs(total), total) > LIMIT, 2 * total, total)
    tl.store(out + rows * OUTPUTS + outputs, total, mask=(rows <= last_row) & (outputs < OUTPUTS))


@triton.jit
def _add_dense(
    total,
    x_rows,
    matrix,
    outputs,
    STRIDES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        x_block = tl.load(x_rows + inputs, mask=inputs < INPUTS, other=0.0)
        pointers = matrix + inputs[:, None] * STRIDES[1] + outputs * STRIDES[2]
        weights = tl.load(pointers, mask=(inputs[:, None] < INPUTS) & (outputs < OUTPUTS), other=0.0)
        total = tl.dot(x_block, weights, total, input_precision="ieee")
    return total


@triton.jit
def _add_packed(
    total, x_rows, values, scales, block, IS_TRANSPOSED: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    SIDE: tl.constexpr = total.shape[1]
    for step in range(triton.cdiv(INPUTS, SIDE)):
        inputs = step * SIDE + tl.arange(0, SIDE)
        x_block = tl.load(x_rows + inputs, mask=inputs < INPUTS, other=0.0)
        if IS_TRANSPOSED:
            total = tl.dot(x_block, square_tile(values, scales, step, block, INPUTS, OUTPUTS), total)
        else:
            # The weights are the left operand, which tensor cores can take from registers.
            weights = square_tile(values, scales, block, step, OUTPUTS, INPUTS)
            total = tl.dot(weights, x_block.trans(), total.trans()).trans()
            finish_products()
    return total
