"""The least time that the hardware needs for a case: its weights and cache read once, and its FLOPs at peak."""

import functools

import numpy as np

from bridge.exchange import meshes
from jax_moe.config import ModelConfig
from jax_moe.model import Model
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.training.cases import TrainingCase

MXFP4_BYTES = 17 / 32  # For each weight, with its share of a scale.


def expert_weights(config: ModelConfig) -> int:
    return 3 * config.hidden_size * config.intermediate_size


def evenly_routed(config: ModelConfig, tokens: float) -> float:
    """Return the number of distinct experts that `tokens` tokens would use, if each chose at random."""
    return config.num_experts * (1 - (1 - config.top_k / config.num_experts) ** tokens)


def tokens_per_second(model: Model, ceilings: Ceilings, case: Case, cache_itemsize: int) -> int | None:
    """Return the best speed of a case whose requests are alike, if they all run at once and are routed evenly."""
    if not case.is_uniform or case.prompt_logprobs is not None:
        return None

    config = model.config
    seconds_of = functools.partial(pass_seconds, model, ceilings, cache_itemsize)
    prompts = case.requests // case.group_size
    prefill_seconds = seconds_of(np.arange(case.prompt), prompts, config.num_experts)
    if case.is_prefill:
        return round(case.requests * case.prompt / prefill_seconds)

    middle = np.array([case.prompt + case.new_tokens // 2])
    shared_keys = (case.requests - prompts) * case.prompt * config.windows.count(None)
    step_seconds = seconds_of(middle, case.requests, evenly_routed(config, case.requests), shared_keys)
    seconds = case.new_tokens * step_seconds + (0 if case.cached else prefill_seconds)
    return round(case.requests * case.new_tokens / seconds)


def pass_seconds(
    model: Model,
    ceilings: Ceilings,
    cache_itemsize: int,
    positions: np.ndarray,
    requests: float,
    experts_used: float,
    shared_keys: int = 0,
) -> float:
    """Return the least time of one pass over `positions` of each request.

    `shared_keys` counts the keys, over all layers and requests, that another request of the same prompt reads anyway.
    """
    config = model.config
    itemsize = model.dtype.itemsize
    q_size, kv_size, _ = config.qkv_sizes

    dense = _dense_weights(config)
    head = config.vocab_size * config.hidden_size
    one_expert = config.num_layers * expert_weights(config)
    keys_seen = _keys_seen(config, positions)

    if model.mesh is not None:  # A rank reads only its own experts, whichever rank's tokens chose them.
        ranks = meshes.group_size(model.mesh)
        experts_used = config.num_experts * (1 - (1 - experts_used / config.num_experts) ** ranks) / ranks

    bytes_read: float = itemsize * (dense + head)
    bytes_read += experts_used * one_expert * _expert_itemsize(model)
    bytes_read += cache_itemsize * (requests * int(np.max(keys_seen)) - shared_keys) * 2 * kv_size

    flops = 2 * requests * len(positions) * (dense + config.top_k * one_expert)
    flops += 2 * requests * head
    flops += 4 * requests * float(np.sum(keys_seen)) * q_size
    return ceilings.floor(bytes_read, flops)


def training_seconds(model: Model, ceilings: Ceilings, case: TrainingCase) -> float:
    """Return the least time of a forward and a backward pass, if nothing is recomputed and the adapters are free."""
    config = model.config
    q_size, _, _ = config.qkv_sizes
    dense_and_head = _dense_weights(config) + config.vocab_size * config.hidden_size
    one_expert = config.num_layers * expert_weights(config)

    weight_bytes: float = model.dtype.itemsize * dense_and_head
    weight_bytes += evenly_routed(config, case.tokens) * one_expert * _expert_itemsize(model)
    products = 2 * case.tokens * (dense_and_head + config.top_k * one_expert)
    attention = 4 * float(np.sum(_keys_seen(config, case.positions))) * q_size

    # A frozen matrix passes a gradient to one of its operands, and attention's products to both.
    return ceilings.floor(2 * weight_bytes, 2 * products + 3 * attention)


def _dense_weights(config: ModelConfig) -> int:
    """Count the weights of attention and the routers, in all layers."""
    q_size, _, _ = config.qkv_sizes
    return config.num_layers * config.hidden_size * (sum(config.qkv_sizes) + q_size + config.num_experts)


def _expert_itemsize(model: Model) -> float:
    return model.dtype.itemsize if model.blocks[0].moe.experts.layout == "dense" else MXFP4_BYTES


def _keys_seen(config: ModelConfig, positions: np.ndarray) -> np.ndarray:
    """Count the keys that each position attends to, in all layers together."""
    return np.sum([np.minimum(positions + 1, window or config.context_length) for window in config.windows], axis=0)
