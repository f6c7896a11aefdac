"""The layers that hold the dense weights.

Users may wrap a `Linear` in an adapter, such as `nnx.LoRA`. So the model reaches each through the functions below,
which fuse a plain one with its neighbours, also inside an `nnx.LoRA`, and simply call any other.
"""

from typing import TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_moe.ops import dense
from jax_moe.ops.dense import LinearWeights, NormWeights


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

    def __init__(self, weight: jax.Array, bias: jax.Array | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    @property
    def arrays(self) -> LinearWeights:
        return LinearWeights(self.weight[...], None if self.bias is None else self.bias[...])

    def __call__(self, x: jax.Array, *, dtype: DTypeLike | None = None) -> jax.Array:
        return dense.linear(x, self.arrays, dtype)


def is_plain_lora(layer: nnx.Module | None) -> TypeGuard[nnx.LoRA]:
    """A subclass may compute anything."""
    return isinstance(layer, nnx.LoRA) and type(layer).__call__ is nnx.LoRA.__call__ and layer.base_module is not None


def _lora_term(x: jax.Array, layer: nnx.LoRA) -> jax.Array:
    x, a, b = layer.promote_dtype((x, layer.lora_a[...], layer.lora_b[...]), dtype=layer.dtype)
    return x @ a @ b


@jax.jit
def add_product(weight: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    product = jnp.matmul(left, right, precision="highest", preferred_element_type=jnp.float32)
    return (weight + product).astype(weight.dtype)


def as_one_matrix(layer: nnx.Module | None) -> LinearWeights | None:
    """A small layer with its `nnx.LoRA` added in, in float32 so that no update is rounded away. None for any other."""
    if isinstance(layer, Linear):
        return layer.arrays
    if is_plain_lora(layer) and (base := as_one_matrix(layer.base_module)):
        weight = add_product(base.weight.astype(jnp.float32), layer.lora_b[...].T, layer.lora_a[...].T)
        return base._replace(weight=weight)
    return None


def norm_then_project(x: jax.Array, norm: RMSNorm, layer: Linear) -> jax.Array:
    if isinstance(layer, Linear):
        return dense.norm_linear(x, norm.arrays, layer.arrays)
    # The casts undo a float32 adapter's promotion.
    if is_plain_lora(layer):
        return (norm_then_project(x, norm, layer.base_module) + _lora_term(norm(x), layer)).astype(x.dtype)
    return layer(norm(x)).astype(x.dtype)


def project_and_add(residual: jax.Array, x: jax.Array, layer: Linear) -> jax.Array:
    if isinstance(layer, Linear):
        return dense.linear_residual(residual, x, layer.arrays)
    if is_plain_lora(layer):
        return (project_and_add(residual, x, layer.base_module) + _lora_term(x, layer)).astype(residual.dtype)
    return residual + layer(x).astype(residual.dtype)


def project_to_logits(x: jax.Array, head: Linear) -> jax.Array:
    if isinstance(head, Linear):
        return dense.logits(x, head.arrays)
    if is_plain_lora(head):
        return project_to_logits(x, head.base_module) + _lora_term(x, head)
    return head(x, dtype=jnp.float32)
