"""The whole model: an embedding, the blocks, a norm and the head."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from bridge.exchange import meshes
from bridge.experts import once_all_are_here
from jax_moe.config import ModelConfig
from jax_moe.distributed import memory
from jax_moe.model import sharding
from jax_moe.model.checks import (
    checked_routing,
    checked_segments,
    checked_targets,
    checked_temperature,
    checked_tokens,
    is_concrete,
)
from jax_moe.model.decode_cache import Cache
from jax_moe.model.head import Head
from jax_moe.model.layers import Block, BlockOutput, Step
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.model.low_rank import Base, LowRank
from jax_moe.ops import attention, dense
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import KVCache
from jax_moe.ops.attention.step import FULL_ATTENTION
from jax_moe.ops.kernels import Kernels
from jax_moe.ops.loss import token_scores
from jax_moe.text.tokenizer import Tokenizer

Result = TypeVar("Result")

_LONG_ROW = 16_000  # Tokens. In a shorter row, computing attention again is a small part of a step.
_MOST_KEPT = 1 / 8  # Of the free memory. The rest of a step takes about four times as much.


class Scores(NamedTuple):
    """What `Model.score` knows of each position that predicts a token. Every array is zero at the other positions."""

    logprobs: jax.Array  # float32 [batch, time - 1], of the next token. With `targets`, theirs, in their shape.
    entropy: jax.Array | None  # float32 [batch, time - 1], of the next token's distribution, in nats.
    # [batch, time - 1, hidden] each, as in `transformers`: every block's input, and then the head's.
    hidden_states: tuple[jax.Array, ...] | None
    router_logits: tuple[jax.Array, ...] | None  # float32 [batch, time - 1, experts] for each block.


class _Wanted(NamedTuple):
    """Which of the `Scores` to compute beside the logprobs."""

    entropy: bool = False
    hidden_states: bool = False
    router_logits: bool = False


class _Rows(NamedTuple):
    """The checked arguments of `Model.logprobs`."""

    tokens: jax.Array
    lengths: jax.Array
    expert_ids: jax.Array | None
    segment_ids: jax.Array | None
    temperatures: jax.Array | None
    targets: jax.Array | None


class Model(nnx.Module):
    """Made by `jax_moe.load`. It is a pytree: pass it to `jit` as an argument, or its weights become constants."""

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

    def __setattr__(self, name: str, value: object) -> None:
        if name == "qwix_path":  # Qwix sets this on every module. It would then find no layer, and not say so.
            raise TypeError("Qwix cannot adapt or quantise this model's layers: for LoRA, use jax_moe.add_lora")
        super().__setattr__(name, value)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def batch_invariant(self) -> bool:
        return self.kernels.batch_invariant

    @property
    def adapted_head(self) -> Head:
        return Head(self.kernels, self.head, self.head_lora)

    def __call__(
        self, tokens: ArrayLike, lengths: ArrayLike | None = None, *, segment_ids: ArrayLike | None = None
    ) -> jax.Array:
        """Float32 logits [batch, time, vocab] for `tokens` [batch, time], which are padded on the right.

        With `segment_ids` [batch, time], each run of equal ids is an example that sees no other.
        """
        tokens, lengths = checked_tokens(self.config, tokens, lengths)
        return _on_each_rank(_logits, without_base(self), tokens, lengths, checked_segments(segment_ids, tokens))

    def logprobs(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        targets: ArrayLike | None = None,
    ) -> jax.Array:
        """[batch, time - 1]: the log-probability of each token after the first.

        It is zero for padding, and for a token that begins another example.

        Args:
            expert_ids: [batch, time - 1, layers, top_k]: a routing to replay, such as generation's `routed_experts`.
            segment_ids: [batch, time]: each run of equal ids is an example that sees no other.
            temperature: Divides the logits. One number, or one for each row.
            targets: [batch, time - 1] or [batch, time - 1, k]: the ids to score at each position, in place of the token
                that follows it. The result has their shape.
        """
        batch = _checked_rows(self.config, tokens, lengths, expert_ids, segment_ids, temperature, targets)
        return _score(without_base(self), batch, _Wanted()).logprobs

    def score(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        targets: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_router_logits: bool = False,
    ) -> Scores:
        """`logprobs`, with each position's entropy from the same pass, and on request what lies inside the model."""
        batch = _checked_rows(self.config, tokens, lengths, expert_ids, segment_ids, temperature, targets)
        return _score(without_base(self), batch, _Wanted(True, output_hidden_states, output_router_logits))

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache for `step`, for `batch` sequences of up to `max_length` tokens."""
        if batch < 1 or not 1 <= max_length <= self.config.context_length:
            raise ValueError(
                f"a cache needs a batch of at least 1 and a max_length from 1 to {self.config.context_length}, "
                f"not {batch} and {max_length}"
            )
        return Cache.empty(self.config, self.dtype, batch, max_length, sharding.for_batch(batch, self.mesh))

    def step(self, tokens: ArrayLike, cache: Cache, lengths: ArrayLike | None = None) -> tuple[jax.Array, Cache]:
        """Append the first `lengths` of `tokens` [batch, time] to the cache, and give their logits.

        Past the cache's `max_length` this raises; under `jit`, where it cannot, the logits are NaN.
        """
        tokens, lengths = checked_tokens(self.config, tokens, lengths)
        if len(tokens) != len(cache.lengths):
            raise ValueError(f"the cache is for a batch of {len(cache.lengths)}, not {len(tokens)}")
        if is_concrete(cache.lengths, lengths) and np.max(np.add(cache.lengths, lengths)) > cache.max_length:
            raise ValueError(f"the cache is full: its max_length is {cache.max_length}")
        return _on_each_rank(_step, without_base(self), tokens, lengths, cache)


def without_base(model: Model) -> Model:
    """Return a view of the model that names no checkpoint, so that all of one architecture share compiled programs."""
    view = copy.copy(model)
    vars(view)["base"] = Base()  # NNX lets only the trace that made a module set its attributes.
    return view


class Forward(NamedTuple):
    hidden: jax.Array  # [tokens, hidden], ready for the head.
    cache: KVCache | None
    expert_ids: jax.Array  # [tokens, layers, top_k]
    residuals: tuple[jax.Array, ...]  # [tokens, hidden] before each block, and after the last.
    router_logits: tuple[jax.Array, ...]  # [tokens, experts] for each block, if they were asked for.


def _call(block: Block, x: jax.Array, step: Step, pool: jax.Array | None, expert_ids: jax.Array | None) -> BlockOutput:
    return block(x, step, pool, expert_ids)


def _call_with_router_logits(
    block: Block, x: jax.Array, step: Step, expert_ids: jax.Array | None
) -> tuple[BlockOutput, jax.Array]:
    return block.with_router_logits(x, step, expert_ids)


_cached_block = jax.jit(_call)  # Traced once for all layers of a kind.
# A backward pass then keeps only each block's input. The experts are not run again for it.
_uncached_block = jax.checkpoint(_call)
_block_that_keeps_attention = jax.checkpoint(
    _call, policy=jax.checkpoint_policies.save_only_these_names(FULL_ATTENTION)
)
_block_with_router_logits = jax.checkpoint(_call_with_router_logits)


def _keeps_attention(model: Model, batch: Batch) -> bool:
    """Return whether a backward pass should keep the results of full attention, rather than compute them again."""
    # Ranks must compile the same program, whatever each has free.
    if batch.row_width < _LONG_ROW or model.mesh is not None:
        return False
    config = model.config
    kept_bytes = config.windows.count(None) * batch.tokens * config.qkv_sizes[0] * model.dtype.itemsize
    return kept_bytes <= _MOST_KEPT * memory.free_bytes()


def embed(model: Model, tokens: jax.Array, batch: Batch) -> jax.Array:
    return dense.embed(model.embedding[...], jnp.where(batch.valid, tokens, 0))


def steps_of(model: Model, batch: Batch, page_size: int | None = None, needed: Batch | None = None) -> list[Step]:
    """Describe the batch to each block. Blocks with the same window share one description."""
    config = model.config
    backend = model.kernels.attention(model.dtype, config.head_dim)

    def step(window: int | None, queries: Batch) -> Step:
        prepared = attention.prepare(backend, config, window, batch, page_size, queries)
        return Step(model.kernels, prepared, queries.valid, batch.adapter_mask)

    by_window = {window: step(window, batch) for window in dict.fromkeys(config.windows)}
    steps = [by_window[window] for window in config.windows]
    return steps if needed is None else [*steps[:-1], step(config.windows[-1], needed)]


def forward(
    model: Model,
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
    if jax.sharding.get_abstract_mesh().manual_axes:  # Otherwise it is an engine's, whose ranks go in lockstep.
        tokens = once_all_are_here(meshes.group_size(model.mesh), tokens)
    x = embed(model, tokens, batch)
    steps = steps_of(model, batch, cache.page_size if cache else None, needed)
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


@functools.partial(jax.jit, static_argnums=0)
def _on_each_rank(function: Callable[..., Result], model: Model, *batch: jax.Array | Cache | None) -> Result:
    return sharding.on_each_rank(function, model.mesh, model, *batch)


def _logits(model: Model, tokens: jax.Array, lengths: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    time = tokens.shape[1]
    if segment_ids is None:
        batch = Batch.of_rows(time, lengths)
    else:
        batch = Batch.of_examples(segment_ids, jnp.arange(time) < lengths[:, None])

    hidden = forward(model, tokens.reshape(-1), batch).hidden
    return model.adapted_head(hidden).reshape(*tokens.shape, -1)


def _checked_rows(
    config: ModelConfig,
    tokens: ArrayLike,
    lengths: ArrayLike | None,
    expert_ids: ArrayLike | None,
    segment_ids: ArrayLike | None,
    temperature: ArrayLike,
    targets: ArrayLike | None,
) -> _Rows:
    tokens, lengths = checked_tokens(config, tokens, lengths)
    segment_ids = checked_segments(segment_ids, tokens)
    if expert_ids is not None:
        expert_ids = checked_routing(config, expert_ids, tokens, lengths, segment_ids)
    if targets is not None:
        targets = checked_targets(config, targets, tokens, lengths, segment_ids)
    return _Rows(tokens, lengths, expert_ids, segment_ids, checked_temperature(temperature, tokens), targets)


def _is_scored(time: int, lengths: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """[batch, time - 1]: whether a token has a next one in its own example."""
    has_next = jnp.arange(1, time) < lengths[:, None]
    return has_next if segment_ids is None else has_next & (segment_ids[:, :-1] == segment_ids[:, 1:])


def _scoring_batch(time: int, lengths: jax.Array, segment_ids: jax.Array | None) -> Batch:
    """An example's last token predicts nothing, and a sampler has no routing for it, so it counts as padding."""
    if segment_ids is not None:
        return Batch.of_examples(segment_ids[:, :-1], _is_scored(time, lengths, segment_ids))
    return Batch.of_rows(time - 1, jnp.maximum(lengths - 1, 0))


