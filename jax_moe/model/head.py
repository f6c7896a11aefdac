"""Turns the last hidden states into logits."""

from dataclasses import dataclass

import jax

from jax_moe.model.linear import Linear, project_to_float32, project_to_logits
from jax_moe.model.lora.low_rank import LowRank
from jax_moe.ops.kernels import Kernels


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """A model's last layer with its adapter. Logits are float32, and `mask` is as in `Batch`."""

    kernels: Kernels
    layer: Linear
    lora: LowRank | None

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return self._adapted(project_to_float32(self.kernels, x, self.layer), x, mask)

    def for_decoding(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Return the same logits, by a faster product where x is a single token on a GPU."""
        return self._adapted(project_to_logits(self.kernels, x, self.layer), x, mask)

    def _adapted(self, logits: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return logits if self.lora is None else self.kernels.adapt(logits, x, self.lora.arrays(x.dtype), mask)
