"""A checksum of a tensor's values, for telling whether it has changed."""

import zlib
from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Bits = TypeVar("Bits", jax.Array, np.ndarray)

_MOST_ON_HOST = 1 << 20  # Elements. Copying a smaller tensor takes less time than compiling a program for its shape.


def checksum(tensor: jax.Array, rows: slice = slice(None)) -> int:
    """Return 32 bits that depend on every value of those rows and on its position, but not on the dtype."""
    if tensor.size <= _MOST_ON_HOST:
        return zlib.crc32(np.asarray(tensor, np.float32)[rows].tobytes())
    return int(_on_device(tensor, rows.start, rows.stop))


def checksum_on_host(slabs: Iterable[np.ndarray], size: int) -> int:
    """Return the `checksum` of a tensor of `size` values that comes in slabs of rows, without using the device."""
    total = first = 0
    for slab in slabs:
        bits = slab.astype(np.float32).reshape(-1).view(np.uint32)
        if size <= _MOST_ON_HOST:
            total = zlib.crc32(bits.tobytes(), total)
        else:
            total += int(_mixed_sum(bits, np.arange(first, first + bits.size, dtype=np.uint32)))
        first += bits.size
    return total % 2**32


@jax.jit(static_argnames=("start", "stop"))
def _on_device(tensor: jax.Array, start: int | None, stop: int | None) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(tensor[start:stop].astype(jnp.float32), jnp.uint32).reshape(-1)
    return _mixed_sum(bits, jnp.arange(bits.size, dtype=jnp.uint32))


def _mixed_sum(bits: Bits, positions: Bits) -> Bits:
    mixed = bits + positions * np.uint32(0x9E3779B1)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # Without mixing, changes that are all alike could add up to nothing.
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(multiplier)
    return (mixed ^ (mixed >> 15)).sum(dtype=np.uint32)
