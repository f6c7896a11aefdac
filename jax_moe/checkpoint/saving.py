"""Writing checkpoints: a live model, or one format as another."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file
from tqdm.auto import tqdm

from bridge.experts import in_checkpoint_order
from jax_moe.checkpoint import canonical, orbax, tensors
from jax_moe.checkpoint.architectures import gpt_oss, granite, original
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.reader import Checkpoint, format_of
from jax_moe.checkpoint.staging import staged
from jax_moe.checkpoint.weights import Weights
from jax_moe.distributed.ranks import SingleRank, ranks_of
from jax_moe.model import Model, adapters, sharding
from jax_moe.model.layers import Block
from jax_moe.text.tokenizer import Tokenizer

_COPIED = ("generation_config.json", "special_tokens_map.json")


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model, its `nnx.LoRA` adapters merged in, as an Orbax checkpoint that `load` restores on any mesh.

    `path` must not exist yet. On a mesh every process calls this, with one path on a file system that they share.
    """
    config, mesh, ranks = model.config, model.mesh, ranks_of(model.mesh)
    own = sharding.own_part(adapters.merged(model), mesh)
    packed = own.blocks[0].moe.experts.layout != "dense"
    tables = {"embedding": own.embedding[...], "norm": own.norm.scale[...], "head": own.head.weight[...]}

    @functools.lru_cache(maxsize=1)
    def layer(index: str) -> dict[str, jax.Array]:
        with jax.set_mesh(None):
            return _block_tensors(own.blocks[int(index)])

    def tensor(name: str) -> Any:
        array = tables[name] if name in tables else layer(name.split(".")[1])[name.split(".", 2)[2]]
        if mesh is not None:
            return sharding.join({name: array}, mesh)[name]
        if jax.process_count() > 1:
            raise ValueError("in a job of several processes, save needs a model that was loaded on the job's mesh")
        return array

    settings = (gpt_oss if config.swiglu_limit else granite).settings_of(config, packed)
    names = canonical.shapes(config, packed)
    with staged(Path(path), ranks) as folder:
        with _progress(names, quiet=ranks.rank > 0) as bar:
            orbax.write(folder, names, tensor, bar.update)
        if ranks.rank == 0:
            orbax.write_manifest(folder)
            _write_settings(folder, settings | {"eos_token_id": sorted(model.tokenizer.stop_ids)}, model.tokenizer)


def _block_tensors(block: Block) -> dict[str, jax.Array]:
    attention, moe, experts = block.attention, block.moe, in_checkpoint_order(block.moe.expert_arrays)
    variables: dict[str, Any] = {"attention_norm": attention.norm.scale, "moe_norm": moe.norm.scale}
    for name, linear in (("qkv", attention.qkv), ("out", attention.out), ("router", moe.router)):
        variables |= {name: linear.weight, f"{name}_bias": linear.bias}
    found = {name: variable[...] for name, variable in (variables | {"sinks": attention.sinks}).items()}
    for name, (weight, scales, bias) in (("experts.gate_up", experts.gate_up), ("experts.down", experts.down)):
        found |= {name: weight} if scales is None else {f"{name}_blocks": weight, f"{name}_scales": scales}
        found[f"{name}_bias"] = bias
    return found


def convert(source: str, target: Path, to: str | None) -> None:
    """Rewrite a checkpoint as "orbax" or "safetensors", by default the one that it is not. No value changes."""
    checkpoint = Checkpoint(source)
    with staged(target, SingleRank()) as folder:
        weights, settings = checkpoint.weights(dtype=None), checkpoint.settings.values
        if checkpoint.format is original:
            stops = {"eos_token_id": sorted(checkpoint.tokenizer.stop_ids)}
            settings = gpt_oss.settings_of(checkpoint.config, weights.packed) | stops
        with _progress(weights, quiet=False) as bar:
            if to == "orbax" or (to is None and not checkpoint.is_orbax):
                orbax.write(folder, weights, lambda name: np.asarray(weights.unfolded(name)), bar.update)
                orbax.write_manifest(folder)
            else:
                _write_safetensors(
                    folder, checkpoint, ConfigFile(checkpoint.settings.path, settings), weights, bar.update
                )
        for name in _COPIED:
            if (checkpoint.folder / name).is_file():
                (folder / name).write_bytes((checkpoint.folder / name).read_bytes())
        _write_settings(folder, settings, checkpoint.tokenizer)


def _write_safetensors(
    folder: Path, checkpoint: Checkpoint, settings: ConfigFile, weights: Weights, progress: Callable[[], Any]
) -> None:
    recipes = format_of(settings).recipes(settings, checkpoint.config, weights.packed)
    groups, sizes = canonical.groups(recipes), []
    weight_map: dict[str, str] = {}

    def parts_of(name: str) -> dict[str, np.ndarray]:
        recipe, tensor = recipes[name], weights.unfolded(name)
        if recipe.parts:
            return dict(zip(recipe.parts, map(np.ascontiguousarray, recipe.split(tensor)), strict=True))
        if not np.array_equal(tensor, recipe.make()):
            raise ValueError(f"{name} was trained, but {settings.values['model_type']} has no place for it")
        return {}

    for number, names in enumerate(groups.values(), 1):
        # A tied head is its embedding again.
        shard = {part: array for name in names for part, array in parts_of(name).items() if part not in weight_map}
        if shard:
            file = tensors.shard_name(number, len(groups))
            save_file(shard, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            sizes += [array.nbytes for array in shard.values()]
        del shard
        progress()
    tensors.write_index(folder, weight_map, sum(sizes))


def _write_settings(folder: Path, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
    for name, text in tokenizer.files.items():
        (folder / name).write_text(text, "utf-8")
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _progress(names: Any, quiet: bool) -> Any:
    return tqdm(total=len(canonical.groups(names)), desc="Writing", unit="part", disable=quiet or None)
