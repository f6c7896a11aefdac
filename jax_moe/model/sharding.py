"""A model on a mesh: each rank has its share of the batch, its share of its group's experts, and a copy of the rest."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from bridge.exchange import meshes

Weights = TypeVar("Weights")
Result = TypeVar("Result")


def _spec_of(path: KeyPath, mesh: Mesh) -> PartitionSpec:
    return meshes.by_experts(mesh) if "experts" in jax.tree_util.keystr(path) else PartitionSpec()


def for_batch(batch: int, mesh: Mesh | None) -> NamedSharding | None:
    """Return the sharding of arrays that have equally many rows for each of `batch` sequences."""
    if mesh is None or not meshes.spans_ranks(mesh):
        return None
    meshes.check_batch_divides(batch, "sequences", mesh.size)
    return NamedSharding(mesh, meshes.by_rows(mesh))


def join(weights: Weights, mesh: Mesh) -> Weights:
    """Make global arrays from each rank's own weights. Nothing is copied or sent."""

    def make_global(path: KeyPath, own: jax.Array) -> jax.Array:
        spec = _spec_of(path, mesh)
        shape = (len(own) * meshes.group_size(mesh), *own.shape[1:]) if spec else own.shape
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), [own])

    return jax.tree.map_with_path(make_global, weights)


def from_host(whole: np.ndarray, mesh: Mesh | None, per_expert: bool) -> jax.Array:
    """Put a new weight on the devices. Every process must have all its values."""
    if mesh is None:
        return jax.device_put(whole, jax.local_devices()[0])
    spec = meshes.by_experts(mesh) if per_expert else PartitionSpec()
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), lambda own: whole[own])


def own_part(weights: Weights, mesh: Mesh | None) -> Weights:
    """Undo `join`, and so return arrays that this process can compute on alone."""

    def make_local(path: KeyPath, array: jax.Array) -> jax.Array:
        if mesh is None or mesh.size == 1:
            return jax.device_put(array, jax.local_devices()[0])
        # An optimiser is free to hand back another sharding.
        return jax.device_put(array, NamedSharding(mesh, _spec_of(path, mesh))).addressable_data(0)

    return jax.tree.map_with_path(make_local, weights)


def on_each_rank(function: Callable[..., Result], mesh: Mesh | None, weights: object, *batch: object) -> Result:
    """Call `function(weights, *batch)` on each rank's rows. JAX sends nothing: only the MoE layers communicate."""
    rows = for_batch(len(jax.tree.leaves(batch)[0]), mesh)
    if mesh is None or rows is None:
        return function(weights, *batch)
    if mesh.explicit_axes:
        batch = jax.sharding.reshard(batch, rows)

    leaves, tree = jax.tree.flatten_with_path(weights)
    sharded = jax.shard_map(
        lambda own, batch: function(jax.tree.unflatten(tree, own), *batch),
        mesh=mesh,
        in_specs=([_spec_of(path, mesh) for path, _ in leaves], rows.spec),
        out_specs=rows.spec,
        check_vma=False,
    )
    return sharded([leaf for _, leaf in leaves], batch)
