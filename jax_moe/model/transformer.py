"""The weights of the whole model, and one pass over them: the embedding, the blocks and the last norm."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from bridge.exchange import meshes
from bridge.experts import once_all_are_here
from jax_moe.config import ModelConfig
from jax_moe.distributed import memory
from jax_moe.model.head import Head
from jax_moe.model.layers import Block, BlockOutput, Step
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.model.lora.low_rank import Base, LowRank
from jax_moe.ops import attention, dense
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import KVCache
from jax_moe.ops.attention.step import FULL_ATTENTION
from jax_moe.ops.kernels import Kernels
from jax_moe.text.tokenizer import Tokenizer

_LONG_ROW = 16_000  # Tokens. In a shorter row, computing attention again is a small part of a step.
_MOST_KEPT = 1 / 8  # The share of free memory for kept results. The rest of a step takes about four times as much.


class Transformer(nnx.Module):
    """The model's weights and settings. `Model` adds the methods that users call."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        mesh: Mesh | None,
        *,
        base: Base,
        kernels: Kernels,
        embedding: jax.Array,
        blocks: Sequence[Block],
        norm: RMSNorm,
        head: Linear,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer  # For `LLM(model)` and `save(model)`, which are given nothing else.
        self.mesh = mesh
        self.base = base
        self.kernels = kernels
        self.embedding = nnx.Param(embedding)
        self.blocks = nnx.List(blocks)
        self.norm = norm
        self.head = head
        self.head_lora: LowRank | None = nnx.data(None)  # From `add_lora`.

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def batch_invariant(self) -> bool:
        return self.kernels.batch_invariant

    @property
    def adapted_head(self) -> Head:
        return Head(self.kernels, self.head, self.head_lora)

    def without_base(self) -> Self:
        """Return a view that names no checkpoint, so that all models of one architecture share compiled programs."""
        view = copy.copy(self)
        vars(view)["base"] = Base()  # NNX lets only the trace that made a module set its attributes.
        return view


class Forward(NamedTuple):
    hidden: jax.Array  # [tokens, hidden], ready for the head.
    cache: KVCache | None
    expert_ids: jax.Array  # [tokens, layers, top_k]
    residuals: tuple[jax.Array, ...]  # [tokens, hidden] before each block, and after the last.
    router_logits: tuple[jax.Array, ...]  # [tokens, experts] for each block, if they were asked for.


def forward(
    model: Transformer,
    tokens: jax.Array,
    batch: Batch,
    cache: KVCache | None = None,
    expert_ids: jax.Array | None = None,
    with_router_logits: bool = False,
    needed: Batch | None = None,
) -> Forward:
    """Run one rank's pass over flat `tokens`, up to the head.

    Args:
        expert_ids: [tokens, layers, top_k]: a routing to replay.
        needed: The queries whose results are read, if not all are. The last layer skips most work for the others.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # Otherwise an engine calls, whose ranks are in lockstep.
        tokens = once_all_are_here(meshes.group_size(model.mesh), tokens)
    x = embed(model, tokens, batch)
    steps = steps_of(model, batch, cache.pools[0] if cache else None, needed)
    uncached_block = _block_that_keeps_attention if not cache and _keeps_attention(model, batch) else _uncached_block
    chosen_experts = []
    residuals = []
    router_logits = []

    for layer, (block, step) in enumerate(zip(model.blocks, steps, strict=True)):
        residuals.append(x)
        replayed = None if expert_ids is None else expert_ids[:, layer]
        if cache:
            x, pool, chosen = _cached_block(block, x, step, cache.pool(layer), replayed)
            cache = cache.with_pool(layer, pool)
        elif with_router_logits:
            (x, _, chosen), logits = _block_with_router_logits(block, x, step, replayed)
            router_logits.append(logits)
        else:
            x, _, chosen = uncached_block(block, x, step, None, replayed)
        chosen_experts.append(chosen)

    hidden = model.kernels.norm(x, model.norm.arrays)
    return Forward(hidden, cache, jnp.stack(chosen_experts, axis=1), (*residuals, x), tuple(router_logits))


def embed(model: Transformer, tokens: jax.Array, batch: Batch) -> jax.Array:
    return dense.embed(model.embedding[...], jnp.where(batch.valid, tokens, 0))


def steps_of(
    model: Transformer, batch: Batch, pool: jax.Array | None = None, needed: Batch | None = None
) -> list[Step]:
    """Describe the batch to each block. Blocks with the same window share one description."""
    config = model.config
    backend = model.kernels.attention(model.dtype, config.head_dim)

    def step(window: int | None, queries: Batch) -> Step:
        prepared = attention.prepare(backend, config, window, batch, pool, queries)
        return Step(model.kernels, prepared, queries.valid, batch.adapter_mask)

    by_window = {window: step(window, batch) for window in dict.fromkeys(config.windows)}
    steps = [by_window[window] for window in config.windows]
    return steps if needed is None else [*steps[:-1], step(config.windows[-1], needed)]


def _call(block: Block, x: jax.Array, step: Step, pool: jax.Array | None, expert_ids: jax.Array | None) -> BlockOutput:
    return block(x, step, pool, expert_ids)


def _call_with_router_logits(
    block: Block, x: jax.Array, step: Step, expert_ids: jax.Array | None
) -> tuple[BlockOutput, jax.Array]:
    return block.with_router_logits(x, step, expert_ids)


_cached_block = jax.jit(_call)  # It is traced once for all layers of a kind.
# A backward pass then keeps only each block's input. The experts are not run again for it.
_uncached_block = jax.checkpoint(_call)
_block_that_keeps_attention = jax.checkpoint(
    _call, policy=jax.checkpoint_policies.save_only_these_names(FULL_ATTENTION)
)
_block_with_router_logits = jax.checkpoint(_call_with_router_logits)


def _keeps_attention(model: Transformer, batch: Batch) -> bool:
    """Return whether a backward pass should keep the results of full attention, rather than compute them again."""
    # Ranks must compile the same program, whatever each has free.
    if batch.row_width < _LONG_ROW or model.mesh is not None:
        return False
    config = model.config
    kept_bytes = config.windows.count(None) * batch.tokens * config.qkv_sizes[0] * model.dtype.itemsize
    return kept_bytes <= _MOST_KEPT * memory.free_bytes()
