"""Scores whole sequences for a loss, without ever holding all their logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.model import sharding
from jax_moe.model.checks import Rows
from jax_moe.model.transformer import Transformer, forward
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.loss import token_scores


class Scores(NamedTuple):
    """The result of `Model.score`. Every array is zero at the positions that predict no token."""

    logprobs: jax.Array  # float32 [batch, time - 1], of the next token, or else of `targets` and in their shape.
    entropy: jax.Array | None  # float32 [batch, time - 1], of the next token's distribution, in nats.
    # [batch, time - 1, hidden] each, as in `transformers`: every block's input, and then the head's.
    hidden_states: tuple[jax.Array, ...] | None
    router_logits: tuple[jax.Array, ...] | None  # float32 [batch, time - 1, experts] for each block.


class Extras(NamedTuple):
    """Which of the `Scores` to compute beside the logprobs."""

    entropy: bool = False
    hidden_states: bool = False
    router_logits: bool = False


def _score(model: Transformer, rows: Rows, extras: Extras) -> Scores:
    if rows.tokens.shape[1] > 1:
        return sharding.on_each_rank(functools.partial(_score_own_rows, extras=extras), model.mesh, model, rows)

    # A lone token predicts nothing, and no layer takes zero tokens. So cut the result for two tokens down to nothing.
    targets = None if rows.targets is None else rows.targets.sum(axis=1, keepdims=True)  # Only its shape counts.
    pairs = Rows(rows.tokens.repeat(2, axis=1), rows.lengths, None, None, None, targets)
    shapes = jax.eval_shape(functools.partial(_score, extras=extras), model, pairs)
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype)[:, :0], shapes)


score = jax.jit(_score, static_argnames="extras")


def _score_own_rows(model: Transformer, rows: Rows, extras: Extras) -> Scores:
    inputs = rows.tokens[:, :-1]
    batch = _batch_of(rows)
    replayed = None if rows.expert_ids is None else jax.lax.collapse(rows.expert_ids, 0, 2)
    output = forward(model, inputs.reshape(-1), batch, expert_ids=replayed, with_router_logits=extras.router_logits)

    is_scored = _is_scored(rows)

    def where_scored(values: jax.Array) -> jax.Array:
        return jnp.where(is_scored if values.ndim == 2 else is_scored[..., None], values, 0)

    def in_rows(flat: jax.Array) -> jax.Array:
        return where_scored(flat.reshape(*is_scored.shape, *flat.shape[1:]))

    targets = where_scored(rows.tokens[:, 1:] if rows.targets is None else rows.targets)
    temperatures = None if rows.temperatures is None else rows.temperatures.repeat(inputs.shape[1])
    logprobs, entropy = token_scores(
        output.hidden, model.adapted_head, jax.lax.collapse(targets, 0, 2), temperatures, extras.entropy
    )

    hidden_states = (*output.residuals[:-1], output.hidden) if extras.hidden_states else None
    return jax.tree.map(in_rows, Scores(logprobs, entropy, hidden_states, output.router_logits or None))


def _batch_of(rows: Rows) -> Batch:
    """Count an example's last token as padding, since it predicts nothing and a sampler has no routing for it."""
    if rows.segment_ids is not None:
        return Batch.of_examples(rows.segment_ids[:, :-1], _is_scored(rows))
    return Batch.of_rows(rows.tokens.shape[1] - 1, jnp.maximum(rows.lengths - 1, 0))


def _is_scored(rows: Rows) -> jax.Array:
    """Return whether each token [batch, time - 1] has a next one in its own example."""
    has_next = jnp.arange(1, rows.tokens.shape[1]) < rows.lengths[:, None]
    return has_next if rows.segment_ids is None else has_next & (rows.segment_ids[:, :-1] == rows.segment_ids[:, 1:])
