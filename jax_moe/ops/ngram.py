"""Guessing how a sequence goes on, from where its last few tokens have stood before."""

import jax
import jax.numpy as jnp


def continuation(
    tokens: jax.Array, last: jax.Array, shortest: int, longest: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Return the `count` tokens that followed the longest earlier match of the end, and whether there is one.

    The sequence is `tokens[: last + 1]`. A match has from `shortest` to `longest` tokens, and the first of equals wins.
    """
    size = len(tokens)
    padded = jnp.pad(tokens, (longest, 0), constant_values=-1)
    ending = jax.lax.dynamic_slice(padded, (last + 1,), (longest,))

    is_earlier = jnp.arange(size) < last
    matches = is_earlier
    lengths = jnp.zeros(size, jnp.int32)  # Of the match that ends at each position.
    for back in range(longest):
        matches &= padded[longest - back :][:size] == ending[longest - 1 - back]
        lengths += matches

    end = jnp.argmax(lengths)
    # What follows a recent match runs into the sequence's end. The text is then taken to repeat.
    period = jnp.maximum(last - end, 1)
    return tokens[end + 1 + jnp.arange(count) % period], is_earlier[end] & (lengths[end] >= shortest)
