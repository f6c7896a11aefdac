"""What an adapter's folder holds, and PEFT's names for it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from jax_moe.checkpoint.architectures import ARCHITECTURES
from jax_moe.checkpoint.parameters import Parameter, parameter_for
from jax_moe.config import ModelConfig
from jax_moe.model.lora import HEAD, HostAdapter, Site

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
BASE_HEAD = f"{PREFIX}lm_head.base_layer.weight"
FACTORS = "jax_moe_factors"  # In the metadata of the weights: the `Base.factors` that the adapter was trained under.

THEIR_NAMES = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "out": "o_proj",
    "gate_up": "gate_up_proj",
    "down": "down_proj",
    "router": "weight",
}


@dataclass(frozen=True)
class Contents:
    """An adapter on the host."""

    low_rank: dict[Site, HostAdapter] = field(default_factory=dict)
    # PEFT's `modules_to_save`: weights that replace the base's. No constant of the architecture is folded into them.
    whole: dict[Parameter, np.ndarray] = field(default_factory=dict)
    base_head: np.ndarray | None = None  # PEFT stores the head's own matrix beside an adapter on it, changed or not.

    def replacements(self, config: ModelConfig, is_tied: bool) -> dict[Parameter, np.ndarray]:
        """Return the weights that take the place of the base's. PEFT writes over a tied head's embedding too."""
        if self.base_head is None:
            return self.whole
        roles = ("head", "embedding") if is_tied else ("head",)
        return {parameter_for(config, role): self.base_head for role in roles} | self.whole

    def without_same_head(self, is_the_bases: Callable[[np.ndarray], bool]) -> "Contents":
        """Leave out PEFT's copy of the head if it changes nothing."""
        return replace(self, base_head=None) if self.base_head is not None and is_the_bases(self.base_head) else self

    def add_to(self, digest: "hashlib._Hash") -> None:
        """Files of results store this digest, so what goes into it must not change."""
        for site, adapter in self.low_rank.items():
            digest.update(repr((*site, adapter.alpha)).encode() + adapter.a.tobytes() + adapter.b.tobytes())
        for parameter, values in self.whole.items():
            digest.update(parameter.name.encode() + values.tobytes())
        if self.base_head is not None:
            digest.update(self.base_head.tobytes())


def module_of(config: ModelConfig, site: Site) -> str:
    """Return the name, in `transformers`, of the module that holds the matrix."""
    if site == HEAD:
        return "lm_head"
    layer = f"model.layers.{site.layer}"
    if is_parameter(site):
        return f"{layer}.{ARCHITECTURES[config.model_type].moe_module}.{'experts' if site.per_expert else 'router'}"
    return f"{layer}.self_attn.{THEIR_NAMES[site.matrix]}"


def is_parameter(site: Site) -> bool:
    """Return whether PEFT must adapt the matrix as a parameter, because its module is no linear layer."""
    return site.per_expert or site.matrix == "router"


def target_of(config: ModelConfig, site: Site) -> str:
    """Return the name, in `transformers`, of the module or the parameter that is adapted."""
    module = module_of(config, site)
    return f"{module}.{THEIR_NAMES[site.matrix]}" if is_parameter(site) else module


def factor_names(module: str) -> tuple[str, str]:
    """Return the names of a module's A and B in the file."""
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def their_columns(config: ModelConfig, site: Site, outputs: int) -> np.ndarray:
    """Return where `transformers` has each of an expert's outputs. We have the gate and `up` in turn."""
    columns = np.arange(outputs)
    if site.matrix == "gate_up" and ARCHITECTURES[config.model_type].has_gate_before_up:
        return columns.reshape(2, -1).T.reshape(-1)
    return columns
