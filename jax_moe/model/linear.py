"""The layers that hold the dense weights.

Users may wrap a `Linear` in an adapter, such as `nnx.LoRA`. So the model reaches each through the functions below,
which fuse a plain one with its neighbours, and simply call any other.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_moe.model.constant import Constant, as_parameter
from jax_moe.ops import dense
from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.kernels import Kernels


class RMSNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    @property
    def arrays(self) -> NormWeights:
        return NormWeights(self.scale[...], self.eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        return dense.rms_norm(x, self.arrays)


class Linear(nnx.Module):
    """Keeps its weight as checkpoints do, [outputs, inputs], so that loading transposes nothing."""

    def __init__(self, weight: jax.Array, bias: jax.Array | Constant | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else as_parameter(bias))

    @property
    def arrays(self) -> LinearWeights:
        return LinearWeights(self.weight[...], None if self.bias is None else self.bias[...])

    def __call__(self, x: jax.Array, *, dtype: DTypeLike | None = None) -> jax.Array:
        return dense.linear(x, self.arrays, dtype)


def is_plain(layer: nnx.Module) -> bool:
    """Return whether the layer is only a matrix and a bias. A wrapper or a subclass may compute anything."""
    return type(layer) is Linear


def _is_fused(kernels: Kernels, layer: Linear) -> bool:
    if kernels.batch_invariant and not is_plain(layer):
        raise ValueError(
            f"batch_invariant cannot hold for a layer that is wrapped in {type(layer).__name__}: use jax_moe.add_lora"
        )
    return is_plain(layer)


def norm_then_project(kernels: Kernels, x: jax.Array, norm: RMSNorm, layer: Linear) -> jax.Array:
    if _is_fused(kernels, layer):
        return kernels.norm_linear(x, norm.arrays, layer.arrays)
    return layer(norm(x)).astype(x.dtype)  # The cast undoes a float32 adapter's promotion.


def project_and_add(kernels: Kernels, residual: jax.Array, x: jax.Array, layer: Linear) -> jax.Array:
    if _is_fused(kernels, layer):
        return kernels.linear_residual(residual, x, layer.arrays)
    return residual + layer(x).astype(residual.dtype)


def project_to_float32(kernels: Kernels, x: jax.Array, layer: Linear) -> jax.Array:
    if _is_fused(kernels, layer):
        return kernels.linear(x, layer.arrays, jnp.float32)
    return layer(x, dtype=jnp.float32)


def project_to_logits(kernels: Kernels, x: jax.Array, head: Linear) -> jax.Array:
    """Return the same as `project_to_float32`, perhaps by a faster product where x is a single token."""
    return kernels.logits(x, head.arrays) if _is_fused(kernels, head) else head(x, dtype=jnp.float32)
