"""Where the tokens of one step belong. The tokens themselves are flat: the rows of each group, one after another."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp

NO_RING = 2**30  # Past any cache, so that a write to it is dropped.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RowGroup:
    """Runs of new tokens, each padded on the right to `width`.

    A sequence may take several rows, one after the other. All but its last are then full, and no narrower than a
    window. Unused rows have a count of zero.
    """

    start: jax.Array  # [rows]: the position of the row's first token.
    count: jax.Array  # [rows]
    slot: jax.Array  # [rows]: the sequence's ring in the layers that have a window.
    pages: jax.Array  # [rows, pages]: the sequence's pages in the other layers.
    width: int = field(metadata={"static": True})
    # For the prefix cache, [rows] each, with NO_RING for none.
    restore: jax.Array | None = None  # A snapshot to copy to the row's slot first. An earlier row may have saved it.
    save: jax.Array | None = None  # A snapshot that keeps the window at the row's end.
    # Whether the tokens may be taken back. The cache then keeps only those that are passed to its `commit`.
    tentative: bool = field(default=False, metadata={"static": True})

    @property
    def size(self) -> int:
        return len(self.start) * self.width

    @property
    def end(self) -> jax.Array:
        return self.start + self.count

    @property
    def positions(self) -> jax.Array:
        """[rows, width]"""
        return self.start[:, None] + jnp.arange(self.width, dtype=jnp.int32)

    @property
    def valid(self) -> jax.Array:
        """[rows, width]: false for padding."""
        return jnp.arange(self.width) < self.count[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepInputs:
    """Built once for a step, and read by every layer."""

    groups: tuple[RowGroup, ...]
    positions: jax.Array  # [tokens]
    valid: jax.Array  # [tokens]: false for padding.
    # [tokens]: false where nothing reads the layer's output. Such a token may only leave its key and value.
    needed: jax.Array
    # [rows, width], if rows hold several examples: the column at which each token's example begins.
    example_starts: jax.Array | None = None
    # [tokens, rank], if several adapters lie side by side along the rank: the part that each token uses.
    adapter_mask: jax.Array | None = None

    @classmethod
    def of(cls, groups: Sequence[RowGroup]) -> Self:
        positions = jnp.concatenate([rows.positions.reshape(-1) for rows in groups])
        valid = jnp.concatenate([rows.valid.reshape(-1) for rows in groups])
        return cls(tuple(groups), positions, valid, needed=valid)

    @classmethod
    def of_sequences(cls, width: int, start: jax.Array, count: jax.Array, pages_each: int = 0) -> Self:
        """One row for each sequence. Sequence i owns slot i, and the i-th run of pages."""
        batch = len(start)
        slots = jnp.arange(batch, dtype=jnp.int32)
        pages = jnp.arange(batch * pages_each, dtype=jnp.int32).reshape(batch, pages_each)
        return cls.of([RowGroup(start=start, count=count, slot=slots, pages=pages, width=width)])

    @classmethod
    def of_examples(cls, segment_ids: jax.Array, valid: jax.Array) -> Self:
        """Rows in which each run of equal `segment_ids` [rows, width] is a whole sequence. They can have no cache."""
        rows, width = segment_ids.shape
        columns = jnp.arange(width, dtype=jnp.int32)
        begins = segment_ids != jnp.roll(segment_ids, 1, axis=1)
        starts = jax.lax.cummax(jnp.where(begins, columns, 0), axis=1)

        whole_rows = cls.of_sequences(width, jnp.zeros(rows, jnp.int32), jnp.full(rows, width))
        valid = valid.reshape(-1)
        return cls(whole_rows.groups, (columns - starts).reshape(-1), valid, needed=valid, example_starts=starts)

    def pages(self, page_size: int) -> jax.Array:
        """[tokens]: the page that holds each token. For padding it means nothing."""
        return self.join(
            [jnp.take_along_axis(rows.pages, rows.positions // page_size, axis=1, mode="clip") for rows in self.groups]
        )

    def split(self, x: jax.Array) -> list[jax.Array]:
        """From [tokens, ...] to [rows, width, ...] for each group."""
        ends = list(itertools.accumulate(rows.size for rows in self.groups))
        parts = jnp.split(x, ends[:-1])
        return [part.reshape(-1, rows.width, *x.shape[1:]) for part, rows in zip(parts, self.groups, strict=True)]

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        """The inverse of `split`."""
        return jnp.concatenate([part.reshape(-1, *part.shape[2:]) for part in parts])
