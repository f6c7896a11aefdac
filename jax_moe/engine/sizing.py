"""From the user's options and the free memory to the engine's limits."""

import dataclasses
import logging
from typing import NamedTuple

import jax

from jax_moe.distributed import memory
from jax_moe.engine.limits import Limits
from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model
from jax_moe.ops.kv_cache import CacheSpec
from jax_moe.validation import ceil_div

logger = logging.getLogger(__name__)

_LOGIT_COPIES = 7  # What the sampler holds at its worst, with filters, penalties and logprobs.
_HEAD_COPIES = 3
_PAGES_PER_SNAPSHOT = 8
_MAX_SNAPSHOTS = 4096


class Defaults(NamedTuple):
    slots: int
    prompt_tokens: int  # In one step.
    multi_step: int


DEFAULTS = {
    # Launching a lone request's step takes the host longer than a GPU needs for it.
    "gpu": Defaults(slots=512, prompt_tokens=4096, multi_step=4),
    "cpu": Defaults(slots=16, prompt_tokens=512, multi_step=1),
}


def choose_limits(model: Model, options: EngineOptions) -> Limits:
    spec = CacheSpec(model.config, model.dtype, options.block_size)
    limits = _wanted_limits(model, options)
    budget = options.kv_cache_bytes or memory.cache_budget(
        _working_bytes(model, limits), options.gpu_memory_utilization
    )

    limits = _fit_pages(limits, spec, budget)
    if options.max_model_len and limits.context < options.max_model_len:
        raise ValueError(f"max_model_len is {options.max_model_len}, but the KV cache holds {limits.context} tokens")

    if options.enable_prefix_caching:
        context_is_chosen = bool(options.max_model_len or options.kv_cache_bytes)
        limits = _with_prefix_caching(limits, spec, budget, context_is_chosen)

    logger.info(
        "The KV cache holds %d tokens in %.1f GB; a request can have %d",
        limits.pages * limits.page_size,
        spec.bytes(limits.pages, limits.rings) / 1e9,
        limits.context,
    )
    return limits


def _wanted_limits(model: Model, options: EngineOptions) -> Limits:
    """As if memory were no object."""
    config = model.config
    defaults = DEFAULTS[jax.default_backend()]

    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise ValueError(f"max_model_len {context} is more than the model's context length of {config.context_length}")

    slots = options.max_num_seqs or defaults.slots
    widest_window = max(window or 1 for window in config.windows)
    chunk_size = options.block_size * ceil_div(widest_window, options.block_size)
    step_by_step = options.enforce_eager or model.mesh is not None
    return Limits(
        slots=slots,
        pages=slots * ceil_div(context, options.block_size),
        page_size=options.block_size,
        chunk_size=chunk_size,
        chunks=max(1, (options.max_num_batched_tokens or defaults.prompt_tokens) // chunk_size),
        context=context,
        multi_step=1 if step_by_step else defaults.multi_step,
    )


def _working_bytes(model: Model, limits: Limits) -> int:
    """A generous estimate of a step's temporaries, and of what XLA takes to time its kernels on a copy of the head."""
    config = model.config
    per_token = 3 * sum(config.qkv_sizes) + config.top_k * (config.hidden_size + config.intermediate_size)
    logits = max(limits.slots + limits.chunks, limits.chunk_size) * config.vocab_size
    step = 4 * (limits.chunks * limits.chunk_size * per_token + _LOGIT_COPIES * logits)

    head = config.vocab_size * config.hidden_size * model.dtype.itemsize
    return max(step, _HEAD_COPIES * head)


def _fit_pages(limits: Limits, spec: CacheSpec, budget: int) -> Limits:
    """The pages get what the rings leave, and the context is cut to what they hold."""
    rings = spec.bytes(0, limits.rings)
    page = spec.bytes(1, 0)  # Zero if every layer has a window.
    if budget < rings + page:
        raise ValueError(
            f"the KV cache needs at least {rings + page:,} bytes for {limits.slots} requests, but has "
            f"{max(budget, 0):,}: lower max_num_seqs, or give it more memory"
        )

    pages = min(limits.pages, spec.max_pages)
    if page:
        pages = min(pages, (budget - rings) // page)
    return dataclasses.replace(limits, pages=pages, context=min(limits.context, pages * limits.page_size))


def _with_prefix_caching(limits: Limits, spec: CacheSpec, budget: int, context_is_chosen: bool) -> Limits:
    """Snapshots take room from the pages, but never shorten a context that the user chose by its length or bytes."""
    ring = spec.bytes(0, 1)
    if not ring:
        return dataclasses.replace(limits, caches_prefixes=True)

    if context_is_chosen:
        spare = budget - spec.bytes(limits.table_width, limits.slots)
    else:
        spare = (budget - spec.bytes(0, limits.slots)) // 4
    wanted = max(4 * limits.chunks, limits.pages // _PAGES_PER_SNAPSHOT)
    snapshots = min(wanted, _MAX_SNAPSHOTS, spare // ring)

    if not snapshots:
        logger.info("Prefix caching is off, since one request can fill the KV cache: lower max_model_len")
        return limits
    return _fit_pages(dataclasses.replace(limits, caches_prefixes=True, snapshots=snapshots), spec, budget)
