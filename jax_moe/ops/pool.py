"""The array that holds one layer's keys and values. Only this file knows its layout.

A pool is [pages, 2, page size, kv_heads, head_dim]. Keys and values share it, so that one kernel stores both.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig

Pool: TypeAlias = jax.Array

_KEYS = 0
_VALUES = 1


class KV(NamedTuple):
    keys: jax.Array  # [..., kv_heads, head_dim]
    values: jax.Array


def shape(config: ModelConfig, pages: int, page_size: int) -> tuple[int, ...]:
    return pages, 2, page_size, config.num_kv_heads, config.head_dim


def page_size(pool: Pool) -> int:
    return pool.shape[2]


def read_pages(pool: Pool, pages: jax.Array) -> KV:
    return KV(pool[pages, _KEYS], pool[pages, _VALUES])


def read(pool: Pool, page: jax.Array, offset: jax.Array) -> KV:
    return KV(pool[page, _KEYS, offset], pool[page, _VALUES, offset])


def write(pool: Pool, page: jax.Array, offset: jax.Array, kv: KV) -> Pool:
    """A token whose page is past the pool is dropped. No two others may have the same place."""
    # Indexing a reshaped pool, or slicing its second axis, would make XLA copy it.
    target = pool.at[page[..., None], jnp.arange(2), offset[..., None]]
    return target.set(jnp.stack(kv, axis=-3), mode="drop", unique_indices=True)  # Five times as fast on a GPU.


def as_separate_pages(pool: Pool, tables: jax.Array) -> tuple[jax.Array, KV]:
    """The pool as pages that hold only keys or only values, and the page tables for each."""
    return pool.reshape(-1, *pool.shape[2:]), KV(2 * tables + _KEYS, 2 * tables + _VALUES)
