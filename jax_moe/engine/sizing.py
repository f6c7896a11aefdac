"""From the user's options and the free memory to the engine's limits."""

import logging
import math
from dataclasses import dataclass

import jax

from jax_moe.distributed import memory
from jax_moe.engine.limits import Limits
from jax_moe.model import Model
from jax_moe.ops import kv_cache
from jax_moe.validation import check_integer

logger = logging.getLogger(__name__)

_MAX_POOL_ELEMENTS = 2**32 - 1  # The most that has been tried with cuDNN.
_LOGIT_COPIES = 7  # What the sampler holds at its worst, with filters, penalties and logprobs.
_HEAD_COPIES = 3
_PAGES_PER_SNAPSHOT = 8
_MAX_SNAPSHOTS = 4096
# Launching a lone request's step takes the host longer than a GPU needs for it. A new request waits up to two bursts.
_BURSTS = {"gpu": 4}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `LLM` that shape the engine."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_bytes: int | None = None
    block_size: int = kv_cache.PAGE_SIZE
    enforce_eager: bool = False
    enable_return_routed_experts: bool = False
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_bytes"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, 2**62)
        check_integer("block_size", self.block_size, 2)
        if self.block_size & (self.block_size - 1):
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")


def _working_bytes(model: Model, rows: int, tokens: int) -> int:
    """A generous estimate of a step's temporaries, and of what XLA takes to time its kernels on a copy of the head."""
    config = model.config
    per_token = 3 * sum(config.qkv_sizes) + config.top_k * (config.hidden_size + config.intermediate_size)
    head = config.vocab_size * config.hidden_size * model.dtype.itemsize
    return max(4 * (tokens * per_token + _LOGIT_COPIES * rows * config.vocab_size), _HEAD_COPIES * head)


def choose_limits(model: Model, options: Options) -> Limits:
    config, page_size = model.config, options.block_size
    default_slots, default_tokens = (512, 4096) if jax.default_backend() == "gpu" else (16, 512)
    slots = options.max_num_seqs or default_slots
    chunk = page_size * -(-max(window or 1 for window in config.windows) // page_size)
    chunks = max(1, (options.max_num_batched_tokens or default_tokens) // chunk)
    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise ValueError(f"max_model_len {context} is more than the model's context length of {config.context_length}")

    def cache_bytes(pages: int, rings: int) -> int:
        return model.dtype.itemsize * sum(map(math.prod, kv_cache.pool_shapes(config, pages, page_size, rings)))

    page, ring = cache_bytes(1, 0), cache_bytes(0, 1)
    budget = options.kv_cache_bytes or memory.cache_budget(
        _working_bytes(model, max(slots + chunks, chunk), chunks * chunk)
    )
    if budget < slots * ring + page:
        raise ValueError(
            f"the KV cache needs at least {slots * ring + page:,} bytes for {slots} requests, but has "
            f"{max(budget, 0):,}: lower max_num_seqs, or give it more memory"
        )
    budget -= slots * ring
    most = min(slots * -(-context // page_size), _MAX_POOL_ELEMENTS // (2 * page_size * config.qkv_sizes[1]))
    pages = min(most, budget // page) if page else most
    if context > pages * page_size:
        if options.max_model_len:
            raise ValueError(f"max_model_len is {context}, but the KV cache holds {pages * page_size} tokens")
        context = pages * page_size

    # A cached prefix has no routing to return.
    caches, snapshots = options.enable_prefix_caching and not options.enable_return_routed_experts, 0
    if caches and ring:
        # Snapshots do not shorten a context that the user has chosen, by its length or by its bytes.
        chosen = options.max_model_len or options.kv_cache_bytes
        spare = budget - page * -(-context // page_size) if chosen else budget // 4
        snapshots = min(max(4 * chunks, pages // _PAGES_PER_SNAPSHOT), _MAX_SNAPSHOTS, spare // ring)
        pages = min(pages, (budget - snapshots * ring) // page) if page else pages
        context = min(context, pages * page_size)
        if not (caches := snapshots > 0):
            logger.info("Prefix caching is off, since one request can fill the KV cache: lower max_model_len")
    size = cache_bytes(pages, slots + snapshots) / 1e9
    logger.info("The KV cache holds %d tokens in %.1f GB; a request can have %d", pages * page_size, size, context)
    sizes = {
        "slots": slots,
        "pages": pages,
        "page_size": page_size,
        "chunk": chunk,
        "chunks": chunks,
        "context": context,
    }
    step_by_step = options.enforce_eager or options.enable_return_routed_experts or model.mesh is not None
    burst = 1 if step_by_step else _BURSTS.get(jax.default_backend(), 1)
    return Limits(**sizes, caches_prefixes=caches, snapshots=snapshots, burst=burst)
