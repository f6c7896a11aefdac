"""The kernels of `xla.py` through cuDNN, for bfloat16 on a GPU. Only this file imports from `jax._src`.

The public `jax.nn.dot_product_attention` has no pages, and rounds the log-sum-exp to bfloat16: at a logit of 40 that
would move a sink's weight by 13%.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from jax_moe.attention.partial import NOTHING, Partial
from jax_moe.kv_cache import Pool

_LENGTH_ALIGN = 16  # cuDNN has no kernel for some very short or odd lengths.


def _attend(
    q: jax.Array,
    kv: Pool,
    mask_type: fused.MaskType,
    *,
    bias: jax.Array | None = None,
    lengths: jax.Array | None = None,
    pages: jax.Array | None = None,
    window: int | None = None,
) -> Partial:
    unused = jnp.zeros(0, q.dtype)
    q_lengths, kv_lengths = (unused, unused) if lengths is None else (jnp.full_like(lengths, q.shape[1]), lengths)
    table = unused if pages is None else pages[:, None, :, None]
    # One level below `paged_attention`, which insists that the rows' tables add up to the whole pool. cuDNN does not.
    out, lse = fused._dot_product_attention(
        *(q, kv.keys, kv.values, unused if bias is None else bias),
        *(q_lengths, kv_lengths, unused, unused, table, table),
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(bias is not None, False),
        mask_type=mask_type,
        layout=fused.AttentionLayout.BTNH.value,
        sliding_window_length=window,
        cudnn_version=fused.check_cudnn_version(),
        return_residual=True,
    )
    return Partial(out, lse.swapaxes(1, 2))


def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _LENGTH_ALIGN), (0, 0), (0, 0)))


def _unpad(part: Partial, length: int) -> Partial:
    return Partial(part.out[:, :length], part.lse[:, :length])


def masked(q: jax.Array, kv: Pool, mask: jax.Array) -> Partial:
    padding = [(0, 0), *((0, -size % _LENGTH_ALIGN) for size in mask.shape[1:])]
    bias = jnp.where(jnp.pad(mask, padding), 0, -1e4).astype(q.dtype)[:, None]
    part = _unpad(_attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.NO_MASK, bias=bias), q.shape[1])
    return Partial(part.out, jnp.where(mask.any(axis=-1, keepdims=True), part.lse, NOTHING))


def causal(q: jax.Array, kv: Pool, window: int | None) -> Partial:
    length = q.shape[1]
    window = window if window and window < length else None
    return _unpad(_attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.CAUSAL, window=window), length)


def paged(q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
    part = _attend(q, pool, fused.MaskType.PADDING, lengths=jnp.maximum(lengths, 1), pages=pages)
    any_keys = lengths[:, None, None] > 0
    return Partial(jnp.where(any_keys[..., None], part.out, 0), jnp.where(any_keys, part.lse, NOTHING))
