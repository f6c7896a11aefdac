"""GPT-OSS in Hugging Face's layout, with MXFP4 or unquantised experts."""

from jax_moe.checkpoint.architectures import hf_config
from jax_moe.checkpoint.architectures.base import Architecture, Recipe, constant, name_in_layer
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import MAX_LAYERS
from jax_moe.config import ModelConfig
from jax_moe.text import harmony
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

MODEL_TYPE = "gpt_oss"

_PUBLISHED_VOCAB_SIZE = 201088
_PUBLISHED_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_NAMES = {
    "sinks": "self_attn.sinks",
    "experts.gate_up": "mlp.experts.gate_up_proj",
    "experts.gate_up_blocks": "mlp.experts.gate_up_proj_blocks",
    "experts.gate_up_scales": "mlp.experts.gate_up_proj_scales",
    "experts.gate_up_bias": "mlp.experts.gate_up_proj_bias",
    "experts.down": "mlp.experts.down_proj",
    "experts.down_blocks": "mlp.experts.down_proj_blocks",
    "experts.down_scales": "mlp.experts.down_proj_scales",
    "experts.down_bias": "mlp.experts.down_proj_bias",
}


def alternating_layer_types(num_layers: int) -> list[str]:
    """Return the layer_types of the published models."""
    return [_SLIDING if layer % 2 == 0 else _FULL for layer in range(num_layers)]


class GptOss(Architecture):
    defaults = hf_config.Defaults(top_k=4, norm_eps=1e-5, rope_theta=150_000.0, rope=_PUBLISHED_YARN)
    moe_module = "mlp"
    stores_experts_inputs_first = True
    has_gate_before_up = False

    def _read_config(self) -> ModelConfig:
        return hf_config.read_config(
            self.config_file,
            self.defaults,
            windows=self._read_windows(),
            swiglu_alpha=self.config_file.number("swiglu_alpha", default=1.702),
            swiglu_limit=self.config_file.number("swiglu_limit", default=7),
        )

    def _read_windows(self) -> tuple[int | None, ...]:
        file = self.config_file
        num_layers = file.count("num_hidden_layers", most=MAX_LAYERS)

        layer_types = file.get("layer_types", kind=list, default=alternating_layer_types(num_layers))
        if len(layer_types) != num_layers or any(kind not in (_SLIDING, _FULL) for kind in layer_types):
            file.refuse(f"layer_types must name {_SLIDING} or {_FULL} for each of the {num_layers} layers")

        return tuple(file.count("sliding_window") if kind == _SLIDING else None for kind in layer_types)

    def recipe(self, spec: TensorSpec) -> Recipe:
        if spec.role in _NAMES:
            return Recipe({name_in_layer(spec.layer, _NAMES[spec.role]): spec.shape})

        attention_has_bias = self.config_file.get("attention_bias", kind=bool, default=True)
        if spec.role in ("qkv_bias", "out_bias") and not attention_has_bias:
            return constant(spec.shape, 0)

        return super().recipe(spec)

    def stop_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Return harmony's stop tokens. Some copies of generation_config.json lack the one that ends a tool call."""
        if self.config.vocab_size <= max(harmony.STOP_IDS):
            return frozenset()

        # Fine-tuning tools resize the vocabulary. Only the tokenizer can tell that from a model with other tokens.
        is_resized = self.config.vocab_size != _PUBLISHED_VOCAB_SIZE
        if is_resized and tokenizer.available and not harmony.speaks_harmony(tokenizer):
            return frozenset()
        return harmony.STOP_IDS

    @staticmethod
    def config_values(config: ModelConfig, packed: bool) -> JsonObject:
        values = hf_config.config_values(config) | {
            "architectures": ["GptOssForCausalLM"],
            "layer_types": [_SLIDING if window else _FULL for window in config.windows],
            "sliding_window": max(window or 1 for window in config.windows),
            "swiglu_alpha": config.swiglu_alpha,
            "swiglu_limit": config.swiglu_limit,
        }
        if packed:
            values["quantization_config"] = {"quant_method": "mxfp4"}
        return values
