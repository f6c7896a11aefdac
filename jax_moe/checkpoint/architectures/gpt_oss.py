"""GPT-OSS in Hugging Face's layout, with MXFP4 or unquantised experts."""

import itertools
from typing import Any

import jax.numpy as jnp

from jax_moe.checkpoint.canonical import Recipe, constant, layer_shapes, model_shapes
from jax_moe.checkpoint.config_file import MAX_LAYERS, ConfigFile
from jax_moe.config import ModelConfig, Yarn

MODEL_NAMES = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}
LAYER_NAMES = {
    "attention_norm": "input_layernorm.weight",
    "out": "self_attn.o_proj.weight",
    "out_bias": "self_attn.o_proj.bias",
    "sinks": "self_attn.sinks",
    "moe_norm": "post_attention_layernorm.weight",
    "router": "mlp.router.weight",
    "router_bias": "mlp.router.bias",
    **{
        f"experts.{matrix}{part}": f"mlp.experts.{matrix}_proj{part}"
        for matrix in ("gate_up", "down")
        for part in ("", "_blocks", "_scales", "_bias")
    },
}


def _rope(settings: ConfigFile) -> dict[str, Any]:
    """`transformers` 4 writes rope_theta beside rope_scaling; 5 writes it inside rope_parameters."""
    rope = settings.section("rope_parameters", "rope_scaling")
    theta = rope.number("rope_theta", default=None, above=1) or settings.number("rope_theta", above=1)
    kind = rope.get("rope_type", "type", kind=str, default="default")
    if kind not in ("default", "yarn"):
        settings.refuse(f"RoPE type {kind!r} is not supported, only default and yarn")
    if rope.values.get("mscale") or rope.values.get("partial_rotary_factor", 1) != 1:
        settings.refuse("RoPE with mscale or partial_rotary_factor is not supported")
    if kind == "default":
        return {"rope_theta": theta, "yarn": None}
    yarn = Yarn(
        factor=rope.number("factor"),
        original_length=rope.count("original_max_position_embeddings"),
        beta_fast=rope.number("beta_fast", default=32),
        beta_slow=rope.number("beta_slow", default=1),
        truncate=rope.get("truncate", kind=bool, default=True),  # As `transformers` reads it.
        attention_factor=rope.number("attention_factor", default=None),
    )
    return {"rope_theta": theta, "yarn": yarn}


def common_fields(settings: ConfigFile) -> dict[str, Any]:
    """The fields of `ModelConfig` that every Hugging Face architecture spells alike."""
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    return {
        "vocab_size": settings.count("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": settings.count("intermediate_size"),
        "num_heads": heads,
        "num_kv_heads": settings.count("num_key_value_heads", default=heads),
        "head_dim": settings.count("head_dim", default=hidden // heads),
        "num_experts": settings.count("num_local_experts", "num_experts"),
        "top_k": settings.count("num_experts_per_tok", "experts_per_token"),
        "context_length": settings.count("max_position_embeddings"),
        "norm_eps": settings.number("rms_norm_eps", default=1e-5),
        **_rope(settings),
    }


def fields(settings: ConfigFile) -> dict[str, Any]:
    layers, known = settings.count("num_hidden_layers", most=MAX_LAYERS), ("sliding_attention", "full_attention")
    kinds = settings.get("layer_types", kind=list, default=[known[layer % 2] for layer in range(layers)])
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        settings.refuse(f"layer_types must name {' or '.join(known)} for each of the {layers} layers")
    return common_fields(settings) | {
        "windows": tuple(settings.count("sliding_window") if kind == known[0] else None for kind in kinds),
        "swiglu_alpha": settings.number("swiglu_alpha", default=1.702),
        "swiglu_limit": settings.number("swiglu_limit", default=7),
    }


def qkv_parts(config: ModelConfig, layer: int, kind: str) -> dict[str, tuple[int, ...]]:
    inputs = (config.hidden_size,) if kind == "weight" else ()
    return {
        f"model.layers.{layer}.self_attn.{letter}_proj.{kind}": (size, *inputs)
        for letter, size in zip("qkv", config.qkv_sizes, strict=True)
    }


def layout(config: ModelConfig, packed: bool) -> dict[str, Recipe]:
    ends = list(itertools.accumulate(config.qkv_sizes[:2]))
    tree = {name: Recipe({MODEL_NAMES[name]: shape}) for name, shape in model_shapes(config).items()}
    for layer in range(len(config.windows)):
        for name, shape in layer_shapes(config, packed).items():
            if name in LAYER_NAMES:
                recipe = Recipe({f"model.layers.{layer}.{LAYER_NAMES[name]}": shape})
            else:
                parts = qkv_parts(config, layer, "weight" if name == "qkv" else "bias")
                recipe = Recipe(parts, lambda *qkv: jnp.concatenate(qkv), lambda qkv: jnp.split(qkv, ends))
            tree[f"layers.{layer}.{name}"] = recipe
    return tree


def recipes(settings: ConfigFile, config: ModelConfig, packed: bool) -> dict[str, Recipe]:
    tree = layout(config, packed)
    if settings.get("tie_word_embeddings", kind=bool, default=False):
        tree["head"] = tree["embedding"]
    if not settings.get("attention_bias", kind=bool, default=True):
        shapes = layer_shapes(config, packed)
        for layer in range(len(config.windows)):
            tree |= {f"layers.{layer}.{name}": constant(shapes[name], 0) for name in ("qkv_bias", "out_bias")}
    return tree


def common_settings(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `common_fields`, in the older spelling, which both versions of `transformers` read."""
    yarn = config.yarn and {
        "rope_type": "yarn",
        "factor": config.yarn.factor,
        "original_max_position_embeddings": config.yarn.original_length,
        "beta_fast": config.yarn.beta_fast,
        "beta_slow": config.yarn.beta_slow,
        "truncate": config.yarn.truncate,
        **({"attention_factor": config.yarn.attention_factor} if config.yarn.attention_factor else {}),
    }
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": len(config.windows),
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.top_k,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": yarn or {"rope_type": "default"},
        "tie_word_embeddings": False,
    }


def settings_of(config: ModelConfig, packed: bool) -> dict[str, Any]:
    return common_settings(config) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "layer_types": ["sliding_attention" if window else "full_attention" for window in config.windows],
        "sliding_window": max(window or 1 for window in config.windows),
        "swiglu_alpha": config.swiglu_alpha,
        "swiglu_limit": config.swiglu_limit,
        **({"quantization_config": {"quant_method": "mxfp4"}} if packed else {}),
    }
