"""Folding adapters into the weights that they adapt. The given model or block is always left as it is."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_moe.model import lora, sharding
from jax_moe.model.layers import Block
from jax_moe.model.linear import Linear, add_product, is_plain_lora
from jax_moe.model.low_rank import LowRank
from jax_moe.model.transformer import Model

_PROBES = 8  # Random inputs, on which a merged layer must agree with the module that it replaces.
_PROBE_TOLERANCE = 0.02  # Of the output's norm. Bfloat16 alone stays under a third of this.


def without_wrappers(model: Model) -> Model:
    """This rank's part of the model, with each `nnx.LoRA` merged. It shares every other array with `model`."""
    model = sharding.own_part(model, model.mesh)
    with jax.set_mesh(None):
        model.head = _unwrapped(model.head)
        for block in model.blocks:
            block.attention.qkv = _unwrapped(block.attention.qkv)
            block.attention.out = _unwrapped(block.attention.out)
            block.moe.router = _unwrapped(block.moe.router)
    return model


def for_sampling(model: Model) -> Model:
    """`without_wrappers`, and with `add_lora`'s adapters as a step reads them: scaled, and in the model's dtype.

    Those stay unmerged: packed experts cannot take them, and rounding to bfloat16 would swallow a small update.
    """
    model = without_wrappers(model)
    with jax.set_mesh(None):
        for site, adapter in lora.adapters_of(model).items():
            a, b = adapter.arrays(model.dtype)
            lora.put(model, site, LowRank(a, b, alpha=adapter.rank))
    return model


def merged_block(block: Block) -> Block:
    """A block of `without_wrappers`, with `add_lora`'s adapters merged too. Adapted experts must be dense."""
    block = jax.tree.map(lambda array: array, block)
    attention = block.attention
    q_size, k_size, _ = attention.config.qkv_sizes
    first_rows = {"q": 0, "k": q_size, "v": q_size + k_size, "out": 0}

    for matrix, adapter in (attention.lora or {}).items():
        weight = (attention.out if matrix == "out" else attention.qkv).weight
        a, b = adapter.arrays(jnp.float32)
        rows = slice(first_rows[matrix], first_rows[matrix] + b.shape[1])
        weight[...] = weight[...].at[rows].set(add_product(weight[...][rows], b.T, a.T))

    for matrix, adapter in (block.moe.experts_lora or {}).items():
        weight = getattr(block.moe.experts, matrix).weight
        weight[...] = add_product(weight[...], *adapter.arrays(jnp.float32))

    attention.lora = nnx.data(None)
    block.moe.experts_lora = nnx.data(None)
    return block


def _unwrapped(layer: nnx.Module) -> Linear:
    if isinstance(layer, Linear):
        return layer
    if not isinstance(layer, nnx.LoRA) or layer.base_module is None:
        raise ValueError(f"only an nnx.LoRA around one of the model's layers can be merged, not {type(layer).__name__}")

    layer.base_module = base = _unwrapped(layer.base_module)
    if not is_plain_lora(layer):
        return _measured(layer, base)
    base.weight[...] = add_product(base.weight[...], layer.lora_b[...].T, layer.lora_a[...].T)
    return base


def _measured(layer: nnx.LoRA, base: Linear) -> Linear:
    """The `Linear` that computes what a subclass of `nnx.LoRA` does, which only calling it can tell."""
    dtype = base.weight.dtype
    probes = np.random.default_rng(0).standard_normal((_PROBES, base.in_features), np.float32)

    with jax.default_matmul_precision("highest"):
        expected = layer(jnp.asarray(probes))
        bias = None if base.bias is None else layer(jnp.zeros((1, base.in_features)))[0].astype(dtype)

        base.bias = nnx.data(None)
        merged = Linear(layer(jnp.eye(base.in_features)).T.astype(dtype), bias)
        error = jnp.linalg.norm(merged(jnp.asarray(probes)) - expected)

    if not error <= _PROBE_TOLERANCE * jnp.linalg.norm(expected.astype(jnp.float32)):
        raise ValueError(f"{type(layer).__name__} is not a linear function, so it cannot be merged; is its dropout on?")
    return merged
