"""Granite MoE, which is GPT-OSS's architecture with other constants: they are folded into the weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe.checkpoint import huggingface
from jax_moe.checkpoint.canonical import Recipe, constant, layer_shapes
from jax_moe.checkpoint.settings import MAX_LAYERS, Settings
from jax_moe.checkpoint.tensors import Tensors
from jax_moe.config import ModelConfig

_NO_SINK = -1e9


def fields(settings: Settings) -> dict[str, Any]:
    if settings.get("hidden_act", kind=str, default="silu") != "silu":
        settings.refuse("Granite is supported only with hidden_act silu")
    if settings.get("attention_bias", kind=bool, default=False):
        settings.refuse("Granite is supported only without attention_bias")
    return huggingface.common_fields(settings) | {
        "windows": (None,) * settings.count("num_hidden_layers", most=MAX_LAYERS),
        "norm_eps": settings.number("rms_norm_eps", default=1e-6),
        "swiglu_alpha": 1.0,
        "swiglu_limit": None,
    }


@jax.jit
def _scaled(factor: float, weight: jax.Array) -> jax.Array:
    return (weight.astype(jnp.float32) * factor).astype(weight.dtype)


@jax.jit
def _interleaved(gate_then_up: jax.Array) -> jax.Array:
    experts, _, hidden = gate_then_up.shape
    return gate_then_up.reshape(experts, 2, -1, hidden).transpose(0, 3, 2, 1).reshape(experts, hidden, -1)


def recipes(settings: Settings, config: ModelConfig, tensors: Tensors) -> dict[str, Recipe]:
    def scale_by(name: str, power: int = 1) -> functools.partial[jax.Array]:
        return functools.partial(_scaled, settings.number(name, default=1) ** power)

    experts, hidden, inner = config.num_experts, config.hidden_size, config.intermediate_size
    residual = scale_by("residual_multiplier")
    query = settings.number("attention_multiplier", default=1) * math.sqrt(config.head_dim)
    shapes = layer_shapes(config, packed=False)

    tree = huggingface.layout(config, packed=False)
    head = "embedding" if settings.get("tie_word_embeddings", kind=bool, default=False) else "head"
    tree["head"] = Recipe(tree[head].parts, scale_by("logits_scaling", -1))
    tree["embedding"] = Recipe(tree["embedding"].parts, scale_by("embedding_multiplier"))
    for layer in range(len(config.windows)):
        at, moe = f"layers.{layer}.", f"model.layers.{layer}.block_sparse_moe."
        changed = {
            "qkv": Recipe(tree[at + "qkv"].parts, lambda q, k, v: jnp.concatenate([_scaled(query, q), k, v])),
            "out": Recipe(tree[at + "out"].parts, residual),
            "sinks": constant(shapes["sinks"], _NO_SINK),
            "router": Recipe({moe + "router.layer.weight": shapes["router"]}),
            "experts.gate_up": Recipe({moe + "input_linear.weight": (experts, 2 * inner, hidden)}, _interleaved),
            # GPT-OSS adds one to `up`, and this bias takes it away.
            "experts.gate_up_bias": Recipe({}, lambda: jnp.tile(jnp.array([0.0, -1.0]), (experts, inner))),
            "experts.down": Recipe({moe + "output_linear.weight": (experts, hidden, inner)}, lambda w: residual(w.mT)),
            **{
                name: constant(shapes[name], 0) for name in ("qkv_bias", "out_bias", "router_bias", "experts.down_bias")
            },
        }
        tree |= {at + name: recipe for name, recipe in changed.items()}
    return tree
