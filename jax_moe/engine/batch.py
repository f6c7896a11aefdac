"""A plan as one int32 array, so that a step costs one transfer. The host packs it, and the device takes it apart."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.scheduler import Plan, ScheduledChunk
from jax_moe.ops.kv_cache import NO_RING, RowGroup
from jax_moe.ops.sampling import SamplingArrays

_HEADER = np.dtype(
    [
        *((name, "i4") for name in ("start", "count", "slot", "samples", "restore", "save", "prompt_length", "top_k")),
        *((name, "f4") for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")),
        *((name, "u4") for name in ("seed_high", "seed_low")),
    ]
)
_HOTTEST = 1e30  # Within float32.


class Batch(NamedTuple):
    """Rows are the bucket's decodes, then its chunks."""

    header: Any  # [rows, fields of _HEADER]
    pages: Any  # [rows, table width]
    tokens: Any  # [chunks, chunk]. A decode's token is already on the device.
    snapshots: bool

    def field(self, name: str) -> jax.Array:
        assert _HEADER.names is not None
        return jax.lax.bitcast_convert_type(self.header[:, _HEADER.names.index(name)], _HEADER[name])

    def groups(self) -> tuple[RowGroup, ...]:
        start, count, slot = map(self.field, ("start", "count", "slot"))
        chunks, chunk = self.tokens.shape
        decodes = len(self.header) - chunks
        groups = (RowGroup(start[:decodes], count[:decodes], slot[:decodes], self.pages[:decodes], 1),)
        if not chunks:
            return groups
        rings = [self.field(name)[decodes:] for name in ("restore", "save") if self.snapshots]
        return *groups, RowGroup(start[decodes:], count[decodes:], slot[decodes:], self.pages[decodes:], chunk, *rings)

    def inputs(self, last_tokens: jax.Array) -> jax.Array:
        """The step's tokens, flat."""
        return jnp.concatenate([last_tokens[self.groups()[0].slot], self.tokens.reshape(-1)])

    def sampling(self) -> SamplingArrays:
        seed = jnp.stack([self.field("seed_high"), self.field("seed_low")], axis=1)
        position = self.field("start") + self.field("count")
        return SamplingArrays(self.field("temperature"), self.field("top_k"), self.field("top_p"), seed, position)


def _shapes(bucket: Bucket, limits: Limits) -> list[tuple[int, int]]:
    rows = bucket.decodes + bucket.chunks
    return [(rows, _HEADER.itemsize // 4), (rows, limits.table_width), (bucket.chunks, limits.chunk)]


def size(bucket: Bucket, limits: Limits) -> int:
    return sum(rows * columns for rows, columns in _shapes(bucket, limits))


def unpack(packed: Any, bucket: Bucket, limits: Limits) -> Batch:
    """Views of a NumPy or JAX array."""
    parts, first = [], 0
    for rows, columns in _shapes(bucket, limits):
        parts.append(packed[first : first + rows * columns].reshape(rows, columns))
        first += rows * columns
    return Batch(parts[0], parts[1], parts[2], limits.snapshots > 0)


def placed(plan: Plan, bucket: Bucket) -> list[tuple[int, ScheduledChunk]]:
    """Each row of the plan, with its index in the batch."""
    return [*enumerate(plan.decodes), *enumerate(plan.chunks, bucket.decodes)]


def first_tokens(bucket: Bucket, chunk: int) -> np.ndarray:
    """Where each row begins among the step's tokens."""
    return np.concatenate([np.arange(bucket.decodes), bucket.decodes + chunk * np.arange(bucket.chunks)])


def _header(row: ScheduledChunk, vocab_size: int) -> tuple[Any, ...]:
    request, start, length, samples, restore, save = row
    params, rings = request.params, (NO_RING if restore is None else restore, NO_RING if save is None else save)
    return (
        *(start, length, request.slot, samples, *rings, request.prompt_length),
        params.top_k if params.top_k > 0 else vocab_size,
        *(min(params.temperature, _HOTTEST), params.top_p, params.presence_penalty, params.frequency_penalty),
        *divmod(request.seed, 2**32),
    )


def pack(plan: Plan, bucket: Bucket, limits: Limits, vocab_size: int) -> np.ndarray:
    packed = np.zeros(size(bucket, limits), np.int32)
    batch = unpack(packed, bucket, limits)
    header = batch.header.view(_HEADER)[:, 0]
    header["restore"] = header["save"] = NO_RING
    for index, row in placed(plan, bucket):
        header[index] = _header(row, vocab_size)
        batch.pages[index, : len(row.request.pages)] = row.request.pages
    for index, (request, start, length, *_) in enumerate(plan.chunks):
        batch.tokens[index, :length] = request.tokens[start : start + length]
    return packed


def advance(packed: Any, bucket: Bucket, steps: int = 1) -> Any:
    """Every row moved on by its count. While the same requests decode, that is the next step: no transfer is needed."""
    width = _HEADER.itemsize // 4
    starts, counts = (slice(column, bucket.decodes * width, width) for column in (0, 1))
    if isinstance(packed, np.ndarray):
        packed = packed.copy()
        packed[starts] += steps * packed[counts]
        return packed
    return packed.at[starts].add(steps * packed[counts])
