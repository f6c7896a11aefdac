"""The keys and values of earlier tokens: one cache for each layer, which also attends over what it holds."""

from jax_moe.ops.kv_cache.base import LayerCache
from jax_moe.ops.kv_cache.spec import PAGE_SIZE, CacheSpec

__all__ = ["PAGE_SIZE", "CacheSpec", "LayerCache"]
