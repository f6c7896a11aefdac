"""The cache of a layer with full attention: a pool of pages, of which each sequence owns those in its table."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_moe.ops import pool
from jax_moe.ops.attention import cudnn, kernels_for
from jax_moe.ops.attention.merge import merge
from jax_moe.ops.kv_cache.base import GroupInputs, LayerCache, by_group, refuse_gradient
from jax_moe.ops.pool import KV, Pool
from jax_moe.ops.step import RowGroup, StepInputs

_FEWEST_ROWS_TO_JOIN = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache(LayerCache):
    pages: Pool

    def attend(self, q: jax.Array, kv: KV, sinks: jax.Array, step: StepInputs) -> tuple[jax.Array, "PagedCache"]:
        cache, q, kv, sinks = refuse_gradient((self, q, kv, sinks))
        cache = cache._write(kv, step)
        *others, last = by_group(q, kv, step)
        outs = [cache._attend(group, sinks) for group in others]

        def finish(group: GroupInputs) -> jax.Array:
            return step.join([*outs, cache._attend(group, sinks)])

        rows = last.rows
        has_many_chunks = len(rows.start) >= _FEWEST_ROWS_TO_JOIN and rows.width > 1 and not rows.tentative
        if not has_many_chunks or kernels_for(q.dtype) is not cudnn:
            return finish(last), cache

        # A long prompt fills whole steps, and cuDNN is faster with one long row.
        is_one_sequence = jnp.all(last.needed & (rows.slot == rows.slot[0]))
        return jax.lax.cond(is_one_sequence, lambda: finish(_as_one_row(last)), lambda: finish(last)), cache

    def commit(self, rows: RowGroup, accepted: jax.Array) -> "PagedCache":
        return self  # Nothing past a sequence's length is read, and its next tokens overwrite it.

    def copy_rings(self, sources: jax.Array, targets: jax.Array) -> "PagedCache":
        return self  # It has none.

    def _write(self, kv: KV, step: StepInputs) -> "PagedCache":
        size = pool.page_size(self.pages)
        page = jnp.where(step.valid, step.pages(size), len(self.pages))
        return PagedCache(pool.write(self.pages, page, step.positions % size, kv))

    def _attend(self, group: GroupInputs, sinks: jax.Array) -> jax.Array:
        rows, q, kv, needed = group
        kernels = kernels_for(q.dtype)
        if rows.width == 1:  # Its own key is in the pages already.
            parts = [kernels.paged(q, self.pages, rows.pages, rows.end)]
        elif rows.tentative:
            return self._attend_token_by_token(group, sinks)
        else:
            past = jnp.where(needed, rows.start, 0)
            parts = [kernels.causal(q, kv, None), kernels.paged(q, self.pages, rows.pages, past)]
        return merge(parts, sinks).out.astype(q.dtype)

    def _attend_token_by_token(self, group: GroupInputs, sinks: jax.Array) -> jax.Array:
        """For a few tokens in the middle of a page. Only with one query does cuDNN ignore NaN past the end."""
        rows, q = group.rows, group.q
        queries = q.reshape(rows.size, 1, *q.shape[2:])
        pages = rows.pages.repeat(rows.width, axis=0)
        lengths = jnp.where(rows.valid, rows.positions + 1, 0).reshape(-1)

        part = kernels_for(q.dtype).paged(queries, self.pages, pages, lengths)
        return merge([part], sinks).out.astype(q.dtype).reshape(q.shape)


def _as_one_row(group: GroupInputs) -> GroupInputs:
    """For rows that continue one another."""
    rows = group.rows
    count = rows.count.sum(keepdims=True)
    row = RowGroup(start=rows.start[:1], count=count, slot=rows.slot[:1], pages=rows.pages[:1], width=rows.size)
    q, kv = jax.tree.map(lambda x: x.reshape(1, rows.size, *x.shape[2:]), (group.q, group.kv))
    return GroupInputs(row, q, kv, group.needed[:1])
