"""What the loader needs to know about a family of checkpoints."""

import abc
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.checkpoint.architectures import hf_config
from jax_moe.checkpoint.canonical import Shape, TensorSpec
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.config import InconsistentConfigError, ModelConfig
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

Array = jax.Array | np.ndarray  # Loading works on the device, and converting on the host.

# The modules that have the same name in every architecture of `transformers`.
_MODULES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "moe_norm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class Recipe:
    """How one of the model's tensors is made from stored ones: it is `fold(join(parts))`."""

    parts: Mapping[str, Shape]  # The stored tensors, by name.
    join: Callable[[Sequence[Array]], Array] = lambda parts: parts[0]  # It only rearranges values.
    split: Callable[[Array], Sequence[Array]] = lambda tensor: [tensor]  # The inverse of `join`.
    fold: Callable[[jax.Array], jax.Array] = lambda tensor: tensor  # It applies a multiplier, and so rounds.
    constant: tuple[float, ...] | None = None  # The values that stand in for a tensor that the architecture lacks.


def constant(shape: Shape, *values: float) -> Recipe:
    """Return the recipe for a tensor that the architecture lacks. The values repeat along its last axis."""
    return Recipe(parts={}, join=lambda _: np.resize(np.array(values, np.float32), shape), constant=values)


def name_in_layer(layer: int | None, name: str) -> str:
    return name if layer is None else f"model.layers.{layer}.{name}"


class Architecture(abc.ABC):
    """How a family of checkpoints spells a model's settings in config.json, and its tensors in safetensors files."""

    defaults: ClassVar[hf_config.Defaults]
    moe_module: ClassVar[str]  # The name of a layer's MoE module in `transformers`.
    stores_experts_inputs_first: ClassVar[bool]  # Whether dense experts are [experts, inputs, outputs].
    has_gate_before_up: ClassVar[bool]  # Whether `gate_up` is stored as two halves, and not interleaved.
    has_transformers_names: ClassVar[bool] = True

    def __init__(self, config_file: ConfigFile) -> None:
        self.config_file = config_file
        try:
            self.config = self._read_config()
        except InconsistentConfigError as error:
            config_file.refuse(str(error))

    @abc.abstractmethod
    def _read_config(self) -> ModelConfig: ...

    @staticmethod
    @abc.abstractmethod
    def config_values(config: ModelConfig, packed: bool) -> JsonObject:
        """Return the config.json with which a loaded model is saved."""

    @classmethod
    def module_name(cls, module: str, layer: int | None) -> str:
        """Return the full name in `transformers` of one of the model's modules, such as "q" or "router"."""
        return name_in_layer(layer, _MODULES.get(module, f"{cls.moe_module}.{module}"))

    def recipe(self, spec: TensorSpec) -> Recipe:
        """Return how to make a tensor from the stored ones. A subclass adds the sinks and the experts."""
        modules = spec.modules(self.config)
        parts = {f"{self.module_name(module, spec.layer)}.{spec.kind}": shape for module, shape in modules.items()}
        if len(parts) == 1:
            return Recipe(parts)

        boundaries = list(itertools.accumulate(self.config.qkv_sizes[:2]))
        return Recipe(parts, join=jnp.concatenate, split=lambda qkv: jnp.split(qkv, boundaries))

    @property
    def claims_packed(self) -> bool:
        """Whether the config announces MXFP4 experts."""
        return bool(self.config_file.section("quantization_config").values)

    def is_packed(self, stored: Collection[str]) -> bool:
        """Return whether the stored experts are in MXFP4. Unpacked fine-tunes often still claim so in their config."""
        return any(name.endswith("blocks") for name in stored)

    @property
    def ties_embeddings(self) -> bool:
        """Whether the embedding stands in for a head that is not stored, and the reverse."""
        return self.config_file.get("tie_word_embeddings", kind=bool, default=False)

    def multipliers(self) -> dict[str, float]:
        """Return the constants that `recipe` folds into matrices, by the matrix's name, such as "q" or "down"."""
        return {}

    def stop_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Return the tokens that end a reply, even where the checkpoint's settings leave them out."""
        return frozenset()
