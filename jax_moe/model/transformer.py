"""GPT-OSS as a Flax NNX module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from bridge.exchange import check_divides
from jax_moe.config import ModelConfig
from jax_moe.model import sharding
from jax_moe.model.layers import Block, Linear, RMSNorm, logits_of
from jax_moe.ops import kv_cache
from jax_moe.ops.kv_cache import PAGE_SIZE, Cache, Pool, RowGroup
from jax_moe.text.tokenizer import Tokenizer

_LOGPROB_CHUNK = 512  # Positions whose logits are held at once.


class Forward(NamedTuple):
    hidden: jax.Array  # [tokens, hidden], ready for the head.
    pools: tuple[Pool, ...]
    expert_ids: jax.Array  # [tokens, layers, top_k]


class Model(nnx.Module):
    """Made by `jax_moe.load`. It is a pytree: pass it to `jit` as an argument, or its weights become constants."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        mesh: Mesh | None,
        *,
        embedding: jax.Array,
        blocks: Sequence[Block],
        norm: RMSNorm,
        head: Linear,
    ) -> None:
        self.config, self.tokenizer, self.mesh = config, tokenizer, mesh
        self.embedding = nnx.Param(embedding)
        self.blocks = nnx.List(blocks)
        self.norm, self.head = norm, head

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    def __call__(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """Float32 logits [batch, time, vocab] for `tokens` [batch, time], which are padded on the right."""
        return _run(_logits, self, *_checked(self.config, tokens, lengths))

    def logprobs(
        self, tokens: ArrayLike, lengths: ArrayLike | None = None, expert_ids: ArrayLike | None = None
    ) -> jax.Array:
        """[batch, time - 1]: the log-probability of each token after the first; zero for padding.

        `expert_ids` [batch, time - 1, layers, top_k] replays a routing, such as generation's `routed_experts`.
        """
        tokens, lengths = _checked(self.config, tokens, lengths)
        if expert_ids is not None:
            expert_ids = _checked_routing(self.config, expert_ids, tokens, lengths)
        if tokens.shape[1] == 1:
            return jnp.zeros((len(tokens), 0), jnp.float32)
        return _run(_logprobs, self, tokens, lengths, expert_ids)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache for `step`, for `batch` sequences of up to `max_length` tokens."""
        if batch < 1 or not 1 <= max_length <= self.config.context_length:
            raise ValueError(
                f"a cache needs a batch of at least 1 and a max_length from 1 to {self.config.context_length}, "
                f"not {batch} and {max_length}"
            )
        rows = None
        if self.mesh and sharding.spans_ranks(self.mesh):
            check_divides(batch, "sequences", self.mesh)
            rows = NamedSharding(self.mesh, PartitionSpec(*self.mesh.axis_names))
        pools = kv_cache.allocate(self.config, self.dtype, batch * -(-max_length // PAGE_SIZE), PAGE_SIZE, batch, rows)
        return Cache(pools, jnp.zeros(batch, jnp.int32, device=rows), max_length)

    def step(self, tokens: ArrayLike, cache: Cache, lengths: ArrayLike | None = None) -> tuple[jax.Array, Cache]:
        """Append the first `lengths` of `tokens` [batch, time] to the cache, and give their logits.

        Past the cache's `max_length` this raises; under `jit`, where it cannot, the logits are NaN.
        """
        tokens, lengths = _checked(self.config, tokens, lengths)
        if len(tokens) != len(cache.lengths):
            raise ValueError(f"the cache is for a batch of {len(cache.lengths)}, not {len(tokens)}")
        if _concrete(cache.lengths, lengths) and np.max(np.add(cache.lengths, lengths)) > cache.max_length:
            raise ValueError(f"the cache is full: its max_length is {cache.max_length}")
        return _run(_step, self, tokens, lengths, cache)


def embed(model: Model, tokens: jax.Array, groups: tuple[RowGroup, ...]) -> jax.Array:
    tokens = jnp.where(kv_cache.valid_tokens(groups), tokens, 0)
    # Under `jit` an id outside the vocabulary cannot raise, so it embeds as NaN.
    return model.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)


_cached_block = jax.jit(Block.__call__)  # Traced once for all layers of a kind.


def forward(model: Model, tokens: jax.Array, groups: tuple[RowGroup, ...], pools: tuple[Pool, ...]) -> Forward:
    """One rank's step over the cache, without the head. `tokens` is flat: the rows of each group in turn."""
    x, new_pools, expert_ids = embed(model, tokens, groups), [], []
    for block, old in zip(model.blocks, pools, strict=True):
        x, pool, ids = _cached_block(block, x, groups, old)
        new_pools.append(pool)
        expert_ids.append(ids)
    return Forward(model.norm(x), cast(tuple[Pool, ...], tuple(new_pools)), jnp.stack(expert_ids, axis=1))


def whole_rows(tokens: jax.Array, start: jax.Array, count: jax.Array, max_length: int = 0) -> tuple[RowGroup]:
    """One row for each sequence, which owns consecutive pages."""
    batch, width = tokens.shape
    pages = jnp.arange(batch * -(-max_length // PAGE_SIZE), dtype=jnp.int32).reshape(batch, -1)
    return (RowGroup(start, count, jnp.arange(batch, dtype=jnp.int32), pages, width),)


@functools.partial(jax.jit, static_argnums=0)
def _run(function: Callable[..., Any], model: Model, *batch: Any) -> Any:
    return sharding.on_each_rank(function, model.mesh, model, *batch)


@jax.checkpoint  # A backward pass then keeps only each block's input. The experts are not run again for it.
def _block(block: Block, x: jax.Array, groups: tuple[RowGroup, ...], expert_ids: jax.Array | None) -> jax.Array:
    return block(x, groups, None, expert_ids)[0]


def _hidden(model: Model, tokens: jax.Array, lengths: jax.Array, expert_ids: jax.Array | None = None) -> jax.Array:
    """[batch * time, hidden], for whole sequences and no cache."""
    groups = whole_rows(tokens, jnp.zeros_like(lengths), lengths)
    x = embed(model, tokens.reshape(-1), groups)
    for layer, block in enumerate(model.blocks):
        x = _block(block, x, groups, None if expert_ids is None else expert_ids[:, :, layer].reshape(len(x), -1))
    return model.norm(x)


def _logits(model: Model, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    return model.head(_hidden(model, tokens, lengths), dtype=jnp.float32).reshape(*tokens.shape, -1)


def _logprobs(model: Model, tokens: jax.Array, lengths: jax.Array, expert_ids: jax.Array | None) -> jax.Array:
    @jax.checkpoint
    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.head(chunk[0], dtype=jnp.float32)
        chosen = jnp.take_along_axis(logits, chunk[1][:, None], axis=1, mode="fill", wrap_negative_indices=False)
        return chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)

    def chunks(x: jax.Array) -> jax.Array:
        size = min(_LOGPROB_CHUNK, len(x))
        return jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    scored = jnp.arange(1, tokens.shape[1]) < lengths[:, None]
    hidden = _hidden(model, tokens[:, :-1], jnp.maximum(lengths - 1, 0), expert_ids)
    scores = jax.lax.map(score, (chunks(hidden), chunks(jnp.where(scored, tokens[:, 1:], 0).reshape(-1))))
    return jnp.where(scored, scores.reshape(-1)[: scored.size].reshape(scored.shape), 0)


def _step(model: Model, tokens: jax.Array, lengths: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    start = cache.lengths
    count = jnp.minimum(lengths, cache.max_length - start)
    groups = whole_rows(tokens, start, count, cache.max_length)
    hidden, pools, _ = forward(model, tokens.reshape(-1), groups, cache.pools)
    hidden = jnp.where((count < lengths)[:, None, None], jnp.nan, hidden.reshape(*tokens.shape, -1))
    return logits_of(model.head, hidden), Cache(pools, start + count, cache.max_length)


def _concrete(*arrays: jax.Array) -> bool:
    return all(not isinstance(array, jax.core.Tracer) and array.is_fully_addressable for array in arrays)


def _checked_routing(config: ModelConfig, expert_ids: ArrayLike, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    ids, (batch, time) = jnp.asarray(expert_ids), tokens.shape
    shape = batch, time - 1, len(config.windows), config.top_k
    if ids.ndim == len(shape) and ids.shape[1] == time:  # The last token's routing scores nothing.
        ids = ids[:, :-1]
    if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"expert_ids must be integers {list(shape)}, not {ids.dtype}{list(ids.shape)}")
    if _concrete(ids, lengths):
        used = np.asarray(ids)[np.arange(1, time) < np.asarray(lengths)[:, None]]
        if used.size and not 0 <= used.min() <= used.max() < config.num_experts:
            raise ValueError(f"expert_ids must be from 0 to {config.num_experts - 1}, except in padding")
    return ids.astype(jnp.int32)


def _checked(config: ModelConfig, tokens: ArrayLike, lengths: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.size == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [batch, time], not {tokens.dtype}{list(tokens.shape)}")
    batch, time = tokens.shape
    if time > config.context_length:
        raise ValueError(f"{time} tokens are more than the context length of {config.context_length}")
    lengths = jnp.full(batch, time) if lengths is None else jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"lengths must be {batch} integers, not {lengths.dtype}{list(lengths.shape)}")
    if _concrete(tokens, lengths):
        ids, counts = np.asarray(tokens), np.asarray(lengths)
        if counts.min() < 0 or counts.max() > time:
            raise ValueError(f"lengths must be from 0 to {time}, not {counts.tolist()}")
        outside = ids[(np.arange(time) < counts[:, None]) & ((ids < 0) | (ids >= config.vocab_size))]
        if outside.size:
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {config.vocab_size}")
    return tokens.astype(jnp.int32), lengths.astype(jnp.int32)
