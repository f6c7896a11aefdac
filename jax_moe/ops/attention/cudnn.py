"""The attention `Kernels` through cuDNN, for bfloat16 on a GPU.

They call JAX's private module for it. The public `jax.nn.dot_product_attention` has no pages, and rounds the
log-sum-exp to bfloat16: at a logit of 40 that would move a sink's weight by 13%.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from jax_moe.ops.attention.merge import EMPTY_LSE, Partial, merge
from jax_moe.ops.attention.packing import Spans, tagged
from jax_moe.ops.pool import KV, Pool, as_separate_pages

_LENGTH_ALIGN = 16  # cuDNN has no kernel for some very short or odd lengths.
_MASKED_BIAS = -1e4
_MAX_SPANS = 8
_MIN_SPAN_WIDTH = 512  # Shorter spans would save less than they cost.
_MAX_SCRATCH_TOKENS = 2**16  # For spans times tokens. At GPT-OSS's sizes, the backward pass takes 40 KB for each.


def _settings(
    q: jax.Array, mask_type: fused.MaskType, has_bias: bool, window: int | None, head_dim: int
) -> dict[str, Any]:
    """`head_dim` does not count the columns that `tagged` adds."""
    return {
        "scale": head_dim**-0.5,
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
    tables: KV | None = None,
    window: int | None = None,
) -> Partial:
    unused = jnp.zeros(0, q.dtype)
    # One level below `paged_attention`, which insists that the rows' tables add up to the whole pool. cuDNN does not.
    out, lse = fused._dot_product_attention(
        q,
        kv.keys,
        kv.values,
        unused if bias is None else bias,
        unused if lengths is None else jnp.full_like(lengths, q.shape[1]),
        unused if lengths is None else lengths,
        unused,  # The offsets of packed queries,
        unused,  # and of packed keys.
        unused if tables is None else tables.keys[:, None, :, None],
        unused if tables is None else tables.values[:, None, :, None],
        **_settings(q, mask_type, bias is not None, window, q.shape[-1]),
        cudnn_version=fused.check_cudnn_version(),
        return_residual=True,
    )
    return Partial(out, lse.swapaxes(1, 2))


def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _LENGTH_ALIGN), (0, 0), (0, 0)))


def _unpad(part: Partial, length: int) -> Partial:
    return Partial(part.out[:, :length], part.lse[:, :length])


def masked(q: jax.Array, kv: KV, mask: jax.Array) -> Partial:
    _, queries, keys = mask.shape
    padded_mask = jnp.pad(mask, ((0, 0), (0, -queries % _LENGTH_ALIGN), (0, -keys % _LENGTH_ALIGN)))
    bias = jnp.where(padded_mask, 0, _MASKED_BIAS).astype(q.dtype)[:, None]

    part = _attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.NO_MASK, bias=bias)
    part = _unpad(part, queries)
    return Partial(part.out, jnp.where(mask.any(axis=-1, keepdims=True), part.lse, EMPTY_LSE))


def causal(q: jax.Array, kv: KV, window: int | None) -> Partial:
    part = _attend(_pad(q), jax.tree.map(_pad, kv), fused.MaskType.CAUSAL, window=window)
    return _unpad(part, q.shape[1])


def paged(q: jax.Array, pool: Pool, pages: jax.Array, lengths: jax.Array) -> Partial:
    both, tables = as_separate_pages(pool, pages)
    queries, heads = q.shape[1:3]

    # No mask tells the queries apart, so heads that share keys can pass for more queries. cuDNN is faster with more.
    group = heads // both.shape[2] if queries > 1 else 1
    folded = _heads_as_queries(q, group)
    part = _attend(folded, KV(both, both), fused.MaskType.PADDING, lengths=jnp.maximum(lengths, 1), tables=tables)
    part = Partial(_queries_as_heads(part.out, group), _queries_as_heads(part.lse, group))

    has_keys = lengths[:, None, None] > 0
    return Partial(jnp.where(has_keys[..., None], part.out, 0), jnp.where(has_keys, part.lse, EMPTY_LSE))


def _heads_as_queries(x: jax.Array, group: int) -> jax.Array:
    """From [rows, queries, heads, ...] to [rows, queries * group, heads / group, ...]."""
    rows, queries, _, *rest = x.shape
    return x.reshape(rows, queries, -1, group, *rest).swapaxes(2, 3).reshape(rows, queries * group, -1, *rest)


def _queries_as_heads(x: jax.Array, group: int) -> jax.Array:
    rows, _, kv_heads, *rest = x.shape
    return x.reshape(rows, -1, group, kv_heads, *rest).swapaxes(2, 3).reshape(rows, -1, kv_heads * group, *rest)


def uncached(q: jax.Array, kv: KV, sinks: jax.Array, window: int | None, starts: jax.Array | None) -> jax.Array:
    _, length, _, head_dim = q.shape
    q = _pad(q)
    kv = jax.tree.map(_pad, kv)

    spans = None
    if starts is not None:
        starts = jnp.pad(starts, ((0, 0), (0, q.shape[1] - length)), mode="edge")
        q, kv = tagged(q, kv, starts)
        count = _span_count(len(q), q.shape[1], window)
        spans = Spans.of(starts, count) if count > 1 else None

    return _uncached(q, kv, sinks, spans, window, head_dim)[:, :length, :, :head_dim]


def _can_pack() -> bool:
    """Earlier releases of JAX misplace the keys of grouped heads, and earlier cards than Hopper have no such kernel."""
    return jax.__version_info__ >= (0, 11, 2) and fused.check_compute_capability("9.0")


def _span_count(rows: int, width: int, window: int | None) -> int:
    if window is not None or not _can_pack():  # A window skips distant keys already.
        return 1
    return min(_MAX_SPANS, width // _MIN_SPAN_WIDTH, _MAX_SCRATCH_TOKENS // (rows * width))


def _causal_operands(q: jax.Array, kv: KV, spans: Spans | None) -> tuple[jax.Array, ...]:
    """After q, k and v come the bias, and two each of lengths, offsets and page tables."""
    unused = jnp.zeros(0, q.dtype)
    offsets, lengths = (unused, unused) if spans is None else spans
    return q, kv.keys, kv.values, unused, lengths, lengths, offsets, offsets, unused, unused


def _causal_mask(spans: Spans | None) -> fused.MaskType:
    return fused.MaskType.CAUSAL if spans is None else fused.MaskType.PADDING_CAUSAL


class _Saved(NamedTuple):
    q: jax.Array
    kv: KV
    sinks: jax.Array
    spans: Spans | None
    out: jax.Array
    lse: jax.Array  # It counts the sink.


def _fwd(
    q: jax.Array, kv: KV, sinks: jax.Array, spans: Spans | None, window: int | None, head_dim: int
) -> tuple[jax.Array, _Saved]:
    out, lse = fused._dot_product_attention(
        *_causal_operands(q, kv, spans),
        **_settings(q, _causal_mask(spans), False, window, head_dim),
        cudnn_version=fused.check_cudnn_version(),
        return_residual=True,
    )
    lse = lse.swapaxes(1, 2)
    merged = merge([Partial(out, lse if spans is None else spans.to_rows(lse))], sinks)
    out = merged.out.astype(q.dtype)
    return out, _Saved(q, kv, sinks, spans, out, merged.lse)


def _bwd(window: int | None, head_dim: int, saved: _Saved, d_out: jax.Array) -> tuple[jax.Array, KV, jax.Array, None]:
    """cuDNN rebuilds the weights from the log-sum-exp. Given the one that counts the sink, its gradients are exact."""
    q, kv, sinks, spans, out, lse = saved
    their_lse = lse if spans is None else spans.from_rows(lse)
    d_q, d_keys, d_values = fused._dot_product_attention_bwd_rule(
        **_settings(q, _causal_mask(spans), False, window, head_dim),
        is_training=True,
        return_residual=False,
        res=(*_causal_operands(q, kv, spans), their_lse.swapaxes(1, 2), out),
        grad_output=d_out,
    )[:3]

    d_sinks = -jnp.exp(sinks - lse) * (out.astype(jnp.float32) * d_out).sum(-1)
    return d_q, KV(d_keys, d_values), d_sinks.sum((0, 1)).astype(sinks.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _uncached(
    q: jax.Array, kv: KV, sinks: jax.Array, spans: Spans | None, window: int | None, head_dim: int
) -> jax.Array:
    return _fwd(q, kv, sinks, spans, window, head_dim)[0]


_uncached.defvjp(_fwd, _bwd)
