"""Several examples in a row, for cuDNN. `starts` [rows, width] is the column at which each token's example begins.

cuDNN has no segment ids. It can pack sequences, but their number is fixed at compilation, and its scratch grows by a
whole row's for each. So two things work together: `tagged` keeps any number of examples apart, and `Spans` cuts a row
into a few of cuDNN's sequences, which only saves work.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_moe.ops.pool import KV
from jax_moe.validation import ceil_div

_HEAD_ALIGN = 16
_MISMATCH = -(2.0**17)  # Added to the product of a query and a key, which leaves the key a weight of exactly zero.


def tagged(q: jax.Array, kv: KV, starts: jax.Array) -> tuple[jax.Array, KV]:
    """Longer heads, with which causal attention stays inside each example. Drop the added columns from its result.

    The columns hold the bits of the example's start. An earlier example has a smaller start, so it lacks a bit that the
    query's has, and each such bit adds `_MISMATCH`. Within an example every added product is zero, so nothing rounds.
    """
    columns = ceil_div(starts.shape[1].bit_length(), _HEAD_ALIGN) * _HEAD_ALIGN
    bits = (starts[:, :, None, None] >> jnp.arange(columns)) & 1

    def extend(x: jax.Array, tag: jax.Array) -> jax.Array:
        return jnp.concatenate([x, jnp.broadcast_to(tag.astype(x.dtype), (*x.shape[:3], columns))], axis=-1)

    return extend(q, bits), KV(extend(kv.keys, (1 - bits) * _MISMATCH), extend(kv.values, jnp.zeros_like(bits)))


class Spans(NamedTuple):
    """Runs of whole examples that together cover each row, as JAX's cuDNN calls take them: unused entries are -1."""

    offsets: jax.Array  # [rows, count + 1]: each span's first column.
    lengths: jax.Array  # [rows, count]

    @classmethod
    def of(cls, starts: jax.Array, count: int) -> Self:
        """Cut each row into `count` equal parts, and move each cut back to the start of its example."""
        width = starts.shape[1]
        cuts = starts[:, jnp.arange(count) * width // count]
        lengths = jnp.diff(cuts, append=width)
        offsets = jnp.pad(jnp.where(lengths > 0, cuts, -1), ((0, 0), (0, 1)), constant_values=-1)
        return cls(offsets, jnp.where(lengths > 0, lengths, -1))

    def to_rows(self, x: jax.Array) -> jax.Array:
        """From [rows * count, width, heads], which is how cuDNN keeps the log-sum-exp, to [rows, width, heads]."""
        return x[self._places(x.shape[1])]

    def from_rows(self, x: jax.Array) -> jax.Array:
        """The inverse of `to_rows`."""
        by_span = jnp.zeros((self.lengths.size, *x.shape[1:]), x.dtype)
        return by_span.at[self._places(x.shape[1])].set(x, unique_indices=True)

    def _places(self, width: int) -> tuple[jax.Array, jax.Array]:
        """[rows, width] each: a token's span, counted over the used spans of all rows, and its place in that span."""
        columns = jnp.arange(width)
        is_first = (self.offsets[:, :, None] == columns).any(axis=1)
        span = jnp.cumsum(is_first).reshape(is_first.shape) - 1
        return span, columns - jax.lax.cummax(jnp.where(is_first, columns, 0), axis=1)
