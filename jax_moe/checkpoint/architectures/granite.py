"""Granite MoE, which is GPT-OSS's architecture with other constants: they are folded into the weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.checkpoint.architectures import gpt_oss
from jax_moe.checkpoint.canonical import Recipe, constant, layer_shapes
from jax_moe.checkpoint.config_file import MAX_LAYERS, ConfigFile
from jax_moe.config import ModelConfig

_NO_SINK = -(2.0**30)  # Exact in every dtype.


def fields(settings: ConfigFile) -> dict[str, Any]:
    if settings.get("hidden_act", kind=str, default="silu") != "silu":
        settings.refuse("Granite is supported only with hidden_act silu")
    if settings.get("attention_bias", kind=bool, default=False):
        settings.refuse("Granite is supported only without attention_bias")
    return gpt_oss.common_fields(settings) | {
        "windows": (None,) * settings.count("num_hidden_layers", most=MAX_LAYERS),
        "norm_eps": settings.number("rms_norm_eps", default=1e-6),
        "swiglu_alpha": 1.0,
        "swiglu_limit": None,
    }


def settings_of(config: ModelConfig, packed: bool) -> dict[str, Any]:
    """For weights whose constants are already folded in."""
    ones = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
    architecture = {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe"}
    return gpt_oss.common_settings(config) | architecture | ones | {"attention_multiplier": config.head_dim**-0.5}


@jax.jit
def _scaled(factor: Any, weight: jax.Array) -> jax.Array:
    return (weight.astype(jnp.float32) * factor).astype(weight.dtype)


@jax.jit
def _interleaved(gate_then_up: jax.Array) -> jax.Array:
    experts, _, hidden = gate_then_up.shape
    return gate_then_up.reshape(experts, 2, -1, hidden).transpose(0, 3, 2, 1).reshape(experts, hidden, -1)


def _halves(gate_up: jax.Array) -> list[jax.Array]:
    return [jnp.concatenate([gate_up[..., ::2], gate_up[..., 1::2]], axis=-1).mT]


def recipes(settings: ConfigFile, config: ModelConfig, packed: bool) -> dict[str, Recipe]:
    def scale_by(name: str, power: int = 1) -> functools.partial[jax.Array]:
        return functools.partial(_scaled, settings.number(name, default=1) ** power)

    experts, hidden, inner = config.num_experts, config.hidden_size, config.intermediate_size
    residual, shapes = scale_by("residual_multiplier"), layer_shapes(config, packed=False)
    query = settings.number("attention_multiplier", default=1) * math.sqrt(config.head_dim)

    def scale_queries(qkv: jax.Array) -> jax.Array:
        return _scaled(np.repeat(np.array([query, 1, 1], np.float32), config.qkv_sizes)[:, None], qkv)

    tree = gpt_oss.layout(config, packed=False)
    head = "embedding" if settings.get("tie_word_embeddings", kind=bool, default=False) else "head"
    tree["head"] = tree[head]._replace(fold=scale_by("logits_scaling", -1))
    tree["embedding"] = tree["embedding"]._replace(fold=scale_by("embedding_multiplier"))
    for layer in range(len(config.windows)):
        at, moe = f"layers.{layer}.", f"model.layers.{layer}.block_sparse_moe."
        first, second = {moe + "input_linear.weight": (experts, 2 * inner, hidden)}, moe + "output_linear.weight"
        changed = {
            "qkv": tree[at + "qkv"]._replace(fold=scale_queries),
            "out": tree[at + "out"]._replace(fold=residual),
            "sinks": constant(shapes["sinks"], _NO_SINK),
            "router": Recipe({moe + "router.layer.weight": shapes["router"]}),
            "experts.gate_up": Recipe(dict(first), _interleaved, _halves),
            # GPT-OSS adds one to `up`, and this bias takes it away.
            "experts.gate_up_bias": Recipe({}, lambda: jnp.tile(jnp.array([0.0, -1.0]), (experts, inner))),
            "experts.down": Recipe({second: (experts, hidden, inner)}, lambda w: w.mT, lambda w: [w.mT], residual),
            **{
                name: constant(shapes[name], 0) for name in ("qkv_bias", "out_bias", "router_bias", "experts.down_bias")
            },
        }
        tree |= {at + name: recipe for name, recipe in changed.items()}
    return tree
