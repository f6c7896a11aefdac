"""What guesses a request's next tokens, on the device.

What a drafter remembers of a position lies in the same page as the position's keys and values. So it follows a request
through the prefix cache and a preemption, and the scheduler need not know of it.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from bridge.interop import nbytes
from jax_moe.checkpoint.formats.draft_head import load_head
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.model import Model
from jax_moe.model.eagle3 import Eagle3Head
from jax_moe.ops import ngram
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import empty_pool

Memory = TypeVar("Memory")


class Progress(NamedTuple):
    """What a step has added to its sequences."""

    batch: Batch  # Rejected drafts count as padding.
    tokens: jax.Array  # [tokens]
    following: jax.Array  # [tokens]: the token after each.
    features: jax.Array | None  # [tokens, hidden]


class Proposal(NamedTuple, Generic[Memory]):
    drafts: jax.Array  # [requests, row width - 1]
    counts: jax.Array  # [requests]: how many of them there are.
    memory: Memory


class Drafter(abc.ABC, Generic[Memory]):
    """Guesses the next tokens. A drafter is a pytree of weights, and the engine keeps its memory, which is another."""

    def taps(self) -> tuple[int, ...]:
        """Return the indices of the model's `residuals` that the features read."""
        return ()

    @abc.abstractmethod
    def allocate(self, pages: int, page_size: int, slots: int, device: jax.Device | None = None) -> Memory: ...

    def features(self, residuals: Sequence[jax.Array]) -> jax.Array | None:
        """Return [tokens, hidden]: what the drafter needs of the model's forward pass."""
        return None

    @abc.abstractmethod
    def observe(self, memory: Memory, progress: Progress) -> Memory:
        """Remember some positions. Every position is shown once the token after it is known."""

    def note_last(self, memory: Memory, slots: jax.Array, features: jax.Array | None) -> Memory:
        """Remember the features of each slot's latest position. A slot past the last is left out."""
        return memory

    @abc.abstractmethod
    def propose(self, memory: Memory, batch: Batch, next_tokens: jax.Array) -> Proposal[Memory]:
        """Guess what follows `next_tokens`, each of which begins a row of the batch."""

    def adjust_draws(self, drawn: jax.Array, inputs: jax.Array, valid: jax.Array, keys: jax.Array) -> jax.Array:
        """Return the model's draws as they are. A benchmark overrides this, to have drafts accepted by chance."""
        return drawn

    @property
    def bytes_per_draft(self) -> int:
        """Return the bytes of weights that one draft reads."""
        return 0

    def page_bytes(self, page_size: int) -> int:
        return nbytes(jax.eval_shape(lambda: self.allocate(1, page_size, slots=0)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NgramDrafter(Drafter[jax.Array]):
    """Repeats what followed an earlier match. Its memory is the tokens themselves: [pages, page size]."""

    shortest: int = field(metadata={"static": True})
    longest: int = field(metadata={"static": True})

    def allocate(self, pages: int, page_size: int, slots: int, device: jax.Device | None = None) -> jax.Array:
        return jnp.zeros((pages, page_size), jnp.int32, device=device)

    def observe(self, memory: jax.Array, progress: Progress) -> jax.Array:
        batch = progress.batch
        size = memory.shape[1]
        page = jnp.where(batch.valid, batch.page_of_tokens(size), len(memory))
        return memory.at[page, batch.positions % size].set(progress.tokens, mode="drop")

    def propose(self, memory: jax.Array, batch: Batch, next_tokens: jax.Array) -> Proposal[jax.Array]:
        count = batch.row_width - 1

        def for_request(pages: jax.Array, last: jax.Array, next_token: jax.Array) -> tuple[jax.Array, jax.Array]:
            tokens = memory[pages].reshape(-1)
            tokens = jnp.where(jnp.arange(len(tokens)) == last, next_token, tokens)
            return ngram.continuation(tokens, last, self.shortest, self.longest, count)

        assert batch.pages is not None
        drafts, is_found = jax.vmap(for_request)(batch.pages.full[batch.pages.slot], batch.first_position, next_tokens)
        return Proposal(drafts, jnp.where(is_found, count, 0), memory)


class Eagle3Memory(NamedTuple):
    # A position's keys depend on the token after it. So the last of a cached prefix may be those of another
    # continuation, which can cost a draft but changes no answer.
    pool: jax.Array
    states: jax.Array  # [slots, hidden]: of the last position in the cache.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Eagle3Drafter(Drafter[Eagle3Memory]):
    head: Eagle3Head

    def allocate(self, pages: int, page_size: int, slots: int, device: jax.Device | None = None) -> Eagle3Memory:
        layer = self.head.config.layer
        pool = empty_pool(layer, self.head.dtype, pages, page_size, device)
        return Eagle3Memory(pool, jnp.zeros((slots, layer.hidden_size), self.head.dtype, device=device))

    def taps(self) -> tuple[int, ...]:
        return self.head.config.taps

    def features(self, residuals: Sequence[jax.Array]) -> jax.Array:
        return self.head.first_states(residuals)

    def observe(self, memory: Eagle3Memory, progress: Progress) -> Eagle3Memory:
        assert progress.features is not None
        pool = self.head.remember(progress.features, progress.following, progress.batch, memory.pool)
        return memory._replace(pool=pool)

    def note_last(self, memory: Eagle3Memory, slots: jax.Array, features: jax.Array | None) -> Eagle3Memory:
        return memory._replace(states=memory.states.at[slots].set(features, mode="drop"))

    def propose(self, memory: Eagle3Memory, batch: Batch, next_tokens: jax.Array) -> Proposal[Eagle3Memory]:
        assert batch.pages is not None
        pool, states = memory.pool, memory.states[batch.pages.slot]
        tokens = [next_tokens]
        for index in range(1, batch.row_width):
            counts = (index < batch.query_count).astype(jnp.int32)
            one_each = Batch.of_rows(1, counts, jnp.maximum(batch.first_position + index - 2, 0), batch.pages)
            states, written = self.head(states, tokens[-1], one_each, pool)
            assert written is not None
            pool = written
            tokens.append(self.head.likeliest(states))
        return Proposal(jnp.stack(tokens[1:], axis=1), batch.query_count - 1, memory._replace(pool=pool))

    @property
    def bytes_per_draft(self) -> int:
        weights = self.head.weights
        return nbytes((weights.q, weights.kv, weights.out, weights.gate_up, weights.down, weights.head))


@functools.singledispatch
def drafter_for(config: SpeculativeConfig, model: Model) -> Drafter:
    """Return the configured drafter for one rank's part of the model."""
    if config.model is not None:
        return Eagle3Drafter(load_head(config.model, config.revision, model))
    return NgramDrafter(*config.lookup)
