"""The keys and values of earlier tokens, in pages.

A pool is an array [pages, kv_heads, 2, page_size, head_dim], in which the keys of a page precede its values.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe.config import ModelConfig

PAGE_SIZE = 128
FP8 = jnp.dtype("float8_e4m3fn")  # It is stored without a scale, and saturates at 448.
Placement: TypeAlias = jax.Device | jax.sharding.Sharding | None


class Heads(NamedTuple):
    kv: int
    group: int  # The query heads that share a key head.
    dim: int

    @classmethod
    def of(cls, qkv: jax.Array, pool: jax.Array) -> "Heads":
        _, kv_heads, _, _, dim = pool.shape
        return cls(kv_heads, qkv.shape[1] // (kv_heads * dim) - 2, dim)

    @property
    def query_size(self) -> int:
        return self.kv * self.group * self.dim

    def split(self, qkv: jax.Array) -> list[jax.Array]:
        """Return the queries, keys and values, each as [tokens, heads, dim]."""
        queries = self.kv * self.group
        return jnp.split(qkv.reshape(len(qkv), -1, self.dim), [queries, queries + self.kv], axis=1)


def empty_pool(
    config: ModelConfig, dtype: DTypeLike, pages: int, page_size: int, device: Placement = None
) -> jax.Array:
    return jnp.zeros((pages, config.num_kv_heads, 2, page_size, config.head_dim), dtype, device=device)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    pools: tuple[jax.Array, ...]
    pool_of_layer: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def shared(
        cls, config: ModelConfig, dtype: DTypeLike, pages: int, page_size: int, device: Placement = None
    ) -> Self:
        """Let the n-th layer with a window share a pool with the n-th without, so that any page can serve either."""
        kinds = [window is None for window in config.windows]
        pool_of_layer = tuple(kinds[:layer].count(kind) for layer, kind in enumerate(kinds))
        pools = tuple(empty_pool(config, dtype, pages, page_size, device) for _ in range(max(pool_of_layer) + 1))
        return cls(pools, pool_of_layer)

    def pool(self, layer: int) -> jax.Array:
        return self.pools[self.pool_of_layer[layer]]

    def with_pool(self, layer: int, pool: jax.Array) -> Self:
        pools = list(self.pools)
        pools[self.pool_of_layer[layer]] = pool
        return dataclasses.replace(self, pools=tuple(pools))
