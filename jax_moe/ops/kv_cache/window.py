"""The cache of a layer with a sliding window: a ring for each slot, which keeps position p at p % window.

Rings past the last slot hold snapshots for the prefix cache.
"""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jax_moe.ops import pool, single_token
from jax_moe.ops.attention import kernels_for
from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.kv_cache.base import GroupInputs, LayerCache, by_group, refuse_gradient
from jax_moe.ops.pool import KV, Pool
from jax_moe.ops.step import NO_RING, RowGroup, StepInputs

_FEW_QUERIES = 8  # A lone row of up to this many is computed as one token is, without cuDNN.


def _reads_before_writing(rows: RowGroup) -> bool:
    """A row of one token finds its whole window in the ring once it is written. Any other overwrites what it needs."""
    return rows.width > 1 or rows.tentative


def _attend_as_sums(q: jax.Array, kv: KV, mask: jax.Array, sinks: jax.Array) -> jax.Array:
    """For a few queries [queries, heads, head_dim], over the keys that `mask` [queries, keys] lets through."""
    seen = jnp.pad(mask, ((0, 0), (0, 1)))[..., None]
    return jax.vmap(single_token.attend_to_keys, (0, None, 0, None))(q, kv, seen, sinks)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WindowCache(LayerCache):
    rings: Pool
    # A ring holds exactly the window, so it could not take a token back. Tentative tokens wait here, at their slot.
    staged: Pool | None
    window: int = field(metadata={"static": True})

    def attend(self, q: jax.Array, kv: KV, sinks: jax.Array, step: StepInputs) -> tuple[jax.Array, "WindowCache"]:
        cache, q, kv, sinks = refuse_gradient((self, q, kv, sinks))
        groups = list(by_group(q, kv, step))

        pasts = {}
        for index, group in enumerate(groups):
            if _reads_before_writing(group.rows):
                cache = cache._save_snapshots(group)._restore_snapshots(group.rows)
                pasts[index] = cache._window_before(group)
        if pasts:  # Read the rings before they are overwritten, or XLA would copy them.
            pasts, kv, cache = jax.lax.optimization_barrier((pasts, kv, cache))

        for group in groups:
            cache = cache._stage(group)
        if not all(rows.tentative for rows in step.groups):
            cache = cache._write(kv, step)

        outs = []
        for index, group in enumerate(groups):
            if index in pasts:
                outs.append(cache._attend_with_past(group, pasts[index], sinks))
            else:
                outs.append(cache._attend_to_ring(group, sinks))
        return step.join(outs), cache

    def commit(self, rows: RowGroup, accepted: jax.Array) -> "WindowCache":
        assert self.staged is not None
        staged = pool.read(self.staged, rows.slot[:, None], jnp.arange(rows.width))
        kept = dataclasses.replace(rows, count=accepted, tentative=False)
        return self._with_rings(pool.write(self.rings, self._ring_of(kept), kept.positions % self.window, staged))

    def copy_rings(self, sources: jax.Array, targets: jax.Array) -> "WindowCache":
        # Read before anything is written, or XLA would copy all the rings.
        rings, copies = jax.lax.optimization_barrier((self.rings, self.rings[sources]))
        return self._with_rings(rings.at[targets].set(copies, mode="drop"))

    def _with_rings(self, rings: Pool) -> "WindowCache":
        return dataclasses.replace(self, rings=rings)

    def _ring_of(self, rows: RowGroup) -> jax.Array:
        """[rows, width]: the ring that keeps each token, or NO_RING."""
        keep = rows.valid & (not rows.tentative)
        if rows.width > 1:  # Only a sequence's last tokens stay in its ring.
            same_sequence = (rows.slot[:, None] == rows.slot) & (rows.count > 0)
            end = jnp.max(jnp.where(same_sequence, rows.end, 0), axis=1)
            keep &= rows.positions >= end[:, None] - self.window
        return jnp.where(keep, rows.slot[:, None], NO_RING)

    def _write(self, kv: KV, step: StepInputs) -> "WindowCache":
        ring = step.join([self._ring_of(rows) for rows in step.groups])
        return self._with_rings(pool.write(self.rings, ring, step.positions % self.window, kv))

    def _stage(self, group: GroupInputs) -> "WindowCache":
        rows = group.rows
        if not rows.tentative:
            return self
        if self.staged is None or rows.width > pool.page_size(self.staged):
            raise ValueError(f"{rows.width} tentative tokens are more than the cache's lookahead")
        slot = jnp.where(rows.valid, rows.slot[:, None], NO_RING)
        return dataclasses.replace(self, staged=pool.write(self.staged, slot, jnp.arange(rows.width), group.kv))

    def _restore_snapshots(self, rows: RowGroup) -> "WindowCache":
        if rows.restore is None:
            return self
        return self.copy_rings(rows.restore, jnp.where(rows.restore == NO_RING, NO_RING, rows.slot))

    def _save_snapshots(self, group: GroupInputs) -> "WindowCache":
        """A row that is saved is full."""
        rows = group.rows
        if rows.save is None:
            return self
        last = KV(group.kv.keys[:, -self.window :], group.kv.values[:, -self.window :])
        offset = rows.positions[:, -self.window :] % self.window
        return self._with_rings(pool.write(self.rings, rows.save[:, None], offset, last))

    def _window_before(self, group: GroupInputs) -> KV:
        """[rows, window, kv_heads, head_dim]: the positions before each row, oldest first; zeros before position 0."""
        rows = group.rows
        positions = rows.start[:, None] - self.window + jnp.arange(self.window)
        in_ring = pool.read(self.rings, rows.slot[:, None], positions % self.window)
        continues_last_row = (rows.slot == jnp.roll(rows.slot, 1)).at[0].set(False)

        def choose(before: jax.Array, own: jax.Array) -> jax.Array:
            if rows.width >= self.window:
                last_row = jnp.roll(own[:, -self.window :], 1, axis=0)
                before = jnp.where(continues_last_row[:, None, None, None], last_row, before)
            return jnp.where(positions[..., None, None] >= 0, before, 0)

        return jax.tree.map(choose, in_ring, group.kv)

    def _attend_with_past(self, group: GroupInputs, past: KV, sinks: jax.Array) -> jax.Array:
        rows, q, kv, _ = group
        kernels = kernels_for(q.dtype)

        # Only a row's first queries reach back into the window before it.
        reaching = min(self.window, rows.width)
        key = jnp.arange(-self.window, reaching)  # Counted from the row's start.
        distance = jnp.arange(reaching)[:, None] - key
        mask = (distance >= 0) & (distance < self.window) & (key >= -rows.start[:, None, None])

        if rows.width <= self.window:  # As the engine's chunks are. One call is faster than two and their merge.
            both = jax.tree.map(lambda before, own: jnp.concatenate([before, own], axis=1), past, kv)
            if rows.tentative and len(rows.start) == 1 and rows.width <= _FEW_QUERIES:
                return _attend_as_sums(q[0], KV(both.keys[0], both.values[0]), mask[0], sinks)[None]
            return merge([kernels.masked(q, both, mask)], sinks).out.astype(q.dtype)

        back = kernels.masked(q[:, :reaching], past, mask[..., : self.window])
        others = ((0, 0), (0, rows.width - reaching), (0, 0))
        back = Partial(jnp.pad(back.out, (*others, (0, 0))), jnp.pad(back.lse, others, constant_values=EMPTY_LSE))
        return merge([kernels.causal(q, kv, self.window), back], sinks).out.astype(q.dtype)

    def _attend_to_ring(self, group: GroupInputs, sinks: jax.Array) -> jax.Array:
        """The ring is read as one page: it holds exactly the window, and the order of the keys does not matter."""
        rows, q = group.rows, group.q
        lengths = jnp.minimum(rows.end, self.window)
        if rows.size == 1:  # Launching cuDNN would take longer than XLA needs for the whole of it.
            ring = pool.read_pages(self.rings, rows.slot[0])
            return single_token.attend_to_page(q[0, 0], ring, lengths[0], sinks)[None, None]
        part = kernels_for(q.dtype).paged(q, self.rings, rows.slot[:, None], lengths)
        return merge([part], sinks).out.astype(q.dtype)
