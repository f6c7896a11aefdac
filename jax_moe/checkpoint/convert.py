"""Rewriting a checkpoint in the other format, or with its adapter merged in. No other value changes."""

import dataclasses
import logging
import os
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge.experts import unpacked
from jax_moe.checkpoint import writing
from jax_moe.checkpoint.architectures import architecture_of
from jax_moe.checkpoint.architectures.base import Architecture
from jax_moe.checkpoint.canonical import TensorSpec, by_shard, tensor_specs
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats import orbax, peft, shards
from jax_moe.checkpoint.formats.peft import AdapterWeights
from jax_moe.checkpoint.merging import Updates
from jax_moe.checkpoint.parameters import Parameter
from jax_moe.checkpoint.reader import GENERATION_CONFIG, Checkpoint
from jax_moe.checkpoint.storage.staging import Stage, staged
from jax_moe.checkpoint.weights import CheckpointWeights
from jax_moe.config import ModelConfig
from jax_moe.distributed.ranks import SingleRank

logger = logging.getLogger(__name__)

_COPIED_FILES = (GENERATION_CONFIG, "special_tokens_map.json")


def convert(
    source: str,
    target: str | os.PathLike[str],
    to: Literal["orbax", "safetensors"] | None,
    adapter: str | None = None,
    dequantize: bool = False,
    merged_dtype: Literal["float32", "bfloat16"] | None = None,
) -> None:
    """Write `source` to `target`. By default, Orbax and adapted models become safetensors, and the others Orbax."""
    checkpoint = Checkpoint(source, adapter=adapter)
    if to is None:
        to = "safetensors" if checkpoint.is_orbax or checkpoint.adapter else "orbax"
    if merged_dtype and not checkpoint.adapter:
        raise ValueError(f"--merged-dtype is for the matrices that take an adapter, but {source} has none")

    with staged(target, SingleRank()) as stage:
        folder = stage.folder
        lora = checkpoint.adapter_weights()
        weights = _ConvertedWeights(checkpoint.config, checkpoint.weights(), dequantize, merged_dtype or "float32")
        lora = lora.without_unchanged_head(lambda head: np.array_equal(head, weights.tensor("head")))

        # Rounding the sum back to MXFP4 would undo much of the training.
        stays_apart = weights.packed and any(site.per_expert for site in lora.low_rank)
        if not stays_apart:
            weights.merge(lora, checkpoint.architecture.ties_embeddings)
        elif merged_dtype:
            raise ValueError("--merged-dtype needs --dequantize here, since MXFP4 experts cannot take their adapter")
        else:
            logger.warning(
                "MXFP4 experts cannot take their adapter, so it is written beside the unchanged base. A program that "
                "reads only the base's files will not apply it: to merge it, pass --dequantize"
            )

        architecture = _architecture_to_write(checkpoint, weights, dequantize)
        if to == "orbax":
            _write_orbax(stage, weights)
        else:
            _write_safetensors(stage, weights, architecture)
        weights.updates.report_rounding(is_rounded=merged_dtype == "bfloat16")

        if stays_apart:
            base = dataclasses.replace(checkpoint.base, name="", revision=None)  # Its base is the folder itself.
            peft.write(folder, lora, checkpoint.config, base, checkpoint.tokenizer)
        for name in _COPIED_FILES:
            if (checkpoint.folder / name).is_file():
                (folder / name).write_bytes((checkpoint.folder / name).read_bytes())
        writing.finish(folder, architecture.config_file.values, checkpoint.tokenizer)


