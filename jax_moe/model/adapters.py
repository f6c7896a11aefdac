"""Folding `nnx.LoRA` adapters into the weights that they wrap."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_moe.model.linear import Linear
from jax_moe.model.transformer import Model


@jax.jit
def _add_product(weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    product = jnp.einsum("ir,ro->oi", a, b, precision="highest", preferred_element_type=jnp.float32)
    return (weight + product).astype(weight.dtype)


def _merge_layer(layer: nnx.Module) -> Linear:
    if isinstance(layer, Linear):
        return layer
    if not isinstance(layer, nnx.LoRA) or layer.base_module is None:
        raise ValueError(f"only an nnx.LoRA around one of the model's layers can be merged, not {type(layer).__name__}")

    base = _merge_layer(layer.base_module)
    base.weight[...] = _add_product(base.weight[...], layer.lora_a[...], layer.lora_b[...])
    return base


def merged(model: Model) -> Model:
    """A model without adapters. It shares every other array with `model`, which is left as it is."""
    model = jax.tree.map(lambda array: array, model)
    model.head = _merge_layer(model.head)
    for block in model.blocks:
        block.attention.qkv = _merge_layer(block.attention.qkv)
        block.attention.out = _merge_layer(block.attention.out)
        block.moe.router = _merge_layer(block.moe.router)
    return model
