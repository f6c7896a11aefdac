"""The steps of writing that `save` and `convert` share."""

import json
from collections.abc import Iterable
from pathlib import Path

from tqdm.auto import tqdm

from jax_moe.checkpoint.architectures import ARCHITECTURES
from jax_moe.checkpoint.canonical import TensorSpec, by_shard
from jax_moe.checkpoint.config_file import CONFIG
from jax_moe.config import ModelConfig
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject


def each_shard(specs: Iterable[TensorSpec], show_progress: bool) -> Iterable[tuple[str, list[TensorSpec]]]:
    return tqdm(by_shard(specs).items(), "Writing", unit="part", disable=None if show_progress else True)


def config_values(config: ModelConfig, tokenizer: Tokenizer, packed: bool) -> JsonObject:
    """Return a config.json that `transformers` reads."""
    values = ARCHITECTURES[config.model_type].config_values(config, packed)
    return values | {"eos_token_id": sorted(tokenizer.stop_ids)}


def finish(folder: Path, values: JsonObject, tokenizer: Tokenizer, config: str = CONFIG) -> None:
    """Write the tokenizer, and then the config, without which a folder does not load."""
    for name, text in tokenizer.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    (folder / config).write_text(json.dumps(values, indent=2) + "\n")
