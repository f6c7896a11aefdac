"""What the sampler's full tier knows of a request's tokens, as one row of int32. The device keeps a row for each slot.

A row is sent once, before its request's first draw, and only if the request has such options. So the row of any other
request is stale, and that request's own options turn it off.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.engine.scheduling.request import Request
from jax_moe.ops.sampling.edits import WORD, Edits, set_words, token_set
from jax_moe.sampling_params import MAX_BIASES


def row_size(vocab: int) -> int:
    """Return the length of a row. It holds the reply's token counts, the stop and prompt tokens, and the biases."""
    return (WORD + 2) * set_words(vocab) + 2 * MAX_BIASES


def are_set(request: Request) -> bool:
    params = request.params
    return bool(params.logit_bias or params.min_tokens or params.penalised)


def pack(request: Request, vocab: int) -> np.ndarray:
    logit_bias = request.params.logit_bias or {}
    bias_ids = np.zeros(MAX_BIASES, np.int32)
    biases = np.zeros(MAX_BIASES, np.float32)
    bias_ids[: len(logit_bias)] = list(logit_bias)
    biases[: len(logit_bias)] = list(logit_bias.values())

    counts = np.bincount(np.array(request.tokens.reply, np.int32), minlength=WORD * set_words(vocab))
    sets = [token_set(request.stop_ids, vocab), token_set(request.tokens.prompt, vocab)]
    return np.concatenate([counts, *sets, bias_ids, biases.view(np.int32)], dtype=np.int32)


def count_tokens(table: jax.Array, rows: jax.Array, tokens: jax.Array, is_counted: jax.Array) -> jax.Array:
    """Add `tokens` [rows, any] to the counts at the start of the table's `rows`."""
    return table.at[rows[:, None], tokens].add(is_counted.astype(table.dtype), mode="drop")


def edits_of(
    rows: jax.Array, bias_count: jax.Array, generated: jax.Array, drafts: jax.Array, allowed: jax.Array | None
) -> Edits:
    """Unpack a row for each draw. A draw also counts the `drafts` [requests, drafts] that come before it."""
    words = (rows.shape[1] - 2 * MAX_BIASES) // (WORD + 2)
    counts, stops, in_prompt, bias_ids, biases = jnp.split(
        rows, np.cumsum([WORD * words, words, words, MAX_BIASES]), axis=1
    )
    if drafts.size:
        width = 1 + drafts.shape[1]
        draw = jnp.arange(len(rows))
        counts = count_tokens(counts, draw, drafts.repeat(width, axis=0), jnp.arange(1, width) <= draw[:, None] % width)

    return Edits(
        allowed=allowed,
        bias_ids=jnp.where(jnp.arange(MAX_BIASES) < bias_count[:, None], bias_ids, WORD * words),
        biases=jax.lax.bitcast_convert_type(biases, jnp.float32),
        stops=stops,
        generated=generated,
        in_prompt=in_prompt,
        counts=counts,
    )
