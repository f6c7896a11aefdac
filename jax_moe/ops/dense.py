"""Norms and matrix products, for x [tokens, inputs]. Matrices are [outputs, inputs], as in checkpoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bridge.spec import LowRank
from jax_moe.ops import single_token


class NormWeights(NamedTuple):
    scale: jax.Array
    eps: float


class LinearWeights(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None


def use_matvec(x: jax.Array) -> bool:
    return x.size == x.shape[-1] and jax.default_backend() == "gpu"


@jax.custom_jvp
def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Look up the tokens. Under `jit` an id outside the vocabulary cannot raise, so it embeds as NaN."""
    return table.at[tokens].get(mode="fill", wrap_negative_indices=False)


# A token's gradients are summed in float32. In bfloat16, a frequent token's sum would soon stop growing.
embed.defjvps(
    lambda d_table, out, _, tokens: d_table.astype(jnp.float32).at[tokens].get(mode="clip").astype(out.dtype), None
)


def rms_norm(x: jax.Array, norm: NormWeights) -> jax.Array:
    wide = x.astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * factor * norm.scale).astype(x.dtype)


def linear(x: jax.Array, layer: LinearWeights, dtype: DTypeLike | None = None) -> jax.Array:
    widens = dtype == jnp.float32 and x.dtype == layer.weight.dtype == jnp.bfloat16
    y = _float32_product(x, layer.weight) if widens else _product(x, layer.weight, dtype)
    return y if layer.bias is None else y + layer.bias


def _product(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    # A GPU would otherwise round float32 inputs to TF32.
    precision = "highest" if jnp.float32 in (x.dtype, weight.dtype) else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)


@jax.custom_jvp
def _float32_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiply into float32, with gradients in bfloat16. JAX's own rule would copy the weight to float32."""
    return _product(x, weight, jnp.float32)


_float32_product.defjvps(
    lambda d_x, _, x, weight: _product(d_x, weight).astype(jnp.float32),
    lambda d_weight, _, x, weight: _product(x, d_weight).astype(jnp.float32),
)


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


def adapt(output: jax.Array, x: jax.Array, adapter: LowRank[jax.Array], mask: jax.Array | None) -> jax.Array:
    """Return `output + x @ a @ b`, in the output's dtype. `mask` [tokens, rank] is what each token uses."""
    precision = "highest" if x.dtype == jnp.float32 else None
    narrow = jnp.matmul(x, adapter.a, precision=precision)
    narrow = narrow if mask is None else jnp.where(mask, narrow, 0)
    if output.dtype == x.dtype:
        return output + jnp.matmul(narrow, adapter.b, precision=precision)
    return output + linear(narrow, LinearWeights(adapter.b.T, None), output.dtype)
