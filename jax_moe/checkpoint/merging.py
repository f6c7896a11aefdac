"""Merging adapters into the weights that they adapt."""

import logging
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig
from jax_moe.model.lora import HEAD, Site

logger = logging.getLogger(__name__)

_ROLES = {"q": "qkv", "k": "qkv", "v": "qkv", "gate_up": "experts.gate_up", "down": "experts.down"}
_NOTABLE_LOSS = 0.25  # Of the update's norm.


class Update(NamedTuple):
    """`left @ right` is added to a matrix's rows from `first_row` on."""

    left: jax.Array
    right: jax.Array
    first_row: int = 0


class Updates:
    """The updates of a model's tensors, by the tensor's name."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._updates: dict[str, list[Update]] = {}
        self._squared_update = 0.0
        self._squared_rounding = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._updates

    def add(self, name: str, update: Update) -> None:
        self._updates.setdefault(name, []).append(update)

    def add_adapter(self, site: Site, a: jax.Array, b: jax.Array) -> None:
        """Add the product of an adapter, whose scale is already multiplied into `b`."""
        q_size, k_size, _ = self._config.qkv_sizes
        first_row = {"k": q_size, "v": q_size + k_size}.get(site.matrix, 0)
        name = "head" if site == HEAD else f"layers.{site.layer}.{_ROLES.get(site.matrix, site.matrix)}"
        self.add(name, Update(a, b) if site.per_expert else Update(b.T, a.T, first_row))

    def merged(self, name: str, weight: jax.Array) -> jax.Array:
        """Return the weight plus its updates, if it has any. The sum is float32, to keep a small update."""
        if name not in self:
            return weight

        merged = weight
        for update in self._updates[name]:
            merged = _with_update(merged, update)
        squared_update, squared_rounding = _update_and_rounding(weight, merged)
        self._squared_update += float(squared_update)
        self._squared_rounding += float(squared_rounding)
        return merged

    def report_rounding(self, is_rounded: bool = False) -> None:
        """Warn if bfloat16 cannot hold the merged updates. `is_rounded` means that they are stored in it."""
        if self._squared_rounding <= _NOTABLE_LOSS**2 * self._squared_update:
            return

        percent = 100 * math.sqrt(self._squared_rounding / self._squared_update)
        if is_rounded:
            logger.warning(
                "Storing the merged weights in bfloat16 adds an error of %.0f%% of the adapter's update: "
                "store them in float32, or keep the adapter apart",
                percent,
            )
        else:
            logger.warning(
                "The merged weights are stored in float32. Loading them in bfloat16 adds an error of %.0f%% of the "
                "adapters' update: load them with dtype='float32', or keep the adapters apart with save_adapter",
                percent,
            )


@jax.jit
def _with_update(weight: jax.Array, update: Update) -> jax.Array:
    product = jnp.matmul(update.left, update.right, precision="highest", preferred_element_type=jnp.float32)
    rows = jax.lax.dynamic_slice_in_dim(weight, update.first_row, len(product))
    return jax.lax.dynamic_update_slice_in_dim(weight.astype(jnp.float32), rows + product, update.first_row, axis=0)


@jax.jit
def _update_and_rounding(weight: jax.Array, merged: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the squared norms of the update, and of the error that the update has in bfloat16."""

    def rounded(matrix: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7)  # XLA may drop a pair of casts.

    weight = weight.astype(jnp.float32)
    update = merged - weight
    return jnp.sum(update**2), jnp.sum((rounded(merged) - rounded(weight) - update) ** 2)
