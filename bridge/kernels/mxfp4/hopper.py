"""Reading `matmul_ogs`'s MXFP4 layout for Hopper, in Triton: a tile for a product, or a whole matrix.

A weight is a 4-bit *code* times a power of two, whose *exponent* it shares with 31 other inputs of the same output.
"""

import torch
import triton
import triton.language as tl
from triton_kernels.tensor_details.layout_details.hopper_value import _unshuffle_triton, mxfp4_to_bf16_triton

WARPS = 4  # Part of the scales' layout, where it also fixes a block at 128 outputs, in two halves.
TILE_ROWS = tl.constexpr(128)
SHRINK_EXPONENT = tl.constexpr(64)  # `shrunk_weights` are weights times 2**-64.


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
):
    """The codes and exponents of one expert's `block`-th WIDTH outputs, for its `step`-th STEP inputs.

    A tile always has 128 rows. With a WIDTH of 128 it is [128, STEP]. With a WIDTH of 64 it is *folded*, to
    [128, STEP / 2]: the second half of the inputs lies below the first.

    Outputs past the end repeat the first ones. Inputs past the end are zero.
    """
    codes = _load_codes(values, block, step, OUTPUTS, INPUTS, WIDTH, STEP)
    exponents = _load_exponents(scales, block, step, INPUTS, WIDTH, STEP)
    return codes, exponents


