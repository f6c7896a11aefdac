"""A checkpoint, in whichever layout and format it is."""

import os

from jax_moe.checkpoint import orbax
from jax_moe.checkpoint.architectures import layout_of
from jax_moe.checkpoint.architectures.base import Architecture
from jax_moe.checkpoint.canonical import TensorSpec, tensor_specs
from jax_moe.checkpoint.config_file import CONFIG, ConfigFile
from jax_moe.checkpoint.recipe import Recipe
from jax_moe.checkpoint.shards import Safetensors
from jax_moe.checkpoint.source import locate
from jax_moe.checkpoint.weights import Weights
from jax_moe.text.tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"
SEEDED_MARK = "jax_moe_seeded"  # In the config of a checkpoint that was made for a benchmark.


class Checkpoint:
    """A checkpoint's config and tokenizer. Its weights are not touched, or downloaded, until they are asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._source = locate(source)
        self.folder = self._source.folder
        self.is_orbax = orbax.has_manifest(self.folder)

        self.config_file = ConfigFile.read(self.folder / CONFIG)
        self.layout = layout_of(self.config_file)
        self.config = self.layout.config
        self.claims_packed = self.layout.claims_packed
        self.seeded = SEEDED_MARK in self.config_file.values

        self.tokenizer = Tokenizer.read(self.folder, self._stop_ids())

    @property
    def opens_in_transformers(self) -> bool:
        return isinstance(self.layout, Architecture) and not self.is_orbax

    def _stop_ids(self) -> frozenset[int]:
        ids = self.layout.stop_ids() | self.config_file.token_ids("eos_token_id")
        if (self.folder / GENERATION_CONFIG).is_file():
            ids |= ConfigFile.read(self.folder / GENERATION_CONFIG).token_ids("eos_token_id")
        return frozenset(ids)

    def weights(self) -> Weights:
        self._source.fetch_weights(self.is_orbax)
        tensors = orbax.OrbaxTensors(self.folder) if self.is_orbax else Safetensors(self.folder)
        specs = tensor_specs(self.config, self.layout.is_packed(tensors.stored))

        def recipe_of(spec: TensorSpec) -> Recipe:
            recipe = self.layout.recipe(spec)
            if self.is_orbax:  # It stores the canonical tensors, but with no constant folded in.
                return Recipe({spec.name: spec.shape}, fold=recipe.fold)
            return recipe

        return Weights(specs, recipe_of, tensors)
