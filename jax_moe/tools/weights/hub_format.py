"""Writes a GPT-OSS checkpoint in the published Hugging Face format, from tensors that are made as they are needed."""

import json
import logging
import math
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jax_moe.checkpoint.architectures.gpt_oss import GptOss
from jax_moe.checkpoint.canonical import TensorSpec, by_shard, tensor_specs
from jax_moe.checkpoint.config_file import CONFIG
from jax_moe.checkpoint.formats import shards

logger = logging.getLogger(__name__)

UNIT_SCALE = 127  # The MXFP4 code of the scale 1.

_BYTES_WORTH_A_LINE = 1e9
_WRITERS = 8


def check_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")


def write(folder: Path, layout: GptOss, stored_tensors: Callable[[TensorSpec], Mapping[str, np.ndarray]]) -> None:
    """Write one shard for each layer, and then the config, without which an interrupted folder does not load.

    `stored_tensors` returns the tensors that store one of the model's, under their names in the checkpoint.
    """
    specs = tensor_specs(layout.config, packed="quantization_config" in layout.config_file.values)
    groups = list(by_shard(specs).values())
    total_bytes = sum(math.prod(spec.shape) * (1 if spec.packed else 2) for spec in specs)

    folder.mkdir(parents=True, exist_ok=True)
    if total_bytes > shutil.disk_usage(folder).free:
        raise OSError(f"{folder} has no room for {total_bytes / 1e9:.1f} GB")
    if total_bytes > _BYTES_WORTH_A_LINE:
        logger.info("Writing %.1f GB of weights to %s", total_bytes / 1e9, folder)

    def write_shard(index: int) -> dict[str, str]:
        file_name = shards.shard_name(index + 1, len(groups))
        tensors = {name: tensor for spec in groups[index] for name, tensor in stored_tensors(spec).items()}
        shards.write_shard(folder / file_name, tensors)
        return dict.fromkeys(tensors, file_name)

    weight_map: dict[str, str] = {}
    with ThreadPoolExecutor(_WRITERS) as pool:
        for names in tqdm(pool.map(write_shard, range(len(groups))), "Writing", len(groups), disable=None):
            weight_map |= names

    (folder / shards.INDEX).write_text(shards.index_text(weight_map, total_bytes))
    (folder / CONFIG).write_text(json.dumps(layout.config_file.values, indent=2))
