"""The log-probabilities of given tokens, without ever holding the logits of all positions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.ops.sampling import logprobs

CHUNK = 512  # Positions whose logits are held at once.


class TokenScores(NamedTuple):
    logprobs: jax.Array  # In the shape of the targets.
    entropy: jax.Array | None  # [tokens], in nats.


def _in_chunks(x: jax.Array, fill: int = 0) -> jax.Array:
    size = min(CHUNK, len(x))
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(-1, size, *x.shape[1:])


def token_scores(
    hidden: jax.Array,
    head: Callable[[jax.Array], jax.Array],
    targets: jax.Array,
    temperatures: jax.Array | None = None,
    with_entropy: bool = False,
) -> TokenScores:
    """Score `targets`, which are [tokens] or [tokens, k], after `hidden` [tokens, hidden].

    `head` gives float32 logits, and `temperatures` is [tokens].
    """

    @jax.checkpoint
    def score(chunk: tuple[jax.Array, jax.Array, jax.Array | None]) -> TokenScores:
        states, token_ids, divisors = chunk
        logits = head(states)
        if divisors is not None:
            logits = logprobs.tempered(logits, divisors)

        columns = token_ids[:, None] if token_ids.ndim == 1 else token_ids
        chosen = jnp.take_along_axis(logits, columns, axis=1, mode="fill", wrap_negative_indices=False)
        scores = logprobs.of_logits(chosen, logits).reshape(token_ids.shape)
        return TokenScores(scores, _entropy(logits) if with_entropy else None)

    divisors = None if temperatures is None else _in_chunks(temperatures, fill=1)
    scores = jax.lax.map(score, (_in_chunks(hidden), _in_chunks(targets), divisors))
    return jax.tree.map(lambda chunks: jax.lax.collapse(chunks, 0, 2)[: len(targets)], scores)


def _entropy(logits: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(logits)
    return -(jnp.exp(logs) * logs).sum(axis=1)
