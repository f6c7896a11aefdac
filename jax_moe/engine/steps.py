"""What the device computes in one engine step: pure functions, which are compiled for each bucket."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.config import ModelConfig
from jax_moe.engine.batch import Batch, first_tokens
from jax_moe.engine.limits import Bucket
from jax_moe.model import transformer as models
from jax_moe.model.layers import Linear, logits_of
from jax_moe.ops import sampling
from jax_moe.ops.kv_cache import Pool, valid_tokens
from jax_moe.ops.sampling import TokenLogprobs
from jax_moe.sampling_params import MAX_LOGPROBS

NOT_FINITE = -1  # In place of a token whose logits are NaN.


class Mode(NamedTuple):
    """The work that a step's rows need of the sampler."""

    random: bool = False
    filtered: bool = False
    logprobs: bool = False
    penalties: bool = False

    @property
    def bursts(self) -> bool:
        """A burst compiles the whole model again for each mode, so it is kept to the common ones."""
        return not (self.logprobs or self.penalties)

    def covers(self, other: "Mode") -> bool:
        """More work changes no token."""
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Hidden(NamedTuple):
    states: jax.Array  # [tokens, hidden]
    expert_ids: jax.Array  # [tokens, layers, top_k]


class SlotState(NamedTuple):
    """What the sampler remembers of each running request."""

    last_tokens: jax.Array  # [slots]
    counts: jax.Array | None  # [slots, vocab], in the steps that have penalties.


class Sampled(NamedTuple):
    tokens: jax.Array  # [rows]
    experts_used: jax.Array  # The mean, over the layers, of the distinct experts that got a token.
    scores: TokenLogprobs | None


def forward(
    model: models.Model, batch: Batch, last_tokens: jax.Array, pools: tuple[Pool, ...]
) -> tuple[Hidden, tuple[Pool, ...]]:
    states, pools, ids = models.forward(model, batch.inputs(last_tokens), batch.groups(), pools)
    return Hidden(states, ids), pools


def _count_new_tokens(batch: Batch, last_tokens: jax.Array, counts: jax.Array) -> jax.Array:
    """Each token after a prompt is counted when it comes back as an input, so also after a preemption."""
    groups, start, prompt_length = batch.groups(), batch.field("start"), batch.field("prompt_length")
    ends_prompt = (start < prompt_length) & (prompt_length <= start + batch.field("count"))
    counts = counts.at[jnp.where(ends_prompt, batch.field("slot"), len(counts))].set(0, mode="drop")

    row = np.repeat(np.arange(len(start)), [rows.width for rows in groups for _ in range(len(rows.start))])
    positions = jnp.concatenate([rows.positions.reshape(-1) for rows in groups])
    new = valid_tokens(groups) & (positions >= prompt_length[row])
    return counts.at[batch.field("slot")[row], batch.inputs(last_tokens)].add(new.astype(counts.dtype))


def sample(
    config: ModelConfig, head: Linear, batch: Batch, hidden: Hidden, slots: SlotState, mode: Mode
) -> tuple[Sampled, SlotState]:
    """The token after each row. It is also left at the row's slot, where the next step finds it without the host."""
    (chunks, chunk), (last_tokens, counts) = batch.tokens.shape, slots
    states = hidden.states
    if chunks:
        firsts = first_tokens(Bucket(len(batch.header) - chunks, chunks), chunk)
        states = states[firsts + jnp.maximum(batch.field("count") - 1, 0)]
    logits = penalised = logits_of(head, states)
    if counts is not None:
        counts = _count_new_tokens(batch, last_tokens, counts)
        own, penalties = counts[batch.field("slot")], map(batch.field, ("presence_penalty", "frequency_penalty"))
        penalised = sampling.penalise(logits, own, *penalties)
    tokens = sampling.sample(penalised, batch.sampling(), random=mode.random, filtered=mode.filtered)
    scores = sampling.score(logits, tokens, MAX_LOGPROBS) if mode.logprobs else None

    slot = jnp.where(batch.field("samples") > 0, batch.field("slot"), len(last_tokens))
    last_tokens = last_tokens.at[slot].set(tokens, mode="drop")
    tokens = jnp.where(jnp.isfinite(states).all(axis=1), tokens, NOT_FINITE)
    used = (hidden.expert_ids[..., None] == jnp.arange(config.num_experts)).any(axis=(0, 2))
    return Sampled(tokens, used.sum(axis=1).mean(dtype=jnp.float32), scores), SlotState(last_tokens, counts)


def score_chunks(head: Linear, hidden: Hidden, targets: jax.Array) -> TokenLogprobs:
    """Scores of `targets` [chunks, chunk], which follow the chunks' tokens. Holds one chunk's logits at a time."""
    states = hidden.states[-targets.size :].reshape(*targets.shape, -1)
    return jax.lax.map(
        lambda chunk: sampling.score(head(chunk[0], dtype=jnp.float32), chunk[1], MAX_LOGPROBS), (states, targets)
    )
