"""A checkpoint's weights as the canonical tree."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe.checkpoint.canonical import Recipe, is_packed
from jax_moe.checkpoint.tensors import Tensors


class Weights:
    """Reads one tensor at a time. Every name, shape and dtype is checked before any is read."""

    def __init__(
        self, recipes: dict[str, Recipe], tensors: Tensors, dtype: DTypeLike | None, experts: range | None
    ) -> None:
        self._recipes, self._tensors, self.dtype, self._experts = recipes, tensors, dtype, experts
        self.packed = any(map(is_packed, recipes))
        for name, recipe in recipes.items():
            for part, shape in recipe.parts.items():
                tensors.check(part, shape, is_packed(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __getitem__(self, name: str) -> jax.Array:
        return self._recipes[name].fold(self.unfolded(name))

    def unfolded(self, name: str) -> jax.Array:
        """Rearranged, but with the stored values."""
        recipe, rows = self._recipes[name], self._experts if ".experts." in name else None
        # The kernels add the experts' biases in float32.
        dtype = jnp.float32 if self.dtype and ".experts." in name and name.endswith("bias") else self.dtype
        if recipe.parts:
            if dtype is None:
                return recipe.make(*map(self._tensors.read_as_stored, recipe.parts))
            return recipe.make(*(self._tensors.read(part, dtype, rows) for part in recipe.parts))
        constant = recipe.make().astype(dtype or jnp.float32)
        return constant[rows.start : rows.stop] if rows else constant
