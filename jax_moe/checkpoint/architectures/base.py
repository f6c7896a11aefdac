"""What the loader needs to know about a family of checkpoints."""

import abc
from collections.abc import Collection

from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.recipe import Recipe
from jax_moe.config import InconsistentConfigError, ModelConfig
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

    def is_packed(self, stored: Collection[str]) -> bool:
        """The stored tensors decide: unpacked fine-tunes often keep the quantization_config of their base."""
        return any(name.endswith("blocks") for name in stored)

    def stop_ids(self) -> set[int]:
        """The tokens that end a reply, even where the checkpoint's settings leave them out."""
        return set()


class Architecture(Layout):
    """A family's layout in `transformers`, which is the one that we also write."""

    @staticmethod
    @abc.abstractmethod
    def config_values(config: ModelConfig, packed: bool) -> JsonObject:
        """The config.json of a loaded model."""
