"""A draft head's config.json, as `speculators` writes it, or flat, as SpecForge and NVIDIA's Model Optimizer do."""

import dataclasses

from jax_moe.checkpoint.architectures import hf_config
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.config import InconsistentConfigError, Llama3Scaling, ModelConfig
from jax_moe.model.eagle3 import Eagle3Config
from jax_moe.textfile import JsonObject

_FLAT_ARCHITECTURES = (["LlamaForCausalLMEagle3"], ["Eagle3LlamaForCausalLM"])
_TAPS = "eagle_aux_hidden_state_layer_ids"
_LLAMA = hf_config.Defaults(top_k=1, norm_eps=1e-6, rope_theta=10_000, rope={})
_ONE_EXPERT = {"num_local_experts": 1, "num_experts_per_tok": 1}
_USUAL_DRAFT_VOCABULARY = 32_000  # What `speculators` assumes.
# Each of these settings must be absent, or have this value.
_FIXED_SETTINGS = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "bias": False,
    "partial_rotary_factor": 1,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}


def read_config(config_file: ConfigFile, target: ModelConfig) -> Eagle3Config:
    head = _in_speculators_form(config_file)
    layer = _read_layer(head.section("transformer_layer_config"))

    sizes = {
        "hidden_size": (layer.hidden_size, target.hidden_size),
        "target_hidden_size": (head.count("target_hidden_size", default=layer.hidden_size), target.hidden_size),
        "vocab_size": (layer.vocab_size, target.vocab_size),
    }
    for name, (own, wanted) in sizes.items():
        if own != wanted:
            head.refuse(f"the draft head is for another model: its {name} is {own}, and the model's {wanted}")

    def flag(name: str) -> bool:
        return head.get(name, kind=bool, default=False)

    if flag("norm_before_fc") and flag("fc_norm"):
        head.refuse("norm_before_fc and fc_norm exclude each other")

    return Eagle3Config(
        layer=layer,
        draft_vocab=head.count("draft_vocab_size", default=_USUAL_DRAFT_VOCABULARY),
        taps=_read_taps(head, target.num_layers),
        tap_norm="together" if flag("norm_before_fc") else "each" if flag("fc_norm") else None,
        norm_before_residual=flag("norm_before_residual"),
        norm_output=flag("norm_output"),
    )


def _in_speculators_form(config_file: ConfigFile) -> ConfigFile:
    if config_file.has("speculators_model_type"):
        if (kind := config_file.get("speculators_model_type", kind=str)) != "eagle3":
            config_file.refuse(f"only an eagle3 draft head can be read, and this is {kind!r:.80}")
        return config_file

    names = config_file.values.get("architectures")
    if names not in _FLAT_ARCHITECTURES:
        config_file.refuse(
            f"this is no EAGLE-3 head: it has no speculators_model_type, and its architectures are {names!r:.80}, not "
            f"{_FLAT_ARCHITECTURES[0]}. Choose such a head, or the method ngram, which needs none"
        )

    nested = config_file.section("eagle_config")
    flat = config_file.values | nested.values
    translated: JsonObject = {
        "transformer_layer_config": flat,
        "draft_vocab_size": config_file.count("draft_vocab_size", "vocab_size"),
        _TAPS: config_file.values.get(_TAPS) or _as_layer_inputs(nested.get(_TAPS, kind=list, default=[])),
    }
    return ConfigFile(config_file.path, flat | translated)


def _as_layer_inputs(taps: list[int]) -> list[int]:
    """Number a flat config's taps by the layer whose input they are.

    Both trainers name the layer whose output they read, but some published heads name the layer after it.
    Nothing in the file says which. Like SGLang, we tell by the trainers' usual first tap, the output of layer 1.
    """
    counts_outputs = all(type(tap) is int for tap in taps) and taps[:1] in ([0], [1])
    return [tap + 1 for tap in taps] if counts_outputs else taps


def _read_taps(head: ConfigFile, layers: int) -> tuple[int, ...]:
    given = head.get(_TAPS, kind=list, default=[])
    taps = given or [2, layers // 2, layers - 3]
    if any(type(tap) is not int or not 0 <= tap <= layers for tap in taps):
        rule = f"from 0, the embedding, to {layers}, the output of the model's last layer"
        if given:
            head.refuse(f"{_TAPS} must give taps {rule}, not {taps!r:.80}")
        head.refuse(
            f"this file gives no {_TAPS}, and the default, [2, layers // 2, layers - 3], is {taps} for a model of "
            f"{layers} layers. Add that key, with the taps that the head was trained on: {rule}"
        )
    return tuple(taps)


def _read_layer(section: ConfigFile) -> ModelConfig:
    for name, value in _FIXED_SETTINGS.items():
        if section.has(name) and section.values[name] != value:
            section.refuse(f"a draft head's {name} must be {value!r}, not {section.values[name]!r:.80}")

    kinds = section.values.get("layer_types") or ["full_attention"]
    if kinds not in (["full_attention"], ["sliding_attention"]):
        section.refuse(f"a draft head's layer_types must be full_attention or sliding_attention, not {kinds!r:.80}")
    window = section.count("sliding_window") if kinds == ["sliding_attention"] else None

    rope = hf_config.rope_section(section, _LLAMA)
    is_llama3 = rope.get("rope_type", "type", kind=str, default="default") == "llama3"
    unscaled = {"rope_scaling": rope.values | {"rope_type": "default"}} if is_llama3 else {}
    as_moe = ConfigFile(section.path, section.values | _ONE_EXPERT | unscaled)
    try:
        layer = hf_config.read_config(as_moe, _LLAMA, windows=(window,), swiglu_alpha=1, swiglu_limit=None)
    except InconsistentConfigError as error:
        section.refuse(str(error))
    return dataclasses.replace(layer, yarn=_read_llama3_scaling(rope)) if is_llama3 else layer


def _read_llama3_scaling(rope: ConfigFile) -> Llama3Scaling:
    slow = rope.number("low_freq_factor")
    return Llama3Scaling(
        factor=rope.number("factor"),
        original_length=rope.count("original_max_position_embeddings"),
        beta_fast=rope.number("high_freq_factor", above=slow),
        beta_slow=slow,
        attention_factor=1,
    )
