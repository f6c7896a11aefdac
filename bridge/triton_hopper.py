"""Triton kernels on `matmul_ogs`'s MXFP4 layout for Hopper: unpacking, and products for a few tokens.

With few tokens, `matmul_ogs` waits on its launches and on unpacking. The products here need no sort, unpack in fewer
instructions, and start while the kernel before them is still running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor_details.layout_details.hopper_value import _unshuffle_triton, mxfp4_to_bf16_triton

from bridge.spec import Projection

WARPS = 4  # Part of the scales' layout, where it also fixes a block at 128 outputs, in two halves.
_ROWS = tl.constexpr(16)  # The fewest that the tensor cores take.
_SHRUNK = tl.constexpr(64)  # The products see weights times 2**-64.


class Tuning(NamedTuple):
    width: int  # Outputs in a tile: 64 or 128.
    step: int  # Inputs in a tile.
    stages: int
    parts: int = 1  # Into which the inputs are split.


@triton.jit
def _load_tile(
    values, scales, block, step, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """The codes and scales of [WIDTH, STEP] weights. Outputs past the end repeat the first; inputs past it are zero."""
    # A stored row holds four outputs' values, or 32 outputs' scales.
    rows = (block * (WIDTH // 4) + tl.arange(0, WIDTH // 4)[:, None]) % (OUTPUTS // 4)
    columns = step * 2 * STEP + tl.arange(0, 2 * STEP)
    codes = tl.load(values + rows * 2 * INPUTS + columns, columns < 2 * INPUTS, 0)

    HALVES: tl.constexpr = WIDTH // 64
    SCALE_ROW: tl.constexpr = (INPUTS + 255) // 256 * 256
    columns = tl.arange(0, STEP * HALVES // 2)
    if HALVES == 1:
        columns = columns // 32 * 64 + columns % 32 + block % 2 * 32
    rows = block * HALVES // 2 * 4 + tl.arange(0, 4)[:, None]
    factors = tl.load(scales + rows * SCALE_ROW + step * STEP + columns)
    return codes, factors.reshape(4, STEP // 64, HALVES, 8, 2, 2).trans(2, 0, 5, 3, 1, 4).reshape(WIDTH, STEP // 32)


@triton.jit
def _shrunk_weights(codes, factors):
    """A code's bits, moved into a bfloat16, are its value times 2**-126. One product scales it and undoes most of that.

    It is exact for weights from 2**-62 to 2**66. Larger ones become infinite.
    """
    low, high = tl.inline_asm_elementwise(
        """{
        .reg .b32 moved, sign, exponent;
        and.b32 $0, $4, 0x81c081c0;
        shl.b32 moved, $4, 3;
        and.b32 $1, moved, 0x81c081c0;
        shl.b32 moved, $4, 6;
        and.b32 $2, moved, 0x81c081c0;
        shl.b32 moved, $4, 1;
        and.b32 sign, moved, 0x80008000;
        shr.b32 moved, $4, 3;
        lop3.b32 exponent, moved, 0x01800180, sign, 0xea;
        shr.b32 moved, $4, 7;
        lop3.b32 $3, moved, 0x00400040, exponent, 0xea;
        }""",
        "=&r,=&r,=&r,=&r,r",
        [codes],
        (tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=4,
    )
    rows: tl.constexpr = codes.shape[0]
    bits = tl.join(low, high).reshape(rows, codes.shape[1] // 4, 4, 2).trans(0, 1, 3, 2)
    bits = _unshuffle_triton(bits.reshape(rows, 2 * codes.shape[1]), 3)
    factors = tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high, most;
        mov.b32 most, 0x00c100c1;
        prmt.b32 low, $2, 0, 0x4140;
        prmt.b32 high, $2, 0, 0x4342;
        min.u16x2 low, low, most;
        min.u16x2 high, high, most;
        mad.lo.u32 $0, low, 128, 0x1f001f00;
        mad.lo.u32 $1, high, 128, 0x1f001f00;
        }""",
        "=r,=r,r",
        [factors],
        tl.bfloat16,
        is_pure=True,
        pack=4,
    )
    return bits * factors[:, :, None].broadcast_to(factors.shape[0], factors.shape[1], 32).reshape(bits.shape)


@triton.jit
def _unpack(values, scales, out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SIDE: tl.constexpr):
    block, step = tl.program_id(0), tl.program_id(1)
    outputs, inputs = block * SIDE + tl.arange(0, SIDE)[:, None], step * SIDE + tl.arange(0, SIDE)
    codes, factors = _load_tile(values, scales, block, step, OUTPUTS, INPUTS, SIDE, SIDE)
    tile = mxfp4_to_bf16_triton(codes, factors, 1)
    tl.store(out + outputs * INPUTS + inputs, tile, (outputs < OUTPUTS) & (inputs < INPUTS))


