"""Triton kernels that sort the pairs by expert, and divide each expert's rows into tiles for `matmul_ogs`.

The library's own routing takes four launches after the ids are packed into bits, allocates its results, and miscounts
a token that names one expert twice.
"""

from typing import Generic, NamedTuple

import jax
import numpy as np
import torch
import triton
import triton.language as tl

from bridge.spec import Array

SMALLEST_SIDE = tl.constexpr(16)  # Of a product on tensor cores.

_MOST_PAIRS_FOR_SMALL_BLOCKS = 2048


class Sorted(NamedTuple, Generic[Array]):
    """The routing in the form that `matmul_ogs` reads, all int32. A row is one pair, in the order of the experts.

    An expert's rows fill tall tiles. What is left goes into one tile of the shortest height that holds it.
    A tile is written as `index << 16 | expert`, where the index counts tiles of its height. An idle tile is -1.
    """

    counts: Array  # [experts]: of rows.
    first_row: Array  # [experts + 1]
    first_tall_tile: Array  # [experts + 1]
    tall_tiles: Array  # [as many as any routing can need]
    short_tiles: Array  # [shorter heights, experts]
    pair_of_row: Array  # [pairs]
    row_of_pair: Array  # [pairs]


class Tiles(NamedTuple):
    """Those of one height."""

    order: Sorted[torch.Tensor]
    table: torch.Tensor
    height: int


class Rows(NamedTuple):
    """An operand with a row for each pair."""

    values: torch.Tensor  # Contiguous.
    top_k: int | None = None  # If given, `values` has a row for each token, which its pairs share.


