"""What the two kinds of cache have in common."""

import abc
from collections.abc import Iterator
from typing import NamedTuple, NoReturn, Self, TypeVar

import jax

from jax_moe.ops.pool import KV
from jax_moe.ops.step import RowGroup, StepInputs

Tree = TypeVar("Tree")


class LayerCache(abc.ABC):
    """A pytree of arrays. Its methods return a new cache, which XLA writes in place if the old one is donated."""

    @abc.abstractmethod
    def attend(self, q: jax.Array, kv: KV, sinks: jax.Array, step: StepInputs) -> tuple[jax.Array, Self]:
        """Attention for q [tokens, heads, head_dim], and the cache with the step's own `kv` added."""

    @abc.abstractmethod
    def commit(self, rows: RowGroup, accepted: jax.Array) -> Self:
        """Keep the first `accepted` [rows] tokens of the last step's tentative rows, and take back the rest."""

    @abc.abstractmethod
    def copy_rings(self, sources: jax.Array, targets: jax.Array) -> Self:
        """Save or restore snapshots. A target of NO_RING is left out."""


class GroupInputs(NamedTuple):
    rows: RowGroup
    q: jax.Array  # [rows, width, heads, head_dim]
    kv: KV  # [rows, width, kv_heads, head_dim]
    needed: jax.Array  # [rows]: whether any of the row's outputs is.


def by_group(q: jax.Array, kv: KV, step: StepInputs) -> Iterator[GroupInputs]:
    parts = map(step.split, (q, kv.keys, kv.values, step.needed))
    for rows, queries, keys, values, needed in zip(step.groups, *parts, strict=True):
        yield GroupInputs(rows, queries, KV(keys, values), needed.any(axis=1))


@jax.custom_jvp
def refuse_gradient(arrays: Tree) -> Tree:
    return arrays


@refuse_gradient.defjvp
def _refuse(primals: object, tangents: object) -> NoReturn:
    # cuDNN drops the gradient of the log-sum-exp, so merged parts would give wrong ones in silence.
    raise NotImplementedError("attention over the cache has no gradient: differentiate model() or model.logprobs()")
