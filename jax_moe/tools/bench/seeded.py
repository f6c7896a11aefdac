"""Checkpoints of the published shapes, in the published file format, with seeded weights."""

import json
import logging
import math
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tqdm.auto import tqdm

from jax_moe.checkpoint.architectures import gpt_oss
from jax_moe.checkpoint.canonical import Shape, groups, is_packed
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.tensors import shard_name, write_index
from jax_moe.config import ModelConfig
from jax_moe.tools.bench.shapes import SHAPES

logger = logging.getLogger(__name__)

_CODE_RMS = 2.93  # Of the sixteen MXFP4 values.
_WRITERS = 8


def _settings(shape: str, layers: int | None) -> dict[str, Any]:
    most = SHAPES[shape]["num_hidden_layers"]
    if layers is not None and not 1 <= layers <= most:
        raise ValueError(f"the {shape} shape has from 1 to {most} layers, not {layers}")
    kinds = [("sliding_attention", "full_attention")[layer % 2] for layer in range(layers or most)]
    return SHAPES[shape] | {"num_hidden_layers": len(kinds), "layer_types": kinds, "jax_moe_seeded": True}


def config(shape: str, layers: int | None = None) -> ModelConfig:
    return ModelConfig(**gpt_oss.fields(ConfigFile(Path(shape), _settings(shape, layers))))


def scale_codes(inputs: int) -> tuple[int, int]:
    """The range of scales with which random MXFP4 codes keep about the size of their input."""
    middle = round(127 - math.log2(_CODE_RMS * math.sqrt(inputs)))
    return middle - 2, middle + 2


def _spread(name: str, shape: Shape) -> tuple[float, float]:
    """Mean and deviation. What all tokens share is kept small, or every token would choose the same experts."""
    if name.endswith("norm.weight"):
        return 1, 0.1
    if name.endswith("sinks"):
        return 2, 1
    if name.endswith("bias"):
        return 0, 0.02
    if "embed_tokens" in name:
        return 0, 1
    gain = 0.3 if "o_proj" in name else 1.5
    return 0, gain / math.sqrt(shape[-1])


def _tensor(name: str, shape: Shape) -> np.ndarray:
    generator, size = np.random.default_rng(zlib.crc32(name.encode())), math.prod(shape)
    if name.endswith("_scales"):
        return generator.integers(*scale_codes(shape[-1] * 32), shape, np.uint8)
    random_bytes = generator.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size].reshape(shape)
    if name.endswith("_blocks"):
        return random_bytes
    # A table of 256 values is many times faster than drawing a billion normals.
    mean, deviation = _spread(name, shape)
    half = np.abs(generator.standard_normal(128))
    table = mean + np.concatenate([half, -half]) * deviation / np.sqrt(np.mean(half**2))
    return table.astype(jnp.bfloat16).view(np.uint16)[random_bytes].view(jnp.bfloat16)


def write(folder: Path, shape: str, layers: int | None = None) -> None:
    """One shard for each layer. The same arguments give the same bytes."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    recipes = gpt_oss.layout(config(shape, layers), packed=True)
    pieces = groups(recipes).values()
    shards = {
        shard_name(number, len(pieces)): {part: s for name in names for part, s in recipes[name].parts.items()}
        for number, names in enumerate(pieces, 1)
    }
    total = sum(math.prod(s) * (1 if is_packed(name) else 2) for parts in shards.values() for name, s in parts.items())

    folder.mkdir(parents=True, exist_ok=True)
    if total > shutil.disk_usage(folder).free:
        raise OSError(f"{folder} has no room for {total / 1e9:.1f} GB")
    logger.info("Writing %.1f GB of seeded weights of the %s shape to %s", total / 1e9, shape, folder)

    def write_shard(file: str) -> None:
        save_file({name: _tensor(name, s) for name, s in shards[file].items()}, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(tqdm(pool.map(write_shard, shards), "Writing", len(shards), unit="shard", disable=None))
    write_index(folder, {name: file for file, parts in shards.items() for name in parts}, total)
    # Last, so that an interrupted folder does not load.
    (folder / "config.json").write_text(json.dumps(_settings(shape, layers), indent=2))
