"""Rewriting a checkpoint in the other format, or with its adapter merged in. No other value changes."""

import dataclasses
import logging
import os
from typing import Literal

import numpy as np

from jax_moe.checkpoint import writing
from jax_moe.checkpoint.architectures import layout_of
from jax_moe.checkpoint.architectures.base import Architecture, Layout
from jax_moe.checkpoint.canonical import TensorSpec, in_groups
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats import orbax, peft, shards
from jax_moe.checkpoint.reader import GENERATION_CONFIG, Checkpoint
from jax_moe.checkpoint.rewriting import RewrittenWeights
from jax_moe.checkpoint.storage.staging import Stage, staged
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
    """By default, an adapted model becomes safetensors, and any other the format that it is not in."""
    checkpoint = Checkpoint(source, adapter=adapter)
    if to is None:
        to = "safetensors" if checkpoint.is_orbax or checkpoint.adapter else "orbax"
    if merged_dtype and not checkpoint.adapter:
        raise ValueError(f"--merged-dtype is for the matrices that take an adapter, but {source} has none")

    with staged(target, SingleRank()) as stage:
        folder = stage.folder
        contents = checkpoint.adapter_contents()
        weights = RewrittenWeights(checkpoint.config, checkpoint.weights(), dequantize, merged_dtype or "float32")
        contents = contents.without_same_head(lambda head: np.array_equal(head, weights.tensor("head")))

        # Rounding the sum back to MXFP4 would undo much of the training.
        stays_apart = weights.packed and any(site.per_expert for site in contents.low_rank)
        if not stays_apart:
            weights.merge(contents, checkpoint.layout.ties_embeddings)
        elif merged_dtype:
            raise ValueError("--merged-dtype needs --dequantize here, since MXFP4 experts cannot take their adapter")
        else:
            logger.warning(
                "MXFP4 experts cannot take their adapter, so it is written beside the unchanged base. A program that "
                "reads only the base's files will not apply it: to merge it, pass --dequantize"
            )

        layout = _layout_to_write(checkpoint, weights, dequantize)
        if to == "orbax":
            _write_orbax(stage, weights)
        else:
            _write_safetensors(stage, weights, layout)
        weights.updates.report_rounding(is_rounded=merged_dtype == "bfloat16")

        if stays_apart:
            base = dataclasses.replace(checkpoint.base, name="", revision=None)  # Its base is the folder itself.
            peft.write(folder, contents, checkpoint.config, base, checkpoint.tokenizer)
        for name in _COPIED_FILES:
            if (checkpoint.folder / name).is_file():
                (folder / name).write_bytes((checkpoint.folder / name).read_bytes())
        writing.finish(folder, layout.config_file.values, checkpoint.tokenizer)


def _layout_to_write(checkpoint: Checkpoint, weights: RewrittenWeights, dequantize: bool) -> Layout:
    """The checkpoint's own, unless `transformers` cannot read that. Its config changes only where the weights do."""
    if isinstance(checkpoint.layout, Architecture):
        values = dict(checkpoint.config_file.values)
    else:
        values = writing.config_values(checkpoint.config, checkpoint.tokenizer, weights.packed)

    values.pop(shards.WEIGHTS_SETTING, None)  # It names a file of the source.
    if dequantize:
        values.pop("quantization_config", None)
    if weights.is_changed("head") or weights.is_changed("embedding"):
        values["tie_word_embeddings"] = False  # Other programs would take one of the two for both.
    return layout_of(ConfigFile(checkpoint.config_file.path, values))


def _write_orbax(stage: Stage, weights: RewrittenWeights) -> None:
    for group, specs in writing.each_group(weights.specs, show_progress=True):
        orbax.write_group(
            stage.folder / orbax.WEIGHTS / group, {spec.name: weights.tensor(spec.name) for spec in specs}
        )
        stage.flush()
    (stage.folder / orbax.MANIFEST).write_text(orbax.MANIFEST_TEXT)


def _write_safetensors(stage: Stage, weights: RewrittenWeights, layout: Layout) -> None:
    """One shard for each group."""
    specs = weights.specs
    if layout.ties_embeddings and np.array_equal(weights.tensor("head"), weights.tensor("embedding")):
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


def _parts_of(spec: TensorSpec, weights: RewrittenWeights, layout: Layout) -> dict[str, np.ndarray]:
    """The tensors in which `layout` stores that one."""
    recipe = layout.recipe(spec)
    tensor = weights.tensor(spec.name)
    if recipe.parts:
        parts = [np.ascontiguousarray(part) for part in recipe.split(tensor)]
        return dict(zip(recipe.parts, parts, strict=True))

    constant = recipe.join([])
    if not np.array_equal(tensor, constant):
        raise ValueError(f"{spec.name} was trained, but {layout.config.model_type} has no place for it")
    return {}