def sorted_shapes(pairs: int, experts: int, heights: tuple[int, ...]) -> Sorted[jax.ShapeDtypeStruct]:
    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.int32)

    # At worst, each expert's last tall tile has just one row more than the next height holds.
    tallest = heights[0]
    next_height = heights[1] if len(heights) > 1 else 0
    empty_rows = min(pairs, experts) * (tallest - 1 - next_height)

    return Sorted(
        counts=integers(experts),
        first_row=integers(experts + 1),
        first_tall_tile=integers(experts + 1),
        tall_tiles=integers((pairs + empty_rows) // tallest),
        short_tiles=integers(len(heights) - 1, experts),
        pair_of_row=integers(pairs),
        row_of_pair=integers(pairs),
    )


def sort_by_expert(ids: torch.Tensor, heights: tuple[int, ...], out: Sorted[torch.Tensor]) -> None:
    """`ids` is [tokens, top_k]. `heights` are the rows in each kind of tile. Each divides the one before."""
    experts = len(out.counts)
    pairs = ids.numel()
    if pairs <= _MOST_PAIRS_FOR_SMALL_BLOCKS:
        block = 1024
        warps = 4
    else:
        block = 8192
        warps = 16

    _count[(experts,)](ids=ids, counts=out.counts, pair_count=pairs, BLOCK=block, num_warps=warps)
    _sort[(experts + 1,)](
        ids=ids,
        counts=out.counts,
        first_row=out.first_row,
        first_tall_tile=out.first_tall_tile,
        tall_tiles=out.tall_tiles,
        short_tiles=out.short_tiles,
        pair_of_row=out.pair_of_row,
        row_of_pair=out.row_of_pair,
        pair_count=pairs,
        most_tall_tiles=len(out.tall_tiles),
        EXPERTS=experts,
        # A tile takes the rows that the next height cannot, so the shortest needs a next height too.
        HEIGHTS=(*heights, 0),
        BLOCK=block,
        num_warps=warps,
    )


@triton.jit(do_not_specialize=["pair_count"])
def _count(ids, counts, pair_count, BLOCK: tl.constexpr):
    """Each program counts one expert's pairs."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)

    found = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pair_count, BLOCK):
        pair_experts = _load_ids(ids, first, lanes, pair_count)
        found += pair_experts == expert
    tl.store(counts + expert, tl.sum(found))


@triton.jit(do_not_specialize=["pair_count", "most_tall_tiles"])
def _sort(
    ids,
    counts,
    first_row,
    first_tall_tile,
    tall_tiles,
    short_tiles,
    pair_of_row,
    row_of_pair,
    pair_count,
    most_tall_tiles,
    EXPERTS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program writes one expert's part of `Sorted`. One more writes the totals, and marks the idle tiles."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))

    # This expert's rows and tall tiles follow those of the experts before it.
    count_pointers = counts + experts
    row_counts = tl.load(count_pointers, mask=experts < EXPERTS, other=0)
    own_rows = tl.sum(tl.where(experts == expert, row_counts, 0))
    row = tl.sum(tl.where(experts < expert, row_counts, 0))
    tile_counts = (row_counts + HEIGHTS[0] - 1 - HEIGHTS[1]) // HEIGHTS[0]
    tile = tl.sum(tl.where(experts < expert, tile_counts, 0))
    tl.store(first_row + expert, row)
    tl.store(first_tall_tile + expert, tile)

    if expert == EXPERTS:
        for first in range(tile, most_tall_tiles, BLOCK):
            pointers = tall_tiles + first + lanes
            tl.store(pointers, -1, mask=first + lanes < most_tall_tiles)
    else:
        own_tiles = tl.sum(tl.where(experts == expert, tile_counts, 0))
        _write_short_tiles(short_tiles, expert, own_rows, EXPERTS, HEIGHTS)
        for first in range(0, own_tiles, BLOCK):
            pointers = tall_tiles + tile + first + lanes
            entries = _tile_entry(first + lanes, expert)
            tl.store(pointers, entries, mask=first + lanes < own_tiles)
        _write_rows(ids, pair_of_row, row_of_pair, pair_count, expert, row, lanes)


@triton.jit
def _load_ids(ids, first, lanes, pair_count):
    """The experts of one block of pairs, from `first` on. Past the last pair, -1."""
    pointers = ids + first + lanes
    return tl.load(pointers, mask=first + lanes < pair_count, other=-1)


@triton.jit
def _tile_entry(index, expert):
    return (index << 16) + expert


@triton.jit
def read_tile(entry, first_row, HEIGHT: tl.constexpr):
    """The expert of a tile that is not idle, the tile's first row, and the end of that expert's rows."""
    expert = (entry & 0xFFFF).to(tl.int64)
    return expert, tl.load(first_row + expert) + (entry >> 16) * HEIGHT, tl.load(first_row + expert + 1)


@triton.jit
def index_of(rows, pair_of_row, TOP_K: tl.constexpr):
    """Where `rows` are in the values of a `Rows`."""
    return rows if TOP_K is None else (tl.load(pair_of_row + rows) // TOP_K).to(tl.int64)


@triton.jit
def _write_short_tiles(short_tiles, expert, own_rows, EXPERTS: tl.constexpr, HEIGHTS: tl.constexpr):
    """One expert's tile of each shorter height. All but one at most are idle."""
    rest = own_rows % HEIGHTS[0]
    for kind in tl.static_range(len(HEIGHTS) - 2):
        is_best_fit = (rest <= HEIGHTS[kind + 1]) & (rest > HEIGHTS[kind + 2])
        entry = _tile_entry((own_rows - rest) // HEIGHTS[kind + 1], expert)
        tl.store(short_tiles + kind * EXPERTS + expert, tl.where(is_best_fit, entry, -1))


@triton.jit
def _write_rows(ids, pair_of_row, row_of_pair, pair_count, expert, row, lanes):
    """Give one expert's pairs, in their order, the rows from `row` on."""
    for first in range(0, pair_count, lanes.shape[0]):
        pair_experts = _load_ids(ids, first, lanes, pair_count)
        is_own = pair_experts == expert
        rows = row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(pair_of_row + rows, first + lanes, mask=is_own)
        tl.store(row_of_pair + first + lanes, rows, mask=is_own)
        row += tl.sum(is_own.to(tl.int32))
