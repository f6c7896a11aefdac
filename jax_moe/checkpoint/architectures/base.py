"""What the loader needs to know about a family of checkpoints."""

import abc
from collections.abc import Collection
from typing import ClassVar

from jax_moe.checkpoint.architectures import common
from jax_moe.checkpoint.architectures.recipe import Recipe
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.config import InconsistentConfigError, ModelConfig
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject


class Layout(abc.ABC):
    """One way to spell a model's settings in config.json, and its tensors in safetensors files."""

    def __init__(self, config_file: ConfigFile) -> None:
        self.config_file = config_file
        try:
            self.config = self._read_config()
        except InconsistentConfigError as error:
            config_file.refuse(str(error))

    @abc.abstractmethod
    def _read_config(self) -> ModelConfig: ...

    @abc.abstractmethod
    def recipe(self, spec: TensorSpec) -> Recipe:
        """How that tensor of the model is made from the stored ones."""

    @property
    def claims_packed(self) -> bool:
        """Whether the config announces MXFP4 experts."""
        return bool(self.config_file.section("quantization_config").values)

    @property
    def ties_embeddings(self) -> bool:
        """Whether the embedding and the head stand in for each other. Where both are stored, each is itself."""
        return self.config_file.get("tie_word_embeddings", kind=bool, default=False)

    def is_packed(self, stored: Collection[str]) -> bool:
        """The stored tensors decide: unpacked fine-tunes often keep the quantization_config of their base."""
        return any(name.endswith("blocks") for name in stored)

    def adapter_factors(self) -> dict[str, float]:
        """The constants that `recipe` multiplies into matrices, by their `lora.TARGETS` name or their role."""
        return {}

    def stop_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The tokens that end a reply, even where the checkpoint's settings leave them out."""
        return frozenset()


class Architecture(Layout):
    """A family's layout in `transformers`, which is the one that we also write."""

    defaults: ClassVar[common.Defaults]
    moe_module: ClassVar[str]  # Its name within a layer, after which PEFT names the experts and the router.
    stores_experts_inputs_first: ClassVar[bool]  # Whether dense experts are [experts, inputs, outputs].
    has_gate_before_up: ClassVar[bool]  # Whether an expert's first matrix has them in two halves, and not in turn.

    def check_settings(self) -> None:
        """Refuse a config that means something else to `transformers` than to us."""
        common.check_settings(self.config_file, self.config, self.defaults)

    @staticmethod
    @abc.abstractmethod
    def config_values(config: ModelConfig, packed: bool) -> JsonObject:
        """The config.json of a loaded model."""