class _ConvertedWeights:
    """The tensors to write, made one at a time: the stored ones, perhaps unpacked or merged with an adapter.

    No multiplier of the architecture is folded in, into a weight or an adapter.
    """

    def __init__(
        self, config: ModelConfig, weights: CheckpointWeights, dequantize: bool, merged_dtype: DTypeLike
    ) -> None:
        self.packed = weights.packed and not dequantize
        self.specs = tensor_specs(config, self.packed)
        self.updates = Updates(config)
        self._config = config
        self._weights = weights
        self._stored = {spec.name: spec for spec in weights.specs}
        self._merged_dtype = jnp.dtype(merged_dtype)
        self._replacements: dict[Parameter, np.ndarray] = {}

    def merge(self, adapter: AdapterWeights, is_tied: bool) -> None:
        self._replacements = adapter.replacements(self._config, is_tied)
        for site, (a, b, alpha) in adapter.low_rank.items():
            self.updates.add_adapter(site, jnp.asarray(a), jnp.asarray(b * (alpha / a.shape[-1])))

    def is_changed(self, name: str) -> bool:
        return name in self.updates or any(parameter.spec.name == name for parameter in self._replacements)

    def tensor(self, name: str) -> np.ndarray:
        tensor = self._weights.as_stored(self._stored[name]) if name in self._stored else self._unpacked(name)
        for parameter, values in self._replacements.items():
            if parameter.spec.name == name:
                tensor = tensor.astype(jnp.promote_types(tensor.dtype, values.dtype))
                tensor[parameter.rows] = values

        if name not in self.updates:
            return tensor
        return np.asarray(self.updates.merged(name, jnp.asarray(tensor)).astype(self._merged_dtype))

    def _unpacked(self, name: str) -> np.ndarray:
        blocks, scales = (self.tensor(f"{name}_{part}") for part in ("blocks", "scales"))
        return np.asarray(unpacked(jnp.asarray(blocks), jnp.asarray(scales), jnp.dtype(jnp.bfloat16)))


def _architecture_to_write(checkpoint: Checkpoint, weights: _ConvertedWeights, dequantize: bool) -> Architecture:
    """Keep the checkpoint's config if `transformers` reads it, and change it only where the weights change."""
    if checkpoint.architecture.has_transformers_names:
        values = dict(checkpoint.config_file.values)
    else:
        values = writing.config_values(checkpoint.config, checkpoint.tokenizer, weights.packed)

    values.pop(shards.WEIGHTS_SETTING, None)  # It names a file of the source.
    if dequantize:
        values.pop("quantization_config", None)
    if weights.is_changed("head") or weights.is_changed("embedding"):
        values["tie_word_embeddings"] = False  # Other programs would take one of the two for both.
    return architecture_of(ConfigFile(checkpoint.config_file.path, values))


def _write_orbax(stage: Stage, weights: _ConvertedWeights) -> None:
    for shard, specs in writing.each_shard(weights.specs, show_progress=True):
        orbax.write_shard(stage.folder, shard, {spec.name: weights.tensor(spec.name) for spec in specs})
        stage.flush()
    orbax.write_manifest(stage.folder)


def _write_safetensors(stage: Stage, weights: _ConvertedWeights, architecture: Architecture) -> None:
    specs = weights.specs
    if architecture.ties_embeddings and np.array_equal(weights.tensor("head"), weights.tensor("embedding")):
        specs = [spec for spec in specs if spec.role != "head"]

    shard_count = len(by_shard(specs))
    weight_map: dict[str, str] = {}
    total_bytes = 0

    for number, (_, members) in enumerate(writing.each_shard(specs, show_progress=True), start=1):
        shard: dict[str, np.ndarray] = {}
        for spec in members:
            shard |= _parts_of(spec, weights, architecture)

        file_name = shards.shard_name(number, shard_count)
        shards.write_shard(stage.folder / file_name, shard)
        stage.flush()
        weight_map |= dict.fromkeys(shard, file_name)
        total_bytes += sum(array.nbytes for array in shard.values())

    (stage.folder / shards.INDEX).write_text(shards.index_text(weight_map, total_bytes))


def _parts_of(spec: TensorSpec, weights: _ConvertedWeights, architecture: Architecture) -> dict[str, np.ndarray]:
    """Split one of the model's tensors into those that `architecture` stores."""
    recipe = architecture.recipe(spec)
    tensor = weights.tensor(spec.name)
    if recipe.parts:
        parts = [np.ascontiguousarray(part) for part in recipe.split(tensor)]
        return dict(zip(recipe.parts, parts, strict=True))

    constant = recipe.join([])
    if not np.array_equal(tensor, constant):
        raise ValueError(f"{spec.name} was trained, but {architecture.config.model_type} has no place for it")
    return {}
