"""Attention in plain `jax.numpy`, for the CPU and for float32. It computes what the kernels do."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import FP8, Heads
from jax_moe.ops.attention.step import AttentionStep
from jax_moe.ops.attention.tiles import Tile, Tiles, tiles_of
from jax_moe.validation import ceil_div

_TILE_HEIGHT = 32
_KEY_BLOCK = 128
_UNCACHED_QUERY_BLOCK = 512  # Logits are held for this many queries of a row at a time.
_LARGEST_FP8 = float(jnp.finfo(FP8).max)
_NO_LOGIT = -1e30  # Finite, so that a difference of two is not NaN.

Softmax = tuple[jax.Array, jax.Array]  # The weighted values [queries, heads, dim], and the log-sum-exp of the logits.


@dataclass(frozen=True)
class Reference:
    def tiles(self, batch: Batch, config: ModelConfig, window: int | None, pool: jax.Array | None) -> Tiles:
        return tiles_of(batch, min(_TILE_HEIGHT, batch.row_width), window)

    def store(self, qkv: jax.Array, pool: jax.Array, step: AttentionStep) -> tuple[jax.Array, jax.Array]:
        q, k, v = Heads.of(qkv, pool).split(qkv)
        is_valid = step.write_index >= 0
        page, offset = divmod(step.write_index, pool.shape[3])
        slots = _slots(pool, jnp.where(is_valid, page, len(pool)), offset)
        both = jnp.stack([step.rotation(k), v], axis=2)
        if pool.dtype == FP8:  # A cast alone would turn a larger value into NaN.
            both = both.clip(-_LARGEST_FP8, _LARGEST_FP8)
        pool = pool.at[slots].set(both.astype(pool.dtype), mode="drop")
        return jnp.where(is_valid[:, None], step.rotation(q).reshape(len(q), -1), 0) if q.size else q, pool

    def attend_to_pool(self, queries: jax.Array, pool: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        height = min(_TILE_HEIGHT, step.row_width)
        offsets = jnp.arange(height)
        heads = queries.reshape(len(queries), len(sinks), -1)

        def add_tile(index: jax.Array, out: jax.Array) -> jax.Array:
            tile = Tile(*step.tiles.table[index])
            tokens = jnp.where(offsets < tile.query_count, tile.query_start + offsets, len(out))
            result = _attend_tile(heads.at[tokens].get(mode="clip"), pool, sinks, tile, step)
            return out.at[tokens].set(result.astype(out.dtype), mode="drop")

        used = (Tile(*step.tiles.table.T).query_count > 0).sum()
        return jax.lax.fori_loop(0, used, add_tile, jnp.zeros_like(heads)).reshape(queries.shape)

    def attend_uncached(self, qkv: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        assert step.first_keys is not None
        width = step.row_width
        q, k, v = step.heads.split(qkv)
        first_keys = step.first_keys - jnp.arange(len(q)) // width * width
        rows = [x.reshape(-1, width, *x.shape[1:]) for x in (step.rotation(q), step.rotation(k), v, first_keys)]
        return jax.vmap(functools.partial(_attend_row, sinks=sinks))(*rows).reshape(len(q), -1).astype(q.dtype)


def _slots(pool: jax.Array, page: jax.Array, offset: jax.Array) -> tuple[jax.Array, ...]:
    """Index [tokens, kv_heads, 2, dim] of a pool. With a slice between the indices, XLA would copy the pool."""
    return page[:, None, None], jnp.arange(pool.shape[1])[:, None], jnp.arange(2), offset[:, None, None]


def _attend_tile(q: jax.Array, pool: jax.Array, sinks: jax.Array, tile: Tile, step: AttentionStep) -> jax.Array:
    page_size = pool.shape[3]
    positions = tile.first_position + jnp.arange(len(q))

    def add_block(block: jax.Array, so_far: Softmax) -> Softmax:
        assert step.page_table is not None
        keys = tile.key_start + block * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
        # A slot past the end may hold NaN, which a weight of zero would not silence. The last key is read in its place.
        page, offset = divmod(jnp.minimum(keys, tile.key_end - 1), page_size)
        both = pool[_slots(pool, step.page_table[tile.source, page], offset)]

        distance = positions[:, None] - keys
        is_seen = (distance >= 0) & (distance < step.window) if step.window else distance >= 0
        return _add_keys(so_far, q, both[:, :, 0], both[:, :, 1], is_seen)

    blocks = ceil_div(tile.key_end - tile.key_start, _KEY_BLOCK)
    return jax.lax.fori_loop(0, blocks, add_block, _only_sinks(q, sinks))[0]


def _attend_row(q: jax.Array, k: jax.Array, v: jax.Array, first_keys: jax.Array, sinks: jax.Array) -> jax.Array:
    keys = jnp.arange(len(k))

    @jax.checkpoint
    def attend_block(tokens: jax.Array) -> jax.Array:
        is_seen = (keys >= first_keys[tokens, None]) & (keys <= tokens[:, None])
        return _add_keys(_only_sinks(q[tokens], sinks), q[tokens], k, v, is_seen)[0]

    size = min(len(q), _UNCACHED_QUERY_BLOCK)
    blocks = jnp.pad(keys, (0, -len(q) % size)).reshape(-1, size)
    return jax.lax.map(attend_block, blocks).reshape(-1, *q.shape[1:])[: len(q)]


def _only_sinks(q: jax.Array, sinks: jax.Array) -> Softmax:
    """Return the softmax before any key. A sink is a key that has a logit but no value."""
    lse = jnp.maximum(sinks.astype(jnp.float32), _NO_LOGIT)
    return jnp.zeros_like(q, jnp.float32), jnp.zeros_like(q[..., 0], jnp.float32) + lse


def _add_keys(so_far: Softmax, q: jax.Array, k: jax.Array, v: jax.Array, is_seen: jax.Array) -> Softmax:
    """Extend a softmax by the keys and values [keys, kv_heads, dim] that `is_seen` [queries, keys] lets through."""
    out, lse = so_far
    queries, heads, dim = q.shape
    grouped = q.reshape(queries, k.shape[1], -1, dim).astype(jnp.float32)

    logits = jnp.einsum("qhgd,khd->hqgk", grouped, k.astype(jnp.float32), precision="highest") * dim**-0.5
    logits = jnp.where(is_seen[:, None], logits, -jnp.inf)
    earlier = lse.reshape(grouped.shape[:3]).swapaxes(0, 1)[..., None]
    peak = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), earlier))
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(earlier - peak)

    added = jnp.einsum("hqgk,khd->qhgd", weights / total, v.astype(jnp.float32), precision="highest")
    new_lse = (peak + jnp.log(total)).swapaxes(0, 1).reshape(queries, heads)
    return out * jnp.exp(lse - new_lse)[..., None] + added.reshape(q.shape), new_lse
