"""Turns MXFP4 weights in Hopper's layout into E5M2, in the registers from which the tensor cores read them.

FP8's tensor cores apply no scales, so each block's scale is folded into its weights, relative to the largest scale of
the same output. That is exact down to 2**-16 of the largest scale. Below that, weights are rounded toward zero.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bridge.kernels.mxfp4.hopper import TILE_ROWS, WARPS

SIDE = gl.constexpr(64)  # A warp group unpacks this many outputs by this many inputs at a time.

_CODES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0]))
# A thread's four words of codes are [warp, 8 outputs, 4 threads, 2 blocks of 32 inputs, 2 words].
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 1, 2, 2], [1, 8, 4, 1, 1], [WARPS, 1, 1, 1, 1], [4, 3, 2, 1, 0]))
_BY_BLOCK = gl.constexpr(gl.SliceLayout(4, _WORDS.value))
_BY_OUTPUT = gl.constexpr(gl.SliceLayout(2, gl.SliceLayout(3, _BY_BLOCK.value)))


def find_largest_exponents(scales: torch.Tensor, out: torch.Tensor) -> None:
    """Write the largest scale byte of each output to `out`, which is int32 [experts, outputs]."""
    experts, outputs = out.shape
    _largest_exponents[(triton.cdiv(outputs, TILE_ROWS.value), WARPS, experts)](
        scales=scales, out=out, scale_stride=scales.stride(0), OUTPUTS=outputs, LINE=scales.shape[2], num_warps=1
    )


@triton.jit
def _largest_exponents(scales, out, scale_stride, OUTPUTS: tl.constexpr, LINE: tl.constexpr):
    """Each program reads one stored line, which has the scales of 32 outputs. The layout's padding is zero."""
    block = tl.program_id(0)
    warp = tl.program_id(1)
    expert = tl.program_id(2).to(tl.int64)
    line = scales + expert * scale_stride + (block * tl.num_programs(1) + warp) * LINE
    columns = tl.arange(0, triton.next_power_of_2(LINE))
    stored = tl.load(line + columns, mask=columns < LINE, other=0).to(tl.int32)

    # From [64 inputs, half, output, 32 inputs, 8 outputs] to [half, output, 8 outputs].
    largest = tl.max(tl.max(stored.reshape(columns.shape[0] // 64, 2, 8, 2, 2), 0), 2)
    within_warp = tl.arange(0, 8)[:, None] + tl.arange(0, 2) * 8
    outputs = block * TILE_ROWS + tl.arange(0, 2)[:, None, None] * SIDE + warp * 16 + within_warp
    tl.store(out + expert * OUTPUTS + outputs, largest, mask=outputs < OUTPUTS)


@gluon.jit
def exponent_offsets(largest):
    """Return what `unpack` adds to the scale bytes of the 64 outputs whose largest ones `largest` points to.

    A thread has two outputs, and gets 16 bits for each. The largest scale becomes 30, float16's largest exponent.
    """
    warps = gl.arange(0, 4, gl.SliceLayout(1, _BY_OUTPUT))
    lower = largest + warps[:, None] * 16 + gl.arange(0, 8, gl.SliceLayout(0, _BY_OUTPUT))[None, :]
    return (30 - gl.load(lower)) & 0xFFFF | (30 - gl.load(lower + 8)) << 16


@gluon.jit
def output_scales(largest):
    """Return the factors that turn `unpack`'s weights into the true ones, from their outputs' largest scale bytes."""
    return (largest << 23).to(gl.float32, bitcast=True) * 0.5


@gluon.jit
def unpack(codes, scales, offsets, LAYOUT: gl.constexpr):
    """Return E5M2 weights [64 outputs, 64 inputs], with the inputs in the order of `in_thread_order`.

    `codes` [16, 32] and `scales` [4, 8] are words in shared memory. No value moves between threads.
    """
    words = gl.convert_layout(codes.load(_CODES).reshape(4, 8, 4, 2, 2), _WORDS, assert_trivial=True)
    first, second = _factors(scales.load(_BY_OUTPUT), offsets)
    is_first = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, _BY_BLOCK)))) == 0
    factors = gl.where(is_first[None, :][:, None, :][:, :, None, :], first[:, :, None, None], second[:, :, None, None])
    lower, upper = _as_e5m2(words, factors[:, :, :, :, None])

    registers = gl.join(lower, upper).permute(0, 5, 1, 3, 4, 2).reshape(SIDE, SIDE // 4)
    pairs = gl.join(registers, registers)
    # This only retypes a register as its four bytes.
    weights = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(pairs, pairs)], gl.float8e5, is_pure=True, pack=4
    )
    return gl.convert_layout(weights.reshape(SIDE, SIDE), LAYOUT, assert_trivial=True)


@gluon.jit
def _factors(scales, offsets):
    """Return a word for each of two blocks, with a float16 power of two for each of a thread's outputs, or zero."""
    return gl.inline_asm_elementwise(
        asm="""{
        .reg .b32 first, second, zero;
        mov.b32 zero, 0;
        prmt.b32 first, $2, 0, 0x4140;
        prmt.b32 second, $2, 0, 0x4342;
        add.s16x2 first, first, $3;
        add.s16x2 second, second, $3;
        max.s16x2 first, first, zero;
        max.s16x2 second, second, zero;
        shl.b32 $0, first, 10;
        shl.b32 $1, second, 10;
        }""",
        constraints="=r,=r,r,r",
        args=[scales, offsets],
        dtype=(gl.int32, gl.int32),
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _as_e5m2(words, factors):
    """Return four scaled weights of a thread's lower output, and four of its upper one, from a word of eight codes.

    A code's three bits of magnitude, moved to bits 9 to 11 of a float16, are its value times 2**-14. Its sign goes into
    the factor. The product's high byte is the weight in E5M2. `hopper._codes_as_bfloat16` reads the same bits.
    """
    return gl.inline_asm_elementwise(
        asm="""{
        .reg .b32 lower, upper, moved<4>, size<4>, factor<4>, last;
        prmt.b32 lower, $3, 0, 0x1010;
        prmt.b32 upper, $3, 0, 0x3232;
        shl.b32 moved0, $2, 3;
        shl.b32 moved1, $2, 6;
        shl.b32 moved2, $2, 9;
        shl.b32 moved3, $2, 1;
        and.b32 size0, moved0, 0x0e000e00;
        and.b32 size1, moved1, 0x0e000e00;
        and.b32 size2, moved2, 0x0e000e00;
        shr.b32 last, $2, 4;
        and.b32 last, last, 0x02000200;
        lop3.b32 size3, $2, 0x0c000c00, last, 0xea;
        lop3.b32 factor0, $2, 0x80008000, lower, 0xea;
        lop3.b32 factor1, moved0, 0x80008000, upper, 0xea;
        lop3.b32 factor2, moved1, 0x80008000, lower, 0xea;
        lop3.b32 factor3, moved3, 0x80008000, upper, 0xea;
        mul.f16x2 size0, size0, factor0;
        mul.f16x2 size1, size1, factor1;
        mul.f16x2 size2, size2, factor2;
        mul.f16x2 size3, size3, factor3;
        prmt.b32 $0, size0, size2, 0x7531;
        prmt.b32 $1, size1, size3, 0x7531;
        }""",
        constraints="=r,=r,r,r",
        args=[words, factors],
        dtype=(gl.int32, gl.int32),
        is_pure=True,
        pack=1,
    )
