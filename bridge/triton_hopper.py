"""Triton kernels on `matmul_ogs`'s MXFP4 layout for Hopper: unpacking, and products for a handful of tokens.

With one token, `matmul_ogs` has fewer tiles than the card has multiprocessors, and each walks a whole row alone. Here
each slot is multiplied on its own, in several parts along the inputs, which need no sort and fill the card.
"""

import torch
import triton
import triton.language as tl
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor_details.layout_details.hopper_scale import unswizzle_mxfp4_scale_hopper
from triton_kernels.tensor_details.layout_details.hopper_value import mxfp4_to_bf16_triton

from bridge.spec import Projection

WARPS = 4  # Part of the scales' layout, where it also fixes a tile's width at 32 outputs a warp.
_WIDTH = tl.constexpr(32 * WARPS)
_STEP = tl.constexpr(128)  # Inputs in a tile.
_ACTIVATION_BLOCK = 256
_STAGES = 3


@triton.jit
def _tile(values, scales, block, step, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALE_ROW: tl.constexpr):
    """[_WIDTH, _STEP] of one expert. Outputs past the end repeat the first ones, and inputs past it are zero."""
    # A stored row holds four outputs' values, or 32 outputs' scales.
    rows = (block * (_WIDTH // 4) + tl.arange(0, _WIDTH // 4)[:, None]) % (OUTPUTS // 4)
    columns = step * 2 * _STEP + tl.arange(0, 2 * _STEP)
    codes = tl.load(values + rows * 2 * INPUTS + columns, columns < 2 * INPUTS, 0)
    scale_rows = block * (_WIDTH // 32) + tl.arange(0, _WIDTH // 32)[:, None]
    factors = tl.load(scales + scale_rows * SCALE_ROW + step * _STEP + tl.arange(0, _STEP))
    return mxfp4_to_bf16_triton(codes, unswizzle_mxfp4_scale_hopper(factors, 1, _WIDTH // 32), 1)


@triton.jit
def _unpack(values, scales, out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALE_ROW: tl.constexpr):
    block, step = tl.program_id(0), tl.program_id(1)
    outputs, inputs = block * _WIDTH + tl.arange(0, _WIDTH)[:, None], step * _STEP + tl.arange(0, _STEP)
    tile = _tile(values, scales, block, step, OUTPUTS, INPUTS, SCALE_ROW)
    tl.store(out + outputs * INPUTS + inputs, tile, (outputs < OUTPUTS) & (inputs < INPUTS))


@triton.jit
def _product(
    x,
    ids,
    values,
    scales,
    bias,
    parts,
    value_stride,
    scale_stride,
    bias_stride,
    EXPERTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    STEPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROW: tl.constexpr,
):
    part, block, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    expert = tl.load(ids + slot).to(tl.int64)
    if expert >= 0 and expert < EXPERTS:
        values, scales = values + expert * value_stride, scales + expert * scale_stride
        # The tensor cores want 16 rows, so they get the same one 16 times.
        row = x + slot // SLOTS_PER_ROW * INPUTS + tl.zeros([16, 1], tl.int32)
        total = tl.zeros([_WIDTH, 16], tl.float32)
        for step in range(part * STEPS, tl.minimum((part + 1) * STEPS, tl.cdiv(INPUTS, _STEP))):
            inputs = step * _STEP + tl.arange(0, _STEP)
            tile = _tile(values, scales, block, step, OUTPUTS, INPUTS, SCALE_ROW)
            total = tl.dot(tile, tl.load(row + inputs, inputs < INPUTS, 0.0).trans(), total)
        outputs = block * _WIDTH + tl.arange(0, _WIDTH)
        offset = tl.load(bias + expert * bias_stride + outputs, (outputs < OUTPUTS) & (part == 0), 0.0)
        target = parts + (slot * tl.num_programs(0) + part) * OUTPUTS + outputs
        tl.store(target, tl.sum(tl.where(tl.arange(0, 16) == 0, total, 0.0), 1) + offset, outputs < OUTPUTS)


@triton.jit
def _activate(parts, out, alpha, limit, PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    slot, first = tl.program_id(1), tl.program_id(0) * BLOCK
    pairs, columns = 2 * first + tl.arange(0, 2 * BLOCK)[None, :], first + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([1, 2 * BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (slot * PARTS + part) * 2 * WIDTH + pairs, pairs < 2 * WIDTH, 0.0)
    tl.store(out + slot * WIDTH + columns, swiglu_fn(total, alpha, limit), columns < WIDTH)


def unpack(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """One expert's matrix, into `out` [outputs, inputs]."""
    outputs, inputs = out.shape
    grid = triton.cdiv(outputs, _WIDTH.value), triton.cdiv(inputs, _STEP.value)
    _unpack[grid](values, scales, out, outputs, inputs, scales.stride(0), num_warps=WARPS)


def product(x: torch.Tensor, ids: torch.Tensor, projection: Projection, parts: torch.Tensor) -> None:
    """`parts` [slots, parts, outputs] add up to each slot's row of x times its expert, plus the bias."""
    (slots, count, outputs), inputs, (_, scales, bias) = parts.shape, x.shape[1], projection
    _product[count, triton.cdiv(outputs, _WIDTH.value), slots](
        *(x, ids, *projection, parts, *(each.stride(0) for each in projection)),
        *(len(bias), slots // len(x), triton.cdiv(inputs, count * _STEP.value), outputs, inputs, scales.stride(1)),
        num_warps=WARPS,
        num_stages=_STAGES,
    )


def activate(parts: torch.Tensor, alpha: float, limit: float | None, out: torch.Tensor) -> None:
    slots, width = out.shape
    grid = triton.cdiv(width, _ACTIVATION_BLOCK), slots
    _activate[grid](parts, out, alpha, limit, parts.shape[1], width, _ACTIVATION_BLOCK)
