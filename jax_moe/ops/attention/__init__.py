"""Attention with sinks and windows, over a step's own tokens and the cache.

cuDNN has neither sinks nor a query offset. So each row attends to its own tokens and to its past separately, and the
parts and the sink are merged by their log-sum-exp.
"""

import functools
import itertools
from types import ModuleType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jax_moe.ops import kv_cache
from jax_moe.ops.attention import cudnn, xla
from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.kv_cache import KV, Pool, RowGroup


def kernels(dtype: jnp.dtype) -> ModuleType:
    return cudnn if jax.default_backend() == "gpu" and dtype == jnp.bfloat16 else xla


@jax.custom_jvp
def _without_gradient(arrays: Any) -> Any:
    return arrays


@_without_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    # cuDNN drops the gradient of the log-sum-exp, so merged parts would give wrong ones in silence.
    raise NotImplementedError("attention over the cache has no gradient: differentiate model() or model.logprobs()")


def _split(x: jax.Array, groups: tuple[RowGroup, ...]) -> list[jax.Array]:
    ends = list(itertools.accumulate(rows.size for rows in groups))
    parts = jnp.split(x, ends[:-1])
    return [part.reshape(-1, rows.width, *x.shape[1:]) for part, rows in zip(parts, groups, strict=True)]


def _over_window(q: jax.Array, before: KV, start: jax.Array) -> Partial:
    """Only a row's first queries reach back into the window before it."""
    window, width = before.keys.shape[1], q.shape[1]
    key, query = jnp.arange(window), jnp.arange(min(window, width))[:, None]
    mask = (key > query) & (key >= window - start[:, None, None])
    out, lse = kernels(q.dtype).masked(q[:, :window], before, mask)
    rest = (0, 0), (0, width - len(query)), (0, 0)
    return Partial(jnp.pad(out, (*rest, (0, 0))), jnp.pad(lse, rest, constant_values=EMPTY_LSE))


def _over_pool(q: jax.Array, pool: Pool, rows: RowGroup, lengths: jax.Array, window: int | None) -> Partial:
    if window is None:
        return kernels(q.dtype).paged(q, pool, rows.pages, lengths)
    # The ring holds exactly the window, and the order of the keys does not matter.
    return kernels(q.dtype).paged(q, pool, rows.slot[:, None], jnp.minimum(lengths, window))


@functools.partial(jax.jit, static_argnames="window")
def attend(
    q: jax.Array, kv: KV, sinks: jax.Array, groups: tuple[RowGroup, ...], pool: Pool | None, window: int | None
) -> tuple[jax.Array, Pool | None]:
    """Attention for q [tokens, heads, dim], and the pool with `kv` added. The tokens are the groups' rows, in order."""
    if pool is not None:
        q, kv, sinks, pool = _without_gradient((q, kv, sinks, pool))
    queries = _split(q, groups)
    own = [KV(*pair) for pair in zip(_split(kv.keys, groups), _split(kv.values, groups), strict=True)]

    before: dict[int, KV] = {}
    if pool is not None:
        wide = {index: rows for index, rows in enumerate(groups) if rows.width > 1}
        if window and wide:
            for index, rows in wide.items():
                pool = kv_cache.restore_windows(pool, rows)
                before[index] = kv_cache.window_before(pool, own[index], rows, window)
            # Read the rings before they are overwritten, or XLA would copy them.
            before, kv, pool = jax.lax.optimization_barrier((before, kv, pool))
            for index, rows in wide.items():
                pool = kv_cache.save_windows(pool, own[index], rows, window)
        pool = kv_cache.write(pool, kv, groups, window)

    outs = []
    for index, (rows, query) in enumerate(zip(groups, queries, strict=True)):
        if pool is None:
            outs.append(kernels(q.dtype).uncached(query, own[index], sinks, window).reshape(-1, *q.shape[1:]))
            continue
        if window and rows.size == 1:  # Launching cuDNN would take longer than XLA needs for the whole of it.
            ring, length = kv_cache.read(pool, rows.slot[0]), jnp.minimum(rows.start + rows.count, window)
            outs.append(xla.one_page(query[0, 0], ring, length[0], sinks)[None])
            continue
        if rows.width == 1:
            parts = [_over_pool(query, pool, rows, rows.start + rows.count, window)]
        else:
            parts = [kernels(q.dtype).causal(query, own[index], window)]
            if index in before:
                parts.append(_over_window(query, before[index], rows.start))
            else:
                parts.append(_over_pool(query, pool, rows, rows.start, window))
        outs.append(merge(parts, sinks).out.astype(q.dtype).reshape(-1, *q.shape[1:]))
    return jnp.concatenate(outs), pool
