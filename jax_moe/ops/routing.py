"""The router: which experts a token goes to, and the weight of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bridge.experts import MoeBackend
from bridge.experts import router as fused_router
from jax_moe.ops.dense import LinearWeights, NormWeights, linear, rms_norm

NO_EXPERT = -1  # For padding.


class Routing(NamedTuple):
    expert_ids: jax.Array  # [tokens, top_k]
    gates: jax.Array  # float32 [tokens, top_k]


def choose(logits: jax.Array, valid: jax.Array, top_k: int) -> Routing:
    top_logits, expert_ids = jax.lax.top_k(logits, top_k)
    return Routing(jnp.where(valid[:, None], expert_ids, NO_EXPERT), jax.nn.softmax(top_logits))


def replay(logits: jax.Array, valid: jax.Array, expert_ids: jax.Array) -> Routing:
    """Weigh the experts that are given."""
    columns = jnp.where(valid[:, None], expert_ids, 0)
    own_logits = jnp.take_along_axis(logits, columns, axis=1, mode="fill", wrap_negative_indices=False)
    return Routing(jnp.where(valid[:, None], expert_ids, NO_EXPERT), jax.nn.softmax(own_logits))


def norm_and_choose(
    x: jax.Array, valid: jax.Array, norm: NormWeights, router: LinearWeights, top_k: int, backend: MoeBackend
) -> tuple[jax.Array, Routing]:
    """Return the normed x and its routing. A few tokens on a GPU take two kernels, where XLA would take eight."""

    def in_xla(
        x: jax.Array, valid: jax.Array, scale: jax.Array, weight: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, ...]:
        x = rms_norm(x, NormWeights(scale, norm.eps))
        routing = choose(linear(x, LinearWeights(weight, bias), jnp.float32), valid, top_k)
        return x, routing.expert_ids, routing.gates

    route = fused_router.fused(in_xla, norm.eps, top_k) if fused_router.applies(backend.kernel, x) else in_xla
    x, expert_ids, gates = route(x, valid, norm.scale, router.weight, router.bias)
    return x, Routing(expert_ids, gates)
