"""A checkpoint's weights as the tensors of the canonical table."""

import functools
import hashlib
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.checkpoint.architectures.base import Recipe
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.formats.tensors import TensorReader
from jax_moe.model.constant import Constant


class CheckpointWeights:
    """Reads one tensor at a time. Every name, shape and dtype is checked before any is read."""

    def __init__(self, recipes: dict[TensorSpec, Recipe], tensors: TensorReader) -> None:
        self.specs = list(recipes)
        self.packed = any(spec.packed for spec in recipes)
        self._recipes = recipes
        self._tensors = tensors

        for spec, recipe in self._recipes.items():
            for name, shape in recipe.parts.items():
                tensors.check(name, shape, spec.packed)

    def for_model(self, spec: TensorSpec, dtype: jnp.dtype, experts: range | None = None) -> jax.Array:
        """Read a tensor to the device, as a model of that dtype holds it. With `experts`, read only their rows."""
        recipe = self._recipes[spec]
        rows = experts if spec.per_expert else None
        dtype = _dtype_in_model(spec, dtype)

        parts = [self._tensors.to_device(name, dtype, rows) for name in recipe.parts]
        tensor = jnp.asarray(recipe.join(parts))
        if not parts:  # A constant is made with the rows of all the experts.
            tensor = tensor.astype(dtype)
            if rows is not None:
                tensor = tensor[rows.start : rows.stop]
        return recipe.fold(tensor)

    def constant(self, spec: TensorSpec, dtype: jnp.dtype, experts: range) -> Constant | None:
        """Return what stands in for a tensor that the architecture lacks, or None if the tensor is a real one."""
        values = self._recipes[spec].constant
        if values is None or spec.role in self._trained_constants:
            return None
        shape = (len(experts), *spec.shape[1:]) if spec.per_expert else spec.shape
        return Constant(values, shape, _dtype_in_model(spec, dtype))

    @functools.cached_property
    def _trained_constants(self) -> set[str]:
        """The roles that the architecture lacks, but for which an Orbax checkpoint has trained values in some layer."""
        return {
            spec.role
            for spec, recipe in self._recipes.items()
            if recipe.constant
            and recipe.parts
            and (self.as_stored(spec) != np.resize(recipe.constant, spec.shape)).any()
        }

    def as_stored(self, spec: TensorSpec) -> np.ndarray:
        """Read a tensor to the host, in the canonical arrangement but with no multiplier folded in."""
        recipe = self._recipes[spec]
        parts = [self._tensors.to_host(name) for name in recipe.parts]
        return np.asarray(recipe.join(parts))

    def files_identity(self) -> str:
        """Return a digest that is equal for two processes only if they read the very same files, on any host."""
        paths = sorted({tensor.path for tensor in self._tensors.stored.values()})
        statuses = [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, paths)]
        return hashlib.sha256(repr(statuses).encode()).hexdigest()

    def samples(self) -> Iterator[np.ndarray]:
        """Yield every stored vector, and the first row of every larger tensor."""
        for recipe in self._recipes.values():
            for name, shape in recipe.parts.items():
                rows = shape[0] if len(shape) == 1 else 1
                yield self._tensors.read_rows(name, slice(0, rows))


def _dtype_in_model(spec: TensorSpec, dtype: jnp.dtype) -> jnp.dtype:
    if spec.packed:
        return jnp.dtype("uint8")
    if spec.per_expert and spec.kind == "bias":
        return jnp.dtype("float32")  # As the kernels add them.
    return dtype
