"""Checkpoints on disk. Each format is a module with `fields`, for the config, and `recipes`, for the weights."""

import os
from types import ModuleType

from jax.typing import DTypeLike

from jax_moe.checkpoint import orbax
from jax_moe.checkpoint.architectures import gpt_oss, granite, original
from jax_moe.checkpoint.canonical import Recipe, shapes
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.source import locate
from jax_moe.checkpoint.tensors import Safetensors
from jax_moe.checkpoint.weights import Weights
from jax_moe.config import ModelConfig
from jax_moe.text.reply import CALL, END_OF_TEXT, RETURN
from jax_moe.text.tokenizer import Tokenizer

_HARMONY_VOCAB_SIZE = 201088
_HARMONY_STOPS = {END_OF_TEXT, RETURN, CALL}  # Some copies of generation_config.json lack the last.


def format_of(settings: ConfigFile) -> ModuleType:
    if quantization := settings.section("quantization_config").values:
        method = quantization.get("quant_method")
        if method != "mxfp4":
            settings.refuse(f"quantisation {method!r} is not supported, only mxfp4 or none")
    kind = settings.get("model_type", kind=str, default=None)
    if kind == "gpt_oss":
        return gpt_oss
    if kind == "granitemoe":
        return granite
    if kind is None and "rope_ntk_beta" in settings.values:
        return original
    settings.refuse(f"architecture {kind!r} is not supported, only gpt_oss and granitemoe")


class Checkpoint:
    """A checkpoint's config and tokenizer. Its weights are not touched, or downloaded, until they are asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._source = locate(source)
        self.folder = self._source.folder
        self.is_orbax = orbax.is_one(self.folder)
        self.settings = ConfigFile.read(self.folder / "config.json")
        self.format = format_of(self.settings)
        fields = self.format.fields(self.settings)
        try:
            self.config = ModelConfig(**fields)
        except ValueError as error:
            self.settings.refuse(str(error))
        self.seeded = "jax_moe_seeded" in self.settings.values
        self.claims_packed = self.format is original or bool(self.settings.section("quantization_config").values)
        self.tokenizer = Tokenizer.read(self.folder, self._stop_ids())

    def _stop_ids(self) -> frozenset[int]:
        ids = self.settings.token_ids("eos_token_id")
        if (path := self.folder / "generation_config.json").is_file():
            ids |= ConfigFile.read(path).token_ids("eos_token_id")
        if self.config.vocab_size == _HARMONY_VOCAB_SIZE:
            ids |= _HARMONY_STOPS
        return frozenset(ids)

    def weights(self, dtype: DTypeLike | None, experts: range | None = None) -> Weights:
        """In `dtype`, or else as stored; with those experts, or else all."""
        self._source.fetch_weights(self.is_orbax)
        tensors = orbax.Arrays(self.folder) if self.is_orbax else Safetensors(self.folder)
        # The tensors decide: unpacked fine-tunes often keep the quantization_config of their base.
        packed = any(name.endswith("blocks") for name in tensors.stored)
        recipes = self.format.recipes(self.settings, self.config, packed)
        if self.is_orbax:  # Stored in the canonical layout already.
            recipes = {
                name: Recipe({name: s}, fold=recipes[name].fold) for name, s in shapes(self.config, packed).items()
            }
        return Weights(recipes, tensors, dtype, experts)
