"""A plan as one int32 array, so that a step costs one transfer. The host packs it, and the device takes it apart."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.scheduler import Plan, Row
from jax_moe.kv_cache import Rows
from jax_moe.sampling import Sampling

_HEADER = np.dtype(
    [
        *((name, "i4") for name in ("start", "count", "seat", "samples", "top_k")),
        *((name, "f4") for name in ("temperature", "top_p")),
        *((name, "u4") for name in ("seed_high", "seed_low")),
    ]
)


class Batch(NamedTuple):
    """Rows are the bucket's decodes, then its tiles."""

    header: Any  # [rows, fields of _HEADER]
    pages: Any  # [rows, table width]
    tokens: Any  # [tiles, tile]. A decode's token is already on the device.

    def field(self, name: str) -> jax.Array:
        assert _HEADER.names is not None
        return jax.lax.bitcast_convert_type(self.header[:, _HEADER.names.index(name)], _HEADER[name])

    def groups(self) -> tuple[Rows, ...]:
        start, count, seat = map(self.field, ("start", "count", "seat"))
        tiles, tile = self.tokens.shape
        decodes = len(self.header) - tiles
        spans = [(slice(0, decodes), 1)] + ([(slice(decodes, None), tile)] if tiles else [])
        return tuple(Rows(start[span], count[span], seat[span], self.pages[span], width) for span, width in spans)

    def sampling(self) -> Sampling:
        seed = jnp.stack([self.field("seed_high"), self.field("seed_low")], axis=1)
        position = self.field("start") + self.field("count")
        return Sampling(self.field("temperature"), self.field("top_k"), self.field("top_p"), seed, position)


def _shapes(bucket: Bucket, limits: Limits) -> list[tuple[int, int]]:
    rows = bucket.decodes + bucket.tiles
    return [(rows, _HEADER.itemsize // 4), (rows, limits.table_width), (bucket.tiles, limits.tile)]


def size(bucket: Bucket, limits: Limits) -> int:
    return sum(rows * columns for rows, columns in _shapes(bucket, limits))


def unpack(packed: Any, bucket: Bucket, limits: Limits) -> Batch:
    """Views of a NumPy or JAX array."""
    parts, first = [], 0
    for rows, columns in _shapes(bucket, limits):
        parts.append(packed[first : first + rows * columns].reshape(rows, columns))
        first += rows * columns
    return Batch(*parts)


def placed(plan: Plan, bucket: Bucket) -> list[tuple[int, Row]]:
    """Each row of the plan, with its index in the batch."""
    return [*enumerate(plan.decodes), *enumerate(plan.tiles, bucket.decodes)]


def pack(plan: Plan, bucket: Bucket, limits: Limits, vocab_size: int) -> np.ndarray:
    packed = np.zeros(size(bucket, limits), np.int32)
    batch = unpack(packed, bucket, limits)
    header = batch.header.view(_HEADER)[:, 0]
    for index, (request, start, length, samples) in placed(plan, bucket):
        params = request.params
        top_k = params.top_k if params.top_k > 0 else vocab_size
        seed = divmod(request.seed, 2**32)
        header[index] = start, length, request.seat, samples, top_k, params.temperature, params.top_p, *seed
        batch.pages[index, : len(request.pages)] = request.pages
    for index, (request, start, length, _) in enumerate(plan.tiles):
        batch.tokens[index, :length] = request.tokens[start : start + length]
    return packed
