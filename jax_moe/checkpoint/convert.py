"""Rewriting a checkpoint in the other format. No value changes."""

import os
from typing import Literal

import numpy as np

from jax_moe.checkpoint import orbax, shards, writing
from jax_moe.checkpoint.architectures import layout_of
from jax_moe.checkpoint.architectures.base import Architecture, Layout
from jax_moe.checkpoint.canonical import TensorSpec, in_groups
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.reader import GENERATION_CONFIG, Checkpoint
from jax_moe.checkpoint.staging import Stage, staged
from jax_moe.checkpoint.weights import Weights
from jax_moe.distributed.ranks import SingleRank

_COPIED_FILES = (GENERATION_CONFIG, "special_tokens_map.json")


def convert(source: str, target: str | os.PathLike[str], to: Literal["orbax", "safetensors"] | None) -> None:
    """By default, to the format that `source` is not in."""
    checkpoint = Checkpoint(source)
    if checkpoint.adapter:
        raise ValueError(f"{source} holds a PEFT adapter: to merge it, load it with dequantize=True and call save")
    if to is None:
        to = "safetensors" if checkpoint.is_orbax else "orbax"

    with staged(target, SingleRank()) as stage:
        folder = stage.folder
        weights = checkpoint.weights()
        layout = _layout_to_write(checkpoint, weights.packed)
        if to == "orbax":
            _write_orbax(stage, weights)
        else:
            _write_safetensors(stage, weights, layout)

        for name in _COPIED_FILES:
            if (checkpoint.folder / name).is_file():
                (folder / name).write_bytes((checkpoint.folder / name).read_bytes())

        values = dict(layout.config_file.values)
        values.pop(shards.WEIGHTS_SETTING, None)  # It names a file of the source.
        writing.finish(folder, values, checkpoint.tokenizer)


def _layout_to_write(checkpoint: Checkpoint, packed: bool) -> Layout:
    """The checkpoint's own, with its config as it is, unless `transformers` cannot read that."""
    if isinstance(checkpoint.layout, Architecture):
        return checkpoint.layout
    values = writing.config_values(checkpoint.config, checkpoint.tokenizer, packed)
    return layout_of(ConfigFile(checkpoint.config_file.path, values))


def _write_orbax(stage: Stage, weights: Weights) -> None:
    for group, specs in writing.each_group(weights.specs, show_progress=True):
        orbax.write_group(stage.folder / orbax.WEIGHTS / group, {spec.name: weights.as_stored(spec) for spec in specs})
        stage.flush()
    (stage.folder / orbax.MANIFEST).write_text(orbax.MANIFEST_TEXT)


def _write_safetensors(stage: Stage, weights: Weights, layout: Layout) -> None:
    """One shard for each group."""
    specs = weights.specs
    if layout.ties_embeddings and _head_is_embedding(weights):
        specs = [spec for spec in specs if spec.role != "head"]

    shard_count = len(in_groups(specs))
    weight_map: dict[str, str] = {}
    total_bytes = 0

    for number, (_, group) in enumerate(writing.each_group(specs, show_progress=True), start=1):
        shard: dict[str, np.ndarray] = {}
        for spec in group:
            shard |= _parts_of(spec, weights, layout)

        file_name = shards.shard_name(number, shard_count)
        shards.write_shard(stage.folder / file_name, shard)
        stage.flush()
        weight_map |= dict.fromkeys(shard, file_name)
        total_bytes += sum(array.nbytes for array in shard.values())

    (stage.folder / shards.INDEX).write_text(shards.index_text(weight_map, total_bytes))


def _head_is_embedding(weights: Weights) -> bool:
    specs = {spec.name: spec for spec in weights.specs}
    return np.array_equal(weights.as_stored(specs["head"]), weights.as_stored(specs["embedding"]))


def _parts_of(spec: TensorSpec, weights: Weights, layout: Layout) -> dict[str, np.ndarray]:
    """The tensors in which `layout` stores that one."""
    recipe = layout.recipe(spec)
    tensor = weights.as_stored(spec)
    if recipe.parts:
        parts = [np.ascontiguousarray(part) for part in recipe.split(tensor)]
        return dict(zip(recipe.parts, parts, strict=True))

    constant = recipe.join([])
    if not np.array_equal(tensor, constant):
        raise ValueError(f"{spec.name} was trained, but {layout.config.model_type} has no place for it")
    return {}
