"""Making every rank run a program's exchanges in one order, even those that no data dependency orders.

All ranks compile a program to one schedule, on which XLA's own collectives rely too. A GPU follows it, on one stream.
A CPU instead runs whatever is ready, on several threads, and keeps the schedule's order only among the operations that
hold a collective. So on a CPU each exchange goes into a conditional together with a tiny collective.

An ordered effect would do the same, but it makes every dispatch ten times slower, and keeps unused calls alive.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch

from bridge.exchange import group
from bridge.exchange.base import Exchange
from bridge.interop.custom_call import custom_call
from bridge.interop.device import on_gpu
from bridge.interop.trees import PyTree, varying_like
from bridge.spec import NO_EXPERT, Routed


def once_all_are_here(ranks: int, tokens: jax.Array) -> jax.Array:
    """Return `tokens`, once every rank of the group has come this far in its program. Call it inside `shard_map`.

    A rank may come minutes late, from an evaluation or a compilation. The others then wait here, on the host. In an
    exchange they would wait on the GPU, where DeepEP gives up after 100 s.
    """
    if ranks == 1 or not on_gpu():
        return tokens
    zero = jnp.zeros((), tokens.dtype)
    return tokens + custom_call(_waiting(ranks), jax.ShapeDtypeStruct((), tokens.dtype), zero, capture=False)


@functools.cache
def _waiting(ranks: int) -> Callable[[torch.Tensor, torch.Tensor], None]:
    arrivals = group.of_size(ranks).arrivals

    def wait(out: torch.Tensor, zero: torch.Tensor) -> None:
        arrivals.send_numbers([0]).result()
        out.copy_(zero)

    return wait


def in_turn(
    exchange: Exchange, call: Callable[[Routed[jax.Array]], PyTree], tokens: Routed[jax.Array], shapes: PyTree
) -> PyTree:
    """Return `call(tokens)`, which uses the exchange and whose result has those shapes."""
    mesh = jax.sharding.get_abstract_mesh()
    # Outside `shard_map` a program is one rank's own, like the engine's, whose layers form one chain.
    if exchange.ranks == 1 or on_gpu() or not mesh.manual_axes:
        return call(tokens)

    # Both conditions are always true, which XLA cannot know. So it keeps the conditional, and the collective inside.
    axis = mesh.manual_axes[-1]

    def with_a_collective() -> PyTree:
        has_rank_0 = jax.lax.pmin(jax.lax.axis_index(axis), axis) == 0
        return call(tokens._replace(ids=jnp.where(has_rank_0, tokens.ids, NO_EXPERT)))

    def never() -> PyTree:
        return varying_like(jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes), tokens)

    return jax.lax.cond(jax.lax.pmax(jax.lax.axis_index(axis), axis) > 0, with_a_collective, never)
