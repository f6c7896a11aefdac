"""A model on a mesh: each rank has its share of the experts and of the batch, and a copy of everything else."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bridge.exchange import check_divides


def spans_ranks(mesh: Mesh | None) -> bool:
    """False inside the caller's own `shard_map` over the mesh, where arrays are one rank's already."""
    return mesh is not None and mesh.size > 1 and mesh.axis_names[0] not in jax.sharding.get_abstract_mesh().manual_axes


def _spec(mesh: Mesh, path: Any) -> PartitionSpec:
    return PartitionSpec(*mesh.axis_names) if "experts" in jax.tree_util.keystr(path) else PartitionSpec()


def join(weights: Any, mesh: Mesh) -> Any:
    """Global arrays from each rank's own weights. Nothing is copied or sent."""

    def make(path: Any, own: jax.Array) -> jax.Array:
        spec = _spec(mesh, path)
        shape = (len(own) * mesh.size, *own.shape[1:]) if spec else own.shape
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), [own])

    return jax.tree.map_with_path(make, weights)


def own_part(weights: Any, mesh: Mesh | None) -> Any:
    """The inverse of `join`: arrays that this process can compute on alone."""

    def take(path: Any, array: Any) -> jax.Array:
        if mesh is None or mesh.size == 1:
            return jax.device_put(array, jax.local_devices()[0])
        # An optimiser is free to hand back another sharding.
        return jax.device_put(array, NamedSharding(mesh, _spec(mesh, path))).addressable_data(0)

    return jax.tree.map_with_path(take, weights)


def on_each_rank(function: Callable[..., Any], mesh: Mesh | None, weights: Any, *batch: Any) -> Any:
    """`function(weights, *batch)`, on each rank's rows. JAX then sends nothing: only the MoE layers communicate."""
    if mesh is None or not spans_ranks(mesh):
        return function(weights, *batch)
    check_divides(len(batch[0]), "sequences", mesh)
    rows = PartitionSpec(*mesh.axis_names)
    if mesh.explicit_axes:
        batch = jax.sharding.reshard(batch, NamedSharding(mesh, rows))
    leaves, tree = jax.tree.flatten_with_path(weights)
    return jax.shard_map(
        lambda own, batch: function(jax.tree.unflatten(tree, own), *batch),
        mesh=mesh,
        in_specs=([_spec(mesh, path) for path, _ in leaves], rows),
        out_specs=rows,
        check_vma=False,
    )([leaf for _, leaf in leaves], batch)
