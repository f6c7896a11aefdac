"""A Triton kernel for the gradient of each expert's matrix: a sum of outer products over that expert's rows."""

import torch
import triton
import triton.language as tl

from bridge.kernels.sort import SMALLEST_SIDE, Rows, Sorted, index_of

_LARGEST_SIDE = 128
_STEP_BYTES = 128  # Of one column's rows, at a time.


def outer_products(
    order: Sorted[torch.Tensor], gates: torch.Tensor, left: Rows, right: Rows | None, out: torch.Tensor
) -> None:
    """Write all of `out` [experts, left's width, right's width]: the sum of `gate * left[row].T @ right[row]`.

    `gates` is [tokens, top_k]. Without `right`, it is a column of ones. The narrower operand should be `right`.
    """
    experts, height, width = out.shape
    block_height = _side(height)
    block_width = _side(width)

    _outer_products[(triton.cdiv(width, block_width), triton.cdiv(height, block_height), experts)](
        left=left.values,
        right=right and right.values,
        gates=gates,
        out=out,
        first_row=order.first_row,
        pair_of_row=order.pair_of_row,
        OUT_STRIDES=out.stride(),
        LEFT_TOP_K=left.top_k,
        RIGHT_TOP_K=right and right.top_k,
        HEIGHT=height,
        WIDTH=width,
        BLOCK_HEIGHT=block_height,
        BLOCK_WIDTH=block_width,
        STEP=_STEP_BYTES // left.values.element_size(),
        num_warps=8 if block_height == block_width == _LARGEST_SIDE else 4,
    )


def _side(size: int) -> int:
    return min(_LARGEST_SIDE, max(SMALLEST_SIDE.value, triton.next_power_of_2(size)))


@triton.jit
def _outer_products(
    left,
    right,
    gates,
    out,
    first_row,
    pair_of_row,
    OUT_STRIDES: tl.constexpr,
    LEFT_TOP_K: tl.constexpr,
    RIGHT_TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program sums one block of one expert's matrix, over all that expert's rows."""
    across = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    down = tl.program_id(1) * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT)
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(first_row + expert + 1)

    total = tl.zeros([BLOCK_HEIGHT, BLOCK_WIDTH], tl.float32)
    for start in range(tl.load(first_row + expert), end, STEP):
        places = start + tl.arange(0, STEP)[:, None]
        rows = tl.minimum(places, end - 1).to(tl.int64)  # Rows past the end repeat the last, and weigh nothing.
        gate = tl.load(gates + tl.load(pair_of_row + rows), mask=places < end, other=0.0)

        # The gate goes on the right: a left operand that is computed would need `finish_products`.
        if right is None:
            gated = gate.broadcast_to(STEP, BLOCK_WIDTH)
        else:
            right_rows = right + index_of(rows, pair_of_row, RIGHT_TOP_K) * WIDTH
            gated = gate * tl.load(right_rows + across, mask=across < WIDTH, other=0.0)

        left_rows = left + index_of(rows, pair_of_row, LEFT_TOP_K) * HEIGHT
        left_block = tl.load(left_rows + down, mask=down < HEIGHT, other=0.0)
        total = tl.dot(left_block.trans(), gated.to(left_block.dtype), total, input_precision="ieee")

    pointers = out + expert * OUT_STRIDES[0] + down[:, None] * OUT_STRIDES[1] + across * OUT_STRIDES[2]
    tl.store(pointers, total, mask=(down[:, None] < HEIGHT) & (across < WIDTH))
