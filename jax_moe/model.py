"""GPT-OSS as a Flax NNX module."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_moe import kv_cache, rope
from jax_moe.config import ModelConfig
from jax_moe.kv_cache import PAGE_SIZE, Cache, Pool, Rows
from jax_moe.layers import Block, Linear, RMSNorm
from jax_moe.tokenizer import Tokenizer

_LOGPROB_CHUNK = 512  # Positions whose logits are held at once.


class Forward(NamedTuple):
    hidden: jax.Array  # [tokens, hidden], ready for the head.
    pools: tuple[Pool, ...]
    expert_ids: jax.Array  # [layers, tokens, top_k]


class Model(nnx.Module):
    """Made by `jax_moe.load`. It is a pytree: pass it to `jit` as an argument, or its weights become constants."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        *,
        embedding: jax.Array,
        blocks: Sequence[Block],
        norm: RMSNorm,
        head: Linear,
    ) -> None:
        self.config, self._tokenizer = config, tokenizer
        self.embedding = nnx.Param(embedding)
        self.blocks = nnx.List(blocks)
        self.norm, self.head = norm, head

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    def __call__(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """Float32 logits [batch, time, vocab] for `tokens` [batch, time], which are padded on the right."""
        return _logits(self, *_checked(self.config, tokens, lengths))

    def logprobs(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """[batch, time - 1]: the log-probability of each token after the first; zero for padding."""
        return _logprobs(self, *_checked(self.config, tokens, lengths))

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache for `step`, for `batch` sequences of up to `max_length` tokens."""
        if batch < 1 or not 1 <= max_length <= self.config.context_length:
            raise ValueError(
                f"a cache needs a batch of at least 1 and a max_length from 1 to {self.config.context_length}, "
                f"not {batch} and {max_length}"
            )
        pools = kv_cache.allocate(self.config, self.dtype, batch * -(-max_length // PAGE_SIZE), PAGE_SIZE, batch)
        return Cache(pools, jnp.zeros(batch, jnp.int32), max_length)

    def step(self, tokens: ArrayLike, cache: Cache, lengths: ArrayLike | None = None) -> tuple[jax.Array, Cache]:
        """Append the first `lengths` of `tokens` [batch, time] to the cache, and give their logits.

        Past the cache's `max_length` this raises; under `jit`, where it cannot, the logits are NaN.
        """
        tokens, lengths = _checked(self.config, tokens, lengths)
        if len(tokens) != len(cache.lengths):
            raise ValueError(f"the cache is for a batch of {len(cache.lengths)}, not {len(tokens)}")
        if _concrete(cache.lengths, lengths) and np.max(np.add(cache.lengths, lengths)) > cache.max_length:
            raise ValueError(f"the cache is full: its max_length is {cache.max_length}")
        return _step(self, tokens, lengths, cache)


def forward(model: Model, tokens: jax.Array, groups: tuple[Rows, ...], pools: tuple[Pool, ...] = ()) -> Forward:
    """The whole network but its head. `tokens` is flat: the rows of each group in turn."""
    positions = jnp.concatenate([rows.positions.reshape(-1) for rows in groups])
    valid = jnp.concatenate([rows.valid.reshape(-1) for rows in groups])
    rotate = rope.rotation(model.config, positions)
    # Under `jit` an id outside the vocabulary cannot raise, so it embeds as NaN.
    x = model.embedding[...].at[jnp.where(valid, tokens, 0)].get(mode="fill", wrap_negative_indices=False)

    new_pools, expert_ids = [], []
    for layer, block in enumerate(model.blocks):
        x, pool, ids = block(x, valid, rotate, groups, pools[layer] if pools else None)
        new_pools += [] if pool is None else [pool]
        expert_ids.append(ids)
    return Forward(model.norm(x), tuple(new_pools), jnp.stack(expert_ids))


def _rows(tokens: jax.Array, start: jax.Array, count: jax.Array, max_length: int = 0) -> tuple[Rows]:
    """One row for each sequence, which owns consecutive pages."""
    batch, width = tokens.shape
    pages = jnp.arange(batch * -(-max_length // PAGE_SIZE), dtype=jnp.int32).reshape(batch, -1)
    return (Rows(start, count, jnp.arange(batch, dtype=jnp.int32), pages, width),)


def _hidden(model: Model, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    hidden = forward(model, tokens.reshape(-1), _rows(tokens, jnp.zeros_like(lengths), lengths)).hidden
    return hidden.reshape(*tokens.shape, -1)


@jax.jit
def _logits(model: Model, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    return model.head(_hidden(model, tokens, lengths), jnp.float32)


@jax.jit
def _logprobs(model: Model, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    def score(position: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden, target = position
        logits = model.head(hidden, jnp.float32)
        return logits.at[target].get(mode="fill", wrap_negative_indices=False) - jax.nn.logsumexp(logits)

    hidden, targets = _hidden(model, tokens, lengths)[:, :-1], tokens[:, 1:]
    positions = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    scores = jax.lax.map(score, positions, batch_size=_LOGPROB_CHUNK).reshape(targets.shape)
    return jnp.where(jnp.arange(1, tokens.shape[1]) < lengths[:, None], scores, 0)


@jax.jit
def _step(model: Model, tokens: jax.Array, lengths: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    start = cache.lengths
    count = jnp.minimum(lengths, cache.max_length - start)
    hidden, pools, _ = forward(model, tokens.reshape(-1), _rows(tokens, start, count, cache.max_length), cache.pools)
    hidden = jnp.where((count < lengths)[:, None, None], jnp.nan, hidden.reshape(*tokens.shape, -1))
    return model.head(hidden, jnp.float32), Cache(pools, start + count, cache.max_length)


def _concrete(*arrays: jax.Array) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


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
