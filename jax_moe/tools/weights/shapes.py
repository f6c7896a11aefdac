"""The shapes of the models that the benchmarks run, as the values of a `config.json`."""

from jax_moe.textfile import JsonObject

_20B: JsonObject = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "eos_token_id": 200002,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
    "rms_norm_eps": 1e-5,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}
_TINY = {
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "vocab_size": 1024,
}
# Wide enough for every tuned kernel, and small enough to train in seconds on a GPU. Its tokens are bytes.
_SMALL = {
    "eos_token_id": None,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "vocab_size": 256,
}
SHAPES = {
    "20b": _20B,
    "120b": _20B | {"num_hidden_layers": 36, "num_local_experts": 128},
    "small": _20B | _SMALL,
    "tiny": _20B | _TINY,
}

HELD_OUT = "held-out.txt"  # In the trained checkpoint's folder: source files that the model has not seen.
