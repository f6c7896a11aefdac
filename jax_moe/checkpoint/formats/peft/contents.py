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
MULTIPLIERS = "jax_moe_factors"  # In the file's metadata: the multipliers of the base that it was trained on.

# PEFT adapts these matrices as parameters, because their modules are not linear layers.
PARAMETER_NAMES = {"gate_up": "gate_up_proj", "down": "down_proj", "router": "weight"}


@dataclass(frozen=True)
class AdapterWeights:
    """An adapter on the host."""

    low_rank: dict[Site, HostAdapter] = field(default_factory=dict)
    # PEFT's `modules_to_save`: weights that replace the base's. No multiplier of the architecture is folded into them.
    saved_whole: dict[Parameter, np.ndarray] = field(default_factory=dict)
    base_head: np.ndarray | None = None  # PEFT stores the head's own matrix beside an adapter on it, changed or not.

    def replacements(self, config: ModelConfig, is_tied: bool) -> dict[Parameter, np.ndarray]:
        """Return the weights that take the place of the base's. PEFT writes over a tied head's embedding too."""
        if self.base_head is None:
            return self.saved_whole
        roles = ("head", "embedding") if is_tied else ("head",)
        return {parameter_for(config, role): self.base_head for role in roles} | self.saved_whole

    def without_unchanged_head(self, is_unchanged: Callable[[np.ndarray], bool]) -> "AdapterWeights":
        """Leave out PEFT's copy of the head if it changes nothing."""
        return replace(self, base_head=None) if self.base_head is not None and is_unchanged(self.base_head) else self

    def add_to(self, digest: "hashlib._Hash") -> None:
        """Hash the adapter. Files of results store the digest, so what goes into it must not change."""
        for site, adapter in self.low_rank.items():
            digest.update(repr((*site, adapter.alpha)).encode() + adapter.a.tobytes() + adapter.b.tobytes())
        for parameter, values in self.saved_whole.items():
            digest.update(parameter.name.encode() + values.tobytes())
        if self.base_head is not None:
            digest.update(self.base_head.tobytes())


def module_of(config: ModelConfig, site: Site) -> str:
    """Return the name, in `transformers`, of the module that holds the matrix."""
    module = "experts" if site.per_expert else site.matrix
    return ARCHITECTURES[config.model_type].module_name(module, None if site == HEAD else site.layer)


def is_parameter(site: Site) -> bool:
    return site.matrix in PARAMETER_NAMES


def target_of(config: ModelConfig, site: Site) -> str:
    """Return the name, in `transformers`, of the module or the parameter that is adapted."""
    module = module_of(config, site)
    return f"{module}.{PARAMETER_NAMES[site.matrix]}" if is_parameter(site) else module


def pair_names(module: str) -> tuple[str, str]:
    """Return the names of a module's A and B in the file."""
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def site_sizes(config: ModelConfig, site: Site) -> tuple[int, int]:
    """Return the inputs and the outputs of the adapted matrix."""
    (*_, inputs, _), (*_, outputs) = site.shapes(config, rank=1)
    return inputs, outputs


def peft_columns(config: ModelConfig, site: Site, outputs: int) -> np.ndarray:
    """Return where `transformers` has each of an expert's outputs. We interleave the gate and `up`."""
    columns = np.arange(outputs)
    if site.matrix == "gate_up" and ARCHITECTURES[config.model_type].has_gate_before_up:
        return columns.reshape(2, -1).T.reshape(-1)
    return columns
