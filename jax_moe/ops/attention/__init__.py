"""Attention with sinks and windows.

cuDNN has neither sinks nor a query offset. So a row attends to its own tokens and to its past separately, and `merge`
adds up the parts and the sink by their log-sum-exp. The caches of `ops.kv_cache` put the parts together.
"""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp

from jax_moe.ops.attention import cudnn, xla
from jax_moe.ops.attention.merge import Partial
from jax_moe.ops.pool import KV, Pool
from jax_moe.ops.step import StepInputs


class Kernels(Protocol):
    """Queries are [rows, queries, heads, head_dim], and keys and values [rows, keys, kv_heads, head_dim]."""

    def masked(self, q: jax.Array, kv: KV, mask: jax.Array) -> Partial:
        """Over the keys that `mask` [rows, queries, keys] lets through."""

    def causal(self, q: jax.Array, kv: KV, window: int | None) -> Partial:
        """Query i over the keys up to i, and over no more than `window` of them."""

    def paged(self, q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
        """Every query of a row over the first `lengths[row]` positions of that row's pages."""

    def uncached(
        self, q: jax.Array, kv: KV, sinks: jax.Array, window: int | None, starts: jax.Array | None
    ) -> jax.Array:
        """All of attention, for sequences that have no past. The one kernel that has a gradient.

        With `starts` [rows, queries], a query sees no key before that column.
        """


def kernels_for(dtype: jnp.dtype) -> Kernels:
    if jax.default_backend() == "gpu" and dtype == jnp.bfloat16:
        return cudnn
    return xla


@functools.partial(jax.jit, static_argnames="window")
def attend_uncached(q: jax.Array, kv: KV, sinks: jax.Array, step: StepInputs, window: int | None) -> jax.Array:
    """Attention for q [tokens, heads, head_dim], where each row of the step holds whole sequences."""
    (queries,) = step.split(q)
    (keys,) = step.split(kv.keys)
    (values,) = step.split(kv.values)
    return step.join([kernels_for(q.dtype).uncached(queries, KV(keys, values), sinks, window, step.example_starts)])
