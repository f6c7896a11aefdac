"""How the MoE layer behaves under `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from bridge.experts import layer
from bridge.experts.layer import MoeBackend
from bridge.experts.weights import Experts
from bridge.interop.custom_call import varying_like


def _batchable(call: Callable[..., Any], per_token: bool = True) -> Callable[..., Any]:
    """`call(experts, tokens)` under `vmap`: the examples' tokens make one call, if its results are all per token."""
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def rule(size: int, batched: Any, experts: Experts, tokens: Any) -> Any:
        def spread(tree: Any, flags: Any) -> Any:
            return jax.tree.map(lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)), tree, flags)

        tokens = spread(tokens, batched[1])
        if any(jax.tree.leaves(batched[0])):
            results = jax.lax.map(lambda example: batchable(*example), (spread(experts, batched[0]), tokens))
        elif not per_token:
            results = jax.lax.map(lambda example: batchable(experts, example), tokens)
        else:
            joined = batchable(experts, jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), tokens))
            results = jax.tree.map(lambda x: x.reshape(size, -1, x.shape[-1]), joined)
        return results, jax.tree.map(lambda _: True, results)

    return batchable


def _forward(backend: MoeBackend, experts: Experts, tokens: tuple[jax.Array, ...]) -> jax.Array:
    return _batchable(functools.partial(layer.forward, backend))(experts, tokens)


def _fwd(backend: MoeBackend, experts: Experts, tokens: tuple[jax.Array, ...]) -> Any:
    return _forward(backend, experts, tokens), (experts, tokens)


def _bwd(backend: MoeBackend, saved: Any, d_out: jax.Array) -> Any:
    experts, tokens = saved[0], (*saved[1], d_out)
    alone = backend.exchange.ranks == 1
    d_x, d_gates, received = _batchable(functools.partial(layer.backward, backend), alone)(experts, tokens)
    # A call of its own, which XLA drops unless the experts are being trained.
    gate_up, down = _batchable(functools.partial(layer.weight_gradients, backend), False)(experts, received or tokens)
    return dataclasses.replace(experts, gate_up=gate_up, down=down), (d_x, None, d_gates)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_fwd, _bwd)


@functools.partial(jax.jit, static_argnums=0)
def on_this_rank(backend: MoeBackend, x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts) -> jax.Array:
    """The layer for this rank's own tokens [tokens, ...] and its own experts. Ids count all ranks' experts."""
    operands = experts, (x, ids, gates)
    return _differentiable(backend, *varying_like(operands, operands))
