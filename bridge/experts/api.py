"""`moe`: the MoE layer for anyone's model, on one device or on a mesh."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from bridge.exchange import meshes
from bridge.exchange.select import choose_exchange
from bridge.experts.autodiff import on_this_rank
from bridge.experts.layer import MoeBackend
from bridge.experts.weights import Experts, sizes_of
from bridge.kernels.select import resolve_backend
from bridge.spec import NO_EXPERT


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
        mesh: One device of each process, on one axis or on two. The first axis of `experts` is sharded over its last
            axis, and that of the other arrays over all of it. Inside the caller's own `shard_map` over the mesh, the
            arrays are this rank's shards.
        exchange: How tokens move between ranks: "deepep", "all_to_all", or "auto" for DeepEP wherever it applies.
    """
    x = jnp.asarray(x)
    ids = jnp.asarray(expert_ids)
    gates = jnp.asarray(gates, jnp.float32)
    _check(x, ids, gates, experts)

    kernel = resolve_backend(backend)
    if mesh is not None:
        meshes.check(mesh)
    if ids.size == 0:
        return jnp.zeros_like(x)

    def on_shards(x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts) -> jax.Array:
        sizes = sizes_of(experts)
        chosen_exchange = choose_exchange(exchange, mesh, sizes.experts, sizes.hidden, x.dtype.name)
        return _with_leading_axes(MoeBackend(kernel, chosen_exchange), x, ids, gates, experts)

    if mesh is None or not meshes.spans_ranks(mesh):
        return on_shards(x, ids, gates, experts)

    meshes.check_experts_divide(sizes_of(experts).experts, meshes.group_size(mesh))
    meshes.check_batch_divides(len(x) if x.ndim > 1 else 1, "rows of x", mesh.size)
    rows = meshes.by_rows(mesh)
    sharded = jax.shard_map(on_shards, mesh=mesh, in_specs=(rows, rows, rows, meshes.by_experts(mesh)), out_specs=rows)
    return sharded(x, ids, gates, experts)


def _with_leading_axes(
    backend: MoeBackend, x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts
) -> jax.Array:
    """`on_this_rank` for the caller's own arrays, which may have any leading axes and any ids."""
    rows = on_this_rank(backend, _as_rows(x), _as_rows(ids.astype(jnp.int32)), _as_rows(gates), experts)
    y = rows.reshape(x.shape)
    if backend.exchange.ranks == 1:
        return y

    # No rank would claim an id that names no expert, so no kernel would see that it is wrong.
    all_experts = sizes_of(experts).experts * backend.exchange.ranks
    is_wrong = (ids < NO_EXPERT) | (ids >= all_experts)
    return jnp.where(is_wrong.any(-1, keepdims=True), jnp.nan, y)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


def _check(x: jax.Array, ids: jax.Array, gates: jax.Array, experts: Experts) -> None:
    hidden = sizes_of(experts).hidden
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
