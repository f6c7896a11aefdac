"""Where keys and values are kept, and how a step's tokens map onto them.

A layer with full attention has a pool of pages, and each sequence has a table of the pages that it owns. A layer with
a window has one ring for each sequence, at the sequence's slot: position p is kept at p % window. Further rings
hold snapshots for the prefix cache.

A layer's pool is one array, [pages or rings, 2, size, kv_heads, head_dim], so that one kernel stores keys and values.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe.config import ModelConfig

PAGE_SIZE = 128
NO_RING = 2**30  # Past any pool, so that a write to it is dropped.

Pool = jax.Array


class KV(NamedTuple):
    keys: jax.Array  # [..., kv_heads, head_dim]
    values: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowGroup:
    """Runs of new tokens, each padded on the right to `width`.

    A sequence may take several rows, one after the other; all but its last are then full, and no narrower than a
    window. Unused rows have a count of zero.
    """

    start: jax.Array  # [rows]: the position of the row's first token.
    count: jax.Array  # [rows]
    slot: jax.Array  # [rows]
    pages: jax.Array  # [rows, pages]
    width: int = field(metadata={"static": True})
    # [rows] each, with NO_RING for none: a snapshot to copy to the row's slot first, and one to save its window in.
    restore: jax.Array | None = None
    save: jax.Array | None = None

    @property
    def size(self) -> int:
        return len(self.start) * self.width

    @property
    def positions(self) -> jax.Array:
        return self.start[:, None] + jnp.arange(self.width, dtype=jnp.int32)

    @property
    def valid(self) -> jax.Array:
        return jnp.arange(self.width) < self.count[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """The state of a decode loop: see `Model.init_cache`."""

    pools: tuple[Pool, ...]
    lengths: jax.Array  # [batch]: the tokens that each sequence has had.
    max_length: int = field(metadata={"static": True})


def valid_tokens(groups: tuple[RowGroup, ...]) -> jax.Array:
    return jnp.concatenate([rows.valid.reshape(-1) for rows in groups])


def pool_shapes(config: ModelConfig, pages: int, page_size: int, rings: int) -> list[tuple[int, ...]]:
    head = config.num_kv_heads, config.head_dim
    # cuDNN reads a ring as a page, and takes only pages whose size is a power of two.
    return [
        (rings, 2, 1 << (window - 1).bit_length(), *head) if window else (pages, 2, page_size, *head)
        for window in config.windows
    ]


def allocate(
    config: ModelConfig, dtype: DTypeLike, pages: int, page_size: int, rings: int, device: Any = None
) -> tuple[Pool, ...]:
    return tuple(jnp.zeros(shape, dtype, device=device) for shape in pool_shapes(config, pages, page_size, rings))


def read(pool: Pool, pages: jax.Array) -> KV:
    return KV(pool[pages, 0], pool[pages, 1])


def _store(pool: Pool, page: jax.Array, offset: jax.Array, new: KV) -> Pool:
    # Indexing a reshaped pool, or slicing its second axis, would make XLA copy it.
    return pool.at[page[..., None], jnp.arange(2), offset[..., None]].set(jnp.stack(new, axis=-3), mode="drop")


def _offsets(rows: RowGroup, window: int | None, pool: Pool) -> jax.Array:
    """[2, tokens]: each token's page and its offset there. The page is past the pool for a token that is not kept."""
    pages, _, size = pool.shape[:3]
    positions, keep = rows.positions, rows.valid
    if window is None:
        page = jnp.take_along_axis(rows.pages, positions // size, axis=1, mode="clip")
    else:
        page = rows.slot[:, None]
        if rows.width > 1:  # Only a sequence's last tokens stay in its ring.
            same = (rows.slot[:, None] == rows.slot) & (rows.count > 0)
            end = jnp.max(jnp.where(same, rows.start + rows.count, 0), axis=1)
            keep &= positions >= end[:, None] - window
    return jnp.stack([jnp.where(keep, page, pages), positions % (window or size)]).reshape(2, -1)


def write(pool: Pool, new: KV, groups: tuple[RowGroup, ...], window: int | None) -> Pool:
    """Store the step's keys and values, which are [tokens, kv_heads, head_dim]."""
    page, offset = jnp.concatenate([_offsets(rows, window, pool) for rows in groups], axis=1)
    return _store(pool, page, offset, new)


def window_before(pool: Pool, new: KV, rows: RowGroup, window: int) -> KV:
    """The `window` positions before each row, oldest first; zeros before position 0.

    `new` is the rows' own keys and values, [rows, width, kv_heads, head_dim], and is not yet in the ring.
    """
    positions = rows.start[:, None] - window + jnp.arange(window)
    follows = (rows.slot == jnp.roll(rows.slot, 1)).at[0].set(False)

    def half(index: int, tokens: jax.Array) -> jax.Array:
        before = pool[rows.slot[:, None], index, positions % window]
        if rows.width >= window:
            before = jnp.where(follows[:, None, None, None], jnp.roll(tokens[:, -window:], 1, axis=0), before)
        return jnp.where(positions[..., None, None] >= 0, before, 0)

    return KV(half(0, new.keys), half(1, new.values))


def restore_windows(pool: Pool, rows: RowGroup) -> Pool:
    if rows.restore is None:
        return pool
    # Read before anything is written, or XLA would copy the rings.
    pool, snapshots = jax.lax.optimization_barrier((pool, pool[rows.restore]))
    return pool.at[jnp.where(rows.restore == NO_RING, NO_RING, rows.slot)].set(snapshots, mode="drop")


def save_windows(pool: Pool, new: KV, rows: RowGroup, window: int) -> Pool:
    """`new` is as for `window_before`. A row that is saved is full."""
    if rows.save is None:
        return pool
    last = KV(*(tokens[:, -window:] for tokens in new))
    return _store(pool, rows.save[:, None], rows.positions[:, -window:] % window, last)
