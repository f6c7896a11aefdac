"""Triton kernels on either side of `matmul_ogs`: sort the slots by expert, and sum each token's slots.

A slot is one (token, expert) pair. The library's own routing takes four launches after the ids are packed into
bits, allocates its results, and miscounts a token that names one expert twice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from bridge.spec import Routed

_SUM_BLOCK = 1024


class Sorted(NamedTuple):
    """The routing in the form that `matmul_ogs` reads. A tile is a run of one expert's rows.

    What is left of an expert after its full tiles goes into the shortest kind of tile that holds it.
    """

    counts: torch.Tensor  # [experts]
    first_row: torch.Tensor  # [experts + 1]
    first_tile: torch.Tensor  # [experts + 1]
    tiles: torch.Tensor  # The tile's index within its expert << 16 | the expert; -1 for an idle tile.
    short_tiles: torch.Tensor  # [kinds, experts], likewise: an expert has one at most.
    slot_of_row: torch.Tensor  # [slots]
    row_of_slot: torch.Tensor  # [slots]


@triton.jit(do_not_specialize=["slots"])
def _count(ids, counts, slots, BLOCK: tl.constexpr):
    expert, lanes, found = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for first in range(0, slots, BLOCK):
        found += tl.load(ids + first + lanes, first + lanes < slots, -1) == expert
    tl.store(counts + expert, tl.sum(found))


@triton.jit(do_not_specialize=["slots", "max_tiles"])
def _sort(
    ids,
    counts,
    first_row,
    first_tile,
    tiles,
    short_tiles,
    slot_of_row,
    row_of_slot,
    slots,
    max_tiles,
    EXPERTS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    expert, lanes, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(EXPERTS))
    histogram = tl.load(counts + bins, bins < EXPERTS, 0)
    count = tl.sum(tl.where(bins == expert, histogram, 0))
    row = tl.sum(tl.where(bins < expert, histogram, 0))
    tall_tiles = (histogram + HEIGHTS[0] - 1 - HEIGHTS[1]) // HEIGHTS[0]
    tile = tl.sum(tl.where(bins < expert, tall_tiles, 0))
    tl.store(first_row + expert, row)
    tl.store(first_tile + expert, tile)
    if expert == EXPERTS:  # The extra program marks the idle tiles.
        for first in range(tile, max_tiles, BLOCK):
            tl.store(tiles + first + lanes, -1, first + lanes < max_tiles)
    else:
        own_tiles, rest = tl.sum(tl.where(bins == expert, tall_tiles, 0)), count % HEIGHTS[0]
        for kind in tl.static_range(len(HEIGHTS) - 2):
            fits = (rest <= HEIGHTS[kind + 1]) & (rest > HEIGHTS[kind + 2])
            short_tile = ((count - rest) // HEIGHTS[kind + 1] << 16) + expert
            tl.store(short_tiles + kind * EXPERTS + expert, tl.where(fits, short_tile, -1))
        for first in range(0, own_tiles, BLOCK):
            tl.store(tiles + tile + first + lanes, ((first + lanes) << 16) + expert, first + lanes < own_tiles)
        for first in range(0, slots, BLOCK):
            mine = tl.load(ids + first + lanes, first + lanes < slots, -1) == expert
            rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(slot_of_row + rows, first + lanes, mine)
            tl.store(row_of_slot + first + lanes, rows, mine)
            row += tl.sum(mine.to(tl.int32))


@triton.jit
def _sum(
    rows,
    ids,
    gates,
    row_of_slot,
    out,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    if EARLY:
        gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        slot = token * TOP_K + k
        expert = tl.load(ids + slot)
        used = (expert >= 0) & (expert < EXPERTS)
        row = slot if row_of_slot is None else tl.load(row_of_slot + slot).to(tl.int64)
        values = tl.zeros([BLOCK], tl.float32)
        for part in tl.static_range(PARTS):
            # With few slots, reading unused rows takes less time than waiting to know which they are.
            values += tl.load(rows + (row * PARTS + part) * HIDDEN + columns, (used | EARLY) & (columns < HIDDEN), 0.0)
        # A graph cannot raise, so an id that names no expert poisons its token.
        total += tl.where(used, tl.load(gates + slot) * values, tl.where(expert == -1, 0.0, float("nan")))
    tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)


def sorted_shapes(slots: int, experts: int, heights: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Of `Sorted`'s fields, for any routing."""
    tallest, next_tallest = (*heights, 0)[:2]
    tiles = (slots + min(slots, experts) * (tallest - 1 - next_tallest)) // tallest
    return (experts,), (experts + 1,), (experts + 1,), (tiles,), (len(heights) - 1, experts), (slots,), (slots,)


def sort_by_expert(ids: torch.Tensor, heights: tuple[int, ...], out: Sorted) -> None:
    """`heights` are the rows in each kind of tile: powers of two, the largest first."""
    experts, slots = len(out.counts), ids.numel()
    block, warps = (1024, 4) if slots <= 2048 else (8192, 16)
    _count[(experts,)](ids, out.counts, slots, block, num_warps=warps)
    # A tile takes the rows that the next height cannot, and a last height of 0 gives the shortest one a next.
    _sort[(experts + 1,)](ids, *out, slots, len(out.tiles), experts, (*heights, 0), block, num_warps=warps)


def sum_slots(
    rows: torch.Tensor, row_of_slot: torch.Tensor | None, tokens: Routed, experts: int, out: torch.Tensor, early: bool
) -> None:
    """out[token] = the sum of its gates times its `rows` [slots, parts, hidden]; exactly zero if it has no expert."""
    (count, top_k), (_, parts, hidden) = tokens.ids.shape, rows.shape
    block = _SUM_BLOCK // 4 if early else _SUM_BLOCK
    grid = count, triton.cdiv(hidden, block)
    sizes = experts, top_k, parts, hidden, block
    _sum[grid](rows, tokens.ids, tokens.gates, row_of_slot, out, *sizes, early, launch_pdl=early)
