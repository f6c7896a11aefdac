"""Granite MoE, which is GPT-OSS's architecture with other constants: they are folded into the weights."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_moe.checkpoint.architectures import hf_config
from jax_moe.checkpoint.architectures.base import Architecture, Array, Recipe, constant, name_in_layer
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import MAX_LAYERS
from jax_moe.config import ModelConfig
from jax_moe.textfile import JsonObject

MODEL_TYPE = "granitemoe"

_NO_SINK = -(2.0**30)  # Exact in every dtype.
_GATE_AND_UP_BIAS = (0.0, -1.0)  # GPT-OSS adds one to `up`, and this takes it away.


class Granite(Architecture):
    defaults = hf_config.Defaults(top_k=2, norm_eps=1e-6, rope_theta=10_000.0, rope={})
    moe_module = "block_sparse_moe"
    stores_experts_inputs_first = False
    has_gate_before_up = True

    def _read_config(self) -> ModelConfig:
        file = self.config_file
        if file.get("hidden_act", kind=str, default="silu") != "silu":
            file.refuse("Granite is supported only with hidden_act silu")
        if file.get("attention_bias", kind=bool, default=False):
            file.refuse("Granite is supported only without attention_bias")

        num_layers = file.count("num_hidden_layers", most=MAX_LAYERS)
        windows = (None,) * num_layers
        return hf_config.read_config(file, self.defaults, windows=windows, swiglu_alpha=1.0, swiglu_limit=None)

    def is_packed(self, stored: Collection[str]) -> bool:
        return False

    def recipe(self, spec: TensorSpec) -> Recipe:
        recipe = self._unscaled_recipe(spec)
        multiplier: ArrayLike
        if spec.role == "qkv":
            per_module = np.array([self.multipliers()["q"], 1, 1], np.float32)
            multiplier = np.repeat(per_module, self.config.qkv_sizes)[:, None]
        elif spec.role in ("embedding", "head", "out", "experts.down"):
            multiplier = self.multipliers()[spec.role.removeprefix("experts.")]
        else:
            return recipe
        return dataclasses.replace(recipe, fold=functools.partial(_scaled, multiplier))

    def _unscaled_recipe(self, spec: TensorSpec) -> Recipe:
        experts = self.config.num_experts
        hidden = self.config.hidden_size
        intermediate = self.config.intermediate_size

        match spec.role:
            case "qkv_bias" | "out_bias" | "router_bias" | "experts.down_bias":
                return constant(spec.shape, 0)
            case "sinks":
                return constant(spec.shape, _NO_SINK)
            case "router":
                name = name_in_layer(spec.layer, "block_sparse_moe.router.layer.weight")
                return Recipe({name: spec.shape})
            case "experts.gate_up":
                name = name_in_layer(spec.layer, "block_sparse_moe.input_linear.weight")
                return Recipe({name: (experts, 2 * intermediate, hidden)}, join=_interleaved, split=_in_halves)
            case "experts.gate_up_bias":
                return constant(spec.shape, *_GATE_AND_UP_BIAS)
            case "experts.down":
                name = name_in_layer(spec.layer, "block_sparse_moe.output_linear.weight")
                parts = {name: (experts, hidden, intermediate)}
                return Recipe(parts, join=lambda stored: stored[0].mT, split=lambda down: [down.mT])
            case _:
                return super().recipe(spec)

    def multipliers(self) -> dict[str, float]:
        file = self.config_file
        residual = file.number("residual_multiplier", default=1)
        return {
            # Granite's multiplier replaces the usual 1 / sqrt(head_dim), which our attention applies.
            "q": file.number("attention_multiplier", default=1) * math.sqrt(self.config.head_dim),
            "out": residual,
            "down": residual,
            "embedding": file.number("embedding_multiplier", default=1),
            "head": 1 / file.number("logits_scaling", default=1),
        }

    @staticmethod
    def config_values(config: ModelConfig, packed: bool) -> JsonObject:
        # A loaded model's weights have the multipliers in them already.
        return hf_config.config_values(config) | {
            "architectures": ["GraniteMoeForCausalLM"],
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "logits_scaling": 1.0,
            "attention_multiplier": config.head_dim**-0.5,
        }


@jax.jit
def _scaled(multiplier: ArrayLike, weight: jax.Array) -> jax.Array:
    return (weight.astype(jnp.float32) * multiplier).astype(weight.dtype)


@jax.jit
def _interleaved(stored: Sequence[Array]) -> Array:
    """Rearrange [experts, gate then up, hidden] into [experts, hidden, gate and up interleaved]."""
    experts, _, hidden = stored[0].shape
    halves = stored[0].reshape(experts, 2, -1, hidden)
    return halves.transpose(0, 3, 2, 1).reshape(experts, hidden, -1)


def _in_halves(gate_up: Array) -> list[Array]:
    gate = gate_up[..., ::2]
    up = gate_up[..., 1::2]
    return [jnp.concatenate([gate, up], axis=-1).mT]
