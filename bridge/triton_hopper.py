"""Triton kernels on `matmul_ogs`'s MXFP4 layout for Hopper: unpacking, and products for a few tokens.

With few tokens, `matmul_ogs` waits on its launches and on unpacking. The products here unpack in fewer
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
# A group's entry in the table: its slots, its expert, and the outputs that the first product has finished.
_EXPERT, _DONE, _ENTRY = map(tl.constexpr, (16, 17, 32))


class Tuning(NamedTuple):
    width: int  # Outputs in a tile: 64 or 128.
    step: int  # Inputs in a tile.
    stages: int
    parts: int = 1  # Into which the inputs are split.
    folded: bool = False  # For one token: a tile's halves are two runs of inputs, for the same outputs.


@triton.jit
def _load_tile(
    values,
    scales,
    block,
    step,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    FOLDS: tl.constexpr,
):
    """The codes and scales of [WIDTH, STEP] weights. Outputs past the end repeat the first; inputs past it are zero.

    With two `FOLDS`, the second half of the inputs lies below the first: [2 * WIDTH, STEP / 2].
    """
    RUN: tl.constexpr = STEP // FOLDS
    # A stored row holds four outputs' values, or 32 outputs' scales.
    lines = tl.arange(0, FOLDS * WIDTH // 4)[:, None]
    rows = (block * (WIDTH // 4) + lines % (WIDTH // 4)) % (OUTPUTS // 4)
    columns = step * 2 * STEP + lines // (WIDTH // 4) * 2 * RUN + tl.arange(0, 2 * RUN)
    codes = tl.load(values + rows * 2 * INPUTS + columns, columns < 2 * INPUTS, 0)

    HALVES: tl.constexpr = FOLDS * WIDTH // 64
    SCALE_ROW: tl.constexpr = (INPUTS + 255) // 256 * 256
    columns = tl.arange(0, RUN * HALVES // 2)
    if WIDTH == 64:
        columns = columns // (32 * FOLDS) * 64 + columns // 32 % FOLDS * RUN + columns % 32 + block % 2 * 32
    rows = block * WIDTH // 128 * 4 + tl.arange(0, 4)[:, None]
    factors = tl.load(scales + rows * SCALE_ROW + step * STEP + columns)
    factors = factors.reshape(4, RUN // 64, HALVES, 8, 2, 2).trans(2, 0, 5, 3, 1, 4)
    return codes, factors.reshape(FOLDS * WIDTH, RUN // 32)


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
    codes, factors = _load_tile(values, scales, block, step, OUTPUTS, INPUTS, SIDE, SIDE, 1)
    tile = mxfp4_to_bf16_triton(codes, factors, 1)
    tl.store(out + outputs * INPUTS + inputs, tile, (outputs < OUTPUTS) & (inputs < INPUTS))


@triton.jit(do_not_specialize=["slots"])
def _fill(table, ids, slots, EXPERTS: tl.constexpr, SLOTS: tl.constexpr):
    gdc_launch_dependents()
    group, lanes, nth = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, _ROWS)[:, None]
    chosen = tl.load(ids + lanes, lanes < slots, -1)
    BINS: tl.constexpr = triton.next_power_of_2(EXPERTS + 31)
    counts = tl.histogram(tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS), BINS)
    groups = tl.where(tl.arange(0, BINS) < EXPERTS, (counts + _ROWS - 1) // _ROWS, 0)
    before = tl.cumsum(groups, 0) <= group
    expert, first = tl.sum(before.to(tl.int32)), (group - tl.sum(tl.where(before, groups, 0))) * _ROWS
    order = tl.where(chosen == expert, tl.cumsum((chosen == expert).to(tl.int32), 0) - 1, -1)

    entry = table + group * _ENTRY
    tl.store(entry + nth, tl.max(tl.where(order == first + nth, lanes, -1), 1, keep_dims=True))
    tl.store(entry + _EXPERT, tl.where(expert < EXPERTS, expert, -1))
    tl.store(entry + _DONE, 0)


@triton.jit
def _product(
    x,
    ids,
    table,
    values,
    scales,
    bias,
    out,
    value_stride,
    scale_stride,
    bias_stride,
    alpha,
    limit,
    EXPERTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    FOLDS: tl.constexpr,
):
    part, block, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    nth = tl.arange(0, _ROWS)[:, None]
    if table is None:
        gdc_launch_dependents()
        expert, slot = tl.load(ids + group), tl.where(nth == 0, group, -1)
        gdc_wait()  # Only x comes from the kernel before.
    else:
        if alpha is not None:
            gdc_wait()
        # The second product starts once every block of the first has come here, so this wait cannot starve one.
        gdc_launch_dependents()
        entry = table + group * _ENTRY
        expert, slot = tl.load(entry + _EXPERT), tl.load(entry + nth)
        if alpha is None:
            if part + block + tl.num_programs(2) - 1 == group:  # One block keeps the stream in order.
                gdc_wait()
            while tl.atomic_add(entry + _DONE, 0, sem="acquire") < tl.where(expert >= 0, 2 * INPUTS, 0):
                pass

    if (expert >= 0) & (expert < EXPERTS):
        values, scales = values + expert.to(tl.int64) * value_stride, scales + expert.to(tl.int64) * scale_stride
        outputs = block * WIDTH + tl.arange(0, WIDTH)
        offset = tl.load(bias + expert * bias_stride + outputs, (outputs < OUTPUTS) & (part == 0), 0.0)
        total = tl.zeros([FOLDS * WIDTH, _ROWS], tl.float32)
        STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
        for step in range(part * STEPS // PARTS, (part + 1) * STEPS // PARTS):
            codes, factors = _load_tile(values, scales, block, step, OUTPUTS, INPUTS, WIDTH, STEP, FOLDS)
            inputs = step * STEP + tl.arange(0, STEP // FOLDS)
            if FOLDS == 1:
                rows = tl.load(x + slot // SLOTS_PER_ROW * INPUTS + inputs, (slot >= 0) & (inputs < INPUTS), 0.0)
            else:
                starts = inputs + nth * (STEP // FOLDS)
                rows = tl.load(x + starts, (nth < FOLDS) & (starts < INPUTS), 0.0)
            total = tl.dot(_shrunk_weights(codes, factors), rows.trans(), total)
        result = total.trans()
        if FOLDS > 1:
            result = tl.sum(tl.where(nth == tl.arange(0, FOLDS * WIDTH) // WIDTH, result, 0.0), 0)
            result = tl.sum(result.reshape(FOLDS, WIDTH), 0)[None].broadcast_to(_ROWS, WIDTH)
        result = result * 2.0**_SHRUNK + offset
        if alpha is None:
            tl.store(out + (slot * PARTS + part) * OUTPUTS + outputs, result, (slot >= 0) & (outputs < OUTPUTS))
        else:
            pairs = block * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
            result = swiglu_fn(result, alpha, limit)
            tl.store(out + slot * (OUTPUTS // 2) + pairs, result, (slot >= 0) & (pairs < OUTPUTS // 2))
            if table is not None:
                tl.debug_barrier()
                tl.atomic_add(entry + _DONE, WIDTH, sem="release")


def table_shape(slots: int, experts: int) -> tuple[int, int]:
    """An entry for each group that there can be."""
    return min(slots, experts) + max(0, slots - experts) // _ROWS.value, _ENTRY.value


def fill(table: torch.Tensor, ids: torch.Tensor, experts: int) -> torch.Tensor:
    """Sort the slots into groups, each of up to `_ROWS` slots of one expert. -1 stands for no slot, or no expert."""
    _fill[(len(table),)](table, ids, ids.numel(), experts, max(32, triton.next_power_of_2(ids.numel())))
    return table


def unpack(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """One expert's matrix, into `out` [outputs, inputs]."""
    grid = [triton.cdiv(side, 128) for side in out.shape]
    _unpack[grid](values, scales, out, *out.shape, 128, num_warps=WARPS)


def product(
    x: torch.Tensor,
    ids: torch.Tensor,
    table: torch.Tensor | None,
    projection: Projection,
    out: torch.Tensor,
    tuning: Tuning,
    swiglu: tuple[float, float | None] | None = None,
) -> None:
    """Each slot's row of x times its expert, plus the bias: in parts that add up, or through `swiglu`.

    Without `swiglu` this is a layer's second product, and is launched before the first has ended. Given the
    `table` that `fill` has just filled, each of its groups starts as soon as the first product has done that group.
    Without a table, each slot is a group.
    """
    slots, (experts, outputs) = ids.numel(), projection.bias.shape
    grid = tuning.parts, triton.cdiv(outputs, tuning.width), slots if table is None else len(table)
    _product[grid](
        *(x, ids, table, *projection, out, *(each.stride(0) for each in projection), *(swiglu or (None, None))),
        *(experts, slots // len(x), outputs, x.shape[1]),
        *(tuning.width, tuning.step, tuning.parts, 1 + tuning.folded),
        num_warps=WARPS,
        num_stages=tuning.stages,
        launch_pdl=swiglu is None or table is not None,
    )