@functools.partial(jax.jit, static_argnames="wanted")
def _score(model: Model, batch: _Rows, wanted: _Wanted) -> Scores:
    if batch.tokens.shape[1] > 1:
        return sharding.on_each_rank(functools.partial(_score_rows, wanted=wanted), model.mesh, model, batch)

    # A lone token predicts nothing, and no layer takes zero tokens.
    targets = None if batch.targets is None else batch.targets.sum(axis=1, keepdims=True)  # Only its shape counts.
    pairs = _Rows(batch.tokens.repeat(2, axis=1), batch.lengths, None, None, None, targets)
    shapes = jax.eval_shape(functools.partial(_score, wanted=wanted), model, pairs)
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype)[:, :0], shapes)


def _score_rows(model: Model, batch: _Rows, wanted: _Wanted) -> Scores:
    time = batch.tokens.shape[1]
    inputs = batch.tokens[:, :-1]
    flat = _scoring_batch(time, batch.lengths, batch.segment_ids)
    replayed = None if batch.expert_ids is None else jax.lax.collapse(batch.expert_ids, 0, 2)
    output = forward(model, inputs.reshape(-1), flat, expert_ids=replayed, with_router_logits=wanted.router_logits)

    is_scored = _is_scored(time, batch.lengths, batch.segment_ids)

    def where_scored(rows: jax.Array) -> jax.Array:
        return jnp.where(is_scored if rows.ndim == 2 else is_scored[..., None], rows, 0)

    def in_rows(flat: jax.Array) -> jax.Array:
        return where_scored(flat.reshape(*is_scored.shape, *flat.shape[1:]))

    targets = where_scored(batch.tokens[:, 1:] if batch.targets is None else batch.targets)
    temperatures = None if batch.temperatures is None else batch.temperatures.repeat(time - 1)
    logprobs, entropy = token_scores(
        output.hidden, model.adapted_head, jax.lax.collapse(targets, 0, 2), temperatures, wanted.entropy
    )

    hidden_states = (*output.residuals[:-1], output.hidden) if wanted.hidden_states else None
    return jax.tree.map(in_rows, Scores(logprobs, entropy, hidden_states, output.router_logits or None))


def _step(model: Model, tokens: jax.Array, lengths: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    count = jnp.minimum(lengths, cache.max_length - cache.lengths)
    batch, kv_cache = cache.open(model.config, tokens.shape[1], count)
    output = forward(model, tokens.reshape(-1), batch, kv_cache)
    assert output.cache is not None

    overflows = count < lengths
    hidden = jnp.where(overflows[:, None, None], jnp.nan, output.hidden.reshape(*tokens.shape, -1))
    return model.adapted_head.for_decoding(hidden), cache.close(model.config, batch, output.cache)
