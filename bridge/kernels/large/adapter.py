"""A Triton kernel for the experts' adapters: `(x @ a) @ b`, on the rows and tiles that `sort` made."""

import torch
import triton
import triton.language as tl
from triton_kernels.swiglu import swiglu_fn

from bridge.kernels.sort import SMALLEST_SIDE, Tiles, read_tile
from bridge.spec import LowRank, MoeSpec

MAX_RANK = 256

_MOST_ROWS = 64
_MOST_COLUMNS = 128
_BLOCK_BYTES = 16 << 10  # Of `a` or `b` in shared memory, at a time.
_BUSY_PROGRAMS = 256  # With fewer, several share a tile's outputs, and each computes `x @ a` again.
_MOST_SPLITS = 8


def adapt(
    spec: MoeSpec,
    tiles: Tiles,
    x: torch.Tensor,
    adapter: LowRank[torch.Tensor],
    mask: torch.Tensor | None,
    out: torch.Tensor,
    gate_up: torch.Tensor | None = None,
) -> None:
    """Write the tiles' rows of `out`.

    For the second product, x has those rows, and `out = (x @ a) @ b`.
    For the first, x has a row for each token, and `out = swiglu(gate_up + (x @ a) @ b)`.
    """
    _, inputs, rank = adapter.a.shape
    padded_rank = max(SMALLEST_SIDE.value, triton.next_power_of_2(rank))
    columns = min(_MOST_COLUMNS, max(SMALLEST_SIDE.value, _BLOCK_BYTES // (padded_rank * x.element_size())))
    rows = min(tiles.height, _MOST_ROWS)

    blocks = len(tiles.table) * (tiles.height // rows)
    splits = min(_MOST_SPLITS, triton.cdiv(_BUSY_PROGRAMS, blocks))
    _adapt[(blocks, splits)](
        x=x,
        a=adapter.a,
        b=adapter.b,
        mask=mask,
        gate_up=gate_up,
        out=out,
        table=tiles.table,
        first_row=tiles.order.first_row,
        pair_of_row=tiles.order.pair_of_row,
        TOP_K=spec.top_k,
        INPUTS=inputs,
        OUTPUTS=adapter.b.shape[2],
        OUT_STRIDE=out.stride(0),
        RANK=rank,
        PADDED_RANK=padded_rank,
        HEIGHT=tiles.height,
        ROWS=rows,
        COLUMNS=columns,
        ALPHA=spec.alpha,
        LIMIT=spec.limit,
        num_stages=2,
    )


@triton.jit
def _adapt(
    x,
    a,
    b,
    mask,
    gate_up,
    out,
    table,
    first_row,
    pair_of_row,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Each program takes a block of one tile's rows, and its share of their outputs."""
    BLOCKS: tl.constexpr = HEIGHT // ROWS
    entry = tl.load(table + tl.program_id(0) // BLOCKS)
    if entry == -1:
        return

    expert, first, end = read_tile(entry, first_row, HEIGHT)
    rows = (first + tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_row = rows < end
    tokens = (tl.load(pair_of_row + rows, mask=is_row, other=0) // TOP_K).to(tl.int64)
    ranks = tl.arange(0, PADDED_RANK)
    lanes = tl.arange(0, COLUMNS)

    x_rows = x + (rows if gate_up is None else tokens) * INPUTS
    narrow = tl.zeros([ROWS, PADDED_RANK], tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        inputs = start + lanes
        x_block = tl.load(x_rows + inputs, mask=is_row & (inputs < INPUTS), other=0.0)
        a_pointers = a + (expert * INPUTS + inputs[:, None]) * RANK + ranks
        a_block = tl.load(a_pointers, mask=(inputs[:, None] < INPUTS) & (ranks < RANK), other=0.0)
        narrow = tl.dot(x_block, a_block, narrow, input_precision="ieee")

    if mask is not None:
        is_used = tl.load(mask + tokens * RANK + ranks, mask=is_row & (ranks < RANK), other=0) != 0
        narrow = tl.where(is_used, narrow, 0.0)
    rounded = narrow.to(x.dtype.element_ty)

    for start in range(tl.program_id(1) * COLUMNS, OUTPUTS, tl.num_programs(1) * COLUMNS):
        outputs = start + lanes
        b_pointers = b + (expert * RANK + ranks[:, None]) * OUTPUTS + outputs
        b_block = tl.load(b_pointers, mask=(ranks[:, None] < RANK) & (outputs < OUTPUTS), other=0.0)

        if gate_up is None:
            change = tl.dot(rounded, b_block, input_precision="ieee")
            tl.store(out + rows * OUT_STRIDE + outputs, change, mask=is_row & (outputs < OUTPUTS))
        else:
            frozen = tl.load(gate_up + rows * OUTPUTS + outputs, mask=is_row & (outputs < OUTPUTS), other=0.0)
            halves = start // 2 + tl.arange(0, COLUMNS // 2)
            activations = _swiglu(tl.dot(rounded, b_block, frozen.to(tl.float32), input_precision="ieee"), ALPHA, LIMIT)
            tl.store(out + rows * OUT_STRIDE + halves, activations, mask=is_row & (halves < OUTPUTS // 2))


@triton.jit
def _swiglu(gate_up, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """The library's, so that it rounds as without an adapter. Its limit would hide a NaN."""
    gate, up = tl.split(tl.reshape(gate_up, (gate_up.shape[0], gate_up.shape[1] // 2, 2)))
    return tl.where((gate == gate) & (up == up), swiglu_fn(gate_up, ALPHA, LIMIT), float("nan"))
