"""`moe`: the MoE layer for anyone's model, on one device or on a mesh."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from bridge.exchange import group
from bridge.exchange.select import choose_exchange
from bridge.experts.autodiff import on_this_rank
from bridge.experts.layer import MoeBackend
from bridge.experts.weights import Experts, sizes
from bridge.kernels import select as backends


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
        mesh: One axis, with one device of each process. The first axis of every array is sharded over it. Inside the
            caller's own `shard_map` over that axis, the arrays are this rank's shards.
        exchange: How tokens move between ranks: "deepep", "all_to_all", or "auto" for DeepEP wherever it applies.
    """
    x, ids, gates = jnp.asarray(x), jnp.asarray(expert_ids), jnp.asarray(gates, jnp.float32)
    _check(x, ids, gates, experts)
    backend, axis = backends.resolve_backend(backend), None if mesh is None else group.axis_of(mesh)
    if ids.size == 0:
        return jnp.zeros_like(x)

    def local(x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts) -> jax.Array:
        count, hidden, _ = sizes(experts)
        moe_backend = MoeBackend(backend, choose_exchange(exchange, mesh, count, hidden, x.dtype.name))
        rows = [array.reshape(-1, array.shape[-1]) for array in (x, ids.astype(jnp.int32), gates)]
        y = on_this_rank(moe_backend, *rows, experts).reshape(x.shape)
        if moe_backend.exchange.ranks > 1:  # No rank would claim an id that names no expert.
            y = jnp.where(((ids < -1) | (ids >= count * moe_backend.exchange.ranks)).any(-1, keepdims=True), jnp.nan, y)
        return y

    if mesh is None or mesh.size == 1 or axis in jax.sharding.get_abstract_mesh().manual_axes:
        return local(x, ids, gates, experts)
    group.check_divides(sizes(experts)[0], "experts", mesh)
    group.check_divides(len(x) if x.ndim > 1 else 1, "rows of x", mesh)
    sharded = PartitionSpec(axis)
    return jax.shard_map(local, mesh=mesh, in_specs=sharded, out_specs=sharded)(x, ids, gates, experts)
