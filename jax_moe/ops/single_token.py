"""The kernels of a step that has one token. It is bound by launches, so each is written to become few of them.

On a GPU, a plain sum reads a matrix as fast as a matrix kernel does, and XLA fuses its neighbours into it. The
barriers keep XLA from computing an operand again for every row of the matrix.
"""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from jax_moe.ops.attention.merge import EMPTY_LSE
from jax_moe.ops.pool import KV


def matvec(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`weight @ x` in float32, for x [inputs]."""
    return (weight * optimization_barrier(x.astype(jnp.float32))).sum(1)


def norm_matvec(x: jax.Array, scale: jax.Array, eps: float, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """`weight @ rms_norm(x) + bias` in float32. The norm's factor is summed beside the product."""
    wide = x.astype(jnp.float32)
    scaled, wide = optimization_barrier((wide * scale, wide))
    factor = optimization_barrier(jax.lax.rsqrt(jnp.mean(wide * wide) + eps))
    return (weight * scaled).sum(1) * factor + bias


def matvec_residual(residual: jax.Array, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """`residual + weight @ x + bias`. What is added goes inside the sum: after it, XLA would start another kernel."""
    x = optimization_barrier(x).astype(jnp.float32)
    share = (residual.astype(jnp.float32) + bias) / x.size
    return (weight * x + share[:, None]).sum(1).astype(residual.dtype)


def attend_to_page(q: jax.Array, page: KV, length: jax.Array, sinks: jax.Array) -> jax.Array:
    """All of attention for one query [heads, head_dim] over the first `length` keys of a page, in three kernels."""
    return attend_to_keys(q, page, jnp.arange(len(page.keys) + 1)[:, None] < length, sinks)


def attend_to_keys(q: jax.Array, page: KV, seen: jax.Array, sinks: jax.Array) -> jax.Array:
    """Over the keys that are `seen` [keys + 1, 1], whose last is false."""
    size, kv_heads, dim = page.keys.shape

    # The sink is one more key, whose logit is made inside the sum like the others'.
    def with_sink(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 1), (0, 0), (0, 0))).swapaxes(0, 1)[:, None]

    offset = jnp.arange(size + 1)[:, None]
    sink_logits = sinks.reshape(kv_heads, -1, 1, 1).astype(jnp.float32)
    unseen = jnp.where(offset == size, sink_logits, EMPTY_LSE) / dim

    products = q.reshape(kv_heads, -1, 1, dim).astype(jnp.float32) * dim**-0.5 * with_sink(page.keys)
    logits = optimization_barrier(jnp.where(seen, products, unseen).sum(-1))
    weights = optimization_barrier(jax.nn.softmax(logits))

    weighted = jnp.where(seen, weights[..., None] * with_sink(page.values), 0)
    return weighted[:, :, :size].sum(2).reshape(q.shape).astype(q.dtype)
