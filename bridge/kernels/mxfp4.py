"""Reading `matmul_ogs`'s MXFP4 layout for Hopper, in Triton: a tile for a product, or a whole matrix."""

import torch
import triton
import triton.language as tl
from triton_kernels.tensor_details.layout_details.hopper_value import _unshuffle_triton, mxfp4_to_bf16_triton

WARPS = 4  # Part of the scales' layout, where it also fixes a block at 128 outputs, in two halves.
SHRUNK = tl.constexpr(64)  # `shrunk_weights` are weights times 2**-64.


@triton.jit
def load_tile(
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
    PER_INPUT: tl.constexpr = 16 // values.dtype.element_ty.primitive_bitwidth
    columns = (step * STEP + lines // (WIDTH // 4) * RUN) * PER_INPUT + tl.arange(0, PER_INPUT * RUN)
    codes = tl.load(values + rows * PER_INPUT * INPUTS + columns, columns < PER_INPUT * INPUTS, 0)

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
def shrunk_weights(codes, factors):
    """A code's bits, moved into a bfloat16, are its value times 2**-126. One product scales it and undoes most of that.

    It is exact for weights from 2**-62 to 2**66. Larger ones become infinite.
    """
    # `codes` are int16, each with four, so the result does not depend on which two Triton packs together.
    first, second, third, last = tl.inline_asm_elementwise(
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
        (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )
    rows: tl.constexpr = codes.shape[0]
    bits = tl.join(tl.join(first, third), tl.join(second, last)).reshape(rows, codes.shape[1] // 2, 2, 4)
    bits = _unshuffle_triton(bits.trans(0, 1, 3, 2).reshape(rows, 4 * codes.shape[1]), 3)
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
    codes, factors = load_tile(values, scales, block, step, OUTPUTS, INPUTS, SIDE, SIDE, 1)
    tile = mxfp4_to_bf16_triton(codes, factors, 1)
    tl.store(out + outputs * INPUTS + inputs, tile, (outputs < OUTPUTS) & (inputs < INPUTS))


def unpack(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """One expert's matrix, into `out` [outputs, inputs]."""
    grid = [triton.cdiv(side, 128) for side in out.shape]
    _unpack[grid](values, scales, out, *out.shape, 128, num_warps=WARPS)
