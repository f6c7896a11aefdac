"""Divides a batch's attention into tiles, on the device. A tile is a few queries of one request, with a run of keys.

A few queries with many keys would leave most of a GPU idle. Their keys are then split into parts, each of which is a
tile of its own. Parts begin at fixed positions, so that they do not depend on the rest of the batch.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.ops.attention.batch import Batch, run_of_each
from jax_moe.validation import ceil_div

NOT_SPLIT = -1
_SHORTEST_PART = 256
_PARTS_PER_DOUBLING = 8  # Parts grow with the position, so that a long context has few.
_MOST_SPLIT = 24  # Queries are split if they have more than this share of the step's keys, so there are no more.


class Tile(NamedTuple):
    """The fields of a row of `Tiles.table`. Tiles without queries come last."""

    query_count: jax.Array
    query_start: jax.Array
    first_position: jax.Array
    key_start: jax.Array  # A position.
    key_end: jax.Array
    source: jax.Array  # The request's row of the page table, or the index of its first token if nothing is cached.
    part: jax.Array  # The index of its partial result, or NOT_SPLIT.


class Split(NamedTuple):
    """The fields of a row of `Tiles.splits`: queries whose partial results are to be merged."""

    query_count: jax.Array
    query_start: jax.Array
    first_part: jax.Array
    part_count: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiles:
    table: jax.Array  # [tiles, fields]
    splits: jax.Array | None = None  # [splits, fields]
    parts_each: int = field(default=0, metadata={"static": True})  # The most that a split can have.


def part_starts(context: int, fixed_size: int | None = None) -> np.ndarray:
    if fixed_size:
        return np.arange(0, context, fixed_size, dtype=np.int32)
    starts = [0]
    size = _SHORTEST_PART
    while starts[-1] + size < context:
        starts.append(starts[-1] + size)
        if starts[-1] == 2 * _PARTS_PER_DOUBLING * size:
            size *= 2
    return np.array(starts, np.int32)


def tiles_of(batch: Batch, height: int, window: int | None, starts: np.ndarray | None = None) -> Tiles:
    """Make tiles of up to `height` queries. With the `starts` of parts, some may be split."""
    tile = _whole_tiles(batch, height, window)
    if starts is None or len(starts) == 1:
        return Tiles(jnp.stack(tile, axis=1, dtype=jnp.int32))
    return _split_longest(tile, starts)


def _whole_tiles(batch: Batch, height: int, window: int | None) -> Tile:
    most = (batch.tokens + batch.requests * (height - 1)) // height
    most = min(most, batch.requests * ceil_div(batch.row_width, height))
    counts = ceil_div(batch.query_count, height)
    request, index = _expand(counts, most)

    # A request's last queries have the most keys, so they go first.
    offset = (counts[request] - 1 - index) * height
    query_count = jnp.where(offset >= 0, jnp.minimum(batch.query_count[request] - offset, height), 0)
    position = batch.first_position[request] + offset
    return Tile(
        query_count=query_count,
        query_start=batch.query_start[request] + offset,
        first_position=position,
        key_start=jnp.maximum(position - window + 1, 0) if window else jnp.zeros_like(position),
        key_end=position + query_count,
        source=(batch.pages.slot if batch.pages else batch.query_start)[request],
        part=jnp.full_like(position, NOT_SPLIT),
    )


def _split_longest(whole: Tile, starts: np.ndarray) -> Tiles:
    keys = jnp.where(whole.query_count > 0, whole.key_end - whole.key_start, 0)
    first, last = ((starts <= key[:, None]).sum(axis=1) - 1 for key in (whole.key_start, whole.key_end - 1))
    is_split = (keys > keys.astype(jnp.float32).sum() / _MOST_SPLIT) & (last > first)
    part_count = jnp.where(is_split, last - first + 1, 0)
    first_part = jnp.cumsum(part_count) - part_count

    most_split = min(len(keys), _MOST_SPLIT)
    counts = jnp.where(is_split, part_count, whole.query_count > 0)
    owner, index = _expand(counts, len(keys) + most_split * (len(starts) - 1))
    tile = Tile(*(column[owner] for column in whole))

    number = last[owner] - index  # Later parts are longer, so they go first.
    bounds = jnp.asarray(np.array([*starts, np.iinfo(np.int32).max], np.int32))
    is_part = is_split[owner]
    tile = tile._replace(
        query_count=jnp.where(index < counts[owner], tile.query_count, 0),
        key_start=jnp.where(is_part, jnp.maximum(tile.key_start, bounds[number]), tile.key_start),
        key_end=jnp.where(is_part, jnp.minimum(tile.key_end, bounds[number + 1]), tile.key_end),
        part=jnp.where(is_part, first_part[owner] + number - first[owner], NOT_SPLIT),
    )

    owner, index = _expand(is_split.astype(jnp.int32), most_split)
    query_count = jnp.where(is_split[owner] & (index == 0), whole.query_count[owner], 0)
    splits = Split(query_count, whole.query_start[owner], first_part[owner], part_count[owner])
    return Tiles(jnp.stack(tile, axis=1, dtype=jnp.int32), jnp.stack(splits, axis=1, dtype=jnp.int32), len(starts))


def _expand(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Lay runs of these lengths end to end. Return the run at each of `size` places, and the index within it."""
    starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
    run = run_of_each(starts, size)
    return run, jnp.arange(size, dtype=jnp.int32) - starts[run]
