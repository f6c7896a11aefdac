"""What the benchmarks run, as plain data."""

from typing import Any, NamedTuple

Row = dict[str, Any]  # One line of a benchmark's report.

_20B: dict[str, Any] = {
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
SHAPES = {"20b": _20B, "120b": _20B | {"num_hidden_layers": 36, "num_local_experts": 128}, "tiny": _20B | _TINY}

TOKEN_COUNTS = (1, 8, 32, 128, 512, 2048, 8192)


class Case(NamedTuple):
    requests: int
    prompt: int
    new_tokens: int  # With 1, the case times prefill; otherwise decode.


CASES = {
    "decode-1": Case(1, 900, 512),
    "decode-32": Case(32, 900, 512),
    "prefill": Case(16, 4000, 1),
    "single": Case(1, 1024, 1024),
    "full-load": Case(1536, 1024, 1024),
    "decode-long": Case(1, 32_000, 512),
    "long-prompt": Case(1, 100_000, 1),
    "own-loop": Case(1, 900, 512),
    "mixed": Case(600, 4000, 500),
}
WHOLE_CALLS = ("single", "full-load")  # These count the prefill's time too.
DEFAULT_CASES = ("decode-1", "decode-32", "prefill")
