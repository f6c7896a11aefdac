"""Attention in Triton kernels that JAX launches, for bfloat16 on a GPU."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_moe.config import ModelConfig
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import FP8
from jax_moe.ops.attention.kernels import backward, forward, merge, store, tuning
from jax_moe.ops.attention.sharing import shared_prefixes
from jax_moe.ops.attention.step import FULL_ATTENTION, AttentionStep
from jax_moe.ops.attention.tiles import Tiles, part_starts, tiles_of
from jax_moe.ops.launch import Launcher


@dataclass(frozen=True)
class TritonAttention:
    launch: Launcher
    batch_invariant: bool = False

    def sizes(self, tokens: int, head_dim: int, window: int | None, pool: jax.Array | None) -> forward.Tuning:
        choose = tuning.for_invariant_forward if self.batch_invariant else tuning.for_forward
        if pool is not None and pool.dtype == FP8:
            choose = tuning.for_fp8_forward
        return choose(self.launch.capability, tokens, head_dim, window)

    def tiles(self, batch: Batch, config: ModelConfig, window: int | None, pool: jax.Array | None) -> Tiles:
        sizes = self.sizes(batch.tokens, config.head_dim, window, pool)
        height = sizes.height(config.num_heads // config.num_kv_heads)
        if pool is None or not tuning.splits_keys(window, self.batch_invariant):
            return tiles_of(batch, height, window)

        shares = tuning.shares_prefixes(batch.requests, height, window, self.batch_invariant)
        shared = shared_prefixes(batch, pool.shape[3], height) if shares else None
        return tiles_of(batch, height, window, part_starts(config.context_length, sizes.part), shared)

    def store(self, qkv: jax.Array, pool: jax.Array, step: AttentionStep) -> tuple[jax.Array, jax.Array]:
        queries, pool = self.launch(store.call(qkv, step.rotation, step.write_index, pool))
        return queries, pool

    def attend_to_pool(self, queries: jax.Array, pool: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        return _attend(queries, pool, sinks, step)[0]

    def attend_uncached(self, qkv: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        return _uncached(self, qkv, sinks, step)


def _attend(queries: jax.Array, pool: jax.Array, sinks: jax.Array, step: AttentionStep) -> tuple[jax.Array, jax.Array]:
    """Return the result, and the log-sum-exp if nothing is cached."""
    assert isinstance(step.backend, TritonAttention)
    launch, tiles = step.backend.launch, step.tiles
    sizes = step.backend.sizes(len(queries), step.heads.dim, step.window, pool)
    out, lse, parts, part_lse = launch(forward.call(queries, pool, step.page_table, tiles, sinks, step.window, sizes))
    if tiles.splits is not None:
        (out,) = launch(merge.call(out, parts, part_lse, tiles.splits, one_by_one=sizes.part is not None))
    return out, lse


class _Residuals(NamedTuple):
    queries: jax.Array
    pool: jax.Array
    sinks: jax.Array
    out: jax.Array
    lse: jax.Array
    step: AttentionStep


def _forward(
    kernels: TritonAttention, qkv: jax.Array, sinks: jax.Array, step: AttentionStep
) -> tuple[jax.Array, _Residuals]:
    """Attend through a pool of one page, so that a trainer runs the sampler's kernels."""
    heads = step.heads
    queries, pool = kernels.store(qkv, jnp.zeros((1, heads.kv, 2, len(qkv), heads.dim), qkv.dtype), step)
    out, lse = _attend(queries, pool, sinks, step)
    if step.window is None:
        out, lse = checkpoint_name(out, FULL_ATTENTION), checkpoint_name(lse, FULL_ATTENTION)
    return out, _Residuals(queries, pool, sinks, out, lse, step)


def _backward(kernels: TritonAttention, residuals: _Residuals, d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    queries, pool, sinks, out, lse, step = residuals
    assert step.first_keys is not None
    tokens = len(queries)
    is_valid = step.write_index[:, None] >= 0
    lse = jnp.where(is_valid, lse, -forward.NO_LOGIT.value)  # The kernel has not written the rows of padding.
    deltas = (out.astype(jnp.float32) * d_out).reshape(*lse.shape, -1).sum(axis=-1)
    d_sinks = -(jnp.exp2(sinks.astype(jnp.float32) * forward.LOG2_E.value - lse) * deltas).sum(axis=0)

    keys = jnp.arange(tokens + -tokens % backward.PADDING, dtype=jnp.int32)
    first_keys = jnp.concatenate([step.first_keys, keys[tokens:] + 1])
    query_ends = jnp.cumsum(jnp.zeros_like(keys).at[first_keys].add(1, mode="drop"))
    lse_by_head, deltas_by_head = (jnp.pad(each.T, ((0, 0), (0, len(keys) - tokens))) for each in (lse, deltas))
    saved = backward.Saved(queries, pool, d_out, lse_by_head, deltas_by_head, first_keys, query_ends)

    for_queries, for_keys = tuning.for_backward(kernels.launch.capability, step.heads.dim, step.window)
    (d_queries,) = kernels.launch(backward.queries_call(saved, for_queries))
    (d_pool,) = kernels.launch(backward.keys_call(saved, for_keys))

    unrotate = step.rotation.transposed
    d_heads = [unrotate(d_queries.reshape(*lse.shape, -1)), unrotate(d_pool[:, 0]), d_pool[:, 1]]
    return jnp.concatenate(d_heads, axis=1).reshape(tokens, -1), d_sinks.astype(sinks.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _uncached(kernels: TritonAttention, qkv: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
    return _forward(kernels, qkv, sinks, step)[0]


_uncached.defvjp(_forward, _backward)
