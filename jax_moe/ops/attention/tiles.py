"""Divides a batch's attention into tiles, on the device. A tile is a few queries of one request, with a run of keys.

A few queries with many keys would leave most of a GPU idle. Their keys are then split into parts, each of which is a
tile of its own. Parts begin at fixed positions, so that they do not depend on the rest of the batch.
A prefix that several decodes share is such a part too, with all their queries in one tile.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.ops.attention.batch import Batch, run_of_each
from jax_moe.ops.attention.sharing import SharedPrefixes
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
    part_row: jax.Array  # Where its first query's partial result goes, or NOT_SPLIT.


class Split(NamedTuple):
    """The fields of a row of `Tiles.splits`: queries whose partial results are to be merged."""

    query_count: jax.Array
    query_start: jax.Array
    first_row: jax.Array  # Each part has a row for each query.
    part_count: jax.Array
    # The same for a decode's shared prefix, whose parts have a row for each request of its group.
    first_shared_row: jax.Array
    shared_count: jax.Array
    group_size: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiles:
    table: jax.Array  # [tiles, fields]
    splits: jax.Array | None = None  # [splits, fields]
    part_rows: int = field(default=0, metadata={"static": True})  # The most partial results that there can be.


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


def tiles_of(
    batch: Batch,
    height: int,
    window: int | None,
    starts: np.ndarray | None = None,
    shared: SharedPrefixes | None = None,
) -> Tiles:
    """Make tiles of up to `height` queries. With the `starts` of parts, some may be split."""
    whole, request = _whole_tiles(batch, height, window)
    if starts is None or len(starts) == 1:
        return Tiles(_as_table(whole))

    if shared is not None:
        return _with_shared_prefixes(batch, whole, request, starts, shared, height)

    most_split = min(len(request), _MOST_SPLIT)
    tiles, parts = _split_longest(whole, starts, most_split, is_partial=jnp.zeros_like(request, bool))
    none = jnp.zeros_like(request)
    splits = Split(whole.query_count, whole.query_start, parts.first_row, parts.number, none, none, none)
    return Tiles(_as_table(tiles), _merged(splits, most_split), most_split * min(height, batch.tokens) * len(starts))


def _with_shared_prefixes(
    batch: Batch, whole: Tile, request: jax.Array, starts: np.ndarray, shared: SharedPrefixes, height: int
) -> Tiles:
    """Move each shared prefix into a tile of its own. Those tiles go first, since they are the longest."""
    own = whole._replace(key_start=shared.length[request])
    both = Tile(*map(jnp.concatenate, zip(_prefix_tiles(batch, shared), own, strict=True)))
    is_partial = jnp.concatenate([shared.length, own.key_start]) > 0
    tiles, parts = _split_longest(both, starts, _MOST_SPLIT, is_partial)

    leader = shared.leader[request]
    splits = Split(
        query_count=own.query_count,
        query_start=own.query_start,
        first_row=parts.first_row[batch.requests :],
        part_count=parts.number[batch.requests :],
        first_shared_row=parts.first_row[leader] + request - leader,
        shared_count=parts.number[leader],
        group_size=shared.size[request],
    )
    # A decode is in two tiles, and has a row in each even if neither is split.
    rows = min(_MOST_SPLIT * height, 2 * batch.tokens) * len(starts) + 2 * batch.requests
    return Tiles(_as_table(tiles), _merged(splits, _MOST_SPLIT + batch.requests), rows)


def _whole_tiles(batch: Batch, height: int, window: int | None) -> tuple[Tile, jax.Array]:
    """Return tiles that have all their keys, and the request of each."""
    most = (batch.tokens + batch.requests * (height - 1)) // height
    most = min(most, batch.requests * ceil_div(batch.row_width, height))
    counts = ceil_div(batch.query_count, height)
    request, index = _expand(counts, most)

    # A request's last queries have the most keys, so they go first.
    offset = (counts[request] - 1 - index) * height
    query_count = jnp.where(offset >= 0, jnp.minimum(batch.query_count[request] - offset, height), 0)
    position = batch.first_position[request] + offset
    tiles = Tile(
        query_count=query_count,
        query_start=batch.query_start[request] + offset,
        first_position=position,
        key_start=jnp.maximum(position - window + 1, 0) if window else jnp.zeros_like(position),
        key_end=position + query_count,
        source=(batch.pages.slot if batch.pages else batch.query_start)[request],
        part_row=jnp.full_like(position, NOT_SPLIT),
    )
    return tiles, request


def _prefix_tiles(batch: Batch, shared: SharedPrefixes) -> Tile:
    """Return a tile for each request. Only that of a group's leader has queries."""
    assert batch.pages is not None
    leads = (shared.leader == jnp.arange(batch.requests)) & (shared.length > 0)
    return Tile(
        query_count=jnp.where(leads, shared.size, 0),
        query_start=batch.query_start,
        first_position=shared.length,  # So that every query sees every key.
        key_start=jnp.zeros_like(shared.length),
        key_end=shared.length,
        source=batch.pages.slot,
        part_row=jnp.full_like(shared.length, NOT_SPLIT),
    )


