"""A checkpoint, in whichever layout and format it is."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Collection

from jax_moe.checkpoint.architectures import layout_of
from jax_moe.checkpoint.architectures.base import Architecture
from jax_moe.checkpoint.architectures.recipe import Recipe
from jax_moe.checkpoint.canonical import TensorSpec, tensor_specs
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG, CONFIG, ConfigFile
from jax_moe.checkpoint.formats import orbax
from jax_moe.checkpoint.formats.peft import Contents, StoredAdapter
from jax_moe.checkpoint.formats.shards import Safetensors, shards_of
from jax_moe.checkpoint.storage.source import Source, locate
from jax_moe.checkpoint.weights import Weights
from jax_moe.model.lora import HEAD
from jax_moe.model.low_rank import Base
from jax_moe.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

GENERATION_CONFIG = "generation_config.json"
SEEDED_MARK = "jax_moe_seeded"  # In the config of a checkpoint that was made for a benchmark.
_FINGERPRINT_LENGTH = 16
_TIED_TO = {"embedding": "head", "head": "embedding"}


class Checkpoint:
    """A checkpoint's config and tokenizer. Its weights are not touched, or downloaded, until they are asked for."""

    def __init__(self, source: Location, revision: str | None = None, adapter: Location | None = None) -> None:
        self.name = os.fspath(source)
        self._source = locate(source, revision)
        self.adapter = _adapter_for(self._source, adapter)
        if self.adapter and not self._source.has_model:
            name, revision = self.adapter.base
            self._source = _locate_base(name, revision, self.adapter)

        # A trainer leaves the tokenizer that it used beside its adapter.
        has_tokenizer = self.adapter and (self.adapter.folder / "tokenizer.json").is_file()
        self._tokenizer_folder = self.adapter.folder if self.adapter and has_tokenizer else self._source.folder

        self.folder = self._source.folder
        self.is_orbax = orbax.has_manifest(self.folder)

        self.config_file = ConfigFile.read(self.folder / CONFIG)
        self.layout = layout_of(self.config_file)
        self.config = self.layout.config
        self.claims_packed = self.layout.claims_packed
        self.seeded = SEEDED_MARK in self.config_file.values
        if isinstance(self.layout, Architecture) and not self.is_orbax:
            self.layout.check_settings()

        self.tokenizer = self._read_tokenizer()
        factors = self.layout.adapter_factors()
        is_saved = self.is_orbax and bool(factors) and all(math.isclose(factor, 1) for factor in factors.values())
        self.base = Base(self._source.name, revision, factors, is_saved)

    @property
    def opens_in_transformers(self) -> bool:
        return isinstance(self.layout, Architecture) and not self.is_orbax

    def weights(self) -> Weights:
        self._source.fetch_weights(self.is_orbax)
        tensors = (
            orbax.OrbaxTensors(self.folder)
            if self.is_orbax
            else Safetensors(self.folder, shards_of(self.folder, self.config_file))
        )

        specs = tensor_specs(self.config, self.layout.is_packed(tensors.stored))
        return Weights({spec: self._recipe(spec, tensors.stored) for spec in specs}, tensors)

    def adapter_contents(self) -> Contents:
        """Read the adapter, if there is one. It takes the place of any other that lies beside the base's weights."""
        if self.adapter is None:
            return Contents()

        contents = self.adapter.contents(self.config, self.base)
        if self._source.has_adapter and self._source.folder != self.adapter.folder:
            replaced = StoredAdapter(self._source).contents(self.config, self.base)
            if left_out := replaced.low_rank.keys() - contents.low_rank.keys():
                site = min(left_out)
                matrix = "the head" if site == HEAD else f"{site.matrix} in layer {site.layer}"
                self.adapter.settings.refuse(
                    f"it cannot take the place of the adapter in {self._source.name}, which also adapts {matrix}: "
                    "merge that one into its base first"
                )
        return contents

    def fingerprint(self) -> str:
        """Tells a fine-tuned model from its base, wherever either is kept. Files of results store it."""
        settings = [self.config_file.values, self.tokenizer.digest, sorted(self.tokenizer.stop_ids)]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for sample in self.weights().samples():
            digest.update(sample.tobytes())
        self.adapter_contents().add_to(digest)
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]

    def _recipe(self, spec: TensorSpec, stored: Collection[str]) -> Recipe:
        recipe = self.layout.recipe(spec)
        if self.is_orbax:  # It stores the canonical tensors, but with no constant folded in.
            return Recipe({spec.name: spec.shape}, fold=recipe.fold, constant=recipe.constant)

        is_stored = all(name in stored for name in recipe.parts)
        if not is_stored and self.layout.ties_embeddings and spec.role in _TIED_TO:
            other = self.layout.recipe(dataclasses.replace(spec, role=_TIED_TO[spec.role]))
            return Recipe(other.parts, fold=recipe.fold)
        return recipe

    def _read_tokenizer(self) -> Tokenizer:
        stop_ids = self.config_file.token_ids("eos_token_id")
        if (self.folder / GENERATION_CONFIG).is_file():
            stop_ids |= ConfigFile.read(self.folder / GENERATION_CONFIG).token_ids("eos_token_id")
        tokenizer = Tokenizer.read(self._tokenizer_folder, frozenset(stop_ids))

        left_out = self.layout.stop_ids(tokenizer) - stop_ids
        if left_out:
            tokenizer = dataclasses.replace(tokenizer, stop_ids=left_out | stop_ids)
        return tokenizer


def locate_adapter(location: Location) -> StoredAdapter:
    source = locate(location)
    if not source.has_adapter:
        raise FileNotFoundError(f"{location} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    return StoredAdapter(source)


def _adapter_for(source: Source, given: Location | None) -> StoredAdapter | None:
    if given is None:
        return StoredAdapter(source) if source.has_adapter else None
    if not source.has_model:
        raise ValueError(f"{source.name} holds an adapter already: give its base model, to load another on that")
    return locate_adapter(given)


def _locate_base(name: str, revision: str | None, adapter: StoredAdapter) -> Source:
    hint = "load(base, adapter=...) takes it from elsewhere"
    try:
        base = locate(name, revision)
    except OSError as error:
        raise type(error)(f"cannot open the base model that {adapter.settings.path} names: {error}; {hint}") from error

    if not base.has_model:
        adapter.settings.refuse(f"its base model {name} is an adapter too")
    try:
        layout_of(ConfigFile.read(base.folder / CONFIG))
    except ValueError as error:  # Trainers name the copy that they quantised, as with bitsandbytes.
        adapter.settings.refuse(f"its base model cannot be read: {error}; {hint}")
    return base
