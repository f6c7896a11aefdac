"""The parts of one transformer block, as Flax NNX modules."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import bridge
from bridge.layer import Route
from bridge.rules import on_this_rank
from jax_moe.attention import attend
from jax_moe.config import ModelConfig
from jax_moe.kv_cache import Pool, Rows, valid_tokens
from jax_moe.rope import Rotation, rotation


class Packed(nnx.Variable):
    """MXFP4 bytes: part of the model's state, but not a parameter."""


class Linear(nnx.Module):
    """Keeps its weight as checkpoints do, [outputs, inputs], so that loading transposes nothing."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None = None) -> None:
        self.out_features, self.in_features = weight.shape
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    def __call__(self, x: jax.Array, *, dtype: DTypeLike | None = None) -> jax.Array:
        # A GPU would otherwise round float32 inputs to TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        y = jnp.einsum("...i,oi->...o", x, self.weight[...], precision=precision, preferred_element_type=dtype)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: jax.Array, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normal * self.scale[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(
        self, config: ModelConfig, window: int | None, *, norm: RMSNorm, qkv: Linear, out: Linear, sinks: jax.Array
    ) -> None:
        self.config, self.window = config, window
        self.norm, self.qkv, self.out = norm, qkv, out
        self.sinks = nnx.Param(sinks)

    def __call__(
        self, x: jax.Array, rotate: Rotation, groups: tuple[Rows, ...], pool: Pool | None
    ) -> tuple[jax.Array, Pool | None]:
        # The casts undo a float32 adapter's promotion.
        qkv = self.qkv(self.norm(x)).astype(x.dtype)
        parts = jnp.split(qkv, list(itertools.accumulate(self.config.qkv_sizes[:2])), axis=-1)
        q, k, v = (part.reshape(len(x), -1, self.config.head_dim) for part in parts)
        heads, pool = attend(rotate(q), Pool(rotate(k), v), self.sinks[...], groups, pool, self.window)
        return self.out(heads.reshape(len(x), -1)).astype(x.dtype), pool


class MoE(nnx.Module):
    def __init__(self, top_k: int, route: Route, *, norm: RMSNorm, router: Linear, experts: bridge.Experts) -> None:
        self.top_k, self.route = top_k, route
        self.norm, self.router = norm, router
        self.experts = nnx.data(jax.tree.map(lambda w: (Packed if w.dtype == jnp.uint8 else nnx.Param)(w), experts))

    @property
    def expert_arrays(self) -> bridge.Experts:
        return jax.tree.map(lambda w: w[...], self.experts, is_leaf=lambda w: isinstance(w, nnx.Variable))

    def __call__(self, x: jax.Array, valid: jax.Array, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The experts' output, and their ids [tokens, top_k]. Given `ids`, the router only weighs them."""
        x = self.norm(x)
        logits = self.router(x, dtype=jnp.float32)
        if ids is None:
            logits, ids = jax.lax.top_k(logits, self.top_k)
        else:
            ids = jnp.where(valid[:, None], ids, 0)
            logits = jnp.take_along_axis(logits, ids, axis=1, mode="fill", wrap_negative_indices=False)
        ids = jnp.where(valid[:, None], ids, -1)
        return on_this_rank(self.route, x, ids, jax.nn.softmax(logits), self.expert_arrays), ids


class Block(nnx.Module):
    def __init__(self, attention: Attention, moe: MoE) -> None:
        self.attention, self.moe = attention, moe

    def __call__(
        self, x: jax.Array, groups: tuple[Rows, ...], pool: Pool | None = None, expert_ids: jax.Array | None = None
    ) -> tuple[jax.Array, Pool | None, jax.Array]:
        positions = jnp.concatenate([rows.positions.reshape(-1) for rows in groups])
        attended, pool = self.attention(x, rotation(self.attention.config, positions), groups, pool)
        x = x + attended
        mixed, expert_ids = self.moe(x, valid_tokens(groups), expert_ids)
        return x + mixed, pool, expert_ids