class _Parts(NamedTuple):
    """The partial results of each tile before it was split."""

    first_row: jax.Array
    number: jax.Array  # Zero for a tile that writes its final result.


def _split_longest(whole: Tile, starts: np.ndarray, most_split: int, is_partial: jax.Array) -> tuple[Tile, _Parts]:
    """Split the tiles that have the most keys. One that `is_partial` has a partial result even if it is not split."""
    has_queries = whole.query_count > 0
    keys = jnp.where(has_queries, whole.key_end - whole.key_start, 0)
    first, last = ((starts <= key[:, None]).sum(axis=1) - 1 for key in (whole.key_start, whole.key_end - 1))
    is_split = (keys > keys.astype(jnp.float32).sum() / _MOST_SPLIT) & (last > first)
    counts = jnp.where(is_split, last - first + 1, has_queries)
    part_count = jnp.where(is_split | is_partial, counts, 0)
    rows = part_count * whole.query_count
    first_row = jnp.cumsum(rows) - rows

    owner, index = _expand(counts, len(keys) + most_split * (len(starts) - 1))
    tile = Tile(*(column[owner] for column in whole))

    from_start = counts[owner] - 1 - index  # Later parts are longer, so they go first.
    number = first[owner] + from_start
    bounds = jnp.asarray(np.array([*starts, np.iinfo(np.int32).max], np.int32))
    is_part = is_split[owner]
    tile = tile._replace(
        query_count=jnp.where(index < counts[owner], tile.query_count, 0),
        key_start=jnp.where(is_part, jnp.maximum(tile.key_start, bounds[number]), tile.key_start),
        key_end=jnp.where(is_part, jnp.minimum(tile.key_end, bounds[number + 1]), tile.key_end),
        part_row=jnp.where(part_count[owner] > 0, first_row[owner] + from_start * tile.query_count, NOT_SPLIT),
    )
    return tile, _Parts(first_row, part_count)


def _merged(splits: Split, most: int) -> jax.Array:
    """Return a table of those that have parts. Rows without queries come last."""
    has_parts = splits.part_count > 0
    owner, index = _expand(has_parts.astype(jnp.int32), min(most, len(has_parts)))
    kept = Split(*(column[owner] for column in splits))
    return _as_table(kept._replace(query_count=jnp.where(has_parts[owner] & (index == 0), kept.query_count, 0)))


def _as_table(columns: Tile | Split) -> jax.Array:
    return jnp.stack(columns, axis=1, dtype=jnp.int32)


def _expand(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Lay runs of these lengths end to end. Return the run at each of `size` places, and the index within it."""
    starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
    run = run_of_each(starts, size)
    return run, jnp.arange(size, dtype=jnp.int32) - starts[run]
