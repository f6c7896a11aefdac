"""Attention over a part of the keys, and how parts add up."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

EMPTY_LSE = -1e30  # The log-sum-exp of no keys: finite, so that differences of it are not NaN.


class Partial(NamedTuple):
    out: jax.Array  # [rows, queries, heads, head_dim], normalised over this part's keys.
    lse: jax.Array  # float32 [rows, queries, heads]: the log-sum-exp of its logits.


def merge(parts: Sequence[Partial], sinks: jax.Array | None = None) -> Partial:
    """Attention over all the parts' keys, in float32. A sink [heads] is one more logit, which has no value."""
    logits = [part.lse for part in parts]
    if sinks is not None:
        logits.append(sinks.astype(jnp.float32))
    total = functools.reduce(jnp.logaddexp, logits)

    weighted = [part.out * jnp.exp(part.lse - total)[..., None] for part in parts]
    return Partial(functools.reduce(jnp.add, weighted), total)
