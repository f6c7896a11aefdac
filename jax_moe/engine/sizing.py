"""Works out the engine's limits from the user's options and the free memory."""

import dataclasses
import logging
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bridge.exchange import meshes
from bridge.interop import card, nbytes, on_gpu
from jax_moe.distributed import memory
from jax_moe.engine.device import inputs
from jax_moe.engine.limits import COARSE_LADDER, REQUEST_LADDER, TOKEN_LADDER, Ladder, Limits
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.model import Model
from jax_moe.ops.attention.cache import FP8, KVCache

logger = logging.getLogger(__name__)

_LOGIT_COPIES = 6  # What the sampler holds at its worst, with filters, penalties and logprobs.
_PAGE_SHARE = 0.85  # At least, of the free memory.
_SCREEN_SHARE = 1 / 40  # At most, of the memory that the cache could have.
_GROUP_SLOTS = 512  # A group's ranks must choose alike, so they take what small cards have room for too.
_SHORT_STEP = 4096  # Tokens, where others wait for a step: a server's clients, or the other ranks.
_FIRST_WITH_FP8 = (8, 9)  # Ada.


class Defaults(NamedTuple):
    slots: int
    prompt_tokens: int  # In one step.
    multi_step: int
    multi_step_requests: int
    token_ladder: Ladder
    request_ladder: Ladder

    def halved(self) -> "Defaults":
        """Return smaller defaults. Slots shrink first, since a small cache could not fill them anyway."""
        prompt_tokens = self.prompt_tokens // 2 if self.slots <= 512 else self.prompt_tokens
        return self._replace(slots=self.slots // 2, prompt_tokens=prompt_tokens)


DEFAULTS = {
    # Launching the step of one or two requests takes the host longer than a GPU needs for it.
    "gpu": Defaults(1024, 16384, 4, 2, TOKEN_LADDER, REQUEST_LADDER),
    "cpu": Defaults(16, 512, 1, 1, COARSE_LADDER, COARSE_LADDER),
}


def cache_dtype(model: Model, options: EngineOptions) -> jnp.dtype:
    if not options.has_fp8_cache:
        if options.kv_cache_dtype not in ("auto", model.dtype.name):
            raise ValueError(f"kv_cache_dtype must be auto or fp8 for a model in {model.dtype}")
        return model.dtype

    options.invariance_for(model.batch_invariant)
    if on_gpu() and card().capability < _FIRST_WITH_FP8:
        raise ValueError(f"kv_cache_dtype fp8 needs compute capability 8.9 or more, which the {card().name} lacks")
    return FP8


def choose_limits(
    model: Model, options: EngineOptions, drafter: Drafter | None = None, screen_bytes: int = 0
) -> Limits:
    """Divide the free memory. `screen_bytes` is what the head's screen would take, or 0 if it cannot have one."""
    defaults = DEFAULTS[jax.default_backend()]
    if options.kv_cache_bytes:
        limits, budget = _wanted_limits(model, options, defaults), options.kv_cache_bytes
    else:
        limits, budget = _divide_memory(model, options, defaults)

    if screen_bytes and _has_room_for_screen(model, options, limits, budget, screen_bytes):
        limits = dataclasses.replace(limits, screens_head=True)
        budget -= 0 if options.kv_cache_bytes else screen_bytes
    elif screen_bytes:
        logger.info("The head has no int8 screen, since the KV cache has more use for its %.1f GB", screen_bytes / 1e9)

    dtype = cache_dtype(model, options)
    page_bytes = nbytes(jax.eval_shape(lambda: KVCache.shared(model.config, dtype, 1, limits.page_size)))
    page_bytes += drafter.page_bytes(limits.page_size) if drafter else 0
    if budget < (least := (1 + limits.window_pages) * page_bytes):
        cure = "raise kv_cache_bytes" if options.kv_cache_bytes else "lower max_num_seqs and max_num_batched_tokens"
        raise ValueError(f"the KV cache needs at least {least:,} bytes, but has {max(budget, 0):,}: {cure}")

    # Pages beyond what the slots can use still keep prefixes, if the user has set memory aside for them.
    pages = budget // page_bytes
    if not (options.kv_cache_bytes and limits.caches_prefixes):
        pages = min(pages, limits.slots * (limits.table_width + limits.window_pages))
    context = min(limits.context, (pages - limits.window_pages) * limits.page_size)
    if options.max_model_len and context < options.max_model_len:
        raise ValueError(f"max_model_len is {options.max_model_len}, but the KV cache holds {context} tokens")

    logger.info(
        "The KV cache holds %d tokens in %.3g GB of %s; a request can have %d, and %d can run at once",
        pages * limits.page_size,
        pages * page_bytes / 1e9,
        dtype,
        context,
        limits.slots,
    )
    return dataclasses.replace(limits, pages=pages, context=context)


def _has_room_for_screen(model: Model, options: EngineOptions, limits: Limits, budget: int, screen_bytes: int) -> bool:
    if not options.kv_cache_bytes:
        return screen_bytes <= _SCREEN_SHARE * budget
    free = memory.free_bytes() - _working_bytes(model, options, limits)
    return screen_bytes <= min(_SCREEN_SHARE * free, free - budget)


def _is_in_group(model: Model) -> bool:
    return meshes.group_size(model.mesh) > 1


def _divide_memory(model: Model, options: EngineOptions, defaults: Defaults) -> tuple[Limits, int]:
    """Return the limits, and the cache's bytes. Slots and long steps take memory from it, so a tight GPU has fewer."""
    limits = _wanted_limits(model, options, defaults)
    if jax.default_backend() == "cpu":
        return limits, memory.cache_bytes_on_cpu(options.gpu_memory_utilization)

    free = memory.free_for_engine(options.gpu_memory_utilization)

    def is_tight(limits: Limits) -> bool:
        return free - _working_bytes(model, options, limits) < _PAGE_SHARE * free

    # The ranks of a group must choose alike, whatever each has free.
    while not _is_in_group(model) and is_tight(limits) and defaults.slots > DEFAULTS["cpu"].slots:
        defaults = defaults.halved()
        limits = _wanted_limits(model, options, defaults)
    return limits, free - _working_bytes(model, options, limits)


def _wanted_limits(model: Model, options: EngineOptions, defaults: Defaults) -> Limits:
    """Return the limits as they would be if memory were no object, without their pages."""
    config = model.config

    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise ValueError(f"max_model_len {context} is more than the model's context length of {config.context_length}")

    prompt_tokens = defaults.prompt_tokens
    if options.favours_latency or _is_in_group(model):
        prompt_tokens = min(prompt_tokens, _SHORT_STEP)

    slots = min(defaults.slots, _GROUP_SLOTS) if _is_in_group(model) else defaults.slots

    return Limits(
        slots=options.max_num_seqs or slots,
        pages=0,
        page_size=options.block_size,
        window=config.widest_window,
        prompt_tokens=options.max_num_batched_tokens or prompt_tokens,
        context=context,
        caches_prefixes=options.enable_prefix_caching,
        multi_step=1 if options.enforce_eager else defaults.multi_step,
        multi_step_requests=defaults.multi_step_requests,
        ranks=meshes.group_size(model.mesh),
        lora_slots=options.lora_slots,
        drafts=options.speculative_config.num_speculative_tokens if options.speculative_config else 0,
        token_ladder=defaults.token_ladder,
        request_ladder=defaults.request_ladder,
    )


def _working_bytes(model: Model, options: EngineOptions, limits: Limits) -> int:
    """Estimate generously what the engine holds beside the cache. A kernel's warm-up takes no more than its step."""
    config = model.config
    pairs = config.top_k * meshes.group_size(model.mesh)  # At worst, one rank gets all the pairs of its group.
    per_pair = config.hidden_size + config.intermediate_size
    if options.enable_lora or any(block.moe.experts_lora for block in model.blocks):
        per_pair += config.hidden_size + 2 * config.intermediate_size  # An adapter's results are kept apart.
        per_pair += 2 * config.intermediate_size if model.batch_invariant else 0  # The first in float32.
    forward = limits.step_tokens * (3 * sum(config.qkv_sizes) + pairs * per_pair) * model.dtype.itemsize

    logits = max(limits.slots, limits.most_verified) * config.vocab_size * 4
    scoring = 2 * limits.scored_at_once * config.vocab_size * 4
    hidden = 2 * limits.step_tokens * config.hidden_size * model.dtype.itemsize  # With a draft head's features.
    tables = 4 * sum(map(math.prod, inputs.shapes(limits)))
    # The penalties' counts stay, and take as much as the logits. Each program reuses the others' temporaries.
    return logits + hidden + tables + max(forward, scoring, (_LOGIT_COPIES - 1) * logits)
