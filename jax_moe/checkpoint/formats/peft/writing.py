"""Writing PEFT's folder, in the arrangement that current releases of PEFT and `transformers` use."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jax_moe.checkpoint import writing
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG
from jax_moe.checkpoint.formats import shards
from jax_moe.checkpoint.formats.peft.contents import (
    BASE_HEAD,
    MULTIPLIERS,
    PREFIX,
    WEIGHTS,
    AdapterWeights,
    is_parameter,
    module_of,
    pair_names,
    peft_columns,
    target_of,
)
from jax_moe.config import ModelConfig
from jax_moe.model.lora import HEAD, HostAdapter, Site
from jax_moe.model.lora.low_rank import Base
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject


def write(folder: Path, weights: AdapterWeights, config: ModelConfig, base: Base, tokenizer: Tokenizer) -> None:
    tensors = _pairs(config, weights.low_rank)
    tensors |= {PREFIX + parameter.name: values for parameter, values in weights.saved_whole.items()}
    if weights.base_head is not None:
        tensors[BASE_HEAD] = weights.base_head
    metadata = {MULTIPLIERS: json.dumps(base.factors)} if base.factors else {}
    shards.write_shard(folder / WEIGHTS, tensors, **metadata)
    writing.finish(folder, _settings(config, base, weights), tokenizer, ADAPTER_CONFIG)


def _pairs(config: ModelConfig, adapters: Mapping[Site, HostAdapter]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for site, (a, b, _) in adapters.items():
        if site.per_expert:
            b = b[..., np.argsort(peft_columns(config, site, b.shape[-1]))]
            stored = (a.mT.reshape(-1, a.shape[1]), b.T.reshape(b.shape[-1], -1))
        else:
            stored = (a.T, b.T)

        # PEFT wraps the experts' module once for each adapted matrix, and names an adapter after its depth alone.
        is_inner = site.matrix == "gate_up" and Site(site.layer, "down") in adapters
        names = pair_names(module_of(config, site) + (".base_layer" if is_inner else ""))
        tensors |= dict(zip(names, map(np.ascontiguousarray, stored), strict=True))
    return tensors


def _settings(config: ModelConfig, base: Base, weights: AdapterWeights) -> JsonObject:
    """Return adapter_config.json. `expert_layout` knows ours by its lack of `inference_mode` and `peft_version`."""
    adapters = weights.low_rank
    ranks = {target_of(config, site): adapter.a.shape[-1] for site, adapter in adapters.items()}
    alphas = {target_of(config, site): adapter.alpha for site, adapter in adapters.items()}
    first = min(ranks)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "rank_pattern": {target: rank for target, rank in ranks.items() if rank != ranks[first]},
        "alpha_pattern": {target: alpha for target, alpha in alphas.items() if alpha != alphas[first]},
        "target_modules": _target_list(config, [site for site in adapters if not is_parameter(site)]),
        "target_parameters": _target_list(config, [site for site in adapters if is_parameter(site)]) or None,
        "modules_to_save": sorted({parameter.module for parameter in weights.saved_whole}) or None,
    }


def _target_list(config: ModelConfig, sites: list[Site]) -> list[str]:
    """Return the sites' names, without the layer's number if every layer is adapted alike."""
    names = [target_of(config, site) for site in sites if site != HEAD]
    in_layer = {name.split(".", 3)[-1] for name in names}
    head = [target_of(config, HEAD)] if HEAD in sites else []
    return sorted(in_layer if len(names) == len(in_layer) * config.num_layers else names) + head
