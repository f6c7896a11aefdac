"""GPT-OSS in OpenAI's own layout, which the hub repositories keep under `original/`."""

from collections.abc import Collection

from jax_moe.checkpoint.architectures import gpt_oss
from jax_moe.checkpoint.architectures.base import Recipe
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import MAX_LAYERS
from jax_moe.config import ModelConfig, Yarn

_NAMES = {
    "embedding": "embedding.weight",
    "norm": "norm.scale",
    "head": "unembedding.weight",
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


class OriginalGptOss(gpt_oss.GptOss):
    has_transformers_names = False

    def _read_config(self) -> ModelConfig:
        file = self.config_file
        num_layers = file.count("num_hidden_layers", most=MAX_LAYERS)
        window = file.count("sliding_window")
        yarn = Yarn(
            factor=file.number("rope_scaling_factor"),
            original_length=file.count("initial_context_length"),
            beta_fast=file.number("rope_ntk_beta"),
            beta_slow=file.number("rope_ntk_alpha"),
        )
        return ModelConfig(
            model_type=gpt_oss.MODEL_TYPE,
            vocab_size=file.count("vocab_size"),
            hidden_size=file.count("hidden_size"),
            intermediate_size=file.count("intermediate_size"),
            num_heads=file.count("num_attention_heads"),
            num_kv_heads=file.count("num_key_value_heads"),
            head_dim=file.count("head_dim"),
            num_experts=file.count("num_experts"),
            top_k=file.count("experts_per_token"),
            windows=tuple(window if layer % 2 == 0 else None for layer in range(num_layers)),
            context_length=int(yarn.original_length * yarn.factor),
            rope_theta=file.number("rope_theta", above=1),
            yarn=yarn if yarn.factor > 1 else None,
            swiglu_limit=file.number("swiglu_limit", default=7),
        )

    @property
    def claims_packed(self) -> bool:
        return True

    def is_packed(self, stored: Collection[str]) -> bool:
        return True

    def recipe(self, spec: TensorSpec) -> Recipe:
        prefix = "" if spec.layer is None else f"block.{spec.layer}."
        return Recipe({prefix + _NAMES[spec.role]: spec.shape})
