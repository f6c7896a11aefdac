"""The cache of a user's own decode loop. Each sequence owns a fixed run of pages, so nothing needs scheduling.

In a layer with a window, a sequence has only a few pages, which it reuses in turn.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig
from jax_moe.ops.attention.batch import Batch, PageTables
from jax_moe.ops.attention.cache import PAGE_SIZE, KVCache, Placement, empty_pool
from jax_moe.validation import ceil_div


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """The state of a decode loop: see `Model.init_cache`."""

    pools: tuple[jax.Array, ...]  # One for each layer.
    lengths: jax.Array  # [batch]: the tokens that each sequence has had.
    max_length: int = field(metadata={"static": True})

    @classmethod
    def empty(cls, config: ModelConfig, dtype: jnp.dtype, batch: int, max_length: int, device: Placement) -> Self:
        full = ceil_div(max_length, PAGE_SIZE)
        pages = [_window_pages(config, max_length) if window else full for window in config.windows]
        pools = tuple(empty_pool(config, dtype, batch * each, PAGE_SIZE, device) for each in pages)
        return cls(pools, jnp.zeros(batch, jnp.int32, device=device), max_length)

    def begin_step(self, config: ModelConfig, time: int, counts: jax.Array) -> tuple[Batch, KVCache]:
        """Describe a step that appends `counts` of `time` tokens. A long step borrows more window pages."""
        kept = _window_pages(config, self.max_length)
        needed = _window_pages(config, self.max_length, time)
        pools = _with_window_pages(config, self.pools, self.lengths, kept, needed)

        sequence = jnp.arange(len(counts), dtype=jnp.int32)
        page = jnp.arange(ceil_div(self.max_length, PAGE_SIZE), dtype=jnp.int32)
        tables = PageTables(sequence[:, None] * len(page) + page, sequence[:, None] * needed + page % needed, sequence)
        return Batch.of_rows(time, counts, self.lengths, tables), KVCache(pools, tuple(range(len(pools))))

    def end_step(self, config: ModelConfig, batch: Batch, written: KVCache) -> Self:
        """Return the cache after the step that `begin_step` described."""
        kept = _window_pages(config, self.max_length)
        needed = _window_pages(config, self.max_length, batch.row_width)
        lengths = self.lengths + batch.query_count
        pools = _with_window_pages(config, written.pools, lengths, needed, kept)
        return dataclasses.replace(self, pools=pools, lengths=lengths)


def _with_window_pages(
    config: ModelConfig, pools: tuple[jax.Array, ...], lengths: jax.Array, before: int, after: int
) -> tuple[jax.Array, ...]:
    """Copy the latest pages of each sequence from a run of `before` pages to one of `after`."""
    if before == after:
        return pools
    latest = (lengths[:, None] - 1) // PAGE_SIZE
    page = latest - (latest - jnp.arange(after)) % after
    sources = (jnp.arange(len(lengths))[:, None] * before + page % before).reshape(-1)
    return tuple(pool[sources] if window else pool for pool, window in zip(pools, config.windows, strict=True))


def _window_pages(config: ModelConfig, max_length: int, time: int = 0) -> int:
    """Return how many pages hold `time` new tokens and the window before them, wherever in a page they begin."""
    tokens = max(time, PAGE_SIZE) + (config.widest_window or 0)  # Steps of up to a page then copy nothing.
    return min(ceil_div(tokens, PAGE_SIZE) + 1, ceil_div(max_length, PAGE_SIZE))
