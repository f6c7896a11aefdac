"""The parts of one transformer block, as Flax NNX modules."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import bridge
from bridge.experts import MoeBackend, on_this_rank
from bridge.experts import router as fused_router
from jax_moe.config import ModelConfig
from jax_moe.ops.attention import attend
from jax_moe.ops.kv_cache import KV, Pool, RowGroup, valid_tokens
from jax_moe.ops.rope import Rotation, rotation


class Packed(nnx.Variable):
    """MXFP4 bytes: part of the model's state, but not a parameter."""


def _linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None, dtype: DTypeLike | None) -> jax.Array:
    # A GPU would otherwise round float32 inputs to TF32.
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)
    return y if bias is None else y + bias


def _rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * scale).astype(x.dtype)


def _choose(logits: jax.Array, valid: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
    logits, ids = jax.lax.top_k(logits, top_k)
    return jnp.where(valid[:, None], ids, -1), jax.nn.softmax(logits)


class Linear(nnx.Module):
    """Keeps its weight as checkpoints do, [outputs, inputs], so that loading transposes nothing."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    def __call__(self, x: jax.Array, *, dtype: DTypeLike | None = None) -> jax.Array:
        return _linear(x, self.weight[...], None if self.bias is None else self.bias[...], dtype)


class RMSNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return _rms_norm(x, self.scale[...], self.eps)


def use_matvec(linear: nnx.Module, x: jax.Array) -> bool:
    """For one token on a GPU, a plain sum reads a matrix as fast as a matrix kernel, and takes in its neighbours."""
    return len(x) == 1 and isinstance(linear, Linear) and jax.default_backend() == "gpu"


def norm_matvec(x: jax.Array, norm: RMSNorm, linear: Any) -> jax.Array:
    """`linear(norm(x))`. The norm's factor is summed beside the product, and left to the kernels that read both."""
    wide = x[0].astype(jnp.float32)
    row, wide = jax.lax.optimization_barrier((wide * norm.scale[...], wide))
    factor = jax.lax.optimization_barrier(jax.lax.rsqrt(jnp.mean(wide * wide) + norm.eps))
    return ((linear.weight[...] * row).sum(1) * factor + linear.bias[...])[None]


def logits_of(head: Linear, x: jax.Array) -> jax.Array:
    """Float32, for x [..., hidden]."""
    if not use_matvec(head, x.reshape(-1, x.shape[-1])):
        return head(x, dtype=jnp.float32)
    row = jax.lax.optimization_barrier(x.reshape(-1).astype(jnp.float32))
    return (head.weight[...] * row).sum(1).reshape(*x.shape[:-1], -1)


def matvec_residual(x: jax.Array, row: jax.Array, linear: Any) -> jax.Array:
    """`x + linear(row)`. What is added goes inside the sum, since after it XLA would start another kernel."""
    row = jax.lax.optimization_barrier(row).astype(jnp.float32)
    rest = (x[0].astype(jnp.float32) + linear.bias[...]) / row.size
    return (linear.weight[...] * row + rest[:, None]).sum(1).astype(x.dtype)[None]


class Attention(nnx.Module):
    def __init__(
        self, config: ModelConfig, window: int | None, *, norm: RMSNorm, qkv: Linear, out: Linear, sinks: jax.Array
    ) -> None:
        self.config, self.window = config, window
        self.norm, self.qkv, self.out = norm, qkv, out
        self.sinks = nnx.Param(sinks)

    def __call__(
        self, x: jax.Array, rotate: Rotation, groups: tuple[RowGroup, ...], pool: Pool | None
    ) -> tuple[jax.Array, Pool | None]:
        """x plus its attention, and the pool with the new keys and values."""
        qkv = norm_matvec(x, self.norm, self.qkv) if use_matvec(self.qkv, x) else self.qkv(self.norm(x))
        # The casts undo a float32 adapter's promotion.
        parts = jnp.split(qkv.astype(x.dtype), list(itertools.accumulate(self.config.qkv_sizes[:2])), axis=-1)
        q, k, v = (part.reshape(len(x), -1, self.config.head_dim) for part in parts)
        heads, pool = attend(rotate(q), KV(rotate(k), v), self.sinks[...], groups, pool, self.window)
        heads = heads.reshape(len(x), -1)
        if use_matvec(self.out, x):
            return matvec_residual(x, heads, self.out), pool
        return x + self.out(heads).astype(x.dtype), pool


class MoE(nnx.Module):
    def __init__(
        self, top_k: int, backend: MoeBackend, *, norm: RMSNorm, router: Linear, experts: bridge.Experts
    ) -> None:
        self.top_k, self.backend = top_k, backend
        self.norm, self.router = norm, router
        self.experts = nnx.data(jax.tree.map(lambda w: (Packed if w.dtype == jnp.uint8 else nnx.Param)(w), experts))

    @property
    def expert_arrays(self) -> bridge.Experts:
        return jax.tree.map(lambda w: w[...], self.experts, is_leaf=lambda w: isinstance(w, nnx.Variable))

    def __call__(self, x: jax.Array, valid: jax.Array, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The experts' output, and their ids [tokens, top_k]. Given `ids`, the router only weighs them."""
        if ids is None and isinstance(self.router, Linear) and fused_router.applies(self.backend.kernel, x):
            x, ids, gates = self._route_fused(x, valid)
        elif ids is None:
            x = self.norm(x)
            ids, gates = _choose(self.router(x, dtype=jnp.float32), valid, self.top_k)
        else:
            x, logits_at = self.norm(x), jnp.where(valid[:, None], ids, 0)
            logits = self.router(x, dtype=jnp.float32)
            logits = jnp.take_along_axis(logits, logits_at, axis=1, mode="fill", wrap_negative_indices=False)
            ids, gates = jnp.where(valid[:, None], ids, -1), jax.nn.softmax(logits)
        return on_this_rank(self.backend, x, ids, gates, self.expert_arrays), ids

    def _route_fused(self, x: jax.Array, valid: jax.Array) -> tuple[jax.Array, ...]:
        eps, top_k = self.norm.eps, self.top_k

        def plain(x: jax.Array, valid: jax.Array, scale: jax.Array, *matrix: jax.Array) -> tuple[jax.Array, ...]:
            x = _rms_norm(x, scale, eps)
            return x, *_choose(_linear(x, matrix[0], matrix[1], jnp.float32), valid, top_k)

        weights: tuple[Any, ...] = self.norm.scale, self.router.weight, self.router.bias
        return fused_router.fused(plain, eps, top_k)(x, valid, *(each[...] for each in weights))


class Block(nnx.Module):
    def __init__(self, attention: Attention, moe: MoE) -> None:
        self.attention, self.moe = attention, moe

    def __call__(
        self, x: jax.Array, groups: tuple[RowGroup, ...], pool: Pool | None = None, expert_ids: jax.Array | None = None
    ) -> tuple[jax.Array, Pool | None, jax.Array]:
        positions = jnp.concatenate([rows.positions.reshape(-1) for rows in groups])
        x, pool = self.attention(x, rotation(self.attention.config, positions), groups, pool)
        mixed, expert_ids = self.moe(x, valid_tokens(groups), expert_ids)
        return x + mixed, pool, expert_ids
