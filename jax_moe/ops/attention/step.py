"""What attention needs to know of a step. It is built once, and read by every layer that has the same window."""

from dataclasses import dataclass, field
from typing import Protocol

import jax

from jax_moe.config import ModelConfig
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import Heads
from jax_moe.ops.attention.tiles import Tiles
from jax_moe.ops.rope import Rotation

NOT_WRITTEN = -1
FULL_ATTENTION = "full_attention"  # For `jax.checkpoint`: the name of such a layer's result and its log-sum-exp.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AttentionStep:
    rotation: Rotation
    write_index: jax.Array  # [tokens]: the page times the page size, plus the offset; or NOT_WRITTEN.
    tiles: Tiles
    page_table: jax.Array | None  # With a cache.
    first_keys: jax.Array | None  # Without one: see `Batch.first_keys`.

    window: int | None = field(metadata={"static": True})
    heads: Heads = field(metadata={"static": True})
    row_width: int = field(metadata={"static": True})
    backend: "Backend" = field(metadata={"static": True})


class Backend(Protocol):
    """`qkv` is [tokens, queries + keys + values], before RoPE. Results are [tokens, queries], and zero for padding."""

    def tiles(self, batch: Batch, config: ModelConfig, window: int | None, pool: jax.Array | None) -> Tiles:
        """Divide the batch into the tiles that the other methods will read."""

    def store(self, qkv: jax.Array, pool: jax.Array, step: AttentionStep) -> tuple[jax.Array, jax.Array]:
        """Return the rotated queries, of which there may be none, and the pool with the step's keys and values."""

    def attend_to_pool(self, queries: jax.Array, pool: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        """Attend to a pool that `store` has written."""

    def attend_uncached(self, qkv: jax.Array, sinks: jax.Array, step: AttentionStep) -> jax.Array:
        """Attend within whole sequences. Only this has a gradient."""
