"""Reading and writing the part of config.json that every architecture of `transformers` spells alike."""

import logging
from dataclasses import dataclass

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.config import ModelConfig, Yarn
from jax_moe.textfile import JsonObject

logger = logging.getLogger(__name__)

# `transformers` obeys these settings in any architecture. Each must be absent, or have this value.
_FIXED_SETTINGS = {"is_causal": True, "partial_rotary_factor": 1, "per_layer_config": {}, "configuration_files": []}


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What `transformers` assumes for an architecture whose config does not say."""

    top_k: int
    norm_eps: float
    rope_theta: float
    rope: JsonObject


def read_config(
    config_file: ConfigFile,
    defaults: Defaults,
    *,
    windows: tuple[int | None, ...],
    swiglu_alpha: float,
    swiglu_limit: float | None,
) -> ModelConfig:
    hidden_size = config_file.count("hidden_size")
    num_heads = config_file.count("num_attention_heads")
    rope = rope_section(config_file, defaults)

    return ModelConfig(
        model_type=config_file.get("model_type", kind=str),
        vocab_size=config_file.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config_file.count("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=config_file.count("num_key_value_heads", default=num_heads),
        head_dim=config_file.count("head_dim", default=hidden_size // num_heads),
        num_experts=config_file.count("num_local_experts", "num_experts"),
        top_k=config_file.count("num_experts_per_tok", "experts_per_token"),
        windows=windows,
        context_length=config_file.count("max_position_embeddings"),
        rope_theta=_read_rope_theta(config_file, rope, defaults),
        yarn=_read_yarn(config_file, rope),
        norm_eps=config_file.number("rms_norm_eps", default=defaults.norm_eps),
        swiglu_alpha=swiglu_alpha,
        swiglu_limit=swiglu_limit,
    )


def rope_section(config_file: ConfigFile, defaults: Defaults) -> ConfigFile:
    """Return RoPE's settings. `transformers` 4 writes rope_scaling, and 5 rope_parameters. The first one wins."""
    scaling = config_file.section("rope_scaling")
    if scaling.values:
        return scaling
    if config_file.has("rope_parameters") or "rope_scaling" in config_file.values:
        return config_file.section("rope_parameters")
    return ConfigFile(config_file.path, defaults.rope)


def _read_rope_theta(config_file: ConfigFile, rope: ConfigFile, defaults: Defaults) -> float:
    for section in (rope, config_file):
        if section.has("rope_theta"):
            return section.number("rope_theta", above=1)

    overridden = config_file.section("rope_parameters").values.get("rope_theta")
    if overridden not in (None, defaults.rope_theta):
        logger.warning(
            "%s: rope_scaling replaces all of rope_parameters, as in transformers, so rope_theta is %g and not %s",
            config_file.path,
            defaults.rope_theta,
            overridden,
        )
    return defaults.rope_theta


def _read_yarn(config_file: ConfigFile, rope: ConfigFile) -> Yarn | None:
    rope_type = rope.get("rope_type", "type", kind=str, default="default")
    if rope_type not in ("default", "yarn"):
        rope.refuse(f"RoPE type {rope_type!r} is not supported, only default and yarn")
    if rope.values.get("mscale") or rope.values.get("partial_rotary_factor", 1) != 1:
        rope.refuse("RoPE with mscale or partial_rotary_factor is not supported")
    if rope_type == "default":
        return None

    # A value at the top of the config overrides the one among RoPE's settings.
    original_length = config_file.count("max_position_embeddings")
    for section in (rope, config_file):
        original_length = section.count("original_max_position_embeddings", default=original_length)

    return Yarn(
        factor=rope.number("factor"),
        original_length=original_length,
        beta_fast=rope.number("beta_fast", default=32),
        beta_slow=rope.number("beta_slow", default=1),
        truncate=rope.get("truncate", kind=bool, default="truncate" not in rope.values),  # Null is false.
        attention_factor=rope.number("attention_factor") if rope.has("attention_factor") else None,
    )


def check_settings(config_file: ConfigFile, config: ModelConfig, defaults: Defaults) -> None:
    """Refuse a config from which `transformers` would make another model than `config`."""
    for name, value in _FIXED_SETTINGS.items():
        if config_file.has(name) and config_file.values[name] != value:
            config_file.refuse(f"{name} of {config_file.values[name]!r:.80} is not supported")

    if not config_file.has("num_experts_per_tok") and config.top_k != defaults.top_k:
        config_file.refuse("transformers ignores experts_per_token: give the number as num_experts_per_tok")

    rope = rope_section(config_file, defaults)
    if any(isinstance(value, dict) for value in rope.values.values()):
        config_file.refuse("RoPE settings for each kind of layer are not supported")

    if defaults.rope and not rope.values and not config_file.has("rope_parameters"):
        config_file.refuse(
            "an empty rope_scaling means no YaRN to transformers 4, and the default YaRN to 5: "
            'write out the settings, or {"rope_type": "default"} for none'
        )


def config_values(config: ModelConfig) -> JsonObject:
    """Invert `read_config`, in the older spelling, which both versions of `transformers` read."""
    return {
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.top_k,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": _rope_scaling(config.yarn),
        "tie_word_embeddings": False,
    }


def _rope_scaling(yarn: Yarn | None) -> JsonObject:
    if yarn is None:
        return {"rope_type": "default"}

    values: JsonObject = {
        "rope_type": "yarn",
        "factor": yarn.factor,
        "original_max_position_embeddings": yarn.original_length,
        "beta_fast": yarn.beta_fast,
        "beta_slow": yarn.beta_slow,
        "truncate": yarn.truncate,
    }
    if yarn.attention_factor is not None:
        values["attention_factor"] = yarn.attention_factor
    return values
