"""What the device computes in one engine step: pure functions, which `runner` compiles for each bucket."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe import model as models
from jax_moe import sampling
from jax_moe.config import ModelConfig
from jax_moe.engine.batch import Batch
from jax_moe.kv_cache import Pool
from jax_moe.layers import Linear
from jax_moe.params import MAX_LOGPROBS
from jax_moe.sampling import Scores

NOT_FINITE = -1  # In place of a token whose logits are NaN.


class Mode(NamedTuple):
    """The work that a step's rows need of the sampler."""

    random: bool
    filtered: bool
    logprobs: bool


class Hidden(NamedTuple):
    states: jax.Array  # [tokens, hidden]
    expert_ids: jax.Array  # [tokens, layers, top_k]


class Sampled(NamedTuple):
    tokens: jax.Array  # [rows]
    experts_used: jax.Array  # The mean, over the layers, of the distinct experts that got a token.
    scores: Scores | None


def forward(
    model: models.Model, batch: Batch, last_tokens: jax.Array, pools: tuple[Pool, ...]
) -> tuple[Hidden, tuple[Pool, ...]]:
    groups = batch.groups()
    tokens = jnp.concatenate([last_tokens[groups[0].seat], batch.tokens.reshape(-1)])
    states, pools, ids = models.forward(model, tokens, groups, pools)
    return Hidden(states, ids), pools


def sample(
    config: ModelConfig, head: Linear, batch: Batch, hidden: Hidden, last_tokens: jax.Array, mode: Mode
) -> tuple[Sampled, jax.Array]:
    """The token after each row. It is also left at the row's seat, where the next step finds it without the host."""
    widths = jnp.concatenate([jnp.full(len(rows.start), rows.width) for rows in batch.groups()])
    ends = jnp.cumsum(widths) - widths + jnp.maximum(batch.field("count") - 1, 0)
    states = hidden.states[ends]
    logits = head(states, dtype=jnp.float32)
    tokens = sampling.sample(logits, batch.sampling(), random=mode.random, filtered=mode.filtered)
    scores = sampling.score(logits, tokens, MAX_LOGPROBS) if mode.logprobs else None

    seats = jnp.where(batch.field("samples") > 0, batch.field("seat"), len(last_tokens))
    last_tokens = last_tokens.at[seats].set(tokens, mode="drop")
    tokens = jnp.where(jnp.isfinite(states).all(axis=1), tokens, NOT_FINITE)
    used = (hidden.expert_ids[..., None] == jnp.arange(config.num_experts)).any(axis=(0, 2))
    return Sampled(tokens, used.sum(axis=1).mean(dtype=jnp.float32), scores), last_tokens


def score_tiles(head: Linear, hidden: Hidden, targets: jax.Array) -> Scores:
    """Scores of `targets` [tiles, tile], which follow the tiles' tokens. Holds one tile's logits at a time."""
    states = hidden.states[-targets.size :].reshape(*targets.shape, -1)
    return jax.lax.map(
        lambda tile: sampling.score(head(tile[0], dtype=jnp.float32), tile[1], MAX_LOGPROBS), (states, targets)
    )
