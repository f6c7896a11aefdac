"""Pytrees of arrays, as every torch call needs them: their shapes, zeros like them, and their axes under JAX."""

from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import torch

from bridge.interop.dlpack import torch_dtype

PyTree: TypeAlias = Any
Tree = TypeVar("Tree")


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def nbytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def torch_zeros(tree: PyTree, device: torch.device) -> PyTree:
    """A tensor of zeros for each leaf, with its shape and dtype."""
    return jax.tree.map(lambda leaf: torch.zeros(leaf.shape, dtype=torch_dtype(leaf.dtype), device=device), tree)


def broadcast_unbatched(tree: Tree, batched: PyTree, size: int) -> Tree:
    """In a rule for `vmap`, give the batch axis to the leaves that lack it. `batched` has a flag for each leaf."""

    def broadcast(leaf: jax.Array, is_batched: bool) -> jax.Array:
        return leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return jax.tree.map(broadcast, tree, batched)


def varying_like(tree: Tree, others: PyTree) -> Tree:
    """Inside `shard_map`, mark `tree` as differing between ranks wherever any of `others` does."""
    axes = {axis for leaf in jax.tree.leaves(others) for axis in _varying_axes(leaf)}

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def _varying_axes(array: jax.Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying
