"""One transformer block: attention, then a mixture of experts. `x` is [tokens, hidden] throughout."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from bridge.experts import Experts, MoeBackend, on_this_rank, with_adapters
from bridge.spec import Adapters
from jax_moe.config import ModelConfig
from jax_moe.model.constant import Constant, as_parameter
from jax_moe.model.linear import Linear, RMSNorm, is_plain, norm_then_project, project_and_add, project_to_float32
from jax_moe.model.lora.low_rank import LowRank
from jax_moe.ops.attention import attend
from jax_moe.ops.attention.step import AttentionStep
from jax_moe.ops.kernels import Kernels
from jax_moe.ops.routing import Routing


class Step(NamedTuple):
    """What a block needs to know of the batch."""

    kernels: Kernels
    attention: AttentionStep
    needed: jax.Array  # [tokens]: false where nothing reads the block's output, as for padding.
    adapter_mask: jax.Array | None  # See `Batch`.


class Attention(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        window: int | None,
        *,
        norm: RMSNorm,
        qkv: Linear,
        out: Linear,
        sinks: jax.Array | Constant,
    ) -> None:
        self.config = config
        self.window = window
        self.norm = norm
        self.qkv = qkv
        self.out = out
        self.sinks = nnx.data(as_parameter(sinks))
        self.lora: dict[str, LowRank] | None = nnx.data(None)  # From `add_lora`: on q, k, v and out.

    def __call__(self, x: jax.Array, step: Step, pool: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        """Return x plus its attention, and the layer's pool with the new keys and values."""
        heads, pool = attend(self._project(x, step), self.sinks[...], pool, step.attention)
        x = project_and_add(step.kernels, x, heads, self.out)
        return self._adapted("out", x, heads, step), pool

    def _project(self, x: jax.Array, step: Step) -> jax.Array:
        """Return each token's queries, keys and values, side by side."""
        qkv = norm_then_project(step.kernels, x, self.norm, self.qkv)
        if not self.lora:
            return qkv

        q_size, k_size, _ = self.config.qkv_sizes
        parts = zip("qkv", jnp.split(qkv, [q_size, q_size + k_size], axis=-1), strict=True)
        normed = step.kernels.norm(x, self.norm.arrays)
        return jnp.concatenate([self._adapted(name, part, normed, step) for name, part in parts], axis=-1)

    def _adapted(self, matrix: str, output: jax.Array, x: jax.Array, step: Step) -> jax.Array:
        """Return a matrix's output for x, plus that of its adapter if it has one."""
        if not self.lora or matrix not in self.lora:
            return output
        return step.kernels.adapt(output, x, self.lora[matrix].arrays(x.dtype), step.adapter_mask)


class Packed(nnx.Variable):
    """MXFP4 bytes: part of the model's state, but not a parameter."""


def _as_variable(array: jax.Array) -> nnx.Variable:
    return Packed(array) if array.dtype == jnp.uint8 else nnx.Param(array)


def _is_tensor(node: object) -> bool:
    return isinstance(node, nnx.Variable | Constant)


class MoE(nnx.Module):
    def __init__(self, top_k: int, backend: MoeBackend, *, norm: RMSNorm, router: Linear, experts: Experts) -> None:
        self.top_k = top_k
        self.backend = backend
        self.norm = norm
        self.router = router
        self.experts = nnx.data(jax.tree.map(_as_variable, experts))
        self.experts_lora: dict[str, LowRank] | None = nnx.data(None)  # From `add_lora`: on gate_up and down.
        self.router_lora: LowRank | None = nnx.data(None)

    @property
    def expert_arrays(self) -> Experts:
        return jax.tree.map(lambda each: each[...], self.experts, is_leaf=_is_tensor)

    def __call__(self, x: jax.Array, step: Step, expert_ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Return the experts' output, and their ids [tokens, top_k]. The router only weighs ids that are given."""
        x, (expert_ids, gates) = self._route(x, step, expert_ids)

        adapters = {matrix: adapter.arrays(x.dtype) for matrix, adapter in (self.experts_lora or {}).items()}
        experts = with_adapters(self.expert_arrays, Adapters(adapters.get("gate_up"), adapters.get("down")))

        # Here the tokens cross to torch: this is `bridge.moe`, for tokens that are already one rank's.
        backend = step.kernels.experts(self.backend)
        return on_this_rank(backend, x, expert_ids, gates, experts, step.adapter_mask), expert_ids

    def router_logits(self, normed: jax.Array, step: Step) -> jax.Array:
        logits = project_to_float32(step.kernels, normed, self.router)
        if self.router_lora is None:
            return logits
        return step.kernels.adapt(logits, normed, self.router_lora.arrays(normed.dtype), step.adapter_mask)

    def _route(self, x: jax.Array, step: Step, expert_ids: jax.Array | None) -> tuple[jax.Array, Routing]:
        """Return the normed x, and its routing."""
        kernels, valid = step.kernels, step.needed
        # The fused kernels know only the router's own matrix.
        if expert_ids is None and is_plain(self.router) and self.router_lora is None:
            return kernels.norm_and_choose(x, valid, self.norm.arrays, self.router.arrays, self.top_k, self.backend)

        x = kernels.norm(x, self.norm.arrays)
        logits = self.router_logits(x, step)
        if expert_ids is None:
            return x, kernels.choose(logits, valid, self.top_k)
        return x, kernels.replay(logits, valid, expert_ids)


class BlockOutput(NamedTuple):
    x: jax.Array
    pool: jax.Array | None
    expert_ids: jax.Array  # [tokens, top_k]


class Block(nnx.Module):
    def __init__(self, attention: Attention, moe: MoE) -> None:
        self.attention = attention
        self.moe = moe

    def __call__(
        self, x: jax.Array, step: Step, pool: jax.Array | None = None, expert_ids: jax.Array | None = None
    ) -> BlockOutput:
        x, pool = self.attention(x, step, pool)
        mixed, expert_ids = self.moe(x, step, expert_ids)
        return BlockOutput(x + mixed, pool, expert_ids)

    def with_router_logits(
        self, x: jax.Array, step: Step, expert_ids: jax.Array | None
    ) -> tuple[BlockOutput, jax.Array]:
        """Run the block without a cache, and also return its router's logits [tokens, experts]."""
        x, _ = self.attention(x, step, None)
        mixed, expert_ids = self.moe(x, step, expert_ids)
        logits = self.moe.router_logits(step.kernels.norm(x, self.moe.norm.arrays), step)
        return BlockOutput(x + mixed, None, expert_ids), logits
