"""Rounds the experts' inputs to E4M3, and lays them out for `product`."""

import jax
import jax.numpy as jnp
import torch
import triton
import triton.language as tl

from bridge.spec import Routed

LARGEST = tl.constexpr(448.0)  # Of E4M3. Rounding saturates here.

_CACHE_LINE = 128
_LARGEST_INPUT = tl.constexpr(2.0**100)  # These two keep a token's scale and its reciprocal finite.
_SMALLEST_INPUT = tl.constexpr(2.0**-100)


def shape(rows: int, width: int) -> jax.ShapeDtypeStruct:
    """Return the shape of an FP8 operand, whose rows are padded to whole cache lines."""
    return jax.ShapeDtypeStruct((rows, triton.cdiv(width, _CACHE_LINE) * _CACHE_LINE), jnp.uint8)


def quantize(
    tokens: Routed[torch.Tensor], row_of_pair: torch.Tensor, experts: int, out: torch.Tensor, scales: torch.Tensor
) -> None:
    """Write each pair's token to its row of `out`, and to `scales` [rows] the factor that restores that row."""
    token_count, hidden = tokens.x.shape
    _quantize[(token_count,)](
        x=tokens.x,
        ids=tokens.ids,
        row_of_pair=row_of_pair,
        out=out.view(torch.float8_e4m3fn),
        scales=scales,
        EXPERTS=experts,
        TOP_K=tokens.ids.shape[1],
        HIDDEN=hidden,
        OUT_STRIDE=out.stride(0),
    )


@triton.jit
def _quantize(
    x,
    ids,
    row_of_pair,
    out,
    scales,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
):
    """Each program scales one token so that its largest value is E4M3's."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))[None, :]
    values = tl.load(x + token * HIDDEN + columns, mask=columns < HIDDEN, other=0.0).to(tl.float32)
    largest = tl.clamp(tl.max(tl.abs(values)), _SMALLEST_INPUT, _LARGEST_INPUT)
    rounded = in_thread_order(values * (LARGEST / largest)).to(tl.float8e4nv)

    for k in tl.static_range(TOP_K):
        expert = tl.load(ids + token * TOP_K + k)
        if (expert >= 0) & (expert < EXPERTS):
            row = tl.load(row_of_pair + token * TOP_K + k).to(tl.int64)
            tl.store(out + row * OUT_STRIDE + columns, rounded, mask=columns < HIDDEN)
            tl.store(scales + row, largest / LARGEST)


@triton.jit
def in_thread_order(values):
    """Reorder each 16 columns as the weights are ordered, whose layout was made for bfloat16's tensor cores.

    There thread t holds inputs 2t, 2t + 1, 2t + 8 and 2t + 9. FP8's tensor cores take those for 4t to 4t + 3.
    """
    by_thread = values.reshape(values.shape[0], values.shape[1] // 16, 2, 4, 2)
    return by_thread.permute(0, 1, 3, 2, 4).reshape(values.shape)
