"""GPT-OSS in OpenAI's own layout, which the hub repositories keep under `original/`."""

from typing import Any

from jax_moe.checkpoint.canonical import Recipe, layer_shapes, model_shapes
from jax_moe.checkpoint.config_file import MAX_LAYERS, ConfigFile
from jax_moe.config import ModelConfig, Yarn

_MODEL_NAMES = {"embedding": "embedding.weight", "norm": "norm.scale", "head": "unembedding.weight"}
_LAYER_NAMES = {
    "attention_norm": "attn.norm.scale",
    "qkv": "attn.qkv.weight",
    "qkv_bias": "attn.qkv.bias",
    "out": "attn.out.weight",
    "out_bias": "attn.out.bias",
    "sinks": "attn.sinks",
    "moe_norm": "mlp.norm.scale",
    "router": "mlp.gate.weight",
    "router_bias": "mlp.gate.bias",
    "experts.gate_up_blocks": "mlp.mlp1_weight.blocks",
    "experts.gate_up_scales": "mlp.mlp1_weight.scales",
    "experts.gate_up_bias": "mlp.mlp1_bias",
    "experts.down_blocks": "mlp.mlp2_weight.blocks",
    "experts.down_scales": "mlp.mlp2_weight.scales",
    "experts.down_bias": "mlp.mlp2_bias",
}


def fields(settings: ConfigFile) -> dict[str, Any]:
    yarn = Yarn(
        factor=settings.number("rope_scaling_factor"),
        original_length=settings.count("initial_context_length"),
        beta_fast=settings.number("rope_ntk_beta"),
        beta_slow=settings.number("rope_ntk_alpha"),
    )
    window, layers = settings.count("sliding_window"), settings.count("num_hidden_layers", most=MAX_LAYERS)
    return {
        "vocab_size": settings.count("vocab_size"),
        "hidden_size": settings.count("hidden_size"),
        "intermediate_size": settings.count("intermediate_size"),
        "num_heads": settings.count("num_attention_heads"),
        "num_kv_heads": settings.count("num_key_value_heads"),
        "head_dim": settings.count("head_dim"),
        "num_experts": settings.count("num_experts"),
        "top_k": settings.count("experts_per_token"),
        "windows": tuple(None if layer % 2 else window for layer in range(layers)),
        "context_length": int(yarn.original_length * yarn.factor),
        "rope_theta": settings.number("rope_theta", above=1),
        "yarn": yarn if yarn.factor > 1 else None,
        "swiglu_limit": settings.number("swiglu_limit", default=7),
    }


def recipes(settings: ConfigFile, config: ModelConfig, packed: bool) -> dict[str, Recipe]:
    tree = {name: Recipe({_MODEL_NAMES[name]: shape}) for name, shape in model_shapes(config).items()}
    for layer in range(len(config.windows)):
        for name, shape in layer_shapes(config, packed=True).items():
            tree[f"layers.{layer}.{name}"] = Recipe({f"block.{layer}.{_LAYER_NAMES[name]}": shape})
    return tree
