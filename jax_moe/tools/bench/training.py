"""One LoRA step, with our experts and with pure JAX's."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bridge.interop import torch_peak_bytes
from jax_moe.model import Model
from jax_moe.model.layers import MoE
from jax_moe.tools.bench import layer
from jax_moe.tools.bench.hardware import seconds_per_call
from jax_moe.tools.bench.rows import LoraRow

_RANK = 16
_LEARNING_RATE = 1e-3


class _RaggedMoE(nnx.Module):
    """The baseline. All layers share one set of dense experts, so that it fits wherever we do."""

    def __init__(self, moe: MoE, weights: nnx.Variable[Any]) -> None:
        self.top_k, self.norm, self.router, self.weights = moe.top_k, moe.norm, moe.router, weights

    def __call__(self, x: jax.Array, valid: jax.Array, ids: None) -> tuple[jax.Array, jax.Array]:
        x = self.norm(x)
        logits, chosen = jax.lax.top_k(self.router(x, dtype=jnp.float32), self.top_k)
        return layer.ragged_layer(x, chosen, jax.nn.softmax(logits), self.weights.get_value()), chosen


def _seconds(model: Model, tokens: jax.Array, options: dict[str, Any] | None = None) -> float:
    graph, state = nnx.split(model)
    adapters, frozen = nnx.filter_state(state, nnx.LoRAParam), nnx.filter_state(state, nnx.Not(nnx.LoRAParam))

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=options)
    def step(adapters: Any, frozen: Any, tokens: jax.Array) -> Any:
        gradients = jax.grad(lambda adapters: -nnx.merge(graph, adapters, frozen).logprobs(tokens).mean())(adapters)
        return jax.tree.map(lambda value, gradient: value - _LEARNING_RATE * gradient, adapters, gradients)

    return seconds_per_call(lambda adapters: step(adapters, frozen, tokens), jax.tree.map(jnp.copy, adapters))


def rows(model: Any, seeded: bool, tokens: int) -> Iterator[LoraRow]:
    rngs = nnx.Rngs(0)
    for block in model.blocks:
        for name in ("qkv", "out"):
            base = getattr(block.attention, name)
            adapter = nnx.LoRA(
                base.in_features, _RANK, base.out_features, base_module=base, dtype=model.dtype, rngs=rngs
            )
            setattr(block.attention, name, adapter)
    ids = jax.random.randint(jax.random.key(0), (1, tokens), 0, model.config.vocab_size)
    ours = _seconds(model, ids)
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    peak = peak and round((peak + torch_peak_bytes()) / 1e9, 1)

    for block in model.blocks:
        block.moe.experts = None
    dense = nnx.Variable(tuple(weight.astype(model.dtype) for weight in layer.dense_weights(model.config)))
    for block in model.blocks:
        block.moe = _RaggedMoE(block.moe, dense)
    theirs = layer.unless_out_of_memory(lambda: round(_seconds(model, ids, layer.RAGGED_OPTIONS) * 1e3, 1))
    yield {
        "case": "lora-step",
        "tokens": tokens,
        "jax_moe_ms": round(ours * 1e3, 1),
        "pure_jax_ms": theirs,
        "peak_GB": peak,
        "weights": "seeded" if seeded else "trained",
    }
