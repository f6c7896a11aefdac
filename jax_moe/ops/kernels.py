"""The record that says which kernels a model runs. Every layer computes through it."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bridge.experts import MoeBackend
from bridge.spec import LowRank
from jax_moe.ops import attention, dense, routing
from jax_moe.ops.attention.step import Backend
from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.routing import Routing


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernels:
    """The fastest kernels for each size of step. They round differently, so a token's last bits depend on its batch."""

    batch_invariant: ClassVar[bool] = False

    def attention(self, dtype: jnp.dtype, head_dim: int) -> Backend:
        return attention.backend_for(dtype, head_dim)

    def experts(self, backend: MoeBackend) -> MoeBackend:
        return backend._replace(batch_invariant=self.batch_invariant)

    def norm(self, x: jax.Array, norm: NormWeights) -> jax.Array:
        return dense.rms_norm(x, norm)

    def linear(self, x: jax.Array, layer: LinearWeights, dtype: DTypeLike | None = None) -> jax.Array:
        return dense.linear(x, layer, dtype)

    def norm_linear(self, x: jax.Array, norm: NormWeights, layer: LinearWeights) -> jax.Array:
        return dense.norm_linear(x, norm, layer)

    def linear_residual(self, residual: jax.Array, x: jax.Array, layer: LinearWeights) -> jax.Array:
        return dense.linear_residual(residual, x, layer)

    def logits(self, x: jax.Array, head: LinearWeights) -> jax.Array:
        return dense.logits(x, head)

    def adapt(self, output: jax.Array, x: jax.Array, adapter: LowRank[jax.Array], mask: jax.Array | None) -> jax.Array:
        return dense.adapt(output, x, adapter, mask)

    def choose(self, logits: jax.Array, valid: jax.Array, top_k: int) -> Routing:
        return routing.choose(logits, valid, top_k)

    def replay(self, logits: jax.Array, valid: jax.Array, expert_ids: jax.Array) -> Routing:
        return routing.replay(logits, valid, expert_ids)

    def norm_and_choose(
        self, x: jax.Array, valid: jax.Array, norm: NormWeights, router: LinearWeights, top_k: int, backend: MoeBackend
    ) -> tuple[jax.Array, Routing]:
        return routing.norm_and_choose(x, valid, norm, router, top_k, backend)
