"""Times one MoE layer, ours and pure JAX's, on seeded weights with even routing."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import bridge
from jax_moe.config import ModelConfig
from jax_moe.distributed.ranks import Ranks
from jax_moe.tools.bench.floor import MXFP4_BYTES, expert_weights
from jax_moe.tools.bench.hardware import Ceilings, seconds_per_call
from jax_moe.tools.bench.rows import LayerRow
from jax_moe.tools.weights import seeded

logger = logging.getLogger(__name__)

_WEIGHT_SETS = 4  # Together far larger than the L2 cache, even with one token's experts.
_CALLS = 16  # In one jitted function, so that its launch does not count.
# XLA expands `ragged_dot` to a product over all experts. Its own kernels take minutes to tune for that, unlike cuBLAS.
RAGGED_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

Layer = Callable[[jax.Array, jax.Array, jax.Array, Any], jax.Array]
Result = TypeVar("Result")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _packed(seed: int, experts: int, outputs: int, inputs: int) -> tuple[jax.Array, jax.Array]:
    shape, (codes, scales) = (experts, outputs, inputs // 32), jax.random.split(jax.random.key(seed))
    low, high = seeded.scale_codes(inputs)
    return jax.random.bits(codes, (*shape, 16), jnp.uint8), jax.random.randint(scales, shape, low, high, jnp.uint8)


def seeded_experts(config: ModelConfig, seed: int, backend: str) -> bridge.Experts:
    experts, hidden, inner = config.num_experts, config.hidden_size, config.intermediate_size
    gate_up, down = _packed(2 * seed, experts, 2 * inner, hidden), _packed(2 * seed + 1, experts, hidden, inner)
    return bridge.Experts.mxfp4(*gate_up, *down, backend=backend)


def ragged_layer(x: jax.Array, ids: jax.Array, gates: jax.Array, weights: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Compute the layer as a JAX user would, on dense weights. Leaving out the biases favours this baseline."""
    order = jnp.argsort(ids.reshape(-1))
    counts = jnp.bincount(ids.reshape(-1), length=len(weights[0]))
    both = jax.lax.ragged_dot(x[order // ids.shape[1]], weights[0], counts)
    gate, up = jnp.minimum(both[:, ::2], 7), jnp.clip(both[:, 1::2], -7, 7)
    rows = jax.lax.ragged_dot(gate * jax.nn.sigmoid(1.702 * gate) * (up + 1), weights[1], counts)
    return jnp.einsum("tk,tkh->th", gates.astype(x.dtype), rows[jnp.argsort(order)].reshape(*ids.shape, -1))


def dense_weights(config: ModelConfig) -> tuple[jax.Array, ...]:
    experts, hidden, inner = config.num_experts, config.hidden_size, config.intermediate_size
    shapes = (experts, hidden, 2 * inner), (experts, inner, hidden)
    return tuple(jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) * shape[1] ** -0.5 for shape in shapes)


def microseconds(
    layer: Layer, weights: Sequence[Any], routes: Sequence[np.ndarray], width: int, ranks: Ranks | None = None
) -> float | None:
    @functools.partial(jax.jit, donate_argnums=0, compiler_options=RAGGED_OPTIONS if layer is ragged_layer else None)
    def chain(x: jax.Array, routes: list[jax.Array], gates: jax.Array, weights: Sequence[Any]) -> jax.Array:
        for call, ids in enumerate(routes):
            x = layer(x, ids, gates, weights[call % len(weights)])
        return x

    tokens, top_k = routes[0].shape
    x = jax.device_put(np.random.default_rng(0).standard_normal((tokens, width), np.float32).astype(jnp.bfloat16))
    operands = jax.device_put((list(routes), np.full((tokens, top_k), 1 / top_k, np.float32)))
    return unless_out_of_memory(
        lambda: round(seconds_per_call(lambda x: chain(x, *operands, weights), x, ranks) / len(routes) * 1e6, 1)
    )


def unless_out_of_memory(measure: Callable[[], Result]) -> Result | None:
    try:
        return measure()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "CUDA out of memory" not in str(error):  # XLA's, or torch's.
            raise
        logger.warning("One implementation ran out of memory")
        return None


def even_routes(config: ModelConfig, tokens: int, seed: int = 0) -> list[np.ndarray]:
    draws = np.random.default_rng(seed).random((_CALLS, tokens, config.num_experts))
    return list(draws.argsort()[..., : config.top_k].astype(np.int32))


def rows(config: ModelConfig, token_counts: Sequence[int], ceilings: Ceilings, backend: str) -> Iterator[LayerRow]:
    hidden, weights = config.hidden_size, expert_weights(config)
    ours = [seeded_experts(config, seed, backend) for seed in range(_WEIGHT_SETS)]
    dense = [dense_weights(config)]

    for tokens in token_counts:
        routes = even_routes(config, tokens)
        used = float(np.mean([len(np.unique(ids)) for ids in routes]))
        floor_seconds = ceilings.floor(used * weights * MXFP4_BYTES, 2 * tokens * config.top_k * weights)
        yield {
            "tokens": tokens,
            "experts": config.num_experts,
            "experts_used": round(used, 1),
            "floor_us": round(floor_seconds * 1e6, 1),
            "jax_moe_us": microseconds(functools.partial(bridge.moe, backend=backend), ours, routes, hidden),
            "pure_jax_us": microseconds(ragged_layer, dense, routes[:2], hidden),
            "weights": "seeded",
        }
