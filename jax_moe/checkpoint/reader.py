"""Opening a checkpoint of any architecture and format."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Collection

from jax_moe.checkpoint.architectures import architecture_of, hf_config
from jax_moe.checkpoint.architectures.base import Recipe
from jax_moe.checkpoint.canonical import TensorSpec, tensor_specs
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG, CONFIG, ConfigFile
from jax_moe.checkpoint.formats import orbax
from jax_moe.checkpoint.formats.peft import AdapterWeights, StoredAdapter
from jax_moe.checkpoint.formats.shards import Safetensors, shards_of
from jax_moe.checkpoint.storage.source import Source, locate
from jax_moe.checkpoint.weights import CheckpointWeights
from jax_moe.model.lora import HEAD
from jax_moe.model.lora.low_rank import Base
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

        self.folder = self._source.folder
        self.is_orbax = orbax.has_manifest(self.folder)

        self.config_file = ConfigFile.read(self.folder / CONFIG)
        self.architecture = architecture_of(self.config_file)
        self.config = self.architecture.config
        self.claims_packed = self.architecture.claims_packed
        self.seeded = SEEDED_MARK in self.config_file.values
        self.opens_in_transformers = self.architecture.has_transformers_names and not self.is_orbax
        if self.opens_in_transformers:
            hf_config.check_settings(self.config_file, self.config, self.architecture.defaults)

        self.tokenizer = self._read_tokenizer()
        multipliers = self.architecture.multipliers()
        are_all_one = bool(multipliers) and all(math.isclose(each, 1) for each in multipliers.values())
        self.base = Base(self._source.name, revision, multipliers, self.is_orbax and are_all_one)

    def weights(self) -> CheckpointWeights:
        self._source.fetch_weights(self.is_orbax)
        tensors = (
            orbax.OrbaxTensors(self.folder)
            if self.is_orbax
            else Safetensors(self.folder, shards_of(self.folder, self.config_file))
        )

        specs = tensor_specs(self.config, self.architecture.is_packed(tensors.stored))
        return CheckpointWeights({spec: self._recipe(spec, tensors.stored) for spec in specs}, tensors)

    def adapter_weights(self) -> AdapterWeights:
        """Read the adapter, if there is one. It takes the place of any other that lies beside the base's weights."""
        if self.adapter is None:
            return AdapterWeights()

        weights = self.adapter.weights(self.config, self.base)
        if self._source.has_adapter and self._source.folder != self.adapter.folder:
            replaced = StoredAdapter(self._source).weights(self.config, self.base)
            if left_out := replaced.low_rank.keys() - weights.low_rank.keys():
                site = min(left_out)
                matrix = "the head" if site == HEAD else f"{site.matrix} in layer {site.layer}"
                self.adapter.settings.refuse(
                    f"it cannot take the place of the adapter in {self._source.name}, which also adapts {matrix}: "
                    "merge that one into its base first"
                )
        return weights

    def fingerprint(self) -> str:
        """Return a digest that tells a fine-tuned model from its base, in any folder. Files of results store it."""
        settings = [self.config_file.values, self.tokenizer.digest, sorted(self.tokenizer.stop_ids)]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for sample in self.weights().samples():
            digest.update(sample.tobytes())
        self.adapter_weights().add_to(digest)
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]

    def _recipe(self, spec: TensorSpec, stored: Collection[str]) -> Recipe:
        recipe = self.architecture.recipe(spec)
        if self.is_orbax:  # Our format stores the canonical tensors, but with no multiplier folded in.
            return Recipe({spec.name: spec.shape}, fold=recipe.fold, constant=recipe.constant)

        is_stored = all(name in stored for name in recipe.parts)
        if not is_stored and self.architecture.ties_embeddings and spec.role in _TIED_TO:
            other = self.architecture.recipe(dataclasses.replace(spec, role=_TIED_TO[spec.role]))
            return Recipe(other.parts, fold=recipe.fold)
        return recipe

    def _read_tokenizer(self) -> Tokenizer:
        stop_ids = self.config_file.token_ids("eos_token_id")
        if (self.folder / GENERATION_CONFIG).is_file():
            stop_ids |= ConfigFile.read(self.folder / GENERATION_CONFIG).token_ids("eos_token_id")

        folder = self.folder
        if self.adapter and (self.adapter.folder / "tokenizer.json").is_file():  # The one that its trainer used.
            folder = self.adapter.folder
        tokenizer = Tokenizer.read(folder, frozenset(stop_ids))

        left_out = self.architecture.stop_ids(tokenizer) - stop_ids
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
        architecture_of(ConfigFile.read(base.folder / CONFIG))
    except ValueError as error:  # Trainers name the copy that they quantised, as with bitsandbytes.
        adapter.settings.refuse(f"its base model cannot be read: {error}; {hint}")
    return base
