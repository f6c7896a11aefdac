"""One MoE layer as a JAX operation: dispatch, experts and combine, in one custom call."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh
from jax.typing import ArrayLike

from bridge import backend as backends
from bridge.exchange import Exchange, Identity
from bridge.experts import Experts, in_checkpoint_order, sizes
from bridge.primitive import custom_call
from bridge.spec import MoeSpec, Projection, Routed


@dataclass(frozen=True)
class _Layer:
    """The torch side of the call."""

    spec: MoeSpec
    backend: str
    exchange: Exchange

    def __call__(
        self,
        results: tuple[torch.Tensor, tuple[torch.Tensor, ...]],
        tokens: tuple[torch.Tensor, ...],
        weights: tuple[Projection, Projection],
    ) -> None:
        out, scratch = results
        delivery = self.exchange.dispatch(Routed(*tokens), out)
        backends.kernel(self.backend).run(self.spec, delivery.tokens, weights, delivery.results, scratch)
        self.exchange.combine(delivery, out)


@functools.partial(jax.jit, static_argnames=("backend", "exchange"))
def _moe(
    x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts, backend: str, exchange: Exchange
) -> jax.Array:
    if backend == "torch":
        experts = in_checkpoint_order(experts)
    count, hidden, intermediate = sizes(experts)
    spec = MoeSpec(
        tokens=exchange.rows(len(x)),
        top_k=ids.shape[1],
        experts=count,
        hidden=hidden,
        intermediate=intermediate,
        dtype=x.dtype,
        layout=experts.layout,
        alpha=experts.alpha,
        limit=experts.limit,
    )
    kernel, weights = backends.kernel(backend), (experts.gate_up, experts.down)
    # Scratch is a result, so that XLA keeps it for as long as a graph can replay into it.
    results = jax.ShapeDtypeStruct(x.shape, x.dtype), kernel.scratch(spec)
    if kernel.CAPTURABLE:
        backends.warm_up(backend, spec, jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), weights))
    capture = kernel.CAPTURABLE and exchange.capturable
    out, _ = custom_call(_Layer(spec, backend, exchange), results, (x, ids, gates), weights, capture=capture)
    return out


def _check(x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts) -> None:
    _, hidden, _ = sizes(experts)
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x must be [..., {hidden}] for these experts, not {list(x.shape)}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or gates.shape != ids.shape:
        raise ValueError(
            f"for x {list(x.shape)}, expert_ids and gates must both be {list(x.shape[:-1])} + [top_k], "
            f"not {list(ids.shape)} and {list(gates.shape)}"
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"expert_ids must be integers, not {ids.dtype}")
    if x.dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"x must be bfloat16 or float32, not {x.dtype}")
    if experts.layout == "dense" and x.dtype != experts.down.weight.dtype:
        raise ValueError(f"x is {x.dtype} but the experts are {experts.down.weight.dtype}")


def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    gates: ArrayLike,
    experts: Experts,
    backend: str = "auto",
    mesh: Mesh | None = None,
    exchange: str = "auto",
) -> jax.Array:
    """For each token, the sum over its experts of `gate * expert(x)`.

    Args:
        x: [..., hidden], bfloat16 or float32.
        expert_ids: Integers [..., top_k]. An id of -1 is no expert, and its gate is ignored.
        gates: [..., top_k].
        experts: The weights.
        backend: "ogs" (`matmul_ogs`, on a GPU), "torch" (plain PyTorch), or "auto" for the device's default.
        mesh: None, or a mesh of one device.
        exchange: How tokens move between ranks. On one rank they do not move.
    """
    x, ids, gates = jnp.asarray(x), jnp.asarray(expert_ids), jnp.asarray(gates, jnp.float32)
    _check(x, ids, gates, experts)
    backend = backends.resolve(backend)
    if exchange != "auto" or (mesh is not None and mesh.size > 1):
        raise ValueError('experts run on one device only: pass mesh=None and exchange="auto"')
    if ids.size == 0:
        return jnp.zeros_like(x)
    rows = (array.reshape(-1, array.shape[-1]) for array in (x, ids.astype(jnp.int32), gates))
    return _moe(*rows, experts, backend, Identity()).reshape(x.shape)
