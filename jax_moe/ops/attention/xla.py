"""The attention `Kernels` in plain XLA, for the CPU and for float32."""

import jax
import jax.numpy as jnp

from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.pool import KV, Pool, page_size, read_pages

_QUERY_BLOCK = 512  # Logits are held for this many queries at a time.


def masked(q: jax.Array, kv: KV, mask: jax.Array) -> Partial:
    rows, queries, heads, dim = q.shape
    kv_heads = kv.keys.shape[2]
    grouped = q.reshape(rows, queries, kv_heads, -1, dim).astype(jnp.float32)

    logits = jnp.einsum("rqhgd,rkhd->rhqgk", grouped, kv.keys.astype(jnp.float32), precision="highest") * dim**-0.5
    logits = jnp.where(mask[:, None, :, None], logits, EMPTY_LSE)
    lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)

    # A weight of zero would not silence a NaN in an unused part of the cache.
    values = jnp.where(mask.any(axis=1)[..., None, None], kv.values, 0).astype(jnp.float32)
    out = jnp.einsum("rhqgk,rkhd->rqhgd", jnp.exp(logits - lse), values, precision="highest")
    return Partial(out.reshape(q.shape), lse.swapaxes(1, 2).reshape(rows, queries, heads))


def causal(q: jax.Array, kv: KV, window: int | None, starts: jax.Array | None = None) -> Partial:
    rows, length = q.shape[:2]
    block = min(length, _QUERY_BLOCK)
    padded = jnp.pad(q, ((0, 0), (0, -length % block), (0, 0), (0, 0)))
    blocks = padded.reshape(rows, -1, block, *q.shape[2:])

    @jax.checkpoint
    def attend_block(index: jax.Array) -> Partial:
        distance = index * block + jnp.arange(block)[:, None] - jnp.arange(length)
        mask = (distance >= 0) & (distance < (window or length))
        if starts is None:
            return masked(blocks[:, index], kv, mask[None])
        first_keys = starts.take(index * block + jnp.arange(block), axis=1, mode="clip")
        return masked(blocks[:, index], kv, mask & (jnp.arange(length) >= first_keys[..., None]))

    def join_blocks(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length]

    return jax.tree.map(join_blocks, jax.lax.map(attend_block, jnp.arange(blocks.shape[1])))


def paged(q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
    size = page_size(pool)

    def add_page(index: jax.Array, total: Partial) -> Partial:
        mask = index * size + jnp.arange(size) < lengths[:, None, None]
        return merge([total, masked(q, read_pages(pool, pages[:, index]), mask)])

    empty = Partial(jnp.zeros_like(q, jnp.float32), jnp.full_like(q[..., 0], EMPTY_LSE, jnp.float32))
    # The loop follows the longest row, not the table, which is as wide as the context.
    return jax.lax.fori_loop(0, (jnp.max(lengths) + size - 1) // size, add_page, empty)


def uncached(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None, starts: jax.Array | None) -> jax.Array:
    return merge([causal(q, kv, window, starts)], sinks).out.astype(q.dtype)