@triton.jit
def _load_codes(
    values, block, step, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """Still swizzled: a stored line holds the codes of four outputs, so 16 bits for each input."""
    RUN: tl.constexpr = STEP // (TILE_ROWS // WIDTH)  # Inputs in a fold.
    LINES_PER_FOLD: tl.constexpr = WIDTH // 4
    PER_INPUT: tl.constexpr = 16 // values.dtype.element_ty.primitive_bitwidth

    tile_lines = tl.arange(0, TILE_ROWS // 4)[:, None]
    lines = (block * LINES_PER_FOLD + tile_lines % LINES_PER_FOLD) % (OUTPUTS // 4)
    first_input = step * STEP + tile_lines // LINES_PER_FOLD * RUN
    columns = first_input * PER_INPUT + tl.arange(0, PER_INPUT * RUN)
    pointers = values + lines * PER_INPUT * INPUTS + columns
    return tl.load(pointers, mask=columns < PER_INPUT * INPUTS, other=0)


@triton.jit
def _load_exponents(scales, block, step, INPUTS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """Unswizzled: [128, inputs in a fold / 32].

    Each 128 outputs have four stored lines, one for each warp. For each 64 inputs, a line has 32 bytes for the lower
    half of those outputs, and then 32 for the upper half.
    """
    RUN: tl.constexpr = STEP // (TILE_ROWS // WIDTH)
    LINE_LENGTH: tl.constexpr = triton.cdiv(INPUTS, 256) * 256  # As `layout` pads it.

    columns = tl.arange(0, RUN)
    if WIDTH == 64:
        # The block is one half. Where the other half would be read, read this one's second fold.
        columns = columns // 64 * 64 + columns // 32 % 2 * RUN + columns % 32 + block % 2 * 32
    lines = block * WIDTH // TILE_ROWS * 4 + tl.arange(0, 4)[:, None]
    stored = tl.load(scales + lines * LINE_LENGTH + step * STEP + columns)

    # From [warp, 64 inputs, half, output, 32 inputs, 8 outputs] to the outputs' axes and then the inputs'.
    by_output = stored.reshape(4, RUN // 64, 2, 8, 2, 2).trans(2, 0, 5, 3, 1, 4)
    return by_output.reshape(TILE_ROWS, RUN // 32)


@triton.jit
def shrunk_weights(codes, exponents):
    """A tile's weights times 2**-64, as bfloat16 [128, inputs in a fold]. `codes` are int16.

    A code's bits, moved into a bfloat16, are its value times 2**-126. One product scales it and undoes most of that.
    It is exact for weights from 2**-62 to 2**66. Larger ones become infinite.
    """
    tiny_values = _codes_as_bfloat16(codes)
    factors = _exponents_as_bfloat16(exponents)
    for_each_input = factors[:, :, None].broadcast_to(factors.shape[0], factors.shape[1], 32)
    return tiny_values * for_each_input.reshape(tiny_values.shape)


@triton.jit
def _codes_as_bfloat16(codes):
    """The codes' values times 2**-126, unswizzled."""
    # The layout interleaves four codes in 16 bits so that a shift and a mask put each where a bfloat16 has its sign
    # and its lowest exponent and highest mantissa bits. The last code's bits fill the gaps, and take three shifts.
    # Each int16 holds four whole codes, so the result does not depend on which two Triton packs into a register.
    first, second, third, last = tl.inline_asm_elementwise(
        asm="""{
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
        constraints="=&r,=&r,=&r,=&r,r",
        args=[codes],
        dtype=(tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )

    LINES: tl.constexpr = codes.shape[0]
    COLUMNS: tl.constexpr = codes.shape[1]
    joined = tl.join(tl.join(first, third), tl.join(second, last))
    swizzled = joined.reshape(LINES, COLUMNS // 2, 2, 4).trans(0, 1, 3, 2).reshape(LINES, 4 * COLUMNS)
    return _unshuffle_triton(swizzled, mma_version=3)


@triton.jit
def _exponents_as_bfloat16(exponents):
    """Each scale times 2**62: its byte plus 62 in a bfloat16's exponent, which stops at infinity."""
    return tl.inline_asm_elementwise(
        asm="""{
        .reg .b32 low, high, most;
        mov.b32 most, 0x00c100c1;
        prmt.b32 low, $2, 0, 0x4140;
        prmt.b32 high, $2, 0, 0x4342;
        min.u16x2 low, low, most;
        min.u16x2 high, high, most;
        mad.lo.u32 $0, low, 128, 0x1f001f00;
        mad.lo.u32 $1, high, 128, 0x1f001f00;
        }""",
        constraints="=r,=r,r",
        args=[exponents],
        dtype=tl.bfloat16,
        is_pure=True,
        pack=4,
    )


@triton.jit
def finish_products():
    """Wait for the tensor cores. It ends each step of a loop whose products take unpacked weights from registers.

    Triton leaves such products running into the next step, which may overwrite those registers.
    """
    tl.inline_asm_elementwise(
        asm="wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;",
        constraints="=r",
        args=[],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


def unpack(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """Every expert's matrix, into `out` [experts, outputs, inputs]."""
    experts, outputs, inputs = out.shape
    grid = (triton.cdiv(inputs, TILE_ROWS.value), triton.cdiv(outputs, TILE_ROWS.value), experts)
    _unpack[grid](
        values=values,
        scales=scales,
        out=out,
        value_stride=values.stride(0),
        scale_stride=scales.stride(0),
        OUTPUTS=outputs,
        INPUTS=inputs,
        num_warps=WARPS,
    )


@triton.jit
def _unpack(values, scales, out, value_stride, scale_stride, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """Each program unpacks one square tile."""
    step = tl.program_id(0)
    block = tl.program_id(1)
    expert = tl.program_id(2).to(tl.int64)
    outputs = block * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    inputs = step * TILE_ROWS + tl.arange(0, TILE_ROWS)

    tile = square_tile(values + expert * value_stride, scales + expert * scale_stride, block, step, OUTPUTS, INPUTS)
    pointers = out + (expert * OUTPUTS + outputs) * INPUTS + inputs
    tl.store(pointers, tile, mask=(outputs < OUTPUTS) & (inputs < INPUTS))


@triton.jit
def square_tile(values, scales, block, step, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """One expert's weights for its `block`-th 128 outputs and `step`-th 128 inputs, as bfloat16 [outputs, inputs]."""
    codes, exponents = load_tile(values, scales, block, step, OUTPUTS, INPUTS, WIDTH=TILE_ROWS, STEP=TILE_ROWS)
    return mxfp4_to_bf16_triton(codes, exponents, mx_axis=1)