@triton.jit
def _group(ids, chosen, group, EXPERTS: tl.constexpr):
    """A group is up to `_ROWS` slots of one expert. Returns that expert, or -1, and its slots in earlier groups."""
    SLOTS: tl.constexpr = chosen.shape[0]
    if SLOTS <= _ROWS:  # An expert's first slot stands for it.
        expert = tl.load(ids + group)
        leads = tl.min(tl.where(chosen == expert, tl.arange(0, SLOTS), SLOTS)) == group
        return tl.where(leads & (expert < EXPERTS), expert, -1), 0
    else:
        BINS: tl.constexpr = triton.next_power_of_2(EXPERTS + 31)
        counts = tl.histogram(tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS), BINS)
        groups = tl.where(tl.arange(0, BINS) < EXPERTS, (counts + _ROWS - 1) // _ROWS, 0)
        before = tl.cumsum(groups, 0) <= group
        expert = tl.sum(before.to(tl.int32))
        return tl.where(expert < EXPERTS, expert, -1), (group - tl.sum(tl.where(before, groups, 0))) * _ROWS


@triton.jit(do_not_specialize=["slots"])
def _product(
    x,
    ids,
    values,
    scales,
    bias,
    out,
    value_stride,
    scale_stride,
    bias_stride,
    slots,
    alpha,
    limit,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
):
    gdc_launch_dependents()
    part, block, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lanes = tl.arange(0, SLOTS)
    chosen = tl.load(ids + lanes, lanes < slots, -1)
    expert, first = _group(ids, chosen, group, EXPERTS)
    values, scales = values + expert.to(tl.int64) * value_stride, scales + expert.to(tl.int64) * scale_stride
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    start, stop = part * STEPS // PARTS, (part + 1) * STEPS // PARTS
    gdc_wait()  # Only x comes from the kernel before.

    if expert >= 0:
        outputs, nth = block * WIDTH + tl.arange(0, WIDTH), first + tl.arange(0, _ROWS)[:, None]
        order = tl.where(chosen == expert, tl.cumsum((chosen == expert).to(tl.int32), 0) - 1, -1)
        slot = tl.max(tl.where(order == nth, lanes, -1), 1, keep_dims=True)
        offset = tl.load(bias + expert * bias_stride + outputs, (outputs < OUTPUTS) & (part == 0), 0.0)
        total = tl.zeros([WIDTH, _ROWS], tl.float32)
        for step in range(start, stop):
            codes, factors = _load_tile(values, scales, block, step, OUTPUTS, INPUTS, WIDTH, STEP)
            inputs = step * STEP + tl.arange(0, STEP)
            rows = tl.load(x + slot // SLOTS_PER_ROW * INPUTS + inputs, (slot >= 0) & (inputs < INPUTS), 0.0)
            total = tl.dot(_shrunk_weights(codes, factors), rows.trans(), total)
        result = total.trans() * 2.0**_SHRUNK + offset
        if alpha is None:
            tl.store(out + (slot * PARTS + part) * OUTPUTS + outputs, result, (slot >= 0) & (outputs < OUTPUTS))
        else:
            pairs = block * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
            result = swiglu_fn(result, alpha, limit)
            tl.store(out + slot * (OUTPUTS // 2) + pairs, result, (slot >= 0) & (pairs < OUTPUTS // 2))


def unpack(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """One expert's matrix, into `out` [outputs, inputs]."""
    grid = [triton.cdiv(side, 128) for side in out.shape]
    _unpack[grid](values, scales, out, *out.shape, 128, num_warps=WARPS)


def product(
    x: torch.Tensor,
    ids: torch.Tensor,
    projection: Projection,
    out: torch.Tensor,
    tuning: Tuning,
    swiglu: tuple[float, float | None] | None = None,
) -> None:
    """Each slot's row of x times its expert, plus the bias: in parts that add up, or through `swiglu`.

    Without `swiglu` this is a layer's second product, and is launched before the first has ended.
    """
    slots, (experts, outputs) = ids.numel(), projection.bias.shape
    groups = slots if slots <= max(experts, _ROWS.value) else experts + (slots - experts) // _ROWS.value
    grid = tuning.parts, triton.cdiv(outputs, tuning.width), groups
    _product[grid](
        *(x, ids, *projection, out, *(each.stride(0) for each in projection), slots, *(swiglu or (None, None))),
        *(experts, triton.next_power_of_2(slots), slots // len(x), outputs, x.shape[1]),
        *(tuning.width, tuning.step, tuning.parts),
        num_warps=WARPS,
        num_stages=tuning.stages,
        launch_pdl=swiglu is None,
    )
