"""The kernels of `xla.py` through cuDNN, for bfloat16 on a GPU. Only this file imports from `jax._src`.

The public `jax.nn.dot_product_attention` has no pages, and rounds the log-sum-exp to bfloat16: at a logit of 40 that
would move a sink's weight by 13%.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.kv_cache import KV, Pool

_LENGTH_ALIGN = 16  # cuDNN has no kernel for some very short or odd lengths.


def _settings(q: jax.Array, mask_type: fused.MaskType, has_bias: bool, window: int | None) -> dict[str, Any]:
    return {
        "scale": q.shape[-1] ** -0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (has_bias, False),
        "mask_type": mask_type,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": window if window and window < q.shape[1] else None,
    }


def _attend(
    q: jax.Array,
    kv: KV,
    mask_type: fused.MaskType,
    *,
    bias: jax.Array | None = None,
    lengths: jax.Array | None = None,
    pages: KV | None = None,
    window: int | None = None,
) -> Partial:
    unused = jnp.zeros(0, q.dtype)
    q_lengths, kv_lengths = (unused, unused) if lengths is None else (jnp.full_like(lengths, q.shape[1]), lengths)
    tables = (unused, unused) if pages is None else (table[:, None, :, None] for table in pages)
    # One level below `paged_attention`, which insists that the rows' tables add up to the whole pool. cuDNN does not.
    out, lse = fused._dot_product_attention(
        *(q, kv.keys, kv.values, unused if bias is None else bias),
        *(q_lengths, kv_lengths, unused, unused, *tables),
        **_settings(q, mask_type, bias is not None, window),
        cudnn_version=fused.check_cudnn_version(),
        return_residual=True,
    )
    return Partial(out, lse.swapaxes(1, 2))


def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _LENGTH_ALIGN), (0, 0), (0, 0)))


def _unpad(part: Partial, length: int) -> Partial:
    return Partial(part.out[:, :length], part.lse[:, :length])


def masked(q: jax.Array, kv: KV, mask: jax.Array) -> Partial:
    padding = [(0, 0), *((0, -size % _LENGTH_ALIGN) for size in mask.shape[1:])]
    bias = jnp.where(jnp.pad(mask, padding), 0, -1e4).astype(q.dtype)[:, None]
    part = _unpad(_attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.NO_MASK, bias=bias), q.shape[1])
    return Partial(part.out, jnp.where(mask.any(axis=-1, keepdims=True), part.lse, EMPTY_LSE))


def causal(q: jax.Array, kv: KV, window: int | None) -> Partial:
    return _unpad(_attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.CAUSAL, window=window), q.shape[1])


def _uncached_and_saved(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None) -> tuple[jax.Array, Any]:
    out, lse = merge([_attend(q, kv, fused.MaskType.CAUSAL, window=window)], sinks)
    return out.astype(q.dtype), (q, kv, sinks, out.astype(q.dtype), lse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _uncached(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None) -> jax.Array:
    return _uncached_and_saved(q, kv, sinks, window)[0]


def _uncached_gradients(window: int | None, saved: Any, d_out: jax.Array) -> Any:
    """cuDNN rebuilds the weights from the log-sum-exp. Given the one that counts the sink, its gradients are exact."""
    q, kv, sinks, out, lse = saved
    d_q, d_keys, d_values, *_ = fused._dot_product_attention_bwd_rule(
        **_settings(q, fused.MaskType.CAUSAL, False, window),
        is_training=True,
        return_residual=False,
        res=(q, *kv, *[jnp.zeros(0, q.dtype)] * 7, lse.swapaxes(1, 2), out),
        grad_output=d_out,
    )
    d_sinks = -jnp.exp(sinks - lse) * (out.astype(jnp.float32) * d_out).sum(-1)
    return d_q, KV(d_keys, d_values), d_sinks.sum((0, 1)).astype(sinks.dtype)


_uncached.defvjp(_uncached_and_saved, _uncached_gradients)


def uncached(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None) -> jax.Array:
    return _uncached(_pad(q), jax.tree.map(_pad, kv), sinks, window)[:, : q.shape[1]]


def paged(q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
    halves, tables = pool.reshape(-1, *pool.shape[2:]), KV(2 * pages, 2 * pages + 1)
    part = _attend(q, KV(halves, halves), fused.MaskType.PADDING, lengths=jnp.maximum(lengths, 1), pages=tables)
    any_keys = lengths[:, None, None] > 0
    return Partial(jnp.where(any_keys[..., None], part.out, 0), jnp.where(any_keys, part.lse, EMPTY_LSE))
