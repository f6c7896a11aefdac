"""The tensors that a family of checkpoints lacks, such as Granite's biases and sinks."""

from dataclasses import dataclass
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """A tensor that is read like a parameter, but is no leaf of the model, so that no optimizer can change it."""

    values: tuple[float, ...]  # They repeat along the last axis.
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: EllipsisType) -> jax.Array:
        return jnp.asarray(np.resize(np.array(self.values, self.dtype), self.shape)[index])


def as_parameter(tensor: jax.Array | Constant) -> nnx.Param | Constant:
    """Wrap an array so that it trains, and leave a constant as it is."""
    return tensor if isinstance(tensor, Constant) else nnx.Param(tensor)
