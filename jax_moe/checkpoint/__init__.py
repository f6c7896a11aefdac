"""Checkpoints on disk. Each format is a module with `fields`, for the config, and `recipes`, for the weights."""

import os
from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp

from jax_moe.checkpoint import granite, huggingface, original
from jax_moe.checkpoint.canonical import Recipe, is_packed
from jax_moe.checkpoint.settings import Settings
from jax_moe.checkpoint.source import locate
from jax_moe.checkpoint.tensors import Tensors
from jax_moe.config import ModelConfig
from jax_moe.tokenizer import Tokenizer

_HARMONY_VOCAB_SIZE = 201088
# <|endoftext|>, <|return|> and <|call|>. Some copies of generation_config.json lack the last.
_HARMONY_STOPS = {199999, 200002, 200012}


def _format(settings: Settings) -> ModuleType:
    if quantization := settings.section("quantization_config").values:
        method = quantization.get("quant_method")
        if method != "mxfp4":
            settings.refuse(f"quantisation {method!r} is not supported, only mxfp4 or none")
    kind = settings.get("model_type", kind=str, default=None)
    if kind == "gpt_oss":
        return huggingface
    if kind == "granitemoe":
        return granite
    if kind is None and "rope_ntk_beta" in settings.values:
        return original
    settings.refuse(f"architecture {kind!r} is not supported, only gpt_oss and granitemoe")


class Weights:
    """The canonical tree, read one tensor at a time. Every name, shape and dtype is checked before any is read."""

    def __init__(self, recipes: dict[str, Recipe], tensors: Tensors, dtype: jnp.dtype) -> None:
        self._recipes, self._tensors, self._dtype = recipes, tensors, dtype
        for name, recipe in self._recipes.items():
            for part, shape in recipe.parts.items():
                tensors.check(part, shape, is_packed(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __getitem__(self, name: str) -> jax.Array:
        parts, make = self._recipes[name]
        tensor = make(*(self._tensors.read(part, self._dtype) for part in parts))
        return tensor if is_packed(name) else jnp.asarray(tensor, self._dtype)


class Checkpoint:
    """A checkpoint's config and tokenizer. Its weights are not touched, or downloaded, until they are asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._source = locate(source)
        self._settings = Settings.read(self._source.folder / "config.json")
        self._format = _format(self._settings)
        fields = self._format.fields(self._settings)
        try:
            self.config = ModelConfig(**fields)
        except ValueError as error:
            self._settings.refuse(str(error))
        self.seeded = "jax_moe_seeded" in self._settings.values
        self.tokenizer = Tokenizer.read(self._source.folder, self._stop_ids())

    def _stop_ids(self) -> frozenset[int]:
        ids = self._settings.token_ids("eos_token_id")
        if (path := self._source.folder / "generation_config.json").is_file():
            ids |= Settings.read(path).token_ids("eos_token_id")
        if self.config.vocab_size == _HARMONY_VOCAB_SIZE:
            ids |= _HARMONY_STOPS
        return frozenset(ids)

    def weights(self, dtype: jnp.dtype) -> Weights:
        self._source.fetch_weights()
        tensors = Tensors(self._source.folder)
        return Weights(self._format.recipes(self._settings, self.config, tensors), tensors, dtype)
