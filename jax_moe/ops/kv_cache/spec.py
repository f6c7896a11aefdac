"""The size of a model's caches, and their allocation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from bridge.interop import nbytes
from jax_moe.config import ModelConfig
from jax_moe.ops import pool
from jax_moe.ops.kv_cache.base import LayerCache
from jax_moe.ops.kv_cache.paged import PagedCache
from jax_moe.ops.kv_cache.window import WindowCache

PAGE_SIZE = 128
_MAX_POOL_ELEMENTS = 2**32 - 1  # The most that has been tried with cuDNN.


@dataclass(frozen=True)
class CacheSpec:
    config: ModelConfig
    dtype: jnp.dtype
    page_size: int = PAGE_SIZE
    lookahead: int = 0  # The most tentative tokens that a sequence may have in one step.

    @property
    def max_pages(self) -> int:
        return _MAX_POOL_ELEMENTS // (2 * self.page_size * self.config.num_kv_heads * self.config.head_dim)

    def bytes(self, pages: int, rings: int) -> int:
        return nbytes(jax.eval_shape(lambda: self.allocate(pages, rings)))

    def allocate(
        self, pages: int, rings: int, device: jax.Device | jax.sharding.Sharding | None = None
    ) -> tuple[LayerCache, ...]:
        def zeros(count: int, size: int) -> pool.Pool:
            return jnp.zeros(pool.shape(self.config, count, size), self.dtype, device=device)

        def layer(window: int | None) -> LayerCache:
            if window is None:
                return PagedCache(zeros(pages, self.page_size))
            # cuDNN reads a ring as a page, and takes only pages whose size is a power of two.
            ring_size = 1 << (window - 1).bit_length()
            staged = zeros(rings, self.lookahead) if self.lookahead else None
            return WindowCache(zeros(rings, ring_size), staged, window)

        return tuple(layer(window) for window in self.config.windows)
