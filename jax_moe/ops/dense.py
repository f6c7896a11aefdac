"""Norms and matrix products, for x [tokens, inputs]. Matrices are [outputs, inputs], as in checkpoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe.ops import single_token


class NormWeights(NamedTuple):
    scale: jax.Array
    eps: float


class LinearWeights(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None


def use_matvec(x: jax.Array) -> bool:
    return x.size == x.shape[-1] and jax.default_backend() == "gpu"


def rms_norm(x: jax.Array, norm: NormWeights) -> jax.Array:
    wide = x.astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * factor * norm.scale).astype(x.dtype)


def linear(x: jax.Array, layer: LinearWeights, dtype: DTypeLike | None = None) -> jax.Array:
    # A GPU would otherwise round float32 inputs to TF32.
    precision = "highest" if jnp.float32 in (x.dtype, layer.weight.dtype) else None
    y = jnp.einsum("...i,oi->...o", x, layer.weight, precision=precision, preferred_element_type=dtype)
    return y if layer.bias is None else y + layer.bias


def norm_linear(x: jax.Array, norm: NormWeights, layer: LinearWeights) -> jax.Array:
    """`linear(rms_norm(x))`"""
    if use_matvec(x) and layer.bias is not None:
        return single_token.norm_matvec(x[0], norm.scale, norm.eps, layer.weight, layer.bias)[None].astype(x.dtype)
    return linear(rms_norm(x, norm), layer).astype(x.dtype)


def linear_residual(residual: jax.Array, x: jax.Array, layer: LinearWeights) -> jax.Array:
    """`residual + linear(x)`"""
    if use_matvec(x) and layer.bias is not None:
        return single_token.matvec_residual(residual[0], x[0], layer.weight, layer.bias)[None]
    return residual + linear(x, layer).astype(residual.dtype)


def logits(x: jax.Array, head: LinearWeights) -> jax.Array:
    """`linear(x)` in float32, for x [..., hidden]."""
    if use_matvec(x) and head.bias is None:
        return single_token.matvec(x.reshape(-1), head.weight).reshape(*x.shape[:-1], -1)
    return linear(x, head, jnp.float32)
