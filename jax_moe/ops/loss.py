"""The log-probabilities of given tokens, without ever holding the logits of all positions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_CHUNK = 512  # Positions whose logits are held at once.


def _in_chunks(x: jax.Array) -> jax.Array:
    size = min(_CHUNK, len(x))
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(-1, size, *x.shape[1:])


def token_logprobs(hidden: jax.Array, head: Callable[[jax.Array], jax.Array], targets: jax.Array) -> jax.Array:
    """[tokens], for `hidden` [tokens, hidden] and `targets` [tokens]. `head` gives float32 logits."""

    @jax.checkpoint
    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        states, token_ids = chunk
        logits = head(states)
        chosen = jnp.take_along_axis(logits, token_ids[:, None], axis=1, mode="fill", wrap_negative_indices=False)
        return chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)

    scores = jax.lax.map(score, (_in_chunks(hidden), _in_chunks(targets)))
    return scores.reshape(-1)[: len(targets)]
