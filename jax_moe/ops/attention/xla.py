"""Attention kernels in plain XLA, for the CPU and for float32."""

import jax
import jax.numpy as jnp

from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.kv_cache import KV, Pool, read

_QUERY_BLOCK = 512  # Logits are held for this many queries at a time.


def masked(q: jax.Array, kv: KV, mask: jax.Array) -> Partial:
    """Queries [rows, queries, heads, dim] over the keys that `mask` [rows or 1, queries or 1, keys] lets through."""
    rows, queries, heads, dim = q.shape
    grouped = q.reshape(rows, queries, kv.keys.shape[2], -1, dim).astype(jnp.float32)
    logits = jnp.einsum("rqhgd,rkhd->rhqgk", grouped, kv.keys.astype(jnp.float32), precision="highest") * dim**-0.5
    logits = jnp.where(mask[:, None, :, None], logits, EMPTY_LSE)
    lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    # A weight of zero would not silence a NaN in an unused offset.
    values = jnp.where(mask.any(axis=1)[..., None, None], kv.values, 0).astype(jnp.float32)
    out = jnp.einsum("rhqgk,rkhd->rqhgd", jnp.exp(logits - lse), values, precision="highest")
    return Partial(out.reshape(q.shape), lse.swapaxes(1, 2).reshape(rows, queries, heads))


def causal(q: jax.Array, kv: KV, window: int | None) -> Partial:
    """Query i over keys up to i, and over no more than `window` of them."""
    rows, length = q.shape[:2]
    block = min(length, _QUERY_BLOCK)
    blocks = jnp.pad(q, ((0, 0), (0, -length % block), (0, 0), (0, 0))).reshape(rows, -1, block, *q.shape[2:])

    @jax.checkpoint
    def attend(index: jax.Array) -> Partial:
        distance = index * block + jnp.arange(block)[:, None] - jnp.arange(length)
        return masked(blocks[:, index], kv, ((distance >= 0) & (distance < (window or length)))[None])

    parts = jax.lax.map(attend, jnp.arange(blocks.shape[1]))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length], parts)


def uncached(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None) -> jax.Array:
    """All of attention, for sequences that have no past. The one kernel that has a gradient."""
    return merge([causal(q, kv, window)], sinks).out.astype(q.dtype)


def paged(q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
    """Every query of a row over the first `lengths[row]` positions of that row's pages."""
    size = pool.shape[2]

    def add_page(index: jax.Array, total: Partial) -> Partial:
        mask = index * size + jnp.arange(size) < lengths[:, None, None]
        return merge([total, masked(q, read(pool, pages[:, index]), mask)])

    empty = Partial(jnp.zeros_like(q, jnp.float32), jnp.full_like(q[..., 0], EMPTY_LSE, jnp.float32))
    # The loop follows the longest row, not the table, which is as wide as the context.
    return jax.lax.fori_loop(0, (jnp.max(lengths) + size - 1) // size, add_page, empty)


def one_page(q: jax.Array, page: KV, length: jax.Array, sinks: jax.Array) -> jax.Array:
    """All of attention for one query [heads, dim] over the first `length` keys of a page: three kernels on a GPU."""
    size, kv_heads, dim = page.keys.shape
    # The sink is one more key, whose logit is made inside the sum like the others'.
    keys, values = (jnp.pad(each, ((0, 1), (0, 0), (0, 0))).swapaxes(0, 1)[:, None] for each in page)
    offset = jnp.arange(size + 1)[:, None]
    unseen = jnp.where(offset == size, sinks.reshape(kv_heads, -1, 1, 1).astype(jnp.float32), EMPTY_LSE) / dim
    products = q.reshape(kv_heads, -1, 1, dim).astype(jnp.float32) * dim**-0.5 * keys
    logits = jax.lax.optimization_barrier(jnp.where(offset < length, products, unseen).sum(-1))
    weights = jax.lax.optimization_barrier(jax.nn.softmax(logits))
    return (
        jnp.where(offset < length, weights[..., None] * values, 0)[:, :, :size].sum(2).reshape(q.shape).astype(q.dtype)
    )
