"""Finds the decodes whose first pages are the same, as with samples of one prompt, or agents on one system prompt.

A decode fills only a few rows of a tile. So several can attend to their common prefix for the price of one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.ops.attention.batch import Batch

_KEY_BLOCK = 128  # A tile's keys begin at a multiple of this.
# A shorter prefix saves less than the merge costs. It could also cut short the longer prefix of its neighbours.
_SHORTEST_PREFIX = 256
_LEAST_SHARE = 4  # One in this many of the request's keys.


class SharedPrefixes(NamedTuple):
    """Neighbouring requests form groups. Each array has an entry for each request."""

    leader: jax.Array  # The first request of its group.
    size: jax.Array  # The requests in its group.
    length: jax.Array  # The keys that its group shares. Zero for a request on its own.


def shared_prefixes(batch: Batch, page_size: int, most: int) -> SharedPrefixes:
    """Group the batch's decodes, up to `most` at a time."""
    request = jnp.arange(batch.requests, dtype=jnp.int32)
    common = _common_with_previous(batch, page_size)
    is_linked = common >= jnp.maximum(batch.first_position // _LEAST_SHARE, _SHORTEST_PREFIX)

    run_start = jax.lax.cummax(jnp.where(is_linked, 0, request))
    leader = request - (request - run_start) % most
    members = leader[:, None] + jnp.arange(1, most)
    is_member = leader.at[members].get(mode="fill", fill_value=-1) == leader[:, None]
    length = common.at[members].get(mode="clip").min(axis=1, where=is_member, initial=jnp.iinfo(jnp.int32).max)

    size = 1 + is_member.sum(axis=1, dtype=jnp.int32)
    return SharedPrefixes(leader, size, jnp.where(size > 1, length, 0))


def _common_with_previous(batch: Batch, page_size: int) -> jax.Array:
    """Return the keys that each decode has in common with the decode of the token before it, or zero."""

    def previous(array: jax.Array) -> jax.Array:
        return jnp.roll(array, 1, axis=0)

    assert batch.pages is not None
    table, slot = batch.pages.full, batch.pages.slot
    width = table.shape[1]
    equal_pages = jnp.where(table[slot] == table[previous(slot)], width, jnp.arange(width)).min(axis=1)
    # Entries past a request's end are left over from the slot's earlier requests, and may be equal by chance.
    cached = jnp.minimum(batch.first_position, previous(batch.first_position))
    common = jnp.minimum(equal_pages * page_size, cached) // _KEY_BLOCK * _KEY_BLOCK

    is_decode = batch.query_count == 1
    is_next = batch.query_start == previous(batch.query_start) + 1
    return jnp.where(is_decode & previous(is_decode) & is_next, common, 0)
